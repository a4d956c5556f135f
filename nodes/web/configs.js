/** Opens a run file or another trainer's config as a training workflow. All other files are left to the host. */

import { app } from "../../scripts/app.js";
import { el } from "./dom.js";
import { call } from "./server.js";

const CONFIG = /\.(toml|jsonc?|ya?ml)(\.txt)?$/i;
const MOST_BYTES = 10_000_000;
/** The host's JSON need not be valid, since it may hold NaN. */
const WORKFLOW_KEYS = /"(nodes|class_type|templates)"\s*:/;
const TRAINER_KEYS = /"(learning_rate|pretrained_model_name_or_path|network_dim|training_method|model_type)"\s*:/;

/** The files of the latest drop, which the host passes on one at a time, and the promise of those that we took. */
let drop = { files: [] };
/** The latest config's files, and the names of those that it lacked. They may lie in another folder, and come later. */
let earlier = { files: [], missing: [] };

const nameOf = (file) => file.name.normalize().toLowerCase();
const isAwaited = (file) => earlier.missing.includes(nameOf(file));
const isText = (file) => (CONFIG.test(file.name) || /\.txt$/i.test(file.name) || isAwaited(file)) && file.size <= MOST_BYTES;

async function isForUs(file) {
  const text = await file.text().catch(() => null); // a folder cannot be read
  return text !== null && !(/\.json$/i.test(file.name) && WORKFLOW_KEYS.test(text));
}

function showProblems(messages) {
  const close = el("button", { onclick: () => dialog.close() }, "Close");
  const texts = messages.map((message) => el("p", {}, message));
  const title = el("h3", {}, "This cannot be opened as a training workflow");
  const dialog = el("dialog", { className: "anima-problems", onclose: () => dialog.remove() }, title, ...texts, close);
  dialog.onkeydown = (event) => event.stopPropagation(); // the host would take Escape and Ctrl+C
  document.body.append(dialog);
  dialog.showModal();
  dialog.scrollTop = 0;
}

/** The host would load it into an open or saved workflow of the same name. */
export function unusedName(name) {
  const used = new Set(app.extensionManager.workflow.workflows.map(({ filename }) => filename));
  let free = name;
  for (let number = 2; used.has(free); number++) free = `${name} (${number})`;
  return free;
}

async function open(files) {
  const body = new FormData();
  body.append("names", JSON.stringify(files.map(({ name }) => name)));
  for (const file of files) body.append("file", file, "file");
  const { workflows, problems, missing } = await call("config", { method: "POST", body });
  earlier = { files, missing: missing.map((name) => nameOf({ name })) };
  for (const { name, workflow } of workflows) await app.loadGraphData(workflow, true, true, unusedName(name));
  if (problems.length) showProblems(problems);
}

/** Whether these are a config and its parts. A dataset has JSON files too, which hold captions. */
export async function isConfigDrop(files) {
  if (!files.length || !files.every(isText)) return false;
  const isConfig = async (file) => isAwaited(file) || (/\.jsonc?$/i.test(file.name) ? TRAINER_KEYS.test(await file.text()) : CONFIG.test(file.name));
  return (await Promise.all(files.map(isConfig))).includes(true);
}

/** Opens the configs among the files, and returns all files that went with them. */
export async function takeConfigs(files) {
  const ours = [];
  for (const file of files.filter(isText)) if (await isForUs(file)) ours.push(file);
  const completes = ours.length > 0 && ours.every(isAwaited);
  if (!completes && !ours.some(({ name }) => CONFIG.test(name))) return [];
  // A copy outlives the drop, and any later change to the file.
  const copies = await Promise.all(ours.map(async (file) => new File([await file.arrayBuffer()], file.name)));
  await open([...(completes ? earlier.files : []), ...copies]).catch((error) => showProblems([error.message]));
  return ours;
}

app.registerExtension({
  name: "AnimaNodes.Configs",
  setup() {
    document.head.append(el("link", { rel: "stylesheet", href: new URL("configs.css", import.meta.url).href }));
    window.addEventListener("drop", (event) => (drop = { files: [...(event.dataTransfer?.files ?? [])] }), true);
    const handleFile = app.handleFile;
    app.handleFile = async function (file, ...rest) {
      const taken = await (drop.files.includes(file) ? (drop.taken ??= takeConfigs(drop.files)) : takeConfigs([file]));
      if (!taken.includes(file)) return handleFile.call(this, file, ...rest);
    };
  },
});

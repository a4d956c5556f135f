/** Opens the dataset editor. It lives in a frame, because the host takes keys such as Ctrl+Z before any dialog sees them. */

import { app } from "../../../scripts/app.js";
import { addToNode, after, div, el } from "../dom.js";
import { language, t } from "../language.js";
import { Editor } from "./editor.js";
import { Store } from "./store.js";

const DATASETS = ["AnimaDataset", "AnimaAutoLoRA"];
const THEME = ["--comfy-menu-bg", "--comfy-input-bg", "--input-text", "--border-color"];

/** The node's id in the queued workflow, where one inside a subgraph has those of its holders before it. */
function queuedId(prompt, node) {
  const ids = Object.keys(prompt).filter((id) =>
    node.graph === app.graph ? id === `${node.id}` : id.endsWith(`:${node.id}`),
  );
  return ids.find((id) => prompt[id].class_type === node.comfyClass) ?? "";
}

/** The dataset nodes that lead to this node, in the order of their chain. A dataset node opens only its own folder. */
function datasetsOf(prompt, id) {
  if (!prompt[id] || DATASETS.includes(prompt[id].class_type)) return [id];
  const found = [];
  while ((id = prompt[id]?.inputs.dataset?.[0])) if (DATASETS.includes(prompt[id]?.class_type)) found.unshift(id);
  return found;
}

async function open(node) {
  const { output: prompt } = await app.graphToPrompt();
  const frame = el("iframe", { title: t("Dataset editor"), srcdoc: "<!doctype html>" });
  const dialog = el("dialog", { className: "anima-editor", onclose: () => dialog.remove() }, frame);
  const loaded = (element) => new Promise((resolve) => element.addEventListener("load", resolve, { once: true }));
  document.body.append(dialog);
  dialog.showModal();
  await loaded(frame);
  const page = frame.contentDocument;
  page.documentElement.lang = language();
  const theme = getComputedStyle(document.body);
  for (const name of THEME) page.documentElement.style.setProperty(name, theme.getPropertyValue(name));
  page.documentElement.classList.toggle("dark", document.querySelector(".dark-theme") !== null);
  const style = el("link", { rel: "stylesheet", href: new URL("editor.css", import.meta.url).href });
  page.head.append(style);
  await loaded(style);
  const editor = new Editor(page, new Store(prompt, datasetsOf(prompt, queuedId(prompt, node))), () => dialog.close());
  dialog.oncancel = (event) => (event.preventDefault(), editor.close());
  frame.focus();
}

export function editorButton(node, label) {
  const title = t("Look at the images, and edit their captions.");
  return el("button", { type: "button", title, onclick: () => open(node) }, label);
}

export function addReviewButton(node) {
  const row = div("copy", editorButton(node, t("Review captions")));
  row.classList.add("anima-box");
  addToNode(node, "review_captions", row, 52).options.getMaxHeight = () => 52;
  after(node, "onExecuted", (output) => {
    const detail = t("Check them with Review captions, and then press Run again.");
    if (output?.paused)
      app.extensionManager.toast.add({ severity: "info", summary: t("Captions written"), detail, life: 5000 });
  });
}

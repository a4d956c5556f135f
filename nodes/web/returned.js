/** Dropping a run that was trained elsewhere on the canvas, as its zip or its folder. */

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { div, setText } from "./dom.js";
import { droppedFiles, isZip } from "./dropped.js";
import { showRun, TRAINERS } from "./panel.js";
import { leftOutNotes } from "./sending.js";
import { call, relistFiles, warn } from "./server.js";

const PART_BYTES = 16 * 2 ** 20;
const LISTING_BYTES = 32 * 2 ** 20;
const TITLE = "Anima Nodes";

let queue = Promise.resolve();

const textOf = async (blob) => new TextDecoder("latin1").decode(await blob.arrayBuffer());
const isOurs = (node) => /^Anima(\/|$)/.test(node.constructor.nodeData?.category ?? "");

/** A zip lists its files at its end, so a dataset or an export is turned away without being uploaded. */
async function requireRun(zip) {
  const listing = await textOf(zip.slice(-LISTING_BYTES));
  if (!listing.slice(-(2 ** 16 + 22)).includes("PK\x05\x06")) {
    throw new Error(`${zip.name} is cut off, or is not a zip. Copy it again.`);
  }
  if (listing.endsWith("Anima Nodes: exported run")) {
    throw new Error(`${zip.name} is the export. Run its train.sh on the other machine, and drop the zip it leaves.`);
  }
  if (!listing.includes(".log.jsonl")) {
    throw new Error(`${zip.name} holds no training run of Anima Nodes. A dataset goes on the Anima Dataset node.`);
  }
}

/** The server says which files it wants. It takes them in parts, which pass its limit and that of a proxy. */
async function send(title, files, is_zip, onProgress) {
  const offer = { title, is_zip, files: files.map(({ name, file }) => [name, file.size]) };
  const { id, wanted } = await call("returned", { method: "POST", body: JSON.stringify(offer) });
  const total = wanted.reduce((sum, number) => sum + files[number].file.size, 0);
  const size = Math.floor(Math.min(PART_BYTES, (api.getServerFeature?.("max_upload_size") ?? Infinity) / 2));
  let sent = 0;
  try {
    for (const number of wanted) {
      for (let at = 0; at < files[number].file.size; at += size) {
        const body = files[number].file.slice(at, at + size);
        await call(`returned/${id}?file=${number}&at=${at}`, { method: "PUT", body });
        onProgress((sent += body.size) / total);
      }
    }
  } catch (error) {
    await call(`returned/${id}`, { method: "DELETE" }).catch(() => {}); // the first error says more
    throw error;
  }
  return call(`returned/${id}`, { method: "POST" });
}

/** Without a training node, it gets a tab of its own: an unconnected one would keep the open workflow from running. */
async function show({ kind, name, run }) {
  if (showRun(kind, name, run)) return;
  await app.loadGraphData({ nodes: [], links: [], groups: [], version: 0.4 }, true, true, run);
  const node = LiteGraph.createNode(Object.keys(TRAINERS).find((type) => TRAINERS[type] === kind));
  node.widgets.find((widget) => widget.name === "name").value = name;
  app.graph.add(node);
  showRun(kind, name, run);
}

function summary({ kind, name, run, is_new }) {
  if (!is_new) return `${run} was in output/${kind} already.`;
  return `${run} is now in output/${kind}.` + (run === name ? "" : ` Your files called ${name} are unchanged.`);
}

async function take(title, files, is_zip) {
  const status = div("arriving");
  status.classList.add("anima-box");
  status.role = "status";
  setText(status, `Uploading ${title}…`);
  document.body.append(status);
  try {
    const { runs, left_out } = await send(title, files, is_zip, (share) =>
      setText(status, share < 1 ? `Uploading ${title}: ${Math.floor(100 * share)}%` : `Checking ${title}…`),
    );
    if (Object.keys(left_out).length) warn(title, leftOutNotes(left_out).join("\n"));
    if (!runs.length) return;
    await relistFiles();
    await show(runs.at(-1));
    const detail = runs.map(summary).join("\n");
    app.extensionManager.toast.add({ severity: "success", summary: title, detail, life: 10_000 });
  } finally {
    status.remove();
  }
}

async function takeZip(zip) {
  try {
    await requireRun(zip);
  } catch (error) {
    const isForUs = app.graph.nodes.some(isOurs) || /\.run\.json|README\.txt/.test(await textOf(zip.slice(0, 1024)));
    if (isForUs) throw error;
    return app.handleFile(zip); // another pack may know it
  }
  await take(zip.name, [{ name: zip.name, file: zip }], true);
}

async function takeFolders(found) {
  const { title, files } = await found;
  const named = title || "The drop";
  if (!files.length) throw new Error(`${named} holds no files.`);
  await take(named, files, false);
}

/** Takes the zips of a drop that are runs, or says that one is an export. Resolves to whether all were. */
export async function takeRunZips(files) {
  if (!files.length || !files.every(isZip)) return false;
  const endings = await Promise.all(files.map((zip) => textOf(zip.slice(-100))));
  if (!endings.every((ending) => /Anima Nodes: (results|exported run)$/.test(ending))) return false;
  for (const zip of files) enqueue(() => takeZip(zip));
  return true;
}

function enqueue(job) {
  queue = queue.then(job).catch((error) => warn(TITLE, error.message));
}

/** A node that takes files, such as the dataset's, keeps the drops on it. */
function isOnCanvas(event) {
  if (!event.target.closest?.("#graph-canvas-container, .dom-widget")) return false;
  if (!event.target.closest("canvas, [data-node-id], .dom-widget")) return false;
  const id = event.target.closest("[data-node-id]")?.dataset.nodeId;
  const { graph } = app.canvas;
  const node =
    graph.nodes.find((one) => String(one.id) === id || one.widgets?.some((w) => w.element?.contains(event.target))) ??
    graph.getNodeOnPos(...app.canvas.convertEventToCanvasOffset(event));
  return !node?.onDragDrop;
}

function onDrop(event) {
  const transfer = event.dataTransfer;
  const hasFolder = [...(transfer?.items ?? [])].some((item) => item.webkitGetAsEntry?.()?.isDirectory);
  const files = [...(transfer?.files ?? [])];
  const isFolder = hasFolder || files.some(({ name }) => name.endsWith(".log.jsonl")); // or all that was in one
  if (!(isFolder || (files.length && files.every(isZip))) || !isOnCanvas(event)) return;
  event.preventDefault();
  event.stopImmediatePropagation();
  const found = isFolder && droppedFiles(transfer);
  if (isFolder) enqueue(() => takeFolders(found));
  else for (const zip of files) enqueue(() => takeZip(zip));
}

/** The host does not offer a node's boxes as a place to drop on. */
function onDragOver(event) {
  const isOnOurs = event.target.closest?.(".anima-panel, .anima-exported");
  if (isOnOurs && event.dataTransfer?.types.includes("Files")) event.preventDefault();
}

window.addEventListener("dragover", onDragOver, { capture: true });
window.addEventListener("drop", onDrop, { capture: true });

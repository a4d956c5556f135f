/** The dataset node's drop zone. An upload outlives its node, which the host makes anew for an undo or a change of tabs. */

import { app } from "../../scripts/app.js";
import { addToNode, after, div, el, setText } from "./dom.js";
import { chosenFiles, droppedFiles } from "./dropped.js";
import { editorButton } from "./editor/opening.js";
import { sendFiles, summary } from "./sending.js";
import { warn } from "./server.js";

const HEIGHT = 80;
const HINT = "Drop a folder, a zip, or images, videos and captions here.";
const PROPERTY = "anima_upload";

/** By the id that a node keeps in its properties. */
const uploads = new Map();

const pathWidget = (node) => node.widgets.find(({ name }) => name === "path");
const recordChange = () => app.extensionManager?.workflow?.activeWorkflow?.changeTracker?.checkState?.();

/** All that was dropped on one node, sent in turn. */
class Uploads {
  queue = Promise.resolve();
  text = HINT;
  isTrouble = false;
  /** The folder that is being filled, as `{ path, typed }`, until a node in an open workflow has been told. */
  change = null;

  attach(node, zone) {
    Object.assign(this, { node, zone });
    this.show();
  }

  show(text = this.text, isTrouble = this.isTrouble) {
    Object.assign(this, { text, isTrouble });
    const status = this.zone.querySelector(".anima-status");
    setText(status, text);
    status.title = text;
    this.zone.classList.toggle("anima-trouble", isTrouble);
    if (!this.change || !this.node.graph?.nodes.includes(this.node)) return;
    const [widget, { path, typed }] = [pathWidget(this.node), this.change];
    this.change = null;
    if (widget.value.trim() !== typed) return;
    widget.value = path;
    widget.callback?.(path);
    this.node.setDirtyCanvas(true);
    requestAnimationFrame(recordChange);
  }

  setPath(path, typed) {
    this.change = { path, typed: this.change?.typed ?? typed };
    this.show();
  }

  async send({ title, files }) {
    const slot = this.node.findInputSlot("path");
    if (slot >= 0 && this.node.isInputConnected(slot)) {
      throw new Error("The path comes over a link. Remove it to upload.");
    }
    if (!files.length) throw new Error("There are no files in that. Drop a folder, a zip, or images and captions.");
    const typed = this.change?.path ?? pathWidget(this.node).value.trim();
    const total = await sendFiles(files, typed, title, (path, sent) => {
      if (!typed && !sent) this.setPath(path, "");
      this.show(`Uploading: ${sent} of ${files.length}…`, false);
    });
    if (!typed && !(total.pictures + total.videos + total.others)) this.setPath("", total.path);
    return total;
  }

  add(found) {
    const tell = (text, isTrouble) => {
      this.show(text, isTrouble);
      if (isTrouble) warn(this.node.title, text);
    };
    this.queue = this.queue
      .then(async () => this.send(await found))
      .then((total) => tell(...summary(total)))
      .catch((error) => tell(error.message, true));
  }
}

export function addUpload(node) {
  const picker = el("input", { type: "file", multiple: true, hidden: true });
  const button = el("button", { onclick: () => picker.click() }, "Choose files");
  const zone = div("drop", div("status", HINT), div("actions", button, editorButton(node, "Edit dataset")), picker);

  function take(found) {
    if (uploads.get(node.properties[PROPERTY])?.node !== node) {
      node.properties[PROPERTY] = Math.random().toString(36).slice(2);
      uploads.set(node.properties[PROPERTY], new Uploads());
      uploads.get(node.properties[PROPERTY]).attach(node, zone);
      recordChange();
    }
    uploads.get(node.properties[PROPERTY]).add(found);
    return true;
  }

  after(node, "onConfigure", () => {
    const own = uploads.get(node.properties[PROPERTY]);
    const isCopy = own?.node.graph?.nodes.includes(own.node);
    if (own && !isCopy) own.attach(node, zone);
    else delete node.properties[PROPERTY];
  });
  picker.onchange = () => {
    take(chosenFiles(picker.files));
    picker.value = "";
  };
  node.onDragOver = (event) => event.dataTransfer?.types.includes("Files") ?? false;
  node.onDragDrop = (event) => node.onDragOver(event) && take(droppedFiles(event.dataTransfer));
  // Without a layout size, neither renderer stretches it.
  Object.assign(addToNode(node, "upload", zone, HEIGHT), {
    computeLayoutSize: undefined,
    computeSize: () => [0, HEIGHT],
  });

  // On the classic canvas the node's boxes lie above it, so the host does not see a drop on them as the node's.
  queueMicrotask(() => {
    for (const element of node.widgets.map((widget) => widget.element).filter(Boolean)) {
      element.addEventListener("dragover", (event) => {
        if (!node.onDragOver(event)) return;
        event.preventDefault();
        zone.classList.add("anima-over");
      });
      element.addEventListener("dragleave", () => zone.classList.remove("anima-over"));
      element.addEventListener("drop", (event) => {
        zone.classList.remove("anima-over");
        if (!node.onDragDrop(event)) return;
        event.preventDefault();
        event.stopPropagation();
      });
    }
  });
}

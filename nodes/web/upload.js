/** The dataset node's drop zone. An upload outlives its node, which the host makes anew for an undo or a change of tabs. */

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { chooseImages } from "./choosing.js";
import { isConfigDrop, takeConfigs } from "./configs.js";
import { addToNode, after, div, el, setText } from "./dom.js";
import { chosenFiles, chosenTitle, droppedFiles, droppedTitle } from "./dropped.js";
import { editorButton } from "./editor/opening.js";
import { t } from "./language.js";
import { takeRunZips } from "./returned.js";
import { beginUpload, sendFiles, summary } from "./sending.js";
import { call, warn } from "./server.js";

const HEIGHT = 80;
const hint = () => t("Drop a folder, a zip, or images, videos and captions here.");
const PROPERTY = "anima_upload";

/** By the id that a node keeps in its properties. */
const uploads = new Map();

const pathWidget = (node) => node.widgets.find(({ name }) => name === "path");
const recordChange = () => app.extensionManager?.workflow?.activeWorkflow?.changeTracker?.checkState?.();
const unfinishedRoute = (node) => `unfinished?${new URLSearchParams({ path: pathWidget(node).value })}`;

function showStatus(zone, text, isTrouble) {
  const status = zone.querySelector(".anima-status");
  setText(status, text);
  status.title = text;
  zone.classList.toggle("anima-trouble", isTrouble);
}

/** All that was dropped on one node, sent in turn. */
class Uploads {
  /** Each drop begins at once, and its files wait for those of the earlier ones. */
  begun = Promise.resolve();
  queue = Promise.resolve();
  pending = 0;
  text = hint();
  isTrouble = false;
  /** The folder that is being filled, as `{ path, typed }`, until a node in an open workflow has been told. */
  change = null;

  attach(node, zone) {
    Object.assign(this, { node, zone });
    this.show();
  }

  show(text = this.text, isTrouble = this.isTrouble) {
    Object.assign(this, { text, isTrouble });
    showStatus(this.zone, text, isTrouble);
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

  async begin(title) {
    const slot = this.node.findInputSlot("path");
    if (slot >= 0 && this.node.isInputConnected(slot)) {
      throw new Error(t("The path comes over a link. Remove it to upload."));
    }
    const typed = this.change?.path ?? pathWidget(this.node).value.trim();
    const upload = await beginUpload(typed, title);
    if (!typed) this.setPath(upload.path, "");
    return { upload, isNew: !typed };
  }

  async send({ upload, isNew }, { files }) {
    const slot = this.node.findInputSlot("videos");
    const stills = slot < 0 || !this.node.isInputConnected(slot);
    let total = null;
    let sent = 0;
    try {
      total = await sendFiles(files, { ...upload, stills }, {
        onProgress: (count) => this.show(t("Uploading: {sent} of {total}…", { sent: (sent = count), total: files.length }), false),
        choose: (choices) => chooseImages(upload.path, choices),
      });
    } catch (error) {
      if (files.length === 1 && !sent && isNew && this.pending === 1) await this.abandon(upload);
      throw error;
    }
    const isEmpty = !(total.pictures + total.videos + total.others);
    if (isNew && isEmpty && this.pending === 1) this.setPath("", total.path);
    if (!files.length) throw new Error(t("There are no files in that. Drop a folder, a zip, or images and captions."));
    return total;
  }

  /** Nothing has arrived in a new folder. */
  async abandon({ path }) {
    await call(`unfinished?${new URLSearchParams({ path })}`, { method: "DELETE" }).catch(() => {});
    this.setPath("", path);
  }

  async add(title, found) {
    const tell = (text, isTrouble) => {
      this.show(text, isTrouble);
      if (isTrouble) warn(this.node.title, text);
    };
    if (!this.pending++) this.show(t("Listing the files…"), false);
    this.node.checkUpload();
    const begun = this.begun.then(() => this.begin(title));
    this.begun = begun.catch(() => {});
    const ready = Promise.all([begun, found]);
    this.queue = Promise.allSettled([ready, this.queue])
      .then(async () => tell(...summary(await this.send(...(await ready)))))
      .catch((error) => tell(error.message, true));
    await this.queue;
    this.pending--;
    this.node.checkUpload();
  }
}

api.addEventListener("anima_nodes.refused", () => app.canvas.graph.nodes.forEach((node) => node.checkUpload?.()));

export function addUpload(node) {
  const picker = el("input", { type: "file", multiple: true, hidden: true });
  const button = el("button", { onclick: () => picker.click() }, t("Choose files"));
  const edit = editorButton(node, t("Edit dataset"));
  const title = t("Take the files that are in the folder now for the whole dataset.");
  const accept = el("button", { title, hidden: true }, t("Use what arrived"));
  const zone = div("drop", div("status", hint()), div("actions", button, edit, accept), picker);

  /** Only the server knows of an upload that a reload has cut off. */
  node.checkUpload = async () => {
    const isSending = () => uploads.get(node.properties[PROPERTY])?.pending > 0;
    const folders = isSending() ? [] : await call(unfinishedRoute(node)).catch(() => []);
    const isCutOff = folders.length > 0 && !isSending();
    const trouble = t("The upload to input/{folder} is unfinished. Drop the same files again.", { folder: folders[0] });
    if (isCutOff) showStatus(zone, trouble, true);
    else if (!accept.hidden && !isSending()) showStatus(zone, ...lastStatus());
    accept.hidden = !isCutOff;
    edit.hidden = isCutOff;
  };
  after(pathWidget(node), "callback", node.checkUpload);

  function lastStatus() {
    const own = uploads.get(node.properties[PROPERTY]);
    return own ? [own.text, own.isTrouble] : [hint(), false];
  }

  accept.onclick = async () => {
    try {
      await call(unfinishedRoute(node), { method: "DELETE" });
      uploads.get(node.properties[PROPERTY])?.show(hint(), false);
    } catch (error) {
      warn(node.title, error.message);
    }
    node.checkUpload();
  };

  function take(title, found) {
    if (uploads.get(node.properties[PROPERTY])?.node !== node) {
      node.properties[PROPERTY] = Math.random().toString(36).slice(2);
      uploads.set(node.properties[PROPERTY], new Uploads());
      uploads.get(node.properties[PROPERTY]).attach(node, zone);
      recordChange();
    }
    uploads.get(node.properties[PROPERTY]).add(title, found);
  }

  /** A config or a returned run is meant for the canvas, wherever it lands. */
  async function takeDrop(files, title, found) {
    if (await isConfigDrop(files)) await takeConfigs(files);
    else if (!(await takeRunZips(files))) take(title, found);
  }

  after(node, "onConfigure", () => {
    const own = uploads.get(node.properties[PROPERTY]);
    const isCopy = own?.node.graph?.nodes.includes(own.node);
    if (own && !isCopy) own.attach(node, zone);
    else delete node.properties[PROPERTY];
    node.checkUpload();
  });
  picker.onchange = () => {
    take(chosenTitle(picker.files), chosenFiles(picker.files));
    picker.value = "";
  };
  node.onDragOver = (event) => event.dataTransfer?.types.includes("Files") ?? false;
  node.onDragDrop = (event) => {
    if (!node.onDragOver(event)) return false;
    takeDrop([...event.dataTransfer.files], droppedTitle(event.dataTransfer), droppedFiles(event.dataTransfer));
    return true;
  };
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

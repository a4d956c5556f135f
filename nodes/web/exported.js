/** The link to an exported run's zip, in the training panel and on Export Anima Run. */

import { addToNode, div, el, setText } from "./dom.js";
import * as format from "./format.js";
import { address } from "./server.js";

const HEIGHT = 56;

export class ExportLink {
  element = el("a", { className: "anima-export", title: "Save the exported run on this computer.", hidden: true });

  show(zip) {
    this.element.hidden = !zip;
    if (!zip) return;
    setText(this.element, `Download ${zip.file.filename} (${format.bytes(zip.bytes)})`);
    Object.assign(this.element, { href: address(zip.file), download: zip.file.filename });
  }
}

export function addExportLink(node) {
  node.exportLink = new ExportLink();
  const box = div("exported", node.exportLink.element, el("span", {}, "Press Run, and download the zip here."));
  box.classList.add("anima-box");
  addToNode(node, "exported", box, HEIGHT).options.getMaxHeight = () => HEIGHT;
}

/** The Export Anima Run node that is connected to a training node. */
export function exportNodeOf(trainer) {
  const slot = trainer.findInputSlot("export");
  return slot >= 0 && trainer.graph && trainer.isInputConnected(slot) ? trainer.getInputNode(slot) : null;
}

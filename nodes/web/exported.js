/** The link to the zip of an exported run or a published LoRA, in the training panel and on their nodes. */

import { addToNode, after, div, el, setText } from "./dom.js";
import * as format from "./format.js";
import { t } from "./language.js";
import { address } from "./server.js";

const HEIGHT = 56;

export class ExportLink {
  element = el("a", { className: "anima-export", hidden: true });

  show(zip) {
    this.element.hidden = !zip;
    if (!zip) return;
    setText(this.element, t("Download {name} ({size})", { name: zip.file.filename, size: format.bytes(zip.bytes) }));
    this.element.title = t("Made on {time}. Save it on this computer.", { time: format.moment(zip.file.t) });
    Object.assign(this.element, { href: address(zip.file), download: zip.file.filename });
  }
}

export function addExportLink(node) {
  node.exportLink = new ExportLink();
  const box = div("exported", node.exportLink.element, el("span", {}, t("Press Run, and download the zip here.")));
  box.classList.add("anima-box");
  addToNode(node, "exported", box, HEIGHT).options.getMaxHeight = () => HEIGHT;
  after(node, "onExecuted", (output) => output?.zip && node.exportLink.show(output.zip[0]));
}

/** The host keeps each node's output over an undo or a change of tabs, but makes the node anew. */
export function restoreLinks(graph, outputs) {
  for (const node of graph?.nodes ?? []) if (outputs[node.id]?.zip) node.exportLink?.show(outputs[node.id].zip[0]);
}

/** The Export Anima Run node that is connected to a training node. */
export function exportNodeOf(trainer) {
  const slot = trainer.findInputSlot("export");
  return slot >= 0 && trainer.graph && trainer.isInputConnected(slot) ? trainer.getInputNode(slot) : null;
}

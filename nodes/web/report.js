import { addToNode, after, el } from "./dom.js";

/** A read-only box at the foot of a node, for the text that it reports. */
export function addReport(node, height) {
  const box = el("textarea", {
    className: "anima-box anima-report",
    readOnly: true,
    placeholder: "The report appears here after a run.",
  });
  box.dataset.captureWheel = "true";
  addToNode(node, "report", box, height);
  after(node, "onExecuted", (output) => (box.value = (output?.text ?? []).join("\n")));
}

/** The host keeps each node's output over an undo or a change of tabs, but makes the node anew. */
export function restoreReports(graph, outputs) {
  for (const node of graph?.nodes ?? []) {
    const box = node.widgets?.find(({ type }) => type === "anima-report")?.element;
    if (box && outputs[node.id]?.text) box.value = outputs[node.id].text.join("\n");
  }
}

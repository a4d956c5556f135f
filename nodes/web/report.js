import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addToNode, after, div, el } from "./dom.js";
import { spoken, t } from "./language.js";

const textOf = (output) => (output?.anima_forms ?? output?.text ?? []).map(spoken).join("\n");

/** A read-only box at the foot of a node, for the text that it reports. A table leaves spare room to its sheet. */
export function addReport(node, height, isTable = false) {
  const box = el("textarea", {
    className: "anima-box anima-report",
    readOnly: true,
    placeholder: t("The report appears here after a run."),
  });
  box.dataset.captureWheel = "true";
  const { options } = addToNode(node, "report", box, height);
  if (isTable) {
    box.classList.add("anima-table");
    box.style.maxHeight = `${height}px`;
    options.getMaxHeight = () => height;
  }
  after(node, "onExecuted", (output) => (box.value = textOf(output)));
}

// A node that is cancelled or fails must not go on showing its earlier report.
for (const event of ["execution_interrupted", "execution_error"]) {
  api.addEventListener(event, ({ detail }) => {
    const node = app.graph.getNodeById(detail.node_id);
    const box = node?.comfyClass === detail.node_type && reportOf(node);
    if (!box) return;
    box.value = "";
    delete app.nodeOutputs[node.id]?.text;
  });
}

function reportOf(node) {
  return node.widgets?.find(({ type }) => type === "anima-report")?.element;
}

/** `navigator.clipboard` is missing where the page is not on HTTPS or localhost, as on a rented machine. */
export function addCopyButton(node) {
  const label = t("Copy the report");
  const button = el("button", { type: "button" }, label);
  button.onclick = () => {
    const box = reportOf(node);
    box.select();
    button.textContent = !box.value ? t("Press Run first") : document.execCommand("copy") ? t("Copied") : t("Press Ctrl+C");
    setTimeout(() => (button.textContent = label), 2000);
  };
  const row = div("copy", button);
  row.classList.add("anima-box");
  addToNode(node, "copy", row, 52).options.getMaxHeight = () => 52;
}

/** The host keeps each node's output over an undo or a change of tabs, but makes the node anew. */
export function restoreReports(graph, outputs) {
  for (const node of graph?.nodes ?? []) {
    const box = reportOf(node);
    if (box && outputs[node.id]?.text) box.value = textOf(outputs[node.id]);
  }
}

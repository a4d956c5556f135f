import { app } from "../../scripts/app.js";

const REPORTING_NODES = new Set([
  "AnimaDataset",
  "AnimaImageDataset",
  "AnimaCacheDataset",
  "AnimaPruneCache",
  "AnimaTrainLoRA",
  "AnimaSaveCheckpoint",
]);

/** A read-only box at the foot of a node, for the text that it reports. It is not saved with the workflow. */
function addReport(node) {
  const box = document.createElement("textarea");
  box.className = "comfy-multiline-input anima-report";
  box.readOnly = true;
  box.placeholder = "The report appears here after a run.";
  const widget = node.addDOMWidget("report", "anima-report", box, { serialize: false, getMinHeight: () => 64 });
  widget.serialize = false;

  const onExecuted = node.onExecuted;
  node.onExecuted = function (output, ...rest) {
    box.value = (output?.text ?? []).join("\n");
    return onExecuted?.call(this, output, ...rest);
  };
}

app.registerExtension({
  name: "AnimaNodes",
  settings: [
    {
      id: "AnimaNodes.DatasetFolders",
      category: ["Anima Nodes", "Datasets", "Dataset folders"],
      name: "Dataset folders",
      tooltip: "Full paths, separated by semicolons. Any workflow may read pictures and captions anywhere below them.",
      type: "text",
      defaultValue: "",
    },
  ],
  nodeCreated(node) {
    if (REPORTING_NODES.has(node.comfyClass)) addReport(node);
  },
});

import { app } from "../../scripts/app.js";

/** The least height of the report, for each node that has one. */
const REPORT_HEIGHTS = {
  AnimaDataset: 160,
  AnimaImageDataset: 160,
  AnimaCacheDataset: 64,
  AnimaPruneCache: 64,
  AnimaTrainLoRA: 64,
  AnimaFineTune: 64,
  AnimaSaveCheckpoint: 64,
  AnimaInspectLoRA: 200,
  AnimaApplyLoRA: 48,
  AnimaConvertLoRA: 64,
  AnimaRemapLoRA: 64,
  AnimaResizeLoRA: 64,
  AnimaMergeLoRA: 64,
  AnimaExtractLoRA: 64,
};

/** A read-only box at the foot of a node, for the text that it reports. It is not saved with the workflow. */
function addReport(node, height) {
  const box = document.createElement("textarea");
  box.className = "comfy-multiline-input anima-report";
  box.readOnly = true;
  box.placeholder = "The report appears here after a run.";
  const widget = node.addDOMWidget("report", "anima-report", box, { serialize: false, getMinHeight: () => height });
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
    if (node.comfyClass in REPORT_HEIGHTS) addReport(node, REPORT_HEIGHTS[node.comfyClass]);
  },
});

import { app } from "../../scripts/app.js";
import { el } from "./dom.js";
import { addPanel } from "./panel.js";
import { addReport } from "./report.js";
import { addUpload } from "./upload.js";

/** The least height of the report, for each node that has one. */
const REPORT_HEIGHTS = {
  AnimaDataset: 140,
  AnimaImageDataset: 140,
  AnimaCacheDataset: 64,
  AnimaPruneCache: 64,
  AnimaCompareCheckpoints: 90,
  AnimaSaveCheckpoint: 64,
  AnimaInspectLoRA: 200,
  AnimaApplyLoRA: 48,
  AnimaConvertLoRA: 64,
  AnimaRemapLoRA: 64,
  AnimaResizeLoRA: 64,
  AnimaMergeLoRA: 64,
  AnimaExtractLoRA: 64,
};

/** The folder in `output` that each training node saves to. */
const TRAINERS = { AnimaTrainLoRA: "loras", AnimaFineTune: "diffusion_models" };

document.head.append(el("link", { rel: "stylesheet", href: new URL("anima.css", import.meta.url).href }));

app.registerExtension({
  name: "AnimaNodes",
  settings: [
    {
      id: "AnimaNodes.DatasetFolders",
      category: ["Anima Nodes", "Datasets", "Dataset folders"],
      name: "Dataset folders",
      tooltip:
        "Full paths on the machine that runs ComfyUI, separated by semicolons. " +
        "Any workflow may read pictures and captions anywhere below them.",
      type: "text",
      attrs: { placeholder: "D:\\datasets; E:\\art" },
      defaultValue: "",
    },
  ],
  nodeCreated(node) {
    const kind = node.comfyClass;
    if (kind === "AnimaDataset") addUpload(node);
    if (kind in REPORT_HEIGHTS) addReport(node, REPORT_HEIGHTS[kind]);
    if (kind in TRAINERS) addPanel(node, TRAINERS[kind]);
  },
});

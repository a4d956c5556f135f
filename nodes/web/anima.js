import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { AUTO, arrangeWidgets } from "./auto.js";
import { after, el } from "./dom.js";
import { addReviewButton } from "./editor/opening.js";
import { addExportLink, restoreLinks } from "./exported.js";
import { spoken, t, translateTemplate } from "./language.js";
import { addPanel, TRAINERS } from "./panel.js";
import { addCopyButton, addReport, restoreReports } from "./report.js";
import { relistFiles, warn } from "./server.js";
import { tidyStatus } from "./status.js";
import { redrawOnSliders } from "./tuning.js";
import { addUpload } from "./upload.js";
import { showStart } from "./view.js";
import { labelChoices } from "./words.js";

/** The least height of the report, for each node that has one. */
const REPORT_HEIGHTS = {
  AnimaDataset: 140,
  AnimaImageDataset: 140,
  AnimaCaptionDataset: 110,
  AnimaPublishLoRA: 110,
  AnimaCacheDataset: 64,
  AnimaPruneCache: 64,
  AnimaCompareCheckpoints: 90,
  AnimaEvaluateCheckpoints: 300,
  AnimaSaveCheckpoint: 64,
  AnimaInspectLoRA: 200,
  AnimaApplyLoRA: 48,
  AnimaConvertLoRA: 64,
  AnimaRemapLoRA: 64,
  AnimaRemapLLLite: 64,
  AnimaResizeLoRA: 64,
  AnimaBlendLoRA: 64,
  AnimaProfileLoRA: 220,
  AnimaMergeLoRA: 64,
  AnimaExtractLoRA: 64,
  AnimaDoctor: 420,
};

const TABLES = ["AnimaEvaluateCheckpoints", "AnimaProfileLoRA"];
const FILE_MAKERS = /^Anima((Convert|Remap|Resize|Blend|Merge|Extract)LoRA|RemapLLLite|SaveCheckpoint)$/;

document.head.append(el("link", { rel: "stylesheet", href: new URL("anima.css", import.meta.url).href }));

api.addEventListener("anima_nodes.refused", ({ detail }) => warn(detail.title, spoken(detail.form)));

// The host's own box shows only an error's first lines. A training panel shows all of it.
api.addEventListener("execution_error", ({ detail }) => {
  if (!/anima_core\./.test(detail.exception_type) || detail.node_type in TRAINERS) return;
  warn(app.graph.getNodeById(detail.node_id)?.title ?? detail.node_type, detail.exception_message);
});

/** The host rounds a typed number to the digits of its step, which would turn a rate of 2.5e-6 into 3e-6. */
function keepDigits({ options }) {
  if (options?.round) options.precision = Math.max(options.precision ?? 0, Math.round(-Math.log10(options.round)));
}

/** Greys out the learning rate while it is measured, since the typed one is not read then. */
function followAutoRate(node) {
  const [rate, auto] = ["learning_rate", "auto_learning_rate"].map((name) => node.widgets.find((w) => w.name === name));
  if (!auto) return;
  const follow = () => (rate.disabled = rate.options.disabled = auto.value === true);
  after(auto, "callback", follow);
  after(node, "onConfigure", follow);
}

/** A saved workflow may hold a switch's value. That was off by default, so it is no request for the tags. */
function upgradeStripTags(node) {
  const widget = node.widgets.find(({ name }) => name === "strip_tags");
  if (typeof widget.value === "boolean") widget.value = widget.options.values[0];
}

app.registerExtension({
  name: "AnimaNodes",
  settings: [
    {
      id: "AnimaNodes.DatasetFolders",
      category: ["Anima Nodes", t("Datasets"), "Dataset folders"],
      name: t("Dataset folders"),
      tooltip: t(
        "Full paths on the machine that runs ComfyUI, separated by semicolons. Any workflow may read images and captions anywhere below them.",
      ),
      type: "text",
      attrs: { placeholder: "D:\\datasets; E:\\art" },
      defaultValue: "",
    },
    {
      id: "AnimaNodes.EditableFolders",
      category: ["Anima Nodes", t("Datasets"), "Editable dataset folders"],
      name: t("Editable dataset folders"),
      tooltip: t(
        "Full paths, separated by semicolons. Below them, the dataset editor may change captions and move images to a trash folder, and any workflow may read images and add missing captions.",
      ),
      type: "text",
      attrs: { placeholder: "D:\\datasets\\mine" },
      defaultValue: "",
    },
  ],
  afterConfigureGraph() {
    if (app.graph.extra?.anima_first_width) translateTemplate(app.graph);
    showStart();
  },
  onNodeOutputsUpdated(outputs) {
    if (Object.keys(outputs).length) restoreReports(app.graph, outputs);
    restoreLinks(app.graph, outputs);
  },
  nodeCreated(node) {
    if (!/^Anima(\/|$)/.test(node.constructor.nodeData?.category ?? "")) return;
    const kind = node.comfyClass;
    tidyStatus(node);
    labelChoices(node);
    if (kind === "AnimaDataset" || kind === AUTO) addUpload(node);
    if (kind === AUTO) arrangeWidgets(node);
    if (kind === "AnimaCaptionDataset") addReviewButton(node);
    if (kind === "AnimaExportRun" || kind === "AnimaPublishLoRA") addExportLink(node);
    if (kind === "AnimaPublishLoRA") after(node, "onConfigure", () => upgradeStripTags(node));
    if (kind in REPORT_HEIGHTS) addReport(node, REPORT_HEIGHTS[kind], TABLES.includes(kind));
    if (kind === "AnimaTuneLoRA") redrawOnSliders(node);
    if (FILE_MAKERS.test(kind) || kind in TRAINERS) after(node, "onExecuted", () => relistFiles());
    if (kind === "AnimaDoctor") addCopyButton(node);
    if (kind in TRAINERS) {
      node.widgets.forEach(keepDigits);
      followAutoRate(node);
      addPanel(node, TRAINERS[kind]);
    }
  },
});

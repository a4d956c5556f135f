/** What Make Anima LoRA has besides the training panel: its stages, its download, and the way to the separate nodes. */

import { app } from "../../scripts/app.js";
import { unusedName } from "./configs.js";
import { after, div, el, setText } from "./dom.js";
import { ExportLink } from "./exported.js";
import { t } from "./language.js";
import { call, warn } from "./server.js";

export const AUTO = "AnimaAutoLoRA";
const stages = () => ({ caption: t("Caption"), train: t("Train"), choose: t("Choose"), pack: t("Pack") });

export class AutoParts {
  constructor(node) {
    this.stages = div("stages", ...Object.values(stages()).map((label, n) => el("span", {}, `${n + 1}  ${label}`)));
    this.zip = new ExportLink();
    this.unpacked = el("span");
    const title = t("Open this run in a new tab, as the nodes that cache, train, evaluate and publish.");
    this.expand = el("button", { title }, t("Open as full workflow"));
    this.expand.onclick = () => this.open().catch((error) => warn(node.title, error.message));
    const more = el("button", { className: "anima-more", onclick: () => node.toggleAdvanced() }, t("More settings"));
    this.foot = div("foot", this.zip.element, this.unpacked, more, this.expand);
  }

  async open() {
    const { name, workflow } = await call(`run/nodes?${new URLSearchParams({ run: this.run.name })}`);
    await app.loadGraphData(workflow, true, true, unusedName(name));
  }

  /** A run that only the disk knows has no stage, and its files tell. */
  show(run) {
    this.run = run;
    const names = Object.keys(stages());
    const told = run.name && (run.state === "finished" ? "choose" : "train");
    const reached = run.published ? names.length : names.indexOf(run.stage || told);
    [...this.stages.children].forEach((stage, n) => {
      stage.dataset.place = n < reached ? "done" : n === reached ? "now" : "later";
    });
    this.zip.show(run.published);
    const isRefused = run.state === "finished" && run.scores && !run.scores.has_learned && !run.published;
    setText(this.unpacked, isRefused ? t("It is not packed. To pack it anyway, turn force on.") : "");
    this.expand.disabled = !run.name;
  }
}

/** Puts the drop zone first, and hides what most users never change, as the Vue renderer does by itself. */
export function arrangeWidgets(node) {
  for (const widget of node.widgets) widget.advanced = widget.options?.advanced;
  node.getLayoutWidgets = () => node.widgets.filter((widget) => node.isWidgetVisible(widget));
  const place = node.widgets.findIndex(({ name }) => name === "upload");
  node.widgets.unshift(...node.widgets.splice(place, 1));
  // The host saves values by their widgets' places, and would leave a hole for the drop zone.
  after(node, "onSerialize", (saved) => (saved.widgets_values = saved.widgets_values?.filter(() => true)));
}

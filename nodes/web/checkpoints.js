import { div, el } from "./dom.js";
import * as format from "./format.js";
import { t } from "./language.js";
import { address, relistFiles } from "./server.js";
import { showNode } from "./view.js";

/** For each kind of output, the stock loader and its widget. */
const LOADERS = {
  loras: ["LoraLoaderModelOnly", "lora_name"],
  diffusion_models: ["UNETLoader", "unet_name"],
  model_patches: ["ModelPatchLoader", "name"],
};
const GAP = 50;

/** Puts the loader to the right of the training node, in the first free place. */
async function addLoader(trainer, kind, name) {
  await relistFiles();
  const [type, widget] = LOADERS[kind];
  const loader = LiteGraph.createNode(type);
  loader.widgets.find((one) => one.name === widget).value = name;
  const [left, [width, height]] = [trainer.pos[0] + trainer.size[0] + GAP, loader.size];
  const inColumn = trainer.graph.nodes.filter(({ pos, size }) => pos[0] < left + width && pos[0] + size[0] > left);
  let top = trainer.pos[1] + trainer.size[1] - height;
  for (const { pos, size } of inColumn.sort((a, b) => a.pos[1] - b.pos[1])) {
    if (pos[1] - GAP < top + height && pos[1] + size[1] + GAP > top) top = pos[1] + size[1] + GAP;
  }
  loader.pos = [left, top];
  trainer.graph.add(loader);
  showNode(loader);
}

/** The checkpoints of a run that is not training, the latest first. */
export class Checkpoints {
  constructor(trainer, kind, onError) {
    Object.assign(this, { trainer, kind, onError });
    this.element = div("checkpoints");
    this.element.dataset.captureWheel = "true";
  }

  load(name) {
    addLoader(this.trainer, this.kind, name).catch(this.onError);
  }

  chip({ label, validation, file }, recommended) {
    const name = file.filename;
    let title = t("Add a loader with {name}.", { name });
    if (validation !== null) title += ` ${t("Its validation loss is {loss}.", { loss: format.loss(validation) })}`;
    const onclick = () => this.load(file.filename);
    const saving = { href: address(file), download: file.filename, title: t("Save {name} on this computer.", { name }) };
    const className = file.filename === recommended ? "anima-is-recommended" : "";
    return el(
      "span",
      { className },
      el("button", { title, onclick }, className ? `★ ${label}` : label),
      el("a", saving, "↓"),
    );
  }

  show({ checkpoints = [], scores }) {
    const recommended = scores?.has_learned && scores.recommended;
    const key = JSON.stringify([checkpoints, recommended]);
    if (key === this.key) return;
    this.key = key;
    this.element.hidden = !checkpoints.length;
    this.element.replaceChildren(t("Checkpoints"), ...checkpoints.map((one) => this.chip(one, recommended)).reverse());
  }
}

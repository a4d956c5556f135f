import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { AUTO, AutoParts } from "./auto.js";
import { Chart } from "./chart.js";
import { Checkpoints } from "./checkpoints.js";
import { continueFrom } from "./continuing.js";
import { addToNode, after, div, el, setText } from "./dom.js";
import { ExportLink, exportNodeOf } from "./exported.js";
import { showOnFollowers } from "./followers.js";
import * as format from "./format.js";
import { Gallery } from "./gallery.js";
import { queueInstead } from "./jobs.js";
import { t } from "./language.js";
import { resume } from "./resuming.js";
import { RunList } from "./runs.js";
import { Recommendation, ScoreChart } from "./scores.js";
import { address, call } from "./server.js";
import { Trial } from "./trying.js";
import { showFoot, showNode } from "./view.js";
import { stateName } from "./words.js";

/** The folder in `output` that each training node saves to. */
export const TRAINERS = {
  AnimaTrainLoRA: "loras",
  AnimaFineTune: "diffusion_models",
  AnimaTrainLLLite: "model_patches",
  [AUTO]: "loras",
};

const [WIDTH, HEIGHT, AUTO_HEIGHT] = [620, 380, 440];
const DOUBLE_CLICK_MS = 600;
const LIST_MS = 3000;

/** For each request: its button's label, the label until it is met, and its tooltip. */
const requests = () => ({
  save: [t("Save now"), t("Saving…"), t("Save a checkpoint of this step, and go on.")],
  preview: [t("Preview now"), t("Drawing…"), t("Draw the previews at this step, and go on. It needs Anima Preview Settings.")],
  finish: [t("Finish early"), t("Finishing…"), t("Make this step the result, and run the rest of the workflow with it.")],
  pause: [t("Pause"), t("Pausing…"), t("Save, and free the queue and the card. Resume goes on from here.")],
});
const IDLE = { state: "idle", step: 0, total: 0, asked: [], notes: [], prompts: [], previews: [] };

const panels = new Set();

/** An input's value, also from a primitive node. It is undefined if only running the workflow tells. */
function valueOf(node, input) {
  const slot = node.findInputSlot(input);
  const source = slot >= 0 && node.isInputConnected(slot) ? node.getInputNode(slot) : node;
  if (source === node) return node.widgets.find((widget) => widget.name === input)?.value;
  return source?.type?.startsWith("Primitive") ? source.widgets?.[0]?.value : undefined;
}

export const nameOf = (node) => valueOf(node, "name");

/** The node that shows the grid of this trainer's checkpoints, or else the sheet of their scores. */
function gridOf(node) {
  const next = (from) => (from.outputs ?? []).flatMap((_, slot) => from.getOutputNodes(slot) ?? []);
  const [compare, evaluate] = ["AnimaCompareCheckpoints", "AnimaEvaluateCheckpoints"].map((kind) =>
    next(node).filter((one) => one.comfyClass === kind),
  );
  return [...compare.flatMap((one) => one.getOutputNodes(0) ?? []), ...evaluate][0];
}

function stateOf(run) {
  if (run.is_worse) return t("made the model worse");
  if (run.state === "preparing" && run.stage) return t("working");
  return stateName(run.state);
}

function facts(run) {
  if (!run.step && !run.total) return [];
  const epoch = run.steps_per_epoch && Math.ceil(run.step / run.steps_per_epoch);
  return [
    format.progress(run),
    epoch && t("epoch {epoch}", { epoch: format.count(epoch) }),
    run.measured_rate
      ? t("automatic rate {rate}", { rate: run.measured_rate.toExponential(1) })
      : run.learning_rate && t("rate {rate}", { rate: run.learning_rate.toExponential(1) }),
    run.seconds_per_step && format.speed(run.seconds_per_step),
    run.seconds_left && t("{time} left", { time: format.duration(run.seconds_left) }),
  ].filter(Boolean);
}

class Panel {
  constructor(node, kind) {
    Object.assign(this, { node, kind });
    this.chart = new Chart();
    this.scores = new ScoreChart();
    this.gallery = new Gallery((step) => this.chart.mark(step));
    for (const name of ["state", "title", "doing", "facts", "done", "plan", "notes"]) this[name] = div(name);
    this.notes.tabIndex = 0;
    this.notes.dataset.captureWheel = "true";
    this.buttons = Object.fromEntries(
      Object.entries(requests()).map(([name, [, , title]]) => [
        name,
        el("button", { title, onclick: () => this.ask(name) }),
      ]),
    );
    this.resume = el("button", { title: t("Queue the run that is shown, with its own settings.") }, t("Resume"));
    this.resume.onclick = () => this.goOn();
    this.grid = el("button", { title: t("Go to the grid that compares the checkpoints.") }, t("Show grid"));
    this.grid.onclick = () => showNode(gridOf(node));
    this.download = el("a", { title: t("Save the result on this computer.") }, t("Download"));
    this.download.onclick = (event) => this.save(event);
    this.exported = new ExportLink();
    this.checkpoints = new Checkpoints(node, kind, (error) => this.complain(error));
    this.list = new RunList(
      kind,
      (name) => this.choose(name),
      () => this.showList(true),
    );
    this.trial = new Trial(
      () => this.showViews(),
      (error) => this.complain(error),
    );
    this.continuer = el("button", { title: t("Start from that file as a new run, in place of training anew.") });
    this.continuer.onclick = () => {
      const pause = () => ["training", "preparing"].includes(this.run.state) && this.ask("pause");
      continueFrom(node, this.run.continuable, pause).catch((error) => this.complain(error));
    };
    this.lister = el("button", { title: t("List the runs in the output folder.") }, t("Runs"));
    this.lister.onclick = () => this.showList(this.list.element.hidden);
    this.recommendation = new Recommendation((name) => this.checkpoints.load(name));
    this.switcher = el("button", { title: t("Switch between the checkpoints' scores and the loss.") });
    this.switcher.onclick = () => {
      this.prefersLoss = !this.prefersLoss;
      this.showCharts();
    };
    this.views = div("views", this.chart.element, this.gallery.element);
    const content = div(
      "content",
      div("buttons", ...Object.values(this.buttons), this.resume, this.grid, this.switcher, this.lister),
      div("head", this.state, this.title, this.doing, this.exported.element, this.download),
      div("bar", this.done),
      this.facts,
      this.views,
      this.list.element,
      this.trial.images,
      this.trial.form,
      this.continuer,
      this.recommendation.element,
      this.checkpoints.element,
      this.plan,
      this.notes,
    );
    if (node.comfyClass === AUTO) {
      this.auto = new AutoParts(node);
      content.prepend(this.auto.stages);
      content.append(this.recommendation.element, this.auto.foot);
    }
    this.element = div("panel", content);
    this.show(IDLE);
  }

  get query() {
    const name = nameOf(this.node);
    const place = { kind: this.kind, workflow: (app.rootGraph ?? app.graph).id, node: this.node.id };
    const chosen = this.chosen && this.chosen.under === name && this.chosen.query;
    const own = { trigger: "trigger_word", subject: "kind", each: "each" };
    const unnamed = this.auto && Object.fromEntries(Object.keys(own).map((key) => [key, valueOf(this.node, own[key])]));
    return String(new URLSearchParams({ ...place, ...(name !== undefined && { name }), ...unnamed, ...chosen }));
  }

  /** Only one request is under way at a time, and a change during it brings another. */
  async refresh() {
    this.isStale = true;
    if (this.isAsking) return;
    this.isAsking = true;
    try {
      while (this.isStale) {
        this.isStale = false;
        this.lastQuery = this.query;
        const run = await call(`run?${this.lastQuery}&drawn=${this.run.drawn ?? ""}`);
        this.show(run?.id ? run : { ...IDLE, ...run });
      }
    } catch (error) {
      this.complain(error);
    } finally {
      this.isAsking = false;
    }
  }

  async ask(request) {
    try {
      await call(`run/${this.run.id}/${request}`, { method: "POST" });
      await this.refresh();
    } catch (error) {
      this.complain(error);
    }
  }

  async showList(isShown) {
    try {
      if (isShown) this.list.show(await call(`runs?kind=${this.kind}`), this.run.name);
      this.list.element.hidden = !isShown;
      if (isShown) this.trial.reveal(false);
      this.showViews();
      this.lister.ariaExpanded = String(isShown);
    } catch (error) {
      this.complain(error);
    }
  }

  async updateList() {
    const runs = await call(`runs?kind=${this.kind}`).catch(() => null);
    if (runs) this.list.show(runs, this.run.name);
  }

  showViews() {
    this.views.hidden = !(this.list.element.hidden && this.trial.images.hidden);
  }

  /** It stays shown until the node's name changes, or the workflow is run. */
  choose(run, isResumed = false) {
    this.chosen = { query: { run, ...(isResumed && { resumed: true }) }, under: nameOf(this.node) };
    this.showList(false);
    this.refresh();
  }

  /** A run from the command line or an earlier release has no workflow of its own, and gets the open one. */
  async goOn() {
    if (this.resume.disabled) return;
    this.resume.disabled = true;
    try {
      const own = await call(`run/workflow?${new URLSearchParams({ kind: this.kind, run: this.run.name })}`);
      if (own) {
        const run = this.run.name;
        const isOpen = await resume(own, run, own.name === nameOf(this.node));
        if (isOpen) this.choose(run, true);
        else showRun(this.kind, own.name, run, true);
      } else {
        await this.queueOpenWorkflow();
      }
    } catch (error) {
      this.complain(error);
    } finally {
      setTimeout(() => (this.resume.disabled = false), DOUBLE_CLICK_MS);
    }
  }

  /** With Export Anima Run connected, it would export the run and not train it. */
  async queueOpenWorkflow() {
    if (!exportNodeOf(this.node)) return app.queuePrompt(0);
    const prompt = await app.graphToPrompt();
    delete prompt.output[this.node.id]?.inputs.export;
    return queueInstead(prompt);
  }

  /** The file may have gone since it was shown. The panel then says so. */
  async save(event) {
    event.preventDefault();
    await this.refresh();
    const { result } = this.run;
    if (result) el("a", { href: address(result), download: result.filename }).click();
  }

  disconnect() {
    if (!["training", "preparing"].includes(this.run.state)) return;
    const unknown = { seconds_per_step: null, seconds_left: null, doing: "", asked: [] };
    this.show({ ...this.run, ...unknown, state: "disconnected", notes: [t("ComfyUI does not answer.")] });
  }

  complain(error) {
    this.say([...this.run.notes, error.message]);
  }

  say(lines) {
    if (setText(this.notes, lines.join("\n"))) this.notes.scrollTop = this.notes.scrollHeight;
  }

  showCharts() {
    const { run } = this;
    const showsScores = Boolean(run.scores) && !this.prefersLoss;
    this.switcher.hidden = !run.scores;
    setText(this.switcher, showsScores ? t("Show loss") : t("Show scores"));
    const chart = showsScores ? this.scores : this.chart;
    if (this.views.firstChild !== chart.element) this.views.firstChild.replaceWith(chart.element);
    chart.show(run);
  }

  show(run) {
    if (run.export && !run.name && run.state === "finished") run = { ...run, state: "exported" };
    const hasBatchEnded = this.auto && run.state === "finished" && !run.name && run.id !== this.listed;
    this.run = run;
    if (hasBatchEnded && valueOf(this.node, "each")) {
      this.listed = run.id;
      this.showList(true);
    }
    this.trial.show(run);
    this.continuer.hidden = !run.continuable || this.node.findInputSlot("adapter") < 0;
    setText(this.continuer, t("Continue from {file} instead", { file: run.continuable }));
    const isTraining = run.state === "training";
    const canResume = run.state === "paused" || run.state === "stopped";
    this.element.dataset.state = run.state;
    this.element.dataset.worse = Boolean(run.is_worse);
    setText(this.state, stateOf(run));
    setText(this.title, run.name ?? "");
    setText(this.doing, run.doing ?? "");
    setText(this.facts, facts(run).join("  ·  ") || (run.state === "idle" ? t("Press Run to start.") : ""));
    this.done.style.width = `${run.total ? (100 * run.step) / run.total : run.state === "finished" ? 100 : 0}%`;
    setText(this.plan, run.plan ? t("Memory plan: {plan}", { plan: run.plan }) : "");
    this.plan.title = this.plan.textContent;
    this.auto?.show(run);
    this.download.hidden = !run.result || Boolean(this.auto);
    setText(this.download, run.scores?.has_learned ? t("Download the last step") : t("Download"));
    if (run.result) Object.assign(this.download, { href: address(run.result), download: run.result.filename });
    this.exported.show(exportNodeOf(this.node) && run.export);
    showOnFollowers(this.node, run);
    exportNodeOf(this.node)?.exportLink?.show(run.export);
    this.checkpoints.show(run);
    this.recommendation.show(run);
    this.say(run.notes.filter((note) => note !== run.scores?.reason)); // the recommendation has that
    this.showCharts();
    if (run.previews) this.gallery.show(run.previews);

    const allowed = { preview: isTraining && run.prompts.length > 0, pause: isTraining || run.state === "preparing" };
    const isEnding = run.asked.includes("finish") || run.asked.includes("pause");
    for (const [name, button] of Object.entries(this.buttons)) {
      const isAsked = run.asked.includes(name);
      setText(button, requests()[name][isAsked ? 1 : 0]);
      button.disabled = isAsked || isEnding || !(allowed[name] ?? isTraining);
      button.hidden = run.state === "finished" || run.state === "exported";
    }
    this.buttons.pause.hidden ||= canResume;
    this.grid.hidden = run.state !== "finished" || !gridOf(this.node);
    this.resume.hidden = !canResume;
  }
}

export function addPanel(node, kind) {
  const panel = new Panel(node, kind);
  addToNode(node, "panel", panel.element, panel.auto ? AUTO_HEIGHT : HEIGHT);
  node.setSize([WIDTH, node.computeSize()[1]]);
  // The host would show the last previews again below the panel, in either of its renderers.
  node.hideOutputImages = true;
  node.onDrawBackground = () => {};
  after(node, "onAdded", () => panels.add(panel));
  after(node, "onRemoved", () => panels.delete(panel));
}

/** Shows a run in the open workflow's training node for it. Returns false if there is none of its kind. */
export function showRun(kind, name, run, isResumed = false) {
  const fitting = [...panels].filter((panel) => panel.kind === kind && panel.node.graph === app.canvas.graph);
  const panel = fitting.find(({ node }) => nameOf(node) === name) ?? fitting[0];
  panel?.choose(run, isResumed);
  showFoot(panel?.node, HEIGHT);
  return Boolean(panel);
}

for (const event of ["anima_nodes.run", "reconnected"]) {
  api.addEventListener(event, () => panels.forEach((panel) => panel.refresh()));
}

api.addEventListener("reconnecting", () => panels.forEach((panel) => panel.disconnect()));
api.addEventListener("promptQueued", () => panels.forEach((panel) => (panel.chosen = undefined)));

setInterval(() => panels.forEach((panel) => panel.list.element.hidden || panel.updateList()), LIST_MS);

// A name can change in many ways, of which the host announces only some.
setInterval(() => panels.forEach((panel) => panel.query !== panel.lastQuery && panel.refresh()), 500);

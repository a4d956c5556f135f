import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { Chart } from "./chart.js";
import { addToNode, after, div, el, setText } from "./dom.js";
import * as format from "./format.js";
import { Gallery } from "./gallery.js";
import { address, call } from "./server.js";

const [WIDTH, HEIGHT] = [620, 380];

/** For each request: its button's label, the label until it is met, and its tooltip. */
const REQUESTS = {
  save: ["Save now", "Saving…", "Save a checkpoint of this step, and go on."],
  preview: ["Preview now", "Drawing…", "Draw the previews at this step, and go on. It needs Anima Preview Settings."],
  finish: ["Finish early", "Finishing…", "Make this step the result, and run the rest of the workflow with it."],
  pause: ["Pause", "Pausing…", "Save, and free the queue and the card. Resume or Run goes on from here."],
};
const IDLE = { state: "idle", step: 0, total: 0, asked: [], notes: [], prompts: [], previews: [] };

const panels = new Set();

/** The run's name, also from a primitive node. It is undefined if only running the workflow tells. */
function nameOf(node) {
  const slot = node.findInputSlot("name");
  const source = slot >= 0 && node.isInputConnected(slot) ? node.getInputNode(slot) : node;
  if (source === node) return node.widgets.find((widget) => widget.name === "name")?.value;
  return source?.type?.startsWith("Primitive") ? source.widgets?.[0]?.value : undefined;
}

function facts(run) {
  if (!run.step && !run.total) return [];
  const epoch = run.steps_per_epoch && Math.ceil(run.step / run.steps_per_epoch);
  return [
    `step ${format.count(run.step)}${run.total ? ` of ${format.count(run.total)}` : ""}`,
    epoch && `epoch ${format.count(epoch)}`,
    run.learning_rate && `rate ${run.learning_rate.toExponential(1)}`,
    run.seconds_per_step && format.speed(run.seconds_per_step),
    run.seconds_left && `${format.duration(run.seconds_left)} left`,
  ].filter(Boolean);
}

class Panel {
  constructor(node, kind) {
    Object.assign(this, { node, kind });
    this.chart = new Chart();
    this.gallery = new Gallery((step) => this.chart.mark(step));
    for (const name of ["state", "title", "doing", "facts", "done", "plan", "notes"]) this[name] = div(name);
    this.notes.tabIndex = 0;
    this.notes.dataset.captureWheel = "true";
    this.buttons = Object.fromEntries(
      Object.entries(REQUESTS).map(([name, [, , title]]) => [
        name,
        el("button", { title, onclick: () => this.ask(name) }),
      ]),
    );
    this.resume = el("button", { title: "Queue this workflow. The run goes on where it was." }, "Resume");
    this.resume.onclick = () => app.queuePrompt(0);
    this.download = el("a", { title: "Save the result on this computer." }, "Download");
    const content = div(
      "content",
      div("head", this.state, this.title, this.doing, this.download),
      div("bar", this.done),
      this.facts,
      div("views", this.chart.element, this.gallery.element),
      this.plan,
      this.notes,
      div("buttons", ...Object.values(this.buttons), this.resume),
    );
    this.element = div("panel", content);
    this.show(IDLE);
  }

  get query() {
    const name = nameOf(this.node);
    const place = { kind: this.kind, workflow: (app.rootGraph ?? app.graph).id, node: this.node.id };
    return String(new URLSearchParams(name === undefined ? place : { ...place, name }));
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
        this.show((await call(`run?${this.lastQuery}&drawn=${this.run.drawn ?? ""}`)) ?? IDLE);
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

  complain(error) {
    this.say([...this.run.notes, error.message]);
  }

  say(lines) {
    if (setText(this.notes, lines.join("\n"))) this.notes.scrollTop = this.notes.scrollHeight;
  }

  show(run) {
    this.run = run;
    const isTraining = run.state === "training";
    const canResume = run.state === "paused" || run.state === "stopped";
    this.element.dataset.state = run.state;
    setText(this.state, run.state === "idle" ? "not started" : run.state);
    setText(this.title, run.name ?? "");
    setText(this.doing, run.doing ?? "");
    setText(this.facts, facts(run).join("  ·  ") || (run.state === "idle" ? "Press Run to start." : ""));
    this.done.style.width = `${run.total ? (100 * run.step) / run.total : run.state === "finished" ? 100 : 0}%`;
    setText(this.plan, run.plan ? `Memory plan: ${run.plan}` : "");
    this.plan.title = this.plan.textContent;
    this.download.hidden = !run.result;
    if (run.result) Object.assign(this.download, { href: address(run.result), download: run.result.filename });
    this.say(run.notes);
    this.chart.show(run);
    if (run.previews) this.gallery.show(run.previews, run.prompts);

    const allowed = { preview: isTraining && run.prompts.length > 0, pause: isTraining || run.state === "preparing" };
    const isEnding = run.asked.includes("finish") || run.asked.includes("pause");
    for (const [name, button] of Object.entries(this.buttons)) {
      const isAsked = run.asked.includes(name);
      setText(button, REQUESTS[name][isAsked ? 1 : 0]);
      button.disabled = isAsked || isEnding || !(allowed[name] ?? isTraining);
    }
    this.buttons.pause.hidden = canResume;
    this.resume.hidden = !canResume;
  }
}

export function addPanel(node, kind) {
  const panel = new Panel(node, kind);
  addToNode(node, "panel", panel.element, HEIGHT);
  node.setSize([WIDTH, node.computeSize()[1]]);
  // The host would show the last previews again below the panel, in either of its renderers.
  node.hideOutputImages = true;
  node.onDrawBackground = () => {};
  after(node, "onAdded", () => panels.add(panel));
  after(node, "onRemoved", () => panels.delete(panel));
}

for (const event of ["anima_nodes.run", "reconnected"]) {
  api.addEventListener(event, () => panels.forEach((panel) => panel.refresh()));
}

// A name can change in many ways, of which the host announces only some.
setInterval(() => panels.forEach((panel) => panel.query !== panel.lastQuery && panel.refresh()), 500);

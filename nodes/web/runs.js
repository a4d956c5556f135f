import { div, el } from "./dom.js";
import * as format from "./format.js";

const COLUMNS = {
  Run: (run) => run.name,
  State: (run) => (run.is_worse ? "made it worse" : run.state),
  Step: (run) => format.progress(run),
  Loss: (run) => (run.loss === null ? "" : format.loss(run.loss)),
  "Best validation": (run) => (run.validation === null ? "" : format.loss(run.validation)),
};

/** The runs in the node's output folder, the latest first. */
export class RunList {
  constructor(onChoose) {
    this.onChoose = onChoose;
    this.element = div("runs");
    this.element.dataset.captureWheel = "true";
    this.element.hidden = true;
  }

  row(run, shownName) {
    const [name, ...rest] = Object.values(COLUMNS).map((text) => text(run));
    const cells = [el("button", { title: name }, name), ...rest].map((cell) => el("td", {}, cell));
    return el("tr", { ariaCurrent: String(name === shownName), onclick: () => this.onChoose(name) }, ...cells);
  }

  show(runs, shownName) {
    const head = el("tr", {}, ...Object.keys(COLUMNS).map((title) => el("th", {}, title)));
    const table = el("table", {}, head, ...runs.map((run) => this.row(run, shownName)));
    this.element.replaceChildren(runs.length ? table : "No run has been started yet.");
  }
}

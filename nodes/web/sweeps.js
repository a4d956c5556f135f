/** The table and the grid of a sweep or a comparison, in its node. */

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addToNode, after, div, el } from "./dom.js";
import * as format from "./format.js";
import { nameOf, showRun, TRAINERS } from "./panel.js";
import { address, call } from "./server.js";

const [WIDTH, HEIGHT, TEXT_HEIGHT] = [720, 460, 110];

document.head.append(el("link", { rel: "stylesheet", href: new URL("sweeps.css", import.meta.url).href }));

class Results {
  /** `onRow` is given a row that was clicked. */
  constructor(node, onRow) {
    this.onRow = onRow;
    this.content = div("results-content");
    this.content.tabIndex = 0;
    this.content.dataset.captureWheel = "true";
    this.element = div("results", this.content);
    this.element.classList.add("anima-box");
    addToNode(node, "results", this.element, HEIGHT);
    for (const { element, options } of node.widgets.filter((widget) => widget.element?.tagName === "TEXTAREA")) {
      if (element) Object.assign(options, { getMinHeight: () => 70, getMaxHeight: () => TEXT_HEIGHT });
    }
    node.setSize([WIDTH, node.computeSize()[1] + TEXT_HEIGHT / 2]);
  }

  table({ headings, rows }) {
    const line = (tag, cells) => cells.map((text) => el(tag, {}, text));
    const body = rows.map((row) => {
      const shown = el("tr", { title: row.run }, ...line("td", row.cells));
      shown.dataset.status = row.status;
      if (this.onRow && row.status !== "waiting") shown.onclick = () => this.onRow(row);
      return shown;
    });
    const table = el("table", {}, el("tr", {}, ...line("th", headings)), ...body);
    table.classList.toggle("anima-clickable", Boolean(this.onRow));
    return div("results-table", table);
  }

  grid(file) {
    const src = address(file);
    if (file.filename.endsWith(".mp4")) return el("video", { src, controls: true, loop: true, muted: true });
    const link = { href: src, target: "_blank", rel: "noopener", title: "Open the grid at its full size." };
    return el("a", link, el("img", { src, alt: "Each run's images, on the same prompts and seeds" }));
  }

  /** A view that has not changed is left alone, so that it keeps its scroll position and its selection. */
  show(view, hint) {
    if (this.shown === (this.shown = JSON.stringify([view, hint]))) return;
    if (!view) return this.content.replaceChildren(div("results-notes", hint));
    const [first = "", ...others] = view.remarks;
    const saved = (label, file) => (file ? [el("a", { href: address(file), download: file.filename }, label)] : []);
    this.content.replaceChildren(
      ...(view.saved_at ? [div("results-notes", `As of ${format.moment(view.saved_at * 1000)}`)] : []),
      this.table(view),
      div("results-verdict", el("span", {}, first), ...saved("Table", view.text), ...saved("Grid", view.grid)),
      ...(view.grid ? [this.grid(view.grid)] : []),
      ...others.map((text) => div("results-notes", text)),
    );
  }
}

const sweeps = new Set();

/** Follows the sweep of the training node that it is connected to. */
class Sweep {
  constructor(node) {
    this.node = node;
    // With no run chosen, the panel follows whichever is training.
    const follow = ({ run, status }) => showRun(this.wanted.kind, this.wanted.name, status === "training" ? "" : run);
    this.results = new Results(node, follow);
    after(node, "onAdded", () => sweeps.add(this));
    after(node, "onRemoved", () => sweeps.delete(this));
  }

  get wanted() {
    const trainer = this.node.getOutputNodes(0)?.find((one) => one.comfyClass in TRAINERS);
    return trainer && { kind: TRAINERS[trainer.comfyClass], name: nameOf(trainer) ?? this.ranAs ?? "" };
  }

  async refresh() {
    const { wanted } = this;
    const turn = (this.turn = Symbol());
    this.lastWanted = JSON.stringify(wanted) ?? "";
    if (!wanted) return this.results.show(null, "Connect sweep to the input sweep of a training node.");
    const view = await call(`sweep?${new URLSearchParams(wanted)}`).catch(() => undefined);
    if (turn === this.turn && view !== undefined) this.results.show(view, "Press Run. The table and the grid appear here.");
  }
}

for (const event of ["anima_nodes.run", "reconnected"]) {
  api.addEventListener(event, () => sweeps.forEach((sweep) => sweep.refresh()));
}

// A name that another node makes is known only once the training node has run.
api.addEventListener("executed", ({ detail }) => {
  const [name] = detail.output?.anima_sweep ?? [];
  for (const sweep of name ? sweeps : []) {
    if (sweep.node.getOutputNodes(0)?.some(({ id }) => String(id) === String(detail.node).split(":").at(-1))) {
      sweep.ranAs = name;
    }
  }
});

setInterval(() => sweeps.forEach((one) => (JSON.stringify(one.wanted) ?? "") !== one.lastWanted && one.refresh()), 500);

/** A list of the finished runs, which adds the chosen one as a line. Their names are too long to type. */
function runPicker(node) {
  const first = el("option", { value: "" }, "Add a finished run…");
  const list = el("select", { ariaLabel: "Add a finished run" }, first);
  const fill = async () => {
    const asked = Object.values(TRAINERS).map((kind) => call(`runs?kind=${kind}`).catch(() => []));
    const names = (await Promise.all(asked)).flat().flatMap((run) => (run.state === "finished" ? [run.name] : []));
    if (list.dataset.names === (list.dataset.names = JSON.stringify(names))) return;
    list.replaceChildren(first, ...names.map((name) => el("option", { value: name }, name)));
  };
  list.onpointerenter = list.onfocus = fill;
  list.onchange = () => {
    const widget = node.widgets.find(({ name }) => name === "runs");
    widget.value = [...new Set([...widget.value.split("\n").filter((line) => line.trim()), list.value])].join("\n");
    list.value = "";
  };
  after(node, "onAdded", fill);
  const row = div("picker", list);
  row.classList.add("anima-box");
  addToNode(node, "picker", row, 48).options.getMaxHeight = () => 48;
}

const showOutput = (node, output) =>
  node.animaResults?.show(output?.anima_table?.[0], "Name two runs or more, and press Run. Prompts may stay empty.");

/** The host forgets a node's output in a new tab, and after a restart. */
async function showSaved(node) {
  const runs = node.widgets.find(({ name }) => name === "runs").value;
  const view = await call(`comparison?${new URLSearchParams({ runs })}`).catch(() => null);
  if (view && !app.nodeOutputs[node.id]) showOutput(node, { anima_table: [view] });
}

app.registerExtension({
  name: "AnimaNodes.Sweeps",
  nodeCreated(node) {
    if (node.comfyClass === "AnimaSweepSettings") new Sweep(node);
    if (node.comfyClass !== "AnimaCompareRuns") return;
    runPicker(node);
    node.animaResults = new Results(node);
    showOutput(node);
    after(node, "onExecuted", (output) => showOutput(node, output));
    after(node, "onConfigure", () => showSaved(node));
  },
  // The host keeps each node's output over an undo or a change of tabs, but makes the node anew.
  onNodeOutputsUpdated(outputs) {
    for (const node of app.graph?.nodes ?? []) if (outputs[node.id]) showOutput(node, outputs[node.id]);
  },
});

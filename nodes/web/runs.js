import { div, el, setText } from "./dom.js";
import * as format from "./format.js";
import { address, call } from "./server.js";

const LINKS = { recommended: "LoRA", sheet: "sheet", zip: "zip" };

function links(run) {
  const own = Object.keys(LINKS).filter((key) => run[key]);
  return own.map((key) => {
    const opening = key === "sheet" ? { target: "_blank", rel: "noopener" } : { download: run[key].filename };
    return el("a", { href: address(run[key]), onclick: (event) => event.stopPropagation(), ...opening }, LINKS[key]);
  });
}

function thumbnail({ thumbnail: file }) {
  return file?.filename.endsWith(".png") ? [el("img", { alt: "", src: address(file, { preview: "webp;60" }) })] : [];
}

const COLUMNS = {
  "": thumbnail,
  Run: (run) => [el("button", { title: run.name }, run.name)],
  State: (run) => [run.is_worse ? "made it worse" : run.state],
  Verdict: (run) => [el("div", { className: "anima-verdict", title: run.verdict }, run.verdict)],
  Score: (run) => [run.score?.toFixed(2) ?? ""],
  Size: (run) => [run.size ? format.bytes(run.size) : ""],
  Files: links,
};

/** The runs in the node's output folder, the latest first. */
export class RunList {
  #table = el("div");
  #said = el("span", { role: "status" });
  #tidy = el("button", { title: "See what finished runs' states and unchosen checkpoints take." }, "Tidy");
  #confirm = el("button", { hidden: true }, "Delete them");

  constructor(kind, onChoose, onTidied) {
    this.onChoose = onChoose;
    this.element = div("runs", this.#table, div("tidy", this.#tidy, this.#said, this.#confirm));
    this.element.dataset.captureWheel = "true";
    this.element.hidden = true;
    const ask = async (method) => {
      this.#confirm.hidden = true;
      const { text, files } = await call(`tidy?kind=${kind}`, { method }).catch(({ message }) => ({ text: message }));
      setText(this.#said, text);
      this.#confirm.hidden = method === "DELETE" || !files;
    };
    this.#tidy.onclick = () => ask("GET");
    this.#confirm.onclick = () => ask("DELETE").then(onTidied);
  }

  row(run, shownName) {
    const cells = Object.values(COLUMNS).map((content) => el("td", {}, ...content(run)));
    const onclick = () => run.size && this.onChoose(run.name);
    return el("tr", { ariaCurrent: String(run.name === shownName), onclick }, ...cells);
  }

  show(runs, shownName) {
    const key = JSON.stringify([runs, shownName]);
    if (key === this.key) return;
    this.key = key;
    const head = el("tr", {}, ...Object.keys(COLUMNS).map((title) => el("th", {}, title)));
    const table = el("table", {}, head, ...runs.map((run) => this.row(run, shownName)));
    this.#table.replaceChildren(runs.length ? table : "No run has been started yet.");
  }
}

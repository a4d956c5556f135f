import { div, el, setText } from "./dom.js";
import * as format from "./format.js";
import { t } from "./language.js";
import { address, call } from "./server.js";
import { stateName } from "./words.js";

function links(run) {
  const labels = { recommended: "LoRA", sheet: t("sheet"), zip: "zip" };
  const own = Object.keys(labels).filter((key) => run[key]);
  return own.map((key) => {
    const opening = key === "sheet" ? { target: "_blank", rel: "noopener" } : { download: run[key].filename };
    return el("a", { href: address(run[key]), onclick: (event) => event.stopPropagation(), ...opening }, labels[key]);
  });
}

function thumbnail({ thumbnail: file }) {
  return file?.filename.endsWith(".png") ? [el("img", { alt: "", src: address(file, { preview: "webp;60" }) })] : [];
}

/** Each column's heading, and what fills its cell. */
const columns = () => [
  ["", thumbnail],
  [t("Run"), (run) => [el("button", { title: run.name }, run.name)]],
  [t("State"), (run) => [run.is_worse ? t("made it worse") : stateName(run.state)]],
  [t("Verdict"), (run) => [el("div", { className: "anima-verdict", title: run.verdict }, run.verdict)]],
  [t("Score"), (run) => [run.score?.toFixed(2) ?? ""]],
  [t("Size"), (run) => [run.size ? format.bytes(run.size) : ""]],
  [t("Files"), links],
];

/** The runs in the node's output folder, the latest first. */
export class RunList {
  #table = el("div");
  #said = el("span", { role: "status" });
  #tidy = el("button", { title: t("See what finished runs' states and unchosen checkpoints take.") }, t("Tidy"));
  #confirm = el("button", { hidden: true }, t("Delete them"));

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
    const cells = columns().map(([, content]) => el("td", {}, ...content(run)));
    const onclick = () => run.size && this.onChoose(run.name);
    return el("tr", { ariaCurrent: String(run.name === shownName), onclick }, ...cells);
  }

  show(runs, shownName) {
    const key = JSON.stringify([runs, shownName]);
    if (key === this.key) return;
    this.key = key;
    const head = el("tr", {}, ...columns().map(([title]) => el("th", {}, title)));
    const table = el("table", {}, head, ...runs.map((run) => this.row(run, shownName)));
    this.#table.replaceChildren(runs.length ? table : t("No run has been started yet."));
  }
}

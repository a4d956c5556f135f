/** The list of what to fix. An entry's name shows its images, and its button fixes them. */

import { el, setText } from "../dom.js";
import { t } from "../language.js";
import { once } from "./changes.js";

export class FixList {
  /** The kind of the entry whose images the grid shows. */
  chosen = "";
  #fixes = [];
  #list = el("ol");
  #progress = el("span", { className: "dim" });
  subject = el("select", { ariaLabel: t("Subject") }, el("option", { value: "" }, t("Look for strangers to a…")));

  constructor({ onChoose, onFix, onSubject }) {
    Object.assign(this, { onChoose, onFix });
    const kinds = {
      character: t("It shows one character"),
      style: t("It shows one style"),
      concept: t("It shows one concept"),
    };
    this.subject.append(...Object.entries(kinds).map(([value, label]) => el("option", { value }, label)));
    this.subject.onchange = onSubject;
    const parts = [el("h2", {}, t("To fix")), this.#list, this.#progress, this.subject];
    this.element = el("section", { className: "banner fixes", ariaLabel: t("To fix") }, ...parts);
  }

  say(text) {
    setText(this.#progress, text);
  }

  /** The ids that the chosen entry shows, or null for all. */
  get ids() {
    const fix = this.#fixes.find(({ kind }) => kind === this.chosen);
    return fix ? new Set([...fix.ids, ...fix.kept]) : null;
  }

  show(fixes, isLocked) {
    if (!fixes.some(({ kind }) => kind === this.chosen)) this.chosen = "";
    this.#fixes = fixes;
    const entries = fixes.map((fix) => {
      const name = el("button", { className: "name" }, `${fix.title} (${fix.names.length || fix.ids.length})`);
      name.title = fix.names.join("\n") || t("Show these images");
      name.ariaPressed = `${fix.kind === this.chosen}`;
      name.onclick = () => fix.ids.length && this.onChoose(fix.kind === this.chosen ? "" : fix.kind);
      const action = el("button", { disabled: isLocked, onclick: once(() => this.onFix(fix)) }, fix.action);
      const entry = el("li", {}, name, action);
      entry.dataset.kind = fix.kind;
      return entry;
    });
    this.#list.replaceChildren(...(entries.length ? entries : [el("li", { className: "dim" }, t("Nothing was found."))]));
  }
}

/** The list of tags with their counts. Choosing one filters the grid by it. */

import { el, isComposing } from "../dom.js";
import { t } from "../language.js";
import { tagGroupName } from "../words.js";
import { once } from "./changes.js";

const MOST_SHOWN = 300;
/** A part of a sentence, between its commas. */
const PROSE = /(\S+\s+){5}|\w\.( |$)/;

function countTags(rows) {
  const counts = new Map();
  for (const { tags } of rows) for (const tag of tags) counts.set(tag, (counts.get(tag) ?? 0) + 1);
  return [...counts].sort(([a, many], [b, more]) => more - many || (a < b ? -1 : 1));
}

export class TagList {
  /** Each tag of the filter, with whether images must have it, or lack it. */
  chosen = new Map();
  all = [];
  #counts = [];
  #search = el("input", {
    type: "search",
    placeholder: t("Find a tag"),
    ariaLabel: t("Find a tag"),
    oninput: () => this.#draw(),
  });
  #list = el("div", { className: "list" });
  /** Each tag's group, such as hair or clothes. */
  #groups = new Map();
  group = el("select", { ariaLabel: t("Group of tags") });
  #remove = el("button", { hidden: true, title: t("From the images that are shown") }, t("Remove these tags"));
  element = el("section", { className: "tags", ariaLabel: t("Tags") }, this.#search, this.group, this.#list, this.#remove);

  constructor(onChoose, onRemove) {
    this.group.onchange = () => onChoose("");
    this.#remove.onclick = once(() => onRemove(this.#listed()));
    this.#list.onclick = ({ target, shiftKey }) => {
      const tag = target.closest("button")?.value;
      if (tag === undefined) return;
      if (!this.chosen.delete(tag)) this.chosen.set(tag, !shiftKey);
      onChoose(tag);
    };
    this.element.onkeydown = (event) => {
      if (event.target === this.group || isComposing(event)) return;
      const stops = [this.#search, ...this.#list.querySelectorAll("button")];
      const next = stops[stops.indexOf(event.target) + { ArrowDown: 1, ArrowUp: -1 }[event.key]];
      if (next) event.preventDefault();
      next?.focus();
    };
  }

  /** A tag that has been renamed or removed everywhere filters no longer. */
  forgetAllBut(rows) {
    for (const tag of this.chosen.keys()) if (!rows.some(({ tags }) => tags.includes(tag))) this.chosen.delete(tag);
  }

  /** All of the dataset's tags, the commonest first, and their groups. */
  learn(rows) {
    this.all = countTags(rows).map(([tag]) => tag);
    this.#groups = new Map();
    for (const { tags, tag_groups } of rows) tags.forEach((tag, n) => this.#groups.set(tag, tag_groups[n]));
    const chosen = this.group.value;
    const groups = [...new Set(this.#groups.values())].filter(Boolean).sort();
    const options = groups.map((value) => el("option", { value }, tagGroupName(value)));
    this.group.replaceChildren(el("option", { value: "" }, t("All tags")), ...options);
    this.group.value = groups.includes(chosen) ? chosen : "";
  }

  matches({ tags, tag_groups }) {
    if (this.group.value && !tag_groups.includes(this.group.value)) return false;
    return [...this.chosen].every(([tag, isWanted]) => tags.includes(tag) === isWanted);
  }

  /** The counts are those of the images that the grid shows. */
  show(rows) {
    this.#counts = countTags(rows);
    this.#draw();
  }

  #listed() {
    const text = this.#search.value.trim().toLowerCase();
    const isListed = ([tag, count]) =>
      (!this.group.value || this.#groups.get(tag) === this.group.value) &&
      (text ? tag.toLowerCase().includes(text) : count > 1 || !PROSE.test(tag));
    return this.#counts.filter(isListed).map(([tag]) => tag);
  }

  #draw() {
    const counts = new Map(this.#counts);
    const found = this.#listed().filter((tag) => !this.chosen.has(tag));
    this.#remove.hidden = !this.group.value;
    const focused = this.#list.querySelector(":focus")?.value;
    const buttons = [...this.chosen.keys(), ...found.slice(0, MOST_SHOWN)].map((tag, index) => {
      const lacks = this.chosen.get(tag) === false;
      const parts = [
        el("span", {}, lacks ? t("not {tag}", { tag }) : tag),
        el("span", { className: "dim" }, lacks ? "" : (counts.get(tag) ?? 0)),
      ];
      const title = `${tag}\n${t("Show the images that have it. With Shift, those that lack it.")}`;
      return el(
        "button",
        { value: tag, title, ariaPressed: `${this.chosen.has(tag)}`, tabIndex: index ? -1 : 0 },
        ...parts,
      );
    });
    const count = found.length - MOST_SHOWN;
    const rest = count > 0 ? [el("p", { className: "dim" }, t("and {count} more", { count }))] : [];
    this.#list.replaceChildren(...buttons, ...rest);
    if (focused !== undefined) (buttons.find(({ value }) => value === focused) ?? this.#search).focus();
  }
}

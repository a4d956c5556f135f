/** The list of tags with their counts. Choosing one filters the grid by it. */

import { el } from "../dom.js";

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
  #counts = [];
  #search = el("input", {
    type: "search",
    placeholder: "Find a tag",
    ariaLabel: "Find a tag",
    oninput: () => this.#draw(),
  });
  #list = el("div", { className: "list" });
  element = el("section", { className: "tags", ariaLabel: "Tags" }, this.#search, this.#list);

  constructor(onChoose) {
    this.#list.onclick = ({ target, shiftKey }) => {
      const tag = target.closest("button")?.value;
      if (tag === undefined) return;
      if (!this.chosen.delete(tag)) this.chosen.set(tag, !shiftKey);
      onChoose(tag);
    };
    this.element.onkeydown = (event) => {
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

  matches({ tags }) {
    return [...this.chosen].every(([tag, isWanted]) => tags.includes(tag) === isWanted);
  }

  /** The counts are those of the images that the grid shows. */
  show(rows) {
    this.#counts = countTags(rows);
    this.#draw();
  }

  #draw() {
    const [text, counts] = [this.#search.value.trim().toLowerCase(), new Map(this.#counts)];
    const isListed = (tag) => (text ? tag.toLowerCase().includes(text) : counts.get(tag) > 1 || !PROSE.test(tag));
    const found = [...counts.keys()].filter((tag) => !this.chosen.has(tag) && isListed(tag));
    const focused = this.#list.querySelector(":focus")?.value;
    const buttons = [...this.chosen.keys(), ...found.slice(0, MOST_SHOWN)].map((tag, index) => {
      const lacks = this.chosen.get(tag) === false;
      const parts = [
        el("span", {}, lacks ? `not ${tag}` : tag),
        el("span", { className: "dim" }, lacks ? "" : (counts.get(tag) ?? 0)),
      ];
      const title = `${tag}\nShow the images that have it. With Shift, those that lack it.`;
      return el(
        "button",
        { value: tag, title, ariaPressed: `${this.chosen.has(tag)}`, tabIndex: index ? -1 : 0 },
        ...parts,
      );
    });
    const rest =
      found.length > MOST_SHOWN ? [el("p", { className: "dim" }, `and ${found.length - MOST_SHOWN} more`)] : [];
    this.#list.replaceChildren(...buttons, ...rest);
    if (focused !== undefined) (buttons.find(({ value }) => value === focused) ?? this.#search).focus();
  }
}

/** Completes the tag that is being typed, from the dataset's tags and then the tagger's. */

import { el, isComposing } from "../dom.js";
import { t } from "../language.js";

const MOST = 8;
const LEAST_LETTERS = 2;

/** The list lies above the box. Tab or a click takes a tag, and the arrows choose another. */
export function withCompletion(box, knownTags) {
  const list = el("div", { className: "completions", role: "listbox", ariaLabel: t("Completions"), hidden: true });
  const typed = () => box.value.slice(0, box.selectionStart).split(/[,，、\n]/).at(-1).trimStart();
  const chosen = () => list.querySelector("[aria-selected=true]");
  const choose = (option) => [...list.children].forEach((one) => (one.ariaSelected = `${one === option}`));

  function take(option) {
    box.setRangeText(option.textContent, box.selectionStart - typed().length, box.selectionStart, "end");
    box.dispatchEvent(new Event("input"));
    list.hidden = true;
  }

  box.addEventListener("input", (event) => {
    const text = typed().toLowerCase().replaceAll("_", " ");
    const isAtTheEnd = /^\s*([,\n]|$)/.test(box.value.slice(box.selectionStart));
    const found = new Set();
    for (const tag of text.length < LEAST_LETTERS || isComposing(event) || !isAtTheEnd ? [] : knownTags()) {
      if (tag !== typed() && ` ${tag.toLowerCase().replaceAll("_", " ")}`.includes(` ${text}`)) found.add(tag);
      if (found.size === MOST) break;
    }
    list.replaceChildren(...[...found].map((tag) => el("div", { role: "option" }, tag)));
    list.hidden = !found.size;
    choose(list.firstChild);
  });
  box.addEventListener("keydown", (event) => {
    if (list.hidden || isComposing(event)) return;
    if (event.key === "Tab") take(chosen());
    else if (event.key === "ArrowDown") choose(chosen().nextSibling ?? list.firstChild);
    else if (event.key === "ArrowUp") choose(chosen().previousSibling ?? list.lastChild);
    else return void (list.hidden = true);
    event.preventDefault();
  });
  box.addEventListener("blur", () => (list.hidden = true));
  list.onmousedown = (event) => {
    event.preventDefault();
    if (event.target !== list) take(event.target);
  };
  return el("div", { className: "completing" }, box, list);
}

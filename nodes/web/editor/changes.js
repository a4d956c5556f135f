/** The controls that change many captions at once: those of the selection, and the tags that nearly all images share. */

import { el, isComposing, setText } from "../dom.js";
import * as format from "../format.js";
import { t } from "../language.js";
import { withCompletion } from "./completion.js";

const typedTags = (text) =>
  text
    .split(",")
    .map((tag) => tag.trim())
    .filter(Boolean);

/** A click handler that takes a double click for one. */
export const once = (work) => (event) => void (event.detail > 1 || work());

export class SelectionTools {
  tag = el("input", { placeholder: t("Tag"), ariaLabel: t("Tag") });
  #newName = el("input", { placeholder: t("New name"), ariaLabel: t("New name") });
  #title = el("legend");
  #selectAll;

  /** `change` takes an action of the server, and its values, for the selected images. */
  constructor(change, selectAll, removeImages, knownTags) {
    const button = (label, work, title = "") => el("button", { type: "button", onclick: once(work), title }, label);
    const withTag = (work) => () => (this.tag.value.trim() ? work(this.tag.value.trim()) : this.tag.focus());
    const add = (first) => withTag((typed) => change("add_tags", { typed, first }));
    const remove = withTag((typed) => change("remove_tags", { tags: [...new Set([typed, ...typedTags(typed)])] }));
    const rename = withTag((old) => change("rename_tag", { old, new: this.#newName.value }));
    for (const [input, work] of [
      [this.tag, add(false)],
      [this.#newName, rename],
    ]) {
      input.onkeydown = (event) => void (event.key === "Enter" && !isComposing(event) && work());
    }
    this.#selectAll = button(t("Select all"), selectAll, "Ctrl+A");
    const lines = [
      [
        withCompletion(this.tag, knownTags),
        button(t("Add"), add(false), t("As the last tag")),
        button(t("Add first"), add(true)),
        button(t("Remove tag"), remove),
      ],
      [withCompletion(this.#newName, knownTags), button(t("Rename tag"), rename)],
      [
        this.#selectAll,
        button(t("Delete captions"), () => change("delete_captions"), t("Caption Anima Dataset then writes them anew.")),
        button(t("Remove images"), removeImages, t("Moves them to .trash in the dataset's folder. Key: Delete")),
      ],
    ];
    this.element = el("fieldset", {}, this.#title, ...lines.map((line) => el("div", { className: "line" }, ...line)));
  }

  show(count, isLocked) {
    setText(this.#title, t("{images} selected", { images: format.images(count) }));
    this.element.disabled = isLocked;
    for (const control of this.element.elements) control.disabled = !count && control !== this.#selectAll;
  }
}

export class SharedTags {
  #boxes = el("span");

  /** What the user has unticked stays so, also when the dataset is opened again. */
  constructor(dataset, removeEverywhere) {
    const key = `AnimaNodes.KeptTags.${dataset}`;
    this.kept = new Set(JSON.parse(localStorage.getItem(key)) ?? []);
    this.#boxes.onchange = ({ target }) => {
      this.kept[target.checked ? "delete" : "add"](target.value);
      localStorage.setItem(key, JSON.stringify([...this.kept]));
    };
    const checked = () => [...this.#boxes.querySelectorAll(":checked")].map(({ value }) => value);
    const advice = t("For a character, remove those that are its own features, so that the trigger word learns them.");
    this.button = el("button", { onclick: once(() => removeEverywhere(checked())) }, t("Remove from all captions"));
    const parts = [
      el("span", {}, t("Nearly all images have:")),
      this.#boxes,
      el("span", { className: "dim" }, advice),
      this.button,
    ];
    this.element = el("div", { className: "banner shared", hidden: true }, ...parts);
  }

  show(tags, isLocked) {
    this.element.hidden = !tags.length;
    this.button.disabled = isLocked;
    if (tags.join("\n") === this.shown) return;
    this.shown = tags.join("\n");
    const box = (value) => el("input", { type: "checkbox", checked: !this.kept.has(value), value });
    this.#boxes.replaceChildren(...tags.map((value) => el("label", {}, box(value), value)));
  }
}

/** Asks which images some dropped captions are for, when several came with their names. */

import { api } from "../../scripts/api.js";
import { el } from "./dom.js";
import * as format from "./format.js";
import { t } from "./language.js";

const NONE = "none";

function choiceButton(path, { key, title, images, caption, image }) {
  const parts = `${path}/${image}`.split("/");
  const query = new URLSearchParams({ type: "input", filename: parts.pop(), subfolder: parts.join("/") });
  const picture = el("img", { alt: "", src: api.apiURL(`/view?${query}`) });
  const count = format.images(images);
  const name = el("strong", {}, title ? `${title}: ${count}` : count);
  return el("button", { value: key }, picture, name, el("span", {}, t("{caption} goes with {image}", { caption, image })));
}

/** Resolves to the key of a choice, or to one that no choice has. */
export function chooseImages(path, choices) {
  const question = t("Which images are these captions for?");
  const form = el(
    "form",
    { method: "dialog" },
    el("h2", {}, question),
    el("p", {}, t("Several images in input/{path} came with their names.", { path })),
    el("div", {}, ...choices.map((choice) => choiceButton(path, choice))),
    el("button", { value: NONE, autofocus: true }, t("Leave them out")),
  );
  const dialog = el("dialog", { className: "anima-box anima-choice", ariaLabel: question }, form);
  dialog.onkeydown = (event) => event.stopPropagation(); // the host would take Escape
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue || NONE);
    };
  });
}

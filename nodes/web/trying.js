/** Trying a prompt during training. */

import { api } from "../../scripts/api.js";
import { div, el, isComposing, setText } from "./dom.js";
import * as format from "./format.js";
import { t } from "./language.js";
import { call } from "./server.js";

export class Trial {
  #prompt = el("input", { placeholder: t("Try a prompt with the present weights"), ariaLabel: t("Prompt to try") });
  #seed = el("input", { type: "number", min: 0, value: 0, ariaLabel: t("Seed"), title: t("Seed") });
  #draw = el("button", {}, t("Draw"));
  #back = el("button", { hidden: true }, t("Back"));
  form = div("trial", this.#prompt, this.#seed, this.#draw, this.#back);
  /** The base model's image, and the run's. */
  images = div("tried");

  constructor(onShow, onError) {
    this.onShow = onShow;
    const ask = () => {
      const body = JSON.stringify({ prompt: this.#prompt.value, seed: this.#seed.valueAsNumber || 0 });
      call(`run/${this.id}/try`, { method: "POST", headers: { "Content-Type": "application/json" }, body }).catch(onError);
    };
    this.#draw.onclick = ask;
    this.#prompt.onkeydown = (event) => void (event.key === "Enter" && !isComposing(event) && ask());
    this.#back.onclick = () => this.reveal(false);
    this.images.hidden = true;
  }

  reveal(isShown) {
    this.images.hidden = this.#back.hidden = !isShown;
    this.onShow();
  }

  show({ id, state, asked, tried }) {
    const isDrawing = asked.includes("try");
    this.id = id;
    this.form.hidden = state !== "training" && this.images.hidden;
    this.#draw.disabled = isDrawing || state !== "training";
    setText(this.#draw, isDrawing ? t("Drawing…") : t("Draw"));
    const key = tried?.images ? `${id} ${tried.number}` : "";
    if (key === (this.key ?? "")) return;
    this.key = key;
    const captions = key ? [t("base model"), format.step(tried.step)].slice(-tried.images) : [];
    const figures = captions.map((caption, n) => {
      const src = api.apiURL(`/anima_nodes/run/${id}/tried/${n}?v=${tried.number}`);
      const link = el("a", { href: src, target: "_blank", rel: "noopener" }, el("img", { src, alt: tried.prompt }));
      return el("figure", {}, link, el("figcaption", {}, caption));
    });
    this.images.replaceChildren(...figures);
    this.reveal(Boolean(key));
  }
}

/** The current image, with the crop that will train, and its caption to edit. */

import { el, isComposing, setText } from "../dom.js";
import { t } from "../language.js";
import { withCompletion } from "./completion.js";

const COUNT_MS = 200;
const percent = (share) => `${share * 100}%`;

function sizesOf(row) {
  const sizes = { size: row.size.join("×"), bucket: row.bucket.join("×") };
  return row.held_out ? t("{size}, held out at {bucket}", sizes) : t("{size}, trained at {bucket}", sizes);
}

export class Detail {
  row = null;
  /** The caption as it was when typing began, while there is unsaved typing. */
  #typing = null;
  /** Captions that are on their way to the server, or that it has refused, by their image's id. */
  unsaved = new Map();
  #image = el("img", { alt: "" });
  #frame = el("div", { className: "frame" });
  #name = el("h2");
  #facts = el("p", { className: "dim" });
  #warnings = el("ul", { className: "warnings" });
  #tokens = el("span", { className: "tokens" });
  #trained = el("p", { className: "dim trained" });
  box = el("textarea", { id: "caption", placeholder: t("No caption. Type one, or let Caption Anima Dataset write it.") });

  constructor(store, { attempt, knownTags, onCopies, onNext, onRetouch, onSaved }) {
    Object.assign(this, { store, attempt, onSaved });
    this.retouch = el("button", { onclick: () => onRetouch(this.row.id), title: t("Key: C") }, t("Crop, rotate or mask"));
    this.copies = el("button", { onclick: () => onCopies(this.row.group) }, t("Show its copies"));
    const label = el("div", { className: "line" }, el("label", { htmlFor: "caption" }, t("Caption")), this.#tokens);
    const picture = el("div", { className: "picture" }, this.#frame);
    const buttons = el("div", { className: "line" }, this.retouch, this.copies);
    const box = withCompletion(this.box, knownTags);
    const parts = [picture, this.#name, this.#facts, this.#warnings, buttons, label, box, this.#trained];
    this.element = el("section", { className: "detail", ariaLabel: t("The current image") }, ...parts);
    this.box.oninput = () => {
      this.#typing ??= this.row;
      clearTimeout(this.counting);
      this.counting = setTimeout(() => this.#count(), COUNT_MS);
    };
    this.box.onblur = () => this.save();
    this.box.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
      event.preventDefault();
      this.save();
      onNext();
    };
  }

  async #count() {
    const [{ id }, text] = [this.row, this.box.value];
    const counted = await this.store.ask("tokens_of", { id, caption: text }).catch(() => ({})); // saving says why
    if (counted.tokens && this.row?.id === id && this.box.value === text) this.#showTokens(counted);
  }

  #showTokens({ tokens, trained }) {
    setText(this.#tokens, tokens === 1 ? t("1 token") : t("{tokens} tokens", { tokens }));
    const told = t("Trained as: {text}", { text: trained || t("no text") });
    setText(this.#trained, trained === this.box.value.trim() ? "" : told);
  }

  /** A text that could not be saved stays in `unsaved`, and comes back into the box with its image. */
  save() {
    const [row, caption] = [this.#typing, this.box.value];
    this.#typing = null;
    return row ? this.#send(row, caption) : Promise.resolve();
  }

  /** Tries again what could not be saved. */
  async saveAll() {
    const failed = [...this.unsaved.values()].filter(({ hasFailed }) => hasFailed);
    await this.save();
    for (const entry of failed) {
      if (this.unsaved.get(entry.row.id) === entry) await this.#send(entry.row, entry.caption);
    }
  }

  #send(row, caption) {
    const followsOwn = this.unsaved.has(row.id) && !this.unsaved.get(row.id).hasFailed;
    const entry = { row, caption };
    this.unsaved.set(row.id, entry);
    return this.attempt(
      async () => {
        await this.store.edit("set_caption", [row.id], { caption }, () => !followsOwn && row.version);
        if (this.unsaved.get(row.id) === entry) this.unsaved.delete(row.id);
        if (this.row?.id === row.id && this.#typing) this.#typing = this.store.rows.get(row.id);
        this.show(this.store.rows.get(this.row?.id));
        if (!this.unsaved.size) this.onSaved(row);
      },
      () => (entry.hasFailed = true),
    );
  }

  #showPicture(row) {
    const address = row.digest ? this.store.imageAddress(row, true) : "";
    this.#frame.hidden = !address;
    if (!address) return;
    if (this.#image.getAttribute("src") !== address) {
      this.#image = el("img", { alt: "", src: address });
      this.#image.style.backgroundImage = `url(${JSON.stringify(this.store.imageAddress(row))})`;
    }
    this.#frame.style.setProperty("--aspect", row.size[0] / row.size[1]);
    const crops = row.crops.map(([left, top, width, height]) => {
      const crop = el("div", { className: "crop", title: t("The part that is trained") });
      Object.assign(crop.style, {
        left: percent(left),
        top: percent(top),
        width: percent(width),
        height: percent(height),
      });
      return crop;
    });
    this.#frame.replaceChildren(this.#image, ...crops);
  }

  show(row) {
    if (row?.id !== this.row?.id) {
      clearTimeout(this.counting);
      this.save();
    }
    this.row = row ?? null;
    this.element.hidden = !row;
    if (!row) return;
    this.#showPicture(row);
    setText(this.#name, row.name);
    const sizes = row.size && sizesOf(row);
    const crops = row.crops.length > 1 && t("{count} random crops", { count: row.crops.length });
    const loss = row.loss && t("loss ×{loss} in {run}", { loss: row.loss.toFixed(2), run: this.store.about.loss_run });
    setText(this.#facts, [sizes, crops, row.is_masked && t("masked"), loss].filter(Boolean).join(" · "));
    const fixed = row.read_only && t("The captions of {images} cannot be edited here.", { images: row.read_only });
    this.#warnings.replaceChildren(...[...row.warnings, fixed].filter(Boolean).map((text) => el("li", {}, text)));
    this.copies.hidden = !row.group;
    this.retouch.disabled = !row.digest || row.is_video || Boolean(this.store.about.locked);
    this.box.readOnly = Boolean(row.read_only || this.store.about.locked);
    if (this.#typing) return;
    const own = this.unsaved.get(row.id);
    if (own?.hasFailed) this.#typing = own.row;
    if (own?.hasFailed) this.unsaved.delete(row.id);
    if (this.box.value !== (own ?? row).caption) this.box.value = (own ?? row).caption;
    this.#showTokens(row);
  }
}

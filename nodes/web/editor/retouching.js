/** The dialog that crops, splits, rotates and masks one image. Boxes and the mask are kept unrotated. */

import { el, setText } from "../dom.js";
import { t } from "../language.js";

/** Each tool's label and hint. */
const toolTexts = () => ({
  crop: [t("Crop"), t("Drag a box around what to keep. Several boxes make several images. Click a box to delete it.")],
  box: [t("Mask box"), t("Drag a box over what must not be learned, such as a watermark.")],
  brush: [t("Mask brush"), t("Paint over what must not be learned.")],
  eraser: [t("Eraser"), t("Paint over the mask to train that part again.")],
});
const SIDE = 1024;
const LEAST_DRAG = 0.02;
const MASK_COLOUR = [255, 40, 80];

async function loaded(src) {
  const image = el("img", { src });
  await image.decode().catch(() => Promise.reject(new Error(t("The image could not be read. Press Reload."))));
  return image;
}

const clamped = (share) => Math.min(Math.max(share, 0), 1);
const boxOf = (a, b) => [Math.min(a.x, b.x), Math.min(a.y, b.y), Math.max(a.x, b.x), Math.max(a.y, b.y)];
const holds = ([left, top, right, bottom], { x, y }) => left <= x && x <= right && top <= y && y <= bottom;

class Sketch {
  tool = "crop";
  boxes = [];
  turns = 0;
  brush = 0.04;
  hasPainted = false;
  #drag = null;
  canvas = el("canvas");

  constructor(image, mask, onChange) {
    const scale = SIDE / Math.max(image.width, image.height);
    this.width = Math.round(image.width * scale);
    this.height = Math.round(image.height * scale);
    this.image = image;
    this.onChange = onChange;
    /** Opaque where the image is hidden from the loss. */
    this.hidden = el("canvas", { width: this.width, height: this.height }).getContext("2d");
    if (mask) this.#hideWhereBlack(mask);
    this.canvas.onpointerdown = (event) => {
      this.canvas.setPointerCapture(event.pointerId);
      this.#drag = { from: this.#place(event), to: this.#place(event) };
      this.#move(event);
    };
    this.canvas.onpointermove = (event) => this.#drag && this.#move(event);
    this.canvas.onpointerup = () => this.#drag && this.#end();
  }

  #hideWhereBlack(mask) {
    this.hidden.drawImage(mask, 0, 0, this.width, this.height);
    const pixels = this.hidden.getImageData(0, 0, this.width, this.height);
    for (let at = 0; at < pixels.data.length; at += 4) pixels.data.set([...MASK_COLOUR, 255 - pixels.data[at]], at);
    this.hidden.putImageData(pixels, 0, 0);
  }

  /** In shares of the unrotated image. */
  #place({ clientX, clientY }) {
    const { left, top, width, height } = this.canvas.getBoundingClientRect();
    let place = { x: clamped((clientX - left) / width), y: clamped((clientY - top) / height) };
    for (let turn = 0; turn < this.turns; turn++) place = { x: place.y, y: 1 - place.x };
    return place;
  }

  #inPixels([left, top, right, bottom]) {
    return [left * this.width, top * this.height, (right - left) * this.width, (bottom - top) * this.height];
  }

  #pen() {
    this.hasPainted = true;
    return Object.assign(this.hidden, {
      globalCompositeOperation: this.tool === "eraser" ? "destination-out" : "source-over",
      fillStyle: `rgb(${MASK_COLOUR})`,
      strokeStyle: `rgb(${MASK_COLOUR})`,
      lineWidth: this.brush * SIDE,
      lineCap: "round",
    });
  }

  #move(event) {
    const place = this.#place(event);
    if (this.tool === "brush" || this.tool === "eraser") {
      const pen = this.#pen();
      pen.beginPath();
      pen.moveTo(this.#drag.to.x * this.width, this.#drag.to.y * this.height);
      pen.lineTo(place.x * this.width + 0.01, place.y * this.height);
      pen.stroke();
      this.#drag.from = place;
    }
    this.#drag.to = place;
    this.draw();
  }

  #end() {
    const { from, to } = this.#drag;
    const box = boxOf(from, to);
    const isClick = Math.min(box[2] - box[0], box[3] - box[1]) < LEAST_DRAG;
    this.#drag = null;
    if (this.tool === "box") this.#pen().fillRect(...this.#inPixels(box));
    if (this.tool === "crop") this.boxes = isClick ? this.boxes.filter((one) => !holds(one, to)) : [...this.boxes, box];
    this.draw();
  }

  draw() {
    const { canvas, width, height } = this;
    canvas.width = this.turns % 2 ? height : width;
    canvas.height = this.turns % 2 ? width : height;
    canvas.style.setProperty("--aspect", canvas.width / canvas.height);
    const pen = canvas.getContext("2d");
    pen.translate(canvas.width / 2, canvas.height / 2);
    pen.rotate((this.turns * Math.PI) / 2);
    pen.translate(-width / 2, -height / 2);
    const paint = () => {
      pen.drawImage(this.image, 0, 0, width, height);
      pen.globalAlpha = 0.55;
      pen.drawImage(this.hidden.canvas, 0, 0);
      pen.globalAlpha = 1;
    };
    paint();
    Object.assign(pen, { fillStyle: "rgb(0 0 0 / 55%)", strokeStyle: "#6aa9ff", lineWidth: 4 });
    if (this.boxes.length) {
      pen.fillRect(0, 0, width, height);
      pen.save();
      for (const box of this.boxes) pen.rect(...this.#inPixels(box));
      pen.clip();
      paint();
      pen.restore();
    }
    const dragged = this.#drag ? [boxOf(this.#drag.from, this.#drag.to)] : [];
    for (const box of [...this.boxes, ...dragged]) pen.strokeRect(...this.#inPixels(box));
    this.onChange();
  }

  /** A PNG in base64, whose alpha is what is hidden. */
  get mask() {
    return this.hasPainted ? this.hidden.canvas.toDataURL().split(",")[1] : "";
  }
}

/** Resolves to "saved", "skipped" or "". `save` gets the server's values, and throws if it refuses them. */
export async function retouch(page, store, row, { tool = "crop", left = 0, save }) {
  const { mask, flagged } = await store.ask("retouchable", { id: row.id });
  const image = await loaded(store.imageAddress(row, true));
  const sketch = new Sketch(image, mask && (await loaded(`data:image/png;base64,${mask}`)), show);
  const hint = el("span", { className: "dim gap", role: "status" });
  const button = (label, onclick, title = "") => el("button", { type: "button", onclick, title }, label);
  const tools = Object.entries(toolTexts()).map(([value, [label]]) =>
    Object.assign(button(label, () => change({ tool: value })), { value }),
  );
  const brush = el("input", { type: "range", min: 0.01, max: 0.2, step: 0.01, ariaLabel: t("Brush size") });
  const dropsTags = el("input", { type: "checkbox", checked: true });
  const tags = el("label", {}, dropsTags, t("Remove the tags: {tags}", { tags: flagged.join(", ") }));
  const saveButton = button(t("Save"), () => attempt(t("Saving…"), saveAndClose));
  const rotate = button(t("Rotate"), () => change({ turns: (sketch.turns + 1) % 4 }), t("A quarter turn clockwise"));
  const suggest = button(t("Suggest a crop"), () => attempt(t("Looking for the subject…"), suggestCrop));
  const skip = left ? [button(t("Skip ({left} more)", { left }), () => dialog.close("skipped"))] : [];
  const dialog = el(
    "dialog",
    { className: "retouching", ariaLabel: t("Crop and mask {name}", { name: row.name }) },
    el("div", { className: "line" }, el("h2", { className: "gap" }, row.name), ...tools, brush, rotate, suggest),
    el("div", { className: "picture" }, sketch.canvas),
    el("div", { className: "line" }, hint, tags, button(t("Cancel"), () => dialog.close("")), ...skip, saveButton),
  );

  function show() {
    const count = sketch.boxes.length;
    for (const one of tools) one.ariaPressed = `${one.value === sketch.tool}`;
    brush.disabled = sketch.tool !== "brush" && sketch.tool !== "eraser";
    tags.hidden = !(count && flagged.length);
    saveButton.disabled = !(count || sketch.turns || sketch.hasPainted);
    setText(saveButton, count > 1 ? t("Save as {count} images", { count }) : t("Save"));
    setText(hint, toolTexts()[sketch.tool][1]);
    hint.classList.remove("trouble");
  }

  function change(values) {
    Object.assign(sketch, values).draw();
  }

  async function attempt(doing, work) {
    setText(hint, doing);
    saveButton.disabled = true;
    try {
      await work();
    } catch (error) {
      show();
      setText(hint, error.message);
      hint.classList.add("trouble");
    }
  }

  async function suggestCrop() {
    const { box } = await store.ask("suggest_crop", { id: row.id });
    change({ tool: "crop", boxes: [box] });
  }

  async function saveAndClose() {
    const { boxes, turns, mask } = sketch;
    await save({ boxes, turns, mask, without: boxes.length && dropsTags.checked ? flagged : [] });
    dialog.close("saved");
  }

  brush.value = sketch.brush;
  brush.oninput = () => (sketch.brush = Number(brush.value));
  page.body.append(dialog);
  dialog.showModal();
  change({ tool });
  await new Promise((resolve) => (dialog.onclose = resolve));
  dialog.remove();
  return dialog.returnValue;
}

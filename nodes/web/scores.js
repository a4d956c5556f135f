import { div, el, setText, svg } from "./dom.js";
import * as format from "./format.js";
import { t } from "./language.js";
import { MARGIN, Plot, scale } from "./plot.js";
import { address } from "./server.js";

/** Each curve, with its name and what it says. */
const curves = () => ({
  likeness: [t("likeness"), t("How much the images with the trigger word resemble the dataset. Higher is better.")],
  obedience: [t("obedience"), t("How well they follow the rest of the prompt. Higher is better.")],
  drift: [t("drift"), t("How far prompts without the trigger word have moved from the base model. Lower is better.")],
  copying: [t("copying"), t("How closely single training images are reproduced. Lower is better.")],
});

/** The base model's scores at step 0, and then each checkpoint's, also of those that were deleted. */
const historyOf = ({ base, checkpoints, pruned }) =>
  [{ ...base, step: 0 }, ...checkpoints, ...pruned].sort((a, b) => a.step - b.step);

/** The checkpoints' scores by step, with a line at the recommended one. */
export class ScoreChart extends Plot {
  constructor() {
    super(t("Scores by step"), ["step", ...Object.keys(curves())]);
    this.element.classList.add("anima-scores");
    this.triggers = div("triggers");
    this.plot.before(this.triggers);
  }

  draw() {
    const { scores, step = 0 } = this.run ?? {};
    const { clientWidth: width, clientHeight: height } = this.plot;
    const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
    if (!scores || right <= left || bottom <= top) return;
    const history = historyOf(scores);
    const last = Math.max(step, history.at(-1).step, 1);
    const values = history.flatMap((one) => Object.keys(curves()).map((name) => one[name]));
    const span = [Math.min(0, ...values), Math.max(1, ...values)];
    const [x, y] = [scale([0, last], left, right), scale(span, bottom, top)];
    const upright = (name, at) => svg("line", { class: name, x1: x(at), x2: x(at), y1: top, y2: bottom });
    const points = (valueOf) => history.map((one) => `${x(one.step).toFixed(1)},${y(valueOf(one)).toFixed(1)}`).join(" ");

    const parts = this.axes(span, y, last, x, right);
    if (scores.has_learned) parts.push(upright("anima-recommended-step", scores.recommended_step));
    const triggers = Object.keys(scores.base.likeness_by_trigger ?? {});
    for (const word of triggers) {
      const own = points((one) => one.likeness_by_trigger[word]);
      parts.push(svg("polyline", { class: "anima-trigger anima-likeness", points: own }));
    }
    for (const name of Object.keys(curves())) {
      parts.push(svg("polyline", { class: `anima-score anima-${name}`, points: points((one) => one[name]) }));
    }

    const isPointing = this.pointer != null;
    const wanted = isPointing ? ((this.pointer - left) / (right - left)) * last : scores.recommended_step;
    const shown = history.reduce((a, b) => (Math.abs(b.step - wanted) < Math.abs(a.step - wanted) ? b : a));
    if (isPointing) parts.push(upright("anima-pointer", shown.step));
    for (const [name, [label, meaning]] of Object.entries(curves())) {
      parts.push(svg("circle", { class: `anima-score anima-${name}`, cx: x(shown.step), cy: y(shown[name]), r: 2 }));
      setText(this.legend[name], `${label} ${shown[name].toFixed(2)}`);
      this.legend[name].title = [shown.words?.[name], meaning].filter(Boolean).join(". ");
    }
    const each = triggers.map((word) => `${word} ${shown.likeness_by_trigger[word].toFixed(2)}`);
    setText(this.triggers, each.length ? t("likeness of {triggers}", { triggers: each.join(", ") }) : "");
    setText(this.legend.step, shown.step ? format.step(shown.step) : t("base model"));
    this.image.replaceChildren(...parts);
  }
}

/** Which checkpoint the scores recommend and why, with its file and the sheet of its images. */
export class Recommendation {
  constructor(onLoad) {
    this.title = el("strong");
    this.load = el("button", { title: t("Add a loader with this checkpoint.") }, t("Add loader"));
    this.load.onclick = () => onLoad(this.file.filename);
    this.download = el("a", {}, t("Download"));
    const sheet = { target: "_blank", rel: "noopener", title: t("Open the images that were scored, beside the curves.") };
    this.sheet = el("a", sheet, t("Images"));
    this.reason = div("reason");
    this.reason.dataset.captureWheel = "true";
    this.element = div("recommendation", div("head", this.title, this.load, this.download, this.sheet), this.reason);
  }

  show({ scores, recommended, sheet, state }) {
    this.element.hidden = !scores;
    if (!scores) return;
    this.file = recommended;
    const strength = scores.recommended_strength === 1 ? "" : ` × ${scores.recommended_strength}`;
    const step = format.step(scores.recommended_step) + strength;
    const title = state === "finished" ? t("Recommended: {step}", { step }) : t("Best so far: {step}", { step });
    this.element.dataset.learned = scores.has_learned;
    setText(this.title, scores.has_learned ? title : t("No checkpoint to recommend"));
    setText(this.reason, (this.reason.title = `${scores.verdict}\n${scores.reason}\n${scores.limits}`));
    this.load.hidden = this.download.hidden = !(recommended && scores.has_learned);
    if (recommended) {
      const saving = { href: address(recommended), download: recommended.filename };
      Object.assign(this.download, saving, { title: t("Save {name} on this computer.", { name: recommended.filename }) });
    }
    this.sheet.hidden = !sheet;
    if (sheet) this.sheet.href = address(sheet);
  }
}

import { setText, svg } from "./dom.js";
import * as format from "./format.js";
import { t } from "./language.js";
import { label, MARGIN, Plot, scale, ticks } from "./plot.js";

function range(values) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const room = (high - low) * 0.08 || high * 0.05 || 1;
  return [Math.max(low - room, 0), high + room];
}

const nearest = (points, step) =>
  points.reduce((best, point) => (Math.abs(point[0] - step) < Math.abs(best[0] - step) ? point : best), points[0]);

function validationLabel([step, value], bestStep) {
  const loss = format.loss(value);
  return step === bestStep ? t("validation {loss}, best", { loss }) : t("validation {loss}", { loss });
}

/** The loss, and the validation loss on an axis of its own: it moves far less, and its turn is what matters. */
export class Chart extends Plot {
  constructor() {
    super(t("Loss by step"), ["step", "loss", "validation"]);
  }

  /** Draws a line at the step whose previews are shown. */
  mark(step) {
    this.marked = step;
    this.draw();
  }

  draw() {
    const { clientWidth: width, clientHeight: height } = this.plot;
    const { loss = [], validation = [], total = 0, step = 0, best_step: bestStep } = this.run ?? {};
    const [left, top, bottom] = [MARGIN.left, MARGIN.top, height - MARGIN.bottom];
    const right = width - (validation.length ? MARGIN.rightWithAxis : MARGIN.right);
    if (right <= left || bottom <= top) return;
    if (!loss.length) {
      for (const part of Object.values(this.legend)) setText(part, "");
      this.image.replaceChildren(label(t("The loss is drawn here."), width / 2, height / 2, "middle"));
      return;
    }

    // The axis ends a little ahead of the run, so that the start of a long one can be seen.
    const last = Math.max(Math.min(total, Math.max(step * 1.25, 20)), step);
    const x = scale([0, last], left, right);
    const raw = loss.map((point) => point[1]).sort((a, b) => a - b);
    const usual = [0.05, 0.95].map((share) => raw[Math.floor(share * raw.length)]);
    const losses = range([...usual, ...loss.map((point) => point[2])]);
    const y = scale(losses, bottom, top);
    const line = (name, points, place, column) => {
      const inside = (value) => Math.min(Math.max(place(value), top), bottom).toFixed(1);
      return svg("polyline", {
        class: name,
        points: points.map((p) => `${x(p[0]).toFixed(1)},${inside(p[column])}`).join(" "),
      });
    };
    const upright = (name, at) => svg("line", { class: name, x1: x(at), x2: x(at), y1: top, y2: bottom });
    const rows = (bottom - top) / 30;

    const parts = this.axes(losses, y, last, x, right);
    if (this.marked != null) parts.push(upright("anima-marked", this.marked));
    parts.push(line("anima-raw", loss, y, 1), line("anima-smoothed", loss, y, 2));
    if (validation.length) {
      const values = range(validation.map((point) => point[1]));
      const place = scale(values, bottom, top);
      parts.push(line("anima-validation", validation, place, 1));
      for (const value of ticks(...values, rows)) {
        parts.push(label(String(value), right + 5, place(value) + 3, "start", "anima-of-validation"));
      }
      for (const [at, value] of validation.filter(([at]) => validation.length <= 30 || at === bestStep)) {
        const [name, r] = at === bestStep ? ["anima-dot anima-best", 4] : ["anima-dot", 2];
        parts.push(svg("circle", { class: name, cx: x(at), cy: place(value), r }));
      }
    }

    const isPointing = this.pointer != null;
    const point = isPointing ? nearest(loss, ((this.pointer - left) / (right - left)) * last) : loss.at(-1);
    const checked = isPointing ? nearest(validation, point[0]) : validation.at(-1);
    if (isPointing) parts.push(upright("anima-pointer", point[0]));
    setText(this.legend.step, isPointing ? format.step(point[0]) : "");
    setText(this.legend.loss, t("loss {loss}", { loss: format.loss(point[2]) }));
    setText(this.legend.validation, checked ? validationLabel(checked, bestStep) : "");
    this.image.replaceChildren(...parts);
  }
}

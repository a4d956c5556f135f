import { div, el, setText, svg } from "./dom.js";
import * as format from "./format.js";

const MARGIN = { left: 38, right: 10, rightWithAxis: 44, top: 8, bottom: 18 };

/** Round values between `low` and `high`, about `wanted` of them. */
function ticks(low, high, wanted, leastStep = 0) {
  const rough = (high - low) / Math.max(wanted, 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].find((factor) => factor * power >= rough) * power, leastStep);
  const first = Math.ceil(low / step);
  const length = Math.floor(high / step) - first + 1;
  return Array.from({ length }, (_, index) => Number(((first + index) * step).toPrecision(10)));
}

function range(values) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const room = (high - low) * 0.08 || high * 0.05 || 1;
  return [Math.max(low - room, 0), high + room];
}

const scale =
  ([low, high], from, to) =>
  (value) =>
    from + ((value - low) / (high - low)) * (to - from);

const nearest = (points, step) =>
  points.reduce((best, point) => (Math.abs(point[0] - step) < Math.abs(best[0] - step) ? point : best), points[0]);

/** The loss, and the validation loss on an axis of its own: it moves far less, and its turn is what matters. */
export class Chart {
  constructor() {
    this.image = svg("svg", { role: "img", "aria-label": "Loss by step" });
    this.legend = ["step", "loss", "validation"].map((name) => el("span", { className: `anima-of-${name}` }));
    this.plot = div("plot", this.image);
    this.element = div("chart", div("legend", ...this.legend), this.plot);
    this.plot.onpointermove = (event) => this.pointAt(event);
    this.plot.onpointerleave = () => this.pointAt(null);
    new ResizeObserver(() => this.draw()).observe(this.plot);
  }

  show(run) {
    this.run = run;
    this.draw();
  }

  /** Draws a line at the step whose previews are shown. */
  mark(step) {
    this.marked = step;
    this.draw();
  }

  pointAt(event) {
    const box = this.plot.getBoundingClientRect(); // it is zoomed with the canvas
    this.pointer = event && ((event.clientX - box.left) / box.width) * this.plot.clientWidth;
    this.draw();
  }

  draw() {
    const { clientWidth: width, clientHeight: height } = this.plot;
    const { loss = [], validation = [], total = 0, step = 0, best_step: bestStep } = this.run ?? {};
    const [left, top, bottom] = [MARGIN.left, MARGIN.top, height - MARGIN.bottom];
    const right = width - (validation.length ? MARGIN.rightWithAxis : MARGIN.right);
    if (right <= left || bottom <= top) return;
    const label = (text, x, y, anchor, name = "") => svg("text", { x, y, "text-anchor": anchor, class: name }, text);
    if (!loss.length) {
      for (const part of this.legend) setText(part, "");
      this.image.replaceChildren(label("The loss is drawn here.", width / 2, height / 2, "middle"));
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

    const parts = ticks(...losses, rows).flatMap((value) => [
      svg("line", { class: "anima-rule", x1: left, x2: right, y1: y(value), y2: y(value) }),
      label(String(value), left - 4, y(value) + 3, "end"),
    ]);
    for (const value of ticks(0, last, (right - left) / 55, 1)) {
      parts.push(label(value >= 10_000 ? `${value / 1000}k` : String(value), x(value), height - 5, "middle"));
    }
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
    setText(this.legend[0], isPointing ? `step ${format.count(point[0])}` : "");
    setText(this.legend[1], `loss ${format.loss(point[2])}`);
    setText(
      this.legend[2],
      checked ? `validation ${format.loss(checked[1])}${checked[0] === bestStep ? ", best" : ""}` : "",
    );
    this.image.replaceChildren(...parts);
  }
}

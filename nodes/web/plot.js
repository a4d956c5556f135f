import { div, el, svg } from "./dom.js";

export const MARGIN = { left: 38, right: 10, rightWithAxis: 44, top: 8, bottom: 18 };

/** Round values between `low` and `high`, about `wanted` of them. */
export function ticks(low, high, wanted, leastStep = 0) {
  const rough = (high - low) / Math.max(wanted, 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].find((factor) => factor * power >= rough) * power, leastStep);
  const first = Math.ceil(low / step);
  const length = Math.floor(high / step) - first + 1;
  return Array.from({ length }, (_, index) => Number(((first + index) * step).toPrecision(10)));
}

export const scale =
  ([low, high], from, to) =>
  (value) =>
    from + ((value - low) / (high - low)) * (to - from);

export const label = (text, x, y, anchor, name = "") => svg("text", { x, y, "text-anchor": anchor, class: name }, text);

/** Values by step, under a legend. A subclass has `draw`, which is called for a new run, size or pointer. */
export class Plot {
  constructor(title, legend) {
    this.image = svg("svg", { role: "img", "aria-label": title });
    this.legend = Object.fromEntries(legend.map((name) => [name, el("span", { className: `anima-of-${name}` })]));
    this.plot = div("plot", this.image);
    this.element = div("chart", div("legend", ...Object.values(this.legend)), this.plot);
    this.plot.onpointermove = (event) => this.pointAt(event);
    this.plot.onpointerleave = () => this.pointAt(null);
    new ResizeObserver(() => this.draw()).observe(this.plot);
  }

  show(run) {
    this.run = run;
    this.draw();
  }

  pointAt(event) {
    const box = this.plot.getBoundingClientRect(); // it is zoomed with the canvas
    this.pointer = event && ((event.clientX - box.left) / box.width) * this.plot.clientWidth;
    this.draw();
  }

  /** The rules and labels for values in `span` and steps up to `last`, which `y` and `x` place. */
  axes(span, y, last, x, right) {
    const [left, height] = [MARGIN.left, this.plot.clientHeight];
    const parts = ticks(...span, (height - MARGIN.bottom - MARGIN.top) / 30).flatMap((value) => [
      svg("line", { class: "anima-rule", x1: left, x2: right, y1: y(value), y2: y(value) }),
      label(String(value), left - 4, y(value) + 3, "end"),
    ]);
    for (const value of ticks(0, last, (right - left) / 55, 1)) {
      parts.push(label(value >= 10_000 ? `${value / 1000}k` : String(value), x(value), height - 5, "middle"));
    }
    return parts;
  }
}

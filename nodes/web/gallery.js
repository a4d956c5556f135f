import { div, el, setText } from "./dom.js";
import * as format from "./format.js";
import { t } from "./language.js";
import { address } from "./server.js";

const MOST_SIDE_BY_SIDE = 4;

const still = () => el("img", { draggable: false });

function player() {
  const video = el("video", { muted: true, loop: true, autoplay: true, playsInline: true });
  // A browser pauses a video that leaves the page, as a node's box does when the graph is redrawn.
  new IntersectionObserver((seen) =>
    seen.at(-1).isIntersecting ? video.play().catch(() => {}) : video.pause(),
  ).observe(video);
  return video;
}

/** The previews of one step, with a slider over the steps. At its right end it follows the run. */
export class Gallery {
  constructor(onStep) {
    this.onStep = onStep;
    this.previews = [];
    this.page = 0;
    this.pictures = div("pictures");
    this.slider = el("input", { type: "range", min: 0, max: 0, ariaLabel: t("Step of the previews") });
    this.slider.oninput = () => {
      const index = this.slider.valueAsNumber;
      this.chosenStep = index < this.previews.length - 1 ? this.previews[index].step : undefined;
      this.draw();
    };
    this.label = el("span");
    this.pager = el("button", { title: t("Show the next prompts") });
    this.pager.onclick = () => {
      this.page += 1;
      this.draw();
    };
    this.element = div("gallery", this.pictures, div("scrub", this.slider, this.label, this.pager));
    this.element.hidden = true;
  }

  show(previews) {
    this.previews = previews;
    this.draw();
  }

  draw() {
    const { previews } = this;
    this.element.hidden = !previews.length;
    if (!previews.length) {
      this.pictures.replaceChildren();
      this.chosenStep = undefined;
      return this.onStep(undefined);
    }
    const chosen = previews.findIndex(({ step }) => step === this.chosenStep);
    const index = chosen < 0 ? previews.length - 1 : chosen;
    const { step, pictures, prompts } = previews[index];
    Object.assign(this.slider, { max: previews.length - 1, value: index, disabled: previews.length < 2 });
    setText(this.label, format.step(step));

    const all = Object.entries(pictures);
    const pages = Math.ceil(all.length / MOST_SIDE_BY_SIDE);
    const page = this.page % pages;
    const shown = all.slice(page * MOST_SIDE_BY_SIDE, (page + 1) * MOST_SIDE_BY_SIDE);
    this.pager.hidden = pages < 2;
    setText(this.pager, `${page + 1}/${pages} ›`);
    // Elements are kept, so that each shows its last picture until the next has arrived.
    const links = this.pictures.children;
    while (links.length > shown.length) this.pictures.lastChild.remove();
    while (links.length < shown.length) this.pictures.append(el("a", { target: "_blank", rel: "noopener" }));
    shown.forEach(([number, file], place) => {
      const [link, title] = [links[place], prompts[number] ?? file.filename];
      const moves = file.filename.endsWith(".mp4");
      if (link.firstChild?.localName !== (moves ? "video" : "img")) link.replaceChildren(moves ? player() : still());
      const source = address(file, moves ? {} : { preview: "webp;90" });
      Object.assign(link, { href: address(file), title });
      link.firstChild[moves ? "ariaLabel" : "alt"] = title;
      if (link.firstChild.getAttribute("src") !== source) link.firstChild.src = source;
    });
    this.onStep(step);
  }
}

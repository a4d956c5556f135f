/** The grid of thumbnails, with its selection. Only the cells in view exist, so its size does not matter. */

import { el, setText } from "../dom.js";
import { t } from "../language.js";

const [LEAST_WIDTH, HEIGHT, SPARE_ROWS, SETTLE_MS] = [150, 206, 1, 60];

export class Grid {
  rows = [];
  selected = new Set();
  /** The best of each group of copies. */
  best = new Set();
  /** The id that the keys move from, and that of the other end of a range. */
  current = null;
  anchor = null;
  #hasShownRows = false;
  #cells = new Map();
  #sheet = el("div", { className: "sheet" });
  #empty = el("p", { className: "empty" });
  element = el("div", { className: "grid", role: "listbox", tabIndex: 0 }, this.#sheet, this.#empty);

  constructor(store, onSelect) {
    Object.assign(this, { store, onSelect });
    Object.assign(this.element, { ariaLabel: t("Images"), ariaMultiSelectable: "true" });
    this.element.onscroll = () => this.#draw();
    this.element.addEventListener("keydown", (event) => this.#onKey(event) && event.preventDefault());
    this.element.onclick = ({ target, shiftKey, ctrlKey, metaKey }) => {
      const id = target.closest(".cell")?.dataset.id;
      if (id) this.#goTo(id, shiftKey ? "range" : ctrlKey || metaKey ? "toggle" : "only");
    };
  }

  resized() {
    this.#draw();
  }

  get #columns() {
    return Math.max(Math.floor(this.element.clientWidth / LEAST_WIDTH), 1);
  }

  #indexOf(id) {
    return this.rows.findIndex((row) => row.id === id);
  }

  /**
   * If the current image has gone, the one that takes its place becomes current, but not selected: a repeated key or
   * click must not reach it. Hidden images are never selected.
   */
  show(rows, whyEmpty, showsLoss) {
    const [before, ids] = [this.#indexOf(this.current), new Set(rows.map(({ id }) => id))];
    Object.assign(this, { rows, showsLoss, selected: new Set([...this.selected].filter((id) => ids.has(id))) });
    if (!ids.has(this.current)) this.current = rows[Math.min(Math.max(before, 0), rows.length - 1)]?.id ?? null;
    if (!ids.has(this.anchor)) this.anchor = this.current;
    if (!this.#hasShownRows && this.current) this.selected.add(this.current);
    this.#hasShownRows ||= rows.length > 0;
    setText(this.#empty, rows.length ? "" : whyEmpty);
    this.#draw();
    this.onSelect();
  }

  selectAll() {
    this.selected = new Set(this.rows.map(({ id }) => id));
    this.#draw();
    this.onSelect();
  }

  moveBy(count, how = "only") {
    const row = this.rows[Math.min(Math.max(this.#indexOf(this.current) + count, 0), this.rows.length - 1)];
    if (row) this.#goTo(row.id, how);
  }

  #goTo(id, how) {
    const [index, { element }] = [this.#indexOf(id), this];
    this.current = id;
    if (how === "range") {
      const ends = [index, this.#indexOf(this.anchor)];
      this.selected = new Set(this.rows.slice(Math.min(...ends), Math.max(...ends) + 1).map((row) => row.id));
    } else if (how !== "focus") {
      this.anchor = id;
      if (how === "only") this.selected = new Set([id]);
      else if (!this.selected.delete(id)) this.selected.add(id);
    }
    const top = Math.floor(index / this.#columns) * HEIGHT;
    element.scrollTop = Math.min(Math.max(element.scrollTop, top + HEIGHT - element.clientHeight), top);
    this.#draw();
    this.onSelect();
  }

  #onKey({ key, shiftKey, ctrlKey, metaKey }) {
    const [line, isControl] = [this.#columns, ctrlKey || metaKey];
    const page = line * Math.max(Math.floor(this.element.clientHeight / HEIGHT), 1);
    const moves = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -line, ArrowDown: line, PageUp: -page, PageDown: page };
    const count = { ...moves, Home: -Infinity, End: Infinity }[key];
    if (count) this.moveBy(count, shiftKey ? "range" : isControl ? "focus" : "only");
    else if (key === " ") this.moveBy(0, "toggle");
    else if (isControl && key.toLowerCase() === "a") this.selectAll();
    else return false;
    return true;
  }

  #newCell(id) {
    const parts = ["badges", "name", "caption"].map((className) => el("div", { className }));
    const cell = el("div", { className: "cell", role: "option", id: `cell-${id}` }, el("img", { alt: "" }), ...parts);
    cell.dataset.id = id;
    this.#sheet.append(cell);
    this.#cells.set(id, cell);
    return cell;
  }

  #fill(cell, row, index, columns) {
    const [, badges, name, caption] = cell.children;
    const place = `translate(${(index % columns) * 100}%, ${Math.floor(index / columns) * HEIGHT}px)`;
    Object.assign(cell.style, { width: `${100 / columns}%`, height: `${HEIGHT}px`, transform: place });
    Object.assign(cell, {
      ariaSelected: `${this.selected.has(row.id)}`,
      ariaPosInSet: index + 1,
      ariaSetSize: this.rows.length,
    });
    cell.classList.toggle("current", row.id === this.current);
    const loss = this.showsLoss && row.loss && t("loss ×{loss}", { loss: row.loss.toFixed(2) });
    const marks = [
      !row.digest && t("skipped"),
      row.group && (this.best.has(row.id) ? t("best copy") : t("duplicate")),
      row.is_masked && t("masked"),
      row.held_out && t("held out"),
      row.is_video && t("video"),
      loss,
    ];
    setText(badges, marks.filter(Boolean).join(" · "));
    setText(name, (row.warnings.length ? "⚠ " : "") + row.name);
    setText(caption, row.caption.slice(0, 160) || t("No caption"));
    caption.classList.toggle("missing", !row.caption);
    cell.wanted = row.digest ? this.store.imageAddress(row) : "";
  }

  #draw() {
    const [columns, { scrollTop, clientHeight }] = [this.#columns, this.element];
    this.#sheet.style.height = `${Math.ceil(this.rows.length / columns) * HEIGHT}px`;
    const first = Math.max(Math.floor(scrollTop / HEIGHT) - SPARE_ROWS, 0) * columns;
    const shown = this.rows.slice(first, (Math.ceil((scrollTop + clientHeight) / HEIGHT) + SPARE_ROWS) * columns);
    const ids = new Set(shown.map(({ id }) => id));
    for (const [id, cell] of this.#cells) {
      if (ids.has(id)) continue;
      cell.firstChild.removeAttribute("src"); // which cancels its request
      cell.remove();
      this.#cells.delete(id);
    }
    shown.forEach((row, n) => this.#fill(this.#cells.get(row.id) ?? this.#newCell(row.id), row, first + n, columns));
    this.element.setAttribute("aria-activedescendant", ids.has(this.current) ? `cell-${this.current}` : "");
    this.loading ??= setTimeout(() => this.#loadImages(scrollTop), SETTLE_MS);
  }

  /** Nothing is asked for while the grid flies by. */
  #loadImages(earlierTop) {
    const { scrollTop, clientHeight } = this.element;
    const isFlying = Math.abs(scrollTop - earlierTop) > clientHeight / 2;
    this.loading = isFlying ? setTimeout(() => this.#loadImages(scrollTop), SETTLE_MS) : null;
    for (const { firstChild: image, wanted } of isFlying ? [] : this.#cells.values()) {
      if (wanted && image.getAttribute("src") !== wanted) image.src = wanted;
    }
  }
}

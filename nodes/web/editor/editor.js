/** The dataset editor's page: it joins the parts, filters and sorts, and has the keys and the questions. */

import { api } from "../../../scripts/api.js";
import { el, isComposing, setText } from "../dom.js";
import * as format from "../format.js";
import { spoken, t } from "../language.js";
import { SelectionTools, SharedTags } from "./changes.js";
import { Detail } from "./detail.js";
import { FixList } from "./fixes.js";
import { Grid } from "./grid.js";
import { retouch } from "./retouching.js";
import { TagList } from "./tags.js";

const PROGRESS = "anima_nodes.editor";
const keys = () =>
  t("Arrows move, Shift and Space select, Enter edits and saves, C crops, Delete removes, Ctrl+Z undoes, / searches, Escape goes back.");
const FIRST_TOOLS = { sheet: "crop", "several people": "crop", watermark: "box", text: "box" };
const CAPTION_FIXES = { weights: "strip_weights", spellings: "unify_spellings" };
const anyWarning = () => t("any warning");
const area = ({ size }) => (size ? size[0] * size[1] : 0);
const byCopies = (a, b) => !a.group - !b.group || a.group.localeCompare(b.group) || (a.group ? area(b) - area(a) : 0);
/** Each order's label, and how it compares two rows. */
const orders = () => ({
  name: [t("Name"), () => 0],
  loss: [t("Highest loss"), (a, b) => (b.loss ?? 0) - (a.loss ?? 0)],
  longest: [t("Most tokens"), (a, b) => b.tokens - a.tokens],
  shortest: [t("Fewest tokens"), (a, b) => a.tokens - b.tokens],
  smallest: [t("Smallest"), (a, b) => area(a) - area(b)],
  copies: [t("Duplicates together"), byCopies],
});
/** A warning without what is particular to one image. */
const kindOf = (warning) => warning.split(/[,:.] |[，：。]/)[0];

export class Editor {
  /** The group of near-duplicates that is shown alone. */
  group = "";
  isLoaded = false;
  #isRemoving = false;
  #looking = null;
  #onLooking = ({ detail }) => this.fixes.say(`${spoken(detail)}…`);
  #search = el("input", { type: "search", placeholder: t("Search names and captions"), ariaLabel: t("Search") });
  #warning = el("select", { ariaLabel: t("Warning") });
  #order = el("select", { ariaLabel: t("Order") });
  #count = el("span", { className: "dim count" });
  #clear = el("button", { onclick: () => this.#clearFilters() }, t("Show all"));
  #undo = el("button", { onclick: () => this.#step(true) }, t("Undo"));
  #redo = el("button", { onclick: () => this.#step(false) }, t("Redo"));
  #locked = el("div", { className: "banner trouble", hidden: true });
  #status = el("span", { role: "status" });
  #onProgress = ({ detail }) => this.#say(`${spoken(detail)}…`);

  constructor(page, store, onClose) {
    Object.assign(this, { page, store, onClose });
    this.#order.append(...Object.entries(orders()).map(([value, [label]]) => el("option", { value }, label)));
    this.grid = new Grid(store, () => this.#showSelection());
    const knownTags = () => [...this.tags.all, ...store.about.known_tags];
    this.tags = new TagList(
      (tag) => {
        this.tools.tag.value = tag;
        this.#refilter();
      },
      (tags) => this.#removeTags(tags, this.grid.rows),
    );
    this.tools = new SelectionTools(
      (action, values) => this.#change(action, [...this.grid.selected], values),
      () => this.grid.selectAll(),
      () => this.#remove(),
      knownTags,
    );
    this.shared = new SharedTags(store.title, (tags) => this.#removeTags(tags, [...store.rows.values()]));
    this.fixes = new FixList({
      onChoose: (kind) => this.#clearFilters("", kind),
      onFix: (fix) => this.#fix(fix),
      onSubject: () => this.#lookForOutliers(),
    });
    this.fixes.subject.value = store.kind;
    this.fixes.subject.value ||= "";
    this.detail = new Detail(store, {
      attempt: (work, onFailure) => this.#attempt(work, onFailure),
      onCopies: (group) => this.#clearFilters(group),
      knownTags,
      onNext: () => this.grid.moveBy(1),
      onRetouch: (id) => this.#retouch([id]),
      onSaved: ({ name }) => this.#status.className && this.#say(t("The caption of {name} is saved.", { name })),
    });
    store.onChange = () => {
      this.tags.learn([...store.rows.values()]);
      this.#show();
    };
    store.confirm = (message, question) => this.#ask(message, question);
    this.#search.oninput = this.#warning.onchange = this.#order.onchange = () => this.#refilter();
    const reload = el("button", { onclick: () => this.#load(), title: t("Read the folder again") }, t("Reload"));
    const close = el("button", { onclick: () => this.close() }, t("Close"));
    const filters = [this.#search, this.#warning, this.#order, this.#count, this.#clear];
    page.body.append(
      el(
        "header",
        {},
        el("h1", {}, store.title),
        ...filters,
        el("span", { className: "gap" }),
        this.#undo,
        this.#redo,
        reload,
        close,
      ),
      this.#locked,
      this.fixes.element,
      this.shared.element,
      el("main", {}, this.tags.element, this.grid.element, el("aside", {}, this.detail.element, this.tools.element)),
      el("footer", {}, this.#status, el("span", { className: "dim" }, keys())),
    );
    page.addEventListener("keydown", (event) => {
      if (!isComposing(event) && !event.target.closest("dialog") && this.#onKey(event)) event.preventDefault();
    });
    for (const kind of ["dragover", "drop"]) {
      page.addEventListener(kind, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    }
    new page.defaultView.ResizeObserver(() => this.grid.resized()).observe(this.grid.element);
    this.#show();
    this.#load();
  }

  async #load() {
    this.detail.save();
    this.#say(t("Reading the dataset…"));
    api.addEventListener(PROGRESS, this.#onProgress);
    this.grid.element.focus();
    await this.#attempt(
      async () => {
        await this.store.open();
        this.isLoaded = true;
        this.#show();
        this.#say(t("Changes are saved at once. A run that is training keeps what it started with."));
      },
      (error) => this.isLoaded || this.grid.show([], error.message),
    );
    api.removeEventListener(PROGRESS, this.#onProgress);
    if (this.isLoaded && this.fixes.subject.value) this.#lookForOutliers();
  }

  async #lookForOutliers() {
    this.#looking?.abort();
    const { signal } = (this.#looking = new AbortController());
    api.addEventListener(PROGRESS, this.#onLooking);
    this.fixes.say(t("Looking for the subject…"));
    let ending = "";
    await this.store.lookForOutliers(this.fixes.subject.value, signal).catch((error) => (ending = error.message));
    if (signal.aborted) return;
    api.removeEventListener(PROGRESS, this.#onLooking);
    this.fixes.say(ending);
  }

  #removeTags(tags, rows) {
    const wanted = new Set(tags);
    const ids = rows.filter((row) => !row.read_only && row.tags.some((tag) => wanted.has(tag))).map(({ id }) => id);
    this.#change("remove_tags", ids, { tags });
  }

  async #fix({ kind, ids }) {
    if (kind in FIRST_TOOLS) return this.#retouch(ids, FIRST_TOOLS[kind]);
    if (kind !== "videos") return this.#change(CAPTION_FIXES[kind] ?? "remove", ids);
    this.#say(t("Taking stills…"));
    await this.#attempt(async () => this.#sayDone(await this.store.takeStills()));
  }

  /** Opens each image in turn, until the user cancels. */
  async #retouch(ids, tool) {
    await this.detail.save();
    await this.#attempt(async () => {
      for (const [n, id] of ids.entries()) {
        const save = async (values) => this.#sayDone(await this.store.edit("retouch", [id], values));
        const options = { tool, left: ids.length - n - 1, save };
        if (!(await retouch(this.page, this.store, this.store.rows.get(id), options))) break;
      }
    });
    this.grid.element.focus();
  }

  #say(text, isTrouble = false) {
    setText(this.#status, text);
    this.#status.className = isTrouble ? "trouble" : "";
  }

  async #attempt(work, onFailure = () => {}) {
    try {
      await work();
    } catch (error) {
      this.#say(error.message, true);
      onFailure(error);
    }
  }

  #ask(message, { text, yes, no }) {
    return new Promise((resolve) => {
      const buttons = [el("button", { value: "" }, no), el("button", { value: "yes" }, yes)];
      const form = el("form", { method: "dialog", className: "line" }, ...buttons);
      const dialog = el("dialog", { ariaLabel: message }, el("h2", {}, message), el("p", {}, text), form);
      dialog.onclose = () => (dialog.remove(), resolve(dialog.returnValue === "yes"));
      this.page.body.append(dialog);
      dialog.showModal();
    });
  }

  async #change(action, ids, values) {
    this.detail.save();
    if (!ids.length) return;
    this.#say(t("Saving…"));
    await this.#attempt(async () => this.#sayDone(await this.store.edit(action, ids, values)));
  }

  /** Until the server has answered, the images are still selected, and a second press would name them again. */
  async #remove() {
    if (this.#isRemoving) return;
    this.#isRemoving = true;
    this.grid.element.focus();
    await this.#change("remove", [...this.grid.selected]);
    this.#isRemoving = false;
  }

  async #step(undo) {
    await this.detail.save();
    this.#attempt(async () => this.#sayDone(await this.store.step(undo), undo));
  }

  #sayDone(edit, isUndone = false) {
    if (!edit) return this.#say(t("Nothing has changed."));
    this.#say(isUndone ? t("Undone: {edit}.", { edit }) : t("Done: {edit}.", { edit }));
  }

  async close() {
    await this.detail.saveAll();
    await this.store.settled();
    const lost = [...this.detail.unsaved.values()].map(({ row }) => row.name).join(", ");
    const question = { text: this.#status.textContent, yes: t("Close anyway"), no: t("Stay") };
    const trouble = t("The caption of {name} is not saved.", { name: lost });
    if (lost && !(await this.#ask(trouble, question))) return this.#showSelection();
    this.#looking?.abort();
    api.removeEventListener(PROGRESS, this.#onLooking);
    this.onClose();
  }

  #onKey({ key, target, ctrlKey, metaKey, shiftKey }) {
    const [isTyping, inGrid] = [target.matches("textarea, input:not([type=checkbox])"), target === this.grid.element];
    const shortcut = (ctrlKey || metaKey) && !isTyping && key.toLowerCase();
    if (key === "Escape") inGrid || target === this.page.body ? this.close() : this.grid.element.focus();
    else if (shortcut === "z" || shortcut === "y") this.#step(shortcut === "z" && !shiftKey);
    else if (key === "/" && !isTyping) this.#search.focus();
    else if (key === "Enter" && target === this.#search) this.grid.element.focus();
    else if (key === "c" && inGrid && !shortcut) this.detail.retouch.click();
    else if (key === "Enter" && inGrid) this.detail.box.focus();
    else if ((key === "Delete" || (key === "Backspace" && metaKey)) && inGrid) this.#remove();
    else return false;
    return true;
  }

  #clearFilters(group = "", fix = "") {
    this.#search.value = this.#warning.value = this.tags.group.value = "";
    this.fixes.chosen = fix;
    if (fix === "duplicates") this.#order.value = "copies";
    this.tags.chosen.clear();
    this.group = group;
    this.#refilter();
    this.grid.element.focus();
  }

  #refilter() {
    this.#show();
    this.grid.moveBy(-Infinity);
  }

  #showWarnings(rows) {
    const [counts, chosen] = [new Map([[anyWarning(), 0]]), this.#warning.value];
    if (chosen) counts.set(chosen, 0);
    for (const { warnings } of rows.filter((row) => row.warnings.length)) {
      for (const kind of new Set([anyWarning(), ...warnings.map(kindOf)])) counts.set(kind, (counts.get(kind) ?? 0) + 1);
    }
    const options = [...counts].map(([value, count]) => el("option", { value }, `${value} (${count})`));
    this.#warning.replaceChildren(el("option", { value: "" }, t("All images")), ...options);
    this.#warning.value = chosen;
  }

  #show() {
    const [{ about }, all] = [this.store, [...this.store.rows.values()]];
    this.#showWarnings(all);
    if (all.every(({ group }) => group !== this.group)) this.group = "";
    this.tags.forgetAllBut(all);
    const [text, kind] = [this.#search.value.trim().toLowerCase(), this.#warning.value];
    this.fixes.show(about.fixes, Boolean(about.locked));
    this.fixes.element.hidden = !this.isLoaded;
    this.grid.best = new Set(about.fixes.flatMap(({ kept }) => kept));
    const toFix = this.fixes.ids;
    const rows = all.filter(
      (row) =>
        (!toFix || toFix.has(row.id)) &&
        (!this.group || row.group === this.group) &&
        (!kind || row.warnings.some((warning) => kind === anyWarning() || kindOf(warning) === kind)) &&
        (!text || `${row.name}\n${row.caption}`.toLowerCase().includes(text)) &&
        this.tags.matches(row),
    );
    const byLoss = this.#order.options[1];
    Object.assign(byLoss, {
      disabled: !about.loss_run,
      title: about.loss_run ? t("In {run}", { run: about.loss_run }) : "",
      label: about.loss_run ? t("Highest loss") : t("Highest loss (needs a run of 50 samples on these images)"),
    });
    const whyEmpty = all.length
      ? t("No image matches.")
      : this.isLoaded
        ? t("This dataset has no images.")
        : t("Reading the dataset…");
    this.grid.show(rows.sort(orders()[this.#order.value][1]), whyEmpty, byLoss.selected);
    this.tags.show(rows);
    this.shared.show(about.shared, Boolean(about.locked));
    const total = format.images(all.length);
    setText(this.#count, rows.length < all.length ? t("{shown} of {total}", { shown: format.count(rows.length), total }) : total);
    this.#clear.hidden = !(text || kind || toFix || this.group || this.tags.group.value || this.tags.chosen.size);
    Object.assign(this.#locked, { hidden: !about.locked, textContent: `${t("You can look, but not edit.")} ${about.locked}` });
    for (const [button, label] of [
      [this.#undo, about.undo],
      [this.#redo, about.redo],
    ]) {
      Object.assign(button, {
        disabled: !label || Boolean(about.locked),
        title: label ? `${button.textContent} ${label}` : "",
      });
    }
  }

  #showSelection() {
    this.detail.show(this.store.rows.get(this.grid.current));
    this.tools.show(this.grid.selected.size, Boolean(this.store.about.locked));
  }
}

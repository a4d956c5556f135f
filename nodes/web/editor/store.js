/** The editor's copy of the dataset. Changes go to the server one after another, and each answer has the rows that changed. */

import { api } from "../../../scripts/api.js";
import { t } from "../language.js";
import { call } from "../server.js";

const post = (route, body, signal) =>
  call(route, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body), signal });

export class Store {
  rows = new Map();
  about = { shared: [], fixes: [], known_tags: [], locked: "" };
  #queue = Promise.resolve();
  onChange = () => {};
  /** Gets a conflict's message, and resolves to whether to go on. */
  confirm = async () => false;

  constructor(prompt, nodes) {
    Object.assign(this, { prompt, nodes });
  }

  get title() {
    return this.nodes
      .map((id) => this.prompt[id]?.inputs.path)
      .filter((path) => typeof path === "string")
      .join(", ");
  }

  /** What the first node says that its images show. */
  get kind() {
    const { kind, subject } = this.prompt[this.nodes[0]]?.inputs ?? {};
    return kind ?? subject ?? "";
  }

  #take({ rows, order, ...about }) {
    for (const row of rows) this.rows.set(row.id, row);
    if (order) this.rows = new Map(order.map((id) => [id, this.rows.get(id)]));
    Object.assign(this.about, about);
    this.onChange();
  }

  async #open() {
    const news = await post("editor", { prompt: this.prompt, nodes: this.nodes, client: api.clientId ?? "" });
    this.#take({ ...news, order: news.order ?? [] });
  }

  #inTurn(work) {
    const result = this.#queue.then(work);
    this.#queue = result.catch(() => {});
    return result;
  }

  settled() {
    return this.#queue;
  }

  open() {
    return this.#inTurn(() => this.#open());
  }

  /** The server forgets its sessions when it restarts. */
  async #send(action, body) {
    const answer = await post(`editor/${this.about.session}/${action}`, body);
    if (!answer.is_stale) return answer;
    await this.#open();
    return post(`editor/${this.about.session}/${action}`, body);
  }

  /** Resolves to what was done, if anything. `bodyOf` is told whether the user has confirmed it after a conflict. */
  #change(action, bodyOf, question) {
    return this.#inTurn(async () => {
      for (let isConfirmed = false; ; isConfirmed = true) {
        const { conflict, error, done, ...news } = await this.#send(action, bodyOf(isConfirmed));
        this.#take(news);
        if (error) throw new Error(error);
        if (!conflict) return done;
        if (!(await this.confirm(conflict, question()))) return "";
      }
    });
  }

  /** Changes some rows. `version` is that of the caption which the user began to type over. */
  edit(action, ids, values = {}, version = null) {
    const seen = (isConfirmed) =>
      ids.map((id) => [id, (!isConfirmed && version?.()) || this.rows.get(id)?.version || ""]);
    const caption = () => this.rows.get(ids[0]).caption || t("nothing");
    const question = () =>
      action === "set_caption"
        ? { text: t("It now says: {caption}", { caption: caption() }), yes: t("Save mine"), no: t("Keep that") }
        : { text: t("The editor now shows what is on disk."), yes: t("Go ahead"), no: t("Cancel") };
    return this.#change(
      action,
      (isConfirmed) => ({ seen: Object.fromEntries(seen(isConfirmed)), ...values }),
      question,
    );
  }

  step(undo) {
    const question = () => ({ text: t("What is there now goes to the trash folder."), yes: t("Go ahead"), no: t("Cancel") });
    return this.#change("step", (force) => ({ undo, force }), question);
  }

  takeStills() {
    return this.#change("take_stills", () => ({}), () => ({ text: "", yes: t("Try again"), no: t("Cancel") }));
  }

  /** Calls an action that changes nothing. */
  async ask(action, values, signal) {
    const answer = await post(`editor/${this.about.session}/${action}`, values, signal);
    if (answer.is_stale) throw new Error(t("ComfyUI has restarted. Press Reload."));
    if (answer.error) throw new Error(answer.error);
    return answer;
  }

  async lookForOutliers(kind, signal) {
    await this.ask("look_for_outliers", { kind, client: api.clientId ?? "" }, signal);
    await this.#change("news", () => ({}));
  }

  imageAddress(row, isLarge = false) {
    return api.apiURL(
      `/anima_nodes/editor/${this.about.session}/image/${row.id}?v=${row.digest}${isLarge ? "&large" : ""}`,
    );
  }
}

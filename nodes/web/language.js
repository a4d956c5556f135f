/** Our texts in ComfyUI's language. `locales/<language>/main.json` has each under its English wording. */

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const locales = await api.getCustomNodesI18n().catch(() => ({}));

export const language = () => app.ui.settings.getSettingValue("Comfy.Locale") ?? "en";

const catalog = () => locales[language()]?.animaNodes;

export const isTranslated = () => Boolean(catalog());

const lookUp = (english) => (Object.hasOwn(catalog() ?? {}, english) ? catalog()[english] : english);

/** `english` must be a literal in double quotes, where the test of the translations finds it. */
export function t(english, values = {}) {
  return lookUp(english).replace(/\{(\w+)[^{}]*\}/g, (field, name) => values[name] ?? field);
}

/** The text of a `Message.form` from the server. */
export function spoken(form) {
  if (typeof form === "string") return form;
  if (Array.isArray(form)) return form.map(spoken).join("");
  const values = Object.entries(form.values).map(([name, value]) => [name, spoken(value)]);
  return t(form.template, Object.fromEntries(values));
}

/** For `JSON.parse`, on what `with_forms` has written. */
export function reviveMessages(_, value) {
  if (value?.anima_message) return spoken(value.anima_message);
  return value?.anima_entries ? Object.fromEntries(value.anima_entries) : value;
}

/** A template's notes and titles are its content, so they are translated once, when it is opened. */
export function translateTemplate(graph) {
  for (const group of graph.groups) group.title = lookUp(group.title);
  for (const note of graph.nodes.filter(({ type }) => type === "MarkdownNote")) {
    note.title = lookUp(note.title);
    note.widgets[0].value = note.widgets[0].value.split("\n").map(lookUp).join("\n");
  }
}

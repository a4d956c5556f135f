import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { isTranslated, reviveMessages, t } from "./language.js";

/** Where the host serves a file from its output folder. */
export const address = (file, more = {}) => api.apiURL(`/view?${new URLSearchParams({ ...file, ...more })}`);

/** Makes the loaders list new files, as the key R does. Only newer frontends can do that without two toasts. */
export const relistFiles = () => (app.reloadNodeDefs ? app.reloadNodeDefs() : app.refreshComboInNodes());

export function warn(summary, detail) {
  app.extensionManager.toast.add({ severity: "warn", summary, detail, life: 20_000 });
}

/** Calls one of the pack's routes. What it throws has a message that is fit to show. */
export async function call(route, options = {}) {
  const headers = { ...options.headers, ...(isTranslated() && { "Anima-Messages": "forms" }) };
  let response;
  try {
    response = await api.fetchApi(`/anima_nodes/${route}`, { ...options, headers });
  } catch {
    throw new Error(t("ComfyUI does not answer. Check that it is running, and try again."));
  }
  const answer = response.text().then((text) => JSON.parse(text, reviveMessages));
  if (response.ok) return answer;
  const { error } = await answer.catch(() => ({}));
  if (response.status === 413) throw new Error(t("A proxy before ComfyUI refuses so much at once. Drop smaller files."));
  throw new Error(error ?? t("ComfyUI answered with error {status}. Its log may say why.", { status: response.status }));
}

/** Newer frontends show a job's outputs only if `app.queuePrompt` has queued it, for the open workflow. */

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const WAIT_MS = 50;

/** Queues `prompt` as a job of the open workflow, in the place of that workflow's own nodes. */
export async function queueInstead(prompt) {
  while ((app.queueSubmission ?? app).processingQueue) await new Promise((done) => setTimeout(done, WAIT_MS));
  const send = api.queuePrompt;
  api.queuePrompt = (number, _, ...options) => {
    api.queuePrompt = send;
    return send.call(api, number, prompt, ...options);
  };
  try {
    await app.queuePrompt(0);
  } finally {
    api.queuePrompt = send;
  }
}

/** Shows an output that comes from no job. Older frontends need the event, and newer ones ignore it. */
export function showWithoutJob(node, output) {
  api.dispatchCustomEvent("executed", { node: node.id, display_node: node.id, output });
  if (JSON.stringify(app.nodeOutputs[node.id]) === JSON.stringify(output)) return;
  app.nodeOutputs[node.id] = output;
  node.onExecuted?.(output);
}

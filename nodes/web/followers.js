/** The nodes after a trainer show the results of the run in its panel, also in a new tab and after a restart. */

import { app } from "../../scripts/app.js";
import { showWithoutJob } from "./jobs.js";

const nextOf = (node) => (node.outputs ?? []).flatMap((_, slot) => node.getOutputNodes(slot) ?? []);

/** What each kind of node has shown when it ran, as far as the run's files tell. */
const OUTPUTS = {
  AnimaEvaluateCheckpoints: (run) => ({ images: run.sheet ? [run.sheet] : [], text: [run.report ?? ""] }),
  AnimaPublishLoRA: (run) => ({ images: [], text: [""], zip: [run.published ?? null] }),
};

export function showOnFollowers(trainer, run) {
  if (!trainer.graph || trainer.graph !== (app.rootGraph ?? app.graph)) return;
  const followers = new Set(nextOf(trainer));
  for (const node of followers) nextOf(node).forEach((next) => followers.add(next));
  for (const node of [...followers].filter(({ comfyClass }) => comfyClass in OUTPUTS)) {
    const shown = app.nodeOutputs[node.id];
    if (!shown && !run.name) continue;
    const restored = { ...OUTPUTS[node.comfyClass](run), anima_run: [run.name ?? ""], anima_restored: true };
    const isItsOwn = shown?.anima_run?.[0] === run.name && !shown.anima_restored;
    if (isItsOwn || JSON.stringify(shown) === JSON.stringify(restored)) continue;
    showWithoutJob(node, restored);
  }
}

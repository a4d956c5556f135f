/** Going on from an earlier run's weights, after its dataset has changed. */

import { app } from "../../scripts/app.js";
import { t } from "./language.js";
import { relistFiles } from "./server.js";

const GAP = 50;

function adapterSettingsOf(trainer) {
  const slot = trainer.findInputSlot("adapter");
  if (trainer.isInputConnected(slot)) return trainer.getInputNode(slot);
  const node = LiteGraph.createNode("AnimaAdapterSettings");
  node.pos = [trainer.pos[0] + trainer.size[0] + GAP, trainer.pos[1]];
  trainer.graph.add(node);
  node.connect(0, trainer, slot);
  return node;
}

/** Sets `start_from`, pauses the run that has started anew, and queues the workflow. */
export async function continueFrom(trainer, file, pause) {
  await relistFiles();
  const widget = adapterSettingsOf(trainer).widgets?.find(({ name }) => name === "start_from");
  if (!widget) throw new Error(t("Set start_from to {file} in Anima Adapter Settings, and press Run.", { file }));
  widget.value = file;
  await pause();
  await app.queuePrompt(0);
}

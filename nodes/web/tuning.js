/** A slider of Tune Anima LoRA redraws its images when it comes to rest. */

import { app } from "../../scripts/app.js";
import { after } from "./dom.js";
import { warn } from "./server.js";

const REST_MS = 500;

/** Only this node runs, and not a trainer that is in the same workflow. */
async function redraw(node) {
  await app.queuePrompt(0, 1, [`${node.id}`]);
}

export function redrawOnSliders(node) {
  let waiting;
  for (const slider of node.widgets.filter(({ type }) => type === "slider")) {
    after(slider, "callback", () => {
      clearTimeout(waiting);
      const hasDrawn = app.nodeOutputs[node.id]?.images;
      if (hasDrawn) waiting = setTimeout(() => redraw(node).catch(({ message }) => warn(node.title, message)), REST_MS);
    });
  }
}

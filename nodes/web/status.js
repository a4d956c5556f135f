import { api } from "../../scripts/api.js";
import { after } from "./dom.js";

/** The height that each node had when it started to run. */
const running = new Map();
const nodes = new Set();

/** The host leaves a node's last status line standing, and the node enlarged. One that holds notes stays. */
function tidy(node, height) {
  const status = node.widgets?.find(({ type }) => type === "progressText");
  if (!status || (status.value.trim() && !node.widgets.some(({ name }) => name === "report"))) return;
  node.removeWidget(status);
  node.setSize([node.size[0], Math.max(height, node.computeSize()[1])]);
}

export function tidyStatus(node) {
  after(node, "onAdded", () => nodes.add(node));
  after(node, "onRemoved", () => nodes.delete(node));
}

api.addEventListener("executing", ({ detail }) => {
  running.forEach((height, node) => tidy(node, height));
  running.clear();
  const id = String(detail).split(":").at(-1);
  for (const node of nodes) if (String(node.id) === id) running.set(node, node.size[1]);
});

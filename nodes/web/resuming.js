/** Resume queues a run's recorded nodes, and those that follow its trainer on the open canvas. */

import { app } from "../../scripts/app.js";
import { unusedName } from "./configs.js";
import { queueInstead } from "./jobs.js";

const sourcesOf = (node) => Object.values(node.inputs).filter(Array.isArray).map(([id]) => id);

/** The ids that can be reached from `ids`, and those themselves. */
function reached(ids, next) {
  const found = new Set(ids);
  for (const id of found) for (const other of next(id)) found.add(other);
  return found;
}

function withFollowers(own, open) {
  const after = reached([own.node], (id) => Object.keys(open).filter((other) => sourcesOf(open[other]).includes(id)));
  const needed = reached(after, (id) => (own.output[id] || !open[id] ? [] : sourcesOf(open[id])));
  const followers = Object.fromEntries(Object.entries(open).filter(([id]) => needed.has(id)));
  return { ...followers, ...own.output };
}

/**
 * `own` is what the run's record keeps. The host sends each node's report to the open node of the same id, so a run of
 * another workflow opens its own first. `hasItsName` says whether the open trainer has the run's name.
 */
export async function resume(own, run, hasItsName) {
  const { output: open, workflow } = await app.graphToPrompt();
  const agrees = Object.entries(own.output).every(([id, node]) => !open[id] || open[id].class_type === node.class_type);
  const isOpen = agrees && (hasItsName || own.workflow?.id === workflow.id);
  if (!isOpen && own.workflow) await app.loadGraphData({ ...own.workflow, id: undefined }, true, true, unusedName(run));
  else if (!isOpen) await app.loadApiJson(own.output, unusedName(run));
  const output = isOpen ? withFollowers(own, open) : own.output;
  const trainer = output[own.node];
  output[own.node] = { ...trainer, _meta: { ...trainer._meta, anima_resume: run } };
  await queueInstead({ output, workflow: own.workflow });
  return isOpen;
}

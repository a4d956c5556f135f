/** What Resume queues: a run's recorded nodes, and those that follow its trainer on the open canvas. */

const sourcesOf = (node) => Object.values(node.inputs).filter(Array.isArray).map(([id]) => id);

/** The ids that can be reached from `ids`, and those themselves. */
function reached(ids, next) {
  const found = new Set(ids);
  for (const id of found) for (const other of next(id)) found.add(other);
  return found;
}

/** `own` is what the record keeps. `open` is the canvas in the API's format, where an id may mean another node. */
export function withFollowers(own, open) {
  const agrees = Object.entries(own.output).every(([id, node]) => !open[id] || open[id].class_type === node.class_type);
  if (!agrees) return own;
  const after = reached([own.node], (id) => Object.keys(open).filter((other) => sourcesOf(open[other]).includes(id)));
  const needed = reached(after, (id) => (own.output[id] || !open[id] ? [] : sourcesOf(open[id])));
  const followers = Object.fromEntries(Object.entries(open).filter(([id]) => needed.has(id)));
  return { ...own, output: { ...followers, ...own.output } };
}

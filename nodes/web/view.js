import { app } from "../../scripts/app.js";

const [LEAST_SCALE, MOST_SCALE] = [0.62, 0.9];
const [LEFT, TOP, RIGHT, BOTTOM] = [76, 100, 16, 70];
const TRAINER_HEIGHT = 1040;

/**
 * The host opens a template zoomed out to show all of it, where the classic canvas draws no text. Ours say how much of
 * their width to show at first. That is then taken out, so a saved copy opens where its user left it.
 */
export function showStart() {
  const { extra } = app.graph;
  if (!extra?.anima_first_width) return;
  const { clientWidth, clientHeight } = app.canvas.canvas;
  const [width, height] = [clientWidth - LEFT - RIGHT, clientHeight - TOP - BOTTOM];
  const fitting = Math.min(width / extra.anima_first_width, height / TRAINER_HEIGHT);
  const scale = Math.min(Math.max(fitting, LEAST_SCALE), MOST_SCALE);
  delete extra.anima_first_width;
  Object.assign(app.canvas.ds, { scale, offset: [LEFT / scale, TOP / scale] });
  app.canvas.setDirty(true, true);
}

export function showNode(node) {
  if (!node) return;
  app.canvas.centerOnNode(node);
  app.canvas.setDirty(true, true);
}

/** Centres the lowest part of a node, where its panel is, at a scale at which that can be read. */
export function showFoot(node, height) {
  if (!node) return;
  const { ds, canvas } = app.canvas;
  const scale = Math.min(Math.max(ds.scale, MOST_SCALE), 1);
  const [x, y] = [node.pos[0] + node.size[0] / 2, node.pos[1] + node.size[1] - height / 2];
  Object.assign(ds, { scale, offset: [canvas.clientWidth / scale / 2 - x, canvas.clientHeight / scale / 2 - y] });
  app.canvas.setDirty(true, true);
}

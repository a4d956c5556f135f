/** Building elements and putting them in nodes. Text only ever becomes text nodes, never markup. */

import { app } from "../../scripts/app.js";

export function el(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function div(name, ...children) {
  return el("div", { className: `anima-${name}` }, ...children);
}

export function svg(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Leaves text that has not changed alone, so that it stays selected. Returns whether it changed. */
export function setText(element, text) {
  const isNew = element.textContent !== text;
  if (isNew) element.textContent = text;
  return isNew;
}

/** Whether a key belongs to an input method. Safari ends the word before it sends the Enter that ended it. */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

/** Calls `callback` after whatever the node already does on that event. */
export function after(node, event, callback) {
  const earlier = node[event];
  node[event] = function (...args) {
    const result = earlier?.apply(this, args);
    callback(...args);
    return result;
  };
}

/** Puts an element below the node's widgets. It is neither saved with the workflow nor sent with it. */
export function addToNode(node, name, element, least) {
  element.style.minHeight = `${least - 20}px`; // the Vue renderer goes by this, and the canvas adds margins
  element.dataset.animaWidget = name;
  // After an undo, the Vue renderer goes on showing the element of the node that this one replaces.
  after(node, "onAdded", () =>
    requestAnimationFrame(() => {
      const shown = document.querySelector(`[data-node-id="${CSS.escape(node.id)}"] [data-anima-widget="${name}"]`);
      if (shown && shown !== element && node.graph === app.canvas.graph) shown.replaceWith(element);
    }),
  );
  const options = { serialize: false, hideOnZoom: false, hideInPanel: true, getMinHeight: () => least };
  return Object.assign(node.addDOMWidget(name, `anima-${name}`, element, options), { serialize: false });
}

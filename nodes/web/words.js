/** What the page calls the server's identifiers. */

import { isTranslated, t } from "./language.js";

export const stateName = (state) =>
  ({
    idle: t("not started"),
    preparing: t("preparing"),
    training: t("training"),
    paused: t("paused"),
    stopped: t("stopped"),
    failed: t("failed"),
    finished: t("finished"),
    exported: t("exported"),
    disconnected: t("disconnected"),
  })[state] ?? state;

export const tagGroupName = (group) =>
  ({
    body: t("body"),
    clothes: t("clothes"),
    expression: t("expression"),
    eyes: t("eyes"),
    hair: t("hair"),
    place: t("place"),
    pose: t("pose"),
    "several people": t("several people"),
    sheet: t("several views"),
    text: t("text"),
    watermark: t("watermark"),
  })[group] ?? group;

const choiceName = (value) =>
  ({
    character: t("character"),
    style: t("style"),
    concept: t("concept"),
    "one that suits the images": t("one that suits the images"),
    "not checked": t("not checked"),
    auto: t("auto"),
    none: t("none"),
    off: t("off"),
    on: t("on"),
  })[value] ?? value;

/** `nodeDefs.json` has no place for a list's choices. The workflow keeps their English values. */
export function labelChoices(node) {
  if (!isTranslated()) return;
  for (const { type, options } of node.widgets ?? []) if (type === "combo") options.getOptionLabel = choiceName;
}

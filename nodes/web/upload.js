import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addToNode, div, el, setText } from "./dom.js";
import { batches, chosenFiles, droppedFiles } from "./dropped.js";
import { call, warn } from "./server.js";

const HEIGHT = 68;
const HINT = "Drop a folder, a zip, or pictures, videos and captions here.";

const several = (count, thing) => `${count} ${thing}${count === 1 ? "" : "s"}`;

function summary({ path, pictures, videos, others, known, leftOut }) {
  const media = several(pictures, "picture") + (videos ? `, ${several(videos, "video")}` : "");
  const lines = [`${media} and ${several(others, "other file")} added to input/${path}.`];
  if (known) lines.push(`${several(known, "file")} there already.`);
  for (const [reason, names] of Object.entries(leftOut)) {
    const more = names.length > 3 ? ` and ${names.length - 3} more` : "";
    lines.push(`Left out ${names.slice(0, 3).join(", ")}${more}: ${reason}.`);
  }
  return lines.join("\n");
}

/** Sends the files into the folder that the node's path names, or into a new one that it then names. */
async function upload(node, { title, files }, say) {
  const widget = node.widgets.find(({ name }) => name === "path");
  const slot = node.findInputSlot("path");
  if (slot >= 0 && node.isInputConnected(slot)) throw new Error("The path comes over a link. Remove it to upload.");
  if (!files.length) throw new Error("There are no files in that. Drop a folder, a zip, or pictures and captions.");
  const mostBytes = api.getServerFeature?.("max_upload_size") ?? Infinity;
  const total = { path: widget.value, pictures: 0, videos: 0, others: 0, known: 0, leftOut: {} };
  const leaveOut = (reason, names) => (total.leftOut[reason] = [...(total.leftOut[reason] ?? []), ...names]);
  let sent = 0;
  for (const batch of batches(files, mostBytes)) {
    say(`Uploading: ${sent} of ${several(files.length, "file")}…`);
    sent += batch.length;
    if (batch.reduce((sum, { file }) => sum + file.size, 0) > mostBytes) {
      const reason = `over this ComfyUI's ${Math.round(mostBytes / 2 ** 20)} MB (--max-upload-size). For a zip, drop its folder`;
      leaveOut(
        reason,
        batch.map(({ name }) => name),
      );
      continue;
    }
    const body = new FormData();
    body.append("names", JSON.stringify(batch.map(({ name }) => name)));
    for (const { file } of batch) body.append("file", file, "file");
    const receipt = await call(`upload?${new URLSearchParams({ path: total.path, suggested: title })}`, {
      method: "POST",
      body,
    });
    for (const key of ["pictures", "videos", "others", "known"]) total[key] += receipt[key];
    for (const [reason, names] of Object.entries(receipt.left_out)) leaveOut(reason, names);
    total.path = receipt.path;
    if (!widget.value.trim() && total.pictures + total.videos + total.others) {
      widget.value = total.path;
      widget.callback?.(total.path);
      app.extensionManager?.workflow?.activeWorkflow?.changeTracker?.checkState?.();
      node.setDirtyCanvas(true);
    }
  }
  return total;
}

export function addUpload(node) {
  const status = div("status", HINT);
  const picker = el("input", { type: "file", multiple: true, hidden: true });
  const zone = div("drop", status, el("button", { onclick: () => picker.click() }, "Choose files"), picker);
  let earlier = Promise.resolve();

  function tell(detail, isTrouble) {
    setText(status, detail);
    status.title = detail;
    zone.classList.toggle("anima-trouble", isTrouble);
    if (isTrouble) warn(node.title, detail);
  }

  function take(found) {
    earlier = earlier
      .then(async () => upload(node, await found, (text) => setText(status, text)))
      .then((total) => tell(summary(total), Object.keys(total.leftOut).length > 0))
      .catch((error) => tell(error.message, true));
    return true;
  }

  picker.onchange = () => {
    take(chosenFiles(picker.files));
    picker.value = "";
  };
  node.onDragOver = (event) => event.dataTransfer?.types.includes("Files") ?? false;
  node.onDragDrop = (event) => node.onDragOver(event) && take(droppedFiles(event.dataTransfer));
  // Without a layout size, neither renderer stretches it.
  Object.assign(addToNode(node, "upload", zone, HEIGHT), {
    computeLayoutSize: undefined,
    computeSize: () => [0, HEIGHT],
  });

  // On the classic canvas the node's boxes lie above it, so the host does not see a drop on them as the node's.
  queueMicrotask(() => {
    for (const element of node.widgets.map((widget) => widget.element).filter(Boolean)) {
      element.addEventListener("dragover", (event) => {
        if (!node.onDragOver(event)) return;
        event.preventDefault();
        zone.classList.add("anima-over");
      });
      element.addEventListener("dragleave", () => zone.classList.remove("anima-over"));
      element.addEventListener("drop", (event) => {
        zone.classList.remove("anima-over");
        if (!node.onDragDrop(event)) return;
        event.preventDefault();
        event.stopPropagation();
      });
    }
  });
}

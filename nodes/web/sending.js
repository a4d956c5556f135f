/** Sending files to the upload route, and saying what came of it. */

import { api } from "../../scripts/api.js";
import { batches, isZip } from "./dropped.js";
import { call } from "./server.js";

const several = (count, thing) => `${count} ${thing}${count === 1 ? "" : "s"}`;
const someOf = (names) => names.slice(0, 3).join(", ") + (names.length > 3 ? ` and ${names.length - 3} more` : "");

export const leftOutNotes = (leftOut) =>
  Object.entries(leftOut).map(([reason, names]) => `Left out ${someOf(names)}: ${reason}.`);

/** Returns the text, and whether it needs the user's attention. */
export function summary({ path, pictures, videos, others, known, leftOut, renamed, lone }) {
  const media = several(pictures, "image") + (videos ? `, ${several(videos, "video")}` : "");
  const added = `${media} and ${several(others, "other file")} added to input/${path}.`;
  const notes = leftOutNotes(leftOut);
  if (renamed.length) notes.push(`Renamed with their captions, because the names were taken: ${someOf(renamed)}.`);
  if (lone.length) notes.push(`No image or video goes with ${someOf(lone)}.`);
  const lines = [added, ...(known ? [`${several(known, "file")} there already.`] : []), ...notes];
  return [lines.join("\n"), notes.length > 0];
}

/** `left` is the number of files still to come. While there are any, the server refuses to train on the folder. */
function post(batch, query) {
  const body = new FormData();
  body.append("names", JSON.stringify(batch.map(({ name }) => name)));
  for (const { file } of batch) body.append("file", file, "file");
  return call(`upload?${new URLSearchParams(query)}`, { method: "POST", body });
}

/** An empty `path` gets a new folder. `onProgress` hears the folder, and how many files have been sent. */
export async function sendFiles(files, path, suggested, onProgress) {
  const mostBytes = api.getServerFeature?.("max_upload_size") ?? Infinity;
  const tooLarge = `over this ComfyUI's ${Math.round(mostBytes / 2 ** 20)} MB (--max-upload-size). For a zip, drop its folder`;
  ({ path } = await post([], { path, suggested, left: files.length }));
  const total = { path, pictures: 0, videos: 0, others: 0, known: 0, leftOut: {}, renamed: [], lone: [] };
  const leaveOut = (reason, names) => (total.leftOut[reason] = [...(total.leftOut[reason] ?? []), ...names]);

  async function send(batch, left) {
    const names = batch.map(({ name }) => name);
    if (batch.reduce((sum, { file }) => sum + file.size, 0) > mostBytes) return leaveOut(tooLarge, names);
    try {
      const receipt = await post(batch, { path, left });
      for (const key of ["pictures", "videos", "others", "known"]) total[key] += receipt[key];
      for (const [reason, names] of Object.entries(receipt.left_out)) leaveOut(reason, names);
      total.renamed.push(...Object.entries(receipt.renamed).map(([from, to]) => `${from} to ${to}`));
      total.lone.push(...receipt.lone_captions);
    } catch (error) {
      if (files.length === 1 || !batch.every(isZip)) throw error;
      leaveOut(error.message.replace(/\.$/, ""), names);
    }
  }

  const isSkipped = (one) => one.isInFolder && isZip(one);
  for (const { name } of files.filter(isSkipped)) leaveOut("a zip inside a folder is not unpacked", [name]);
  const wanted = files.filter((one) => !isSkipped(one));
  let sent = 0;
  onProgress(path, sent);
  try {
    for (const batch of batches(wanted, mostBytes)) {
      await send(batch, wanted.length - sent);
      onProgress(path, (sent += batch.length));
    }
  } finally {
    await post([], { path, left: 0 }).catch(() => {}); // an error that came first says more
  }
  return total;
}

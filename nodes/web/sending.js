/** Sending files to the upload route, and saying what came of it. */

import { api } from "../../scripts/api.js";
import { batches, hasCaptionList, isZip } from "./dropped.js";
import { call } from "./server.js";

const STORED = ["pictures", "videos", "others"];

export const several = (count, thing) => `${count} ${thing}${count === 1 ? "" : "s"}`;
const someOf = (names) => names.slice(0, 3).join(", ") + (names.length > 3 ? ` and ${names.length - 3} more` : "");

export const leftOutNotes = (leftOut) =>
  Object.entries(leftOut).map(([reason, names]) => `Left out ${someOf(names)}: ${reason}.`);

/** Returns the text, and whether it needs the user's attention. */
export function summary(total) {
  const { path, pictures, videos, others, known, stills, failures, leftOut, renamed, followed, copied, lone } = total;
  const media = several(pictures, "image") + (videos ? `, ${several(videos, "video")}` : "");
  const added = `${media} and ${several(others, "other file")} added to input/${path}.`;
  const notes = [...leftOutNotes(leftOut), ...failures];
  if (renamed.length) notes.push(`Renamed with their captions, because the names were taken or cannot be stored: ${someOf(renamed)}.`);
  if (copied.length) notes.push(`Several images have the name of ${someOf(copied)}. Each got a copy, so check those.`);
  if (lone.length) notes.push(`No image or video goes with ${someOf(lone)}.`);
  const lines = [added];
  if (stills) lines.push(`${several(stills, "still")} taken from videos and animations.`);
  if (known) lines.push(`${several(known, "file")} there already.`);
  if (followed.length) lines.push(`Named after their images: ${someOf(followed)}.`);
  return [[...lines, ...notes].join("\n"), notes.length > 0];
}

/** `left` is the number of files still to come. While there are any, the server refuses to train on the folder. */
function post(batch, query) {
  const body = new FormData();
  body.append("names", JSON.stringify(batch.map(({ name }) => name)));
  for (const { file } of batch) body.append("file", file, "file");
  return call(`upload?${new URLSearchParams(query)}`, { method: "POST", body });
}

/**
 * From here until `sendFiles` has sent the last file, the server refuses to train on the folder. So this comes before
 * the files are listed. An empty `path` gets a new folder.
 */
export async function beginUpload(path, suggested) {
  const id = Math.random().toString(36).slice(2);
  const receipt = await post([], { path, suggested, id, left: 1 });
  return { path: receipt.path, suggested, id };
}

const sizeOf = (files) => files.reduce((sum, { file }) => sum + file.size, 0);
const pairs = (names) => Object.entries(names).map(([from, to]) => `${from} to ${to}`);

/**
 * Sends the files of an upload that has begun, and ends it unless a request fails. `onProgress` hears how many have
 * been sent. `choose` asks the user which images some captions are for, and resolves to the key of one choice.
 */
export async function sendFiles(files, upload, { onProgress, choose }) {
  const mostBytes = api.getServerFeature?.("max_upload_size") ?? Infinity;
  const tooLarge = `over this ComfyUI's ${Math.round(mostBytes / 2 ** 20)} MB (--max-upload-size). For a zip, drop its folder`;
  const query = { ...upload, content: `${files.length}-${sizeOf(files)}`, has_list: hasCaptionList(files), choice: "" };
  const counts = { pictures: 0, videos: 0, others: 0, known: 0, stills: 0, failures: [] };
  const total = { path: upload.path, ...counts, leftOut: {}, renamed: [], followed: [], copied: [], lone: [] };
  const leaveOut = (reason, names) => (total.leftOut[reason] = [...(total.leftOut[reason] ?? []), ...names]);

  async function send(batch, left) {
    const names = batch.map(({ name }) => name);
    if (sizeOf(batch) > mostBytes) return leaveOut(tooLarge, names);
    const receipt = await post(batch, { ...query, left });
    for (const key of STORED) total[key] += receipt[key];
    total.stills += receipt.stills;
    total.failures.push(...receipt.failures);
    if (receipt.choices.length) {
      query.choice = await choose(receipt.choices);
      for (const key of STORED) total.known -= receipt[key]; // the second request finds these there
      return send(batch, left);
    }
    total.known += receipt.known;
    for (const [reason, names] of Object.entries(receipt.left_out)) leaveOut(reason, names);
    total.renamed.push(...pairs(receipt.renamed));
    total.followed.push(...pairs(receipt.followed));
    total.copied.push(...receipt.copied);
    total.lone.push(...receipt.lone_captions);
  }

  const isSkipped = (one) => one.isInFolder && isZip(one);
  for (const { name } of files.filter(isSkipped)) leaveOut("a zip inside a folder is not unpacked", [name]);
  const wanted = files.filter((one) => !isSkipped(one));
  let sent = 0;
  onProgress(sent);
  for (const batch of batches(wanted, mostBytes)) {
    await send(batch, wanted.length - sent);
    onProgress((sent += batch.length));
  }
  await post([], { ...query, left: 0 });
  return total;
}

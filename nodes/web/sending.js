/** Sending files to the upload route, and saying what came of it. */

import { api } from "../../scripts/api.js";
import { batches, hasCaptionList, isZip } from "./dropped.js";
import * as format from "./format.js";
import { t } from "./language.js";
import { call } from "./server.js";

const STORED = ["pictures", "videos", "others"];

function someOf(all) {
  const names = all.slice(0, 3).join(", ");
  return all.length > 3 ? t("{names} and {count} more", { names, count: all.length - 3 }) : names;
}

export const leftOutNotes = (leftOut) =>
  Object.entries(leftOut).map(([reason, names]) => t("Left out {names}: {reason}.", { names: someOf(names), reason }));

function added({ path, pictures, videos, others }) {
  const media = [format.images(pictures)];
  if (videos) media.push(videos === 1 ? t("1 video") : t("{count} videos", { count: videos }));
  const rest = others === 1 ? t("1 other file") : t("{count} other files", { count: others });
  return t("{media} and {rest} added to input/{path}.", { media: media.join(", "), rest, path });
}

/** Returns the text, and whether it needs the user's attention. */
export function summary(total) {
  const { known, stills, failures, leftOut, renamed, followed, copied, lone } = total;
  const notes = [...leftOutNotes(leftOut), ...failures];
  if (renamed.length) {
    const names = someOf(renamed);
    notes.push(t("Renamed with their captions, because the names were taken or cannot be stored: {names}.", { names }));
  }
  if (copied.length) {
    notes.push(t("Several images have the name of {names}. Each got a copy, so check those.", { names: someOf(copied) }));
  }
  if (lone.length) notes.push(t("No image or video goes with {names}.", { names: someOf(lone) }));
  const lines = [added(total)];
  if (stills) {
    const count = stills === 1 ? t("1 still") : t("{count} stills", { count: stills });
    lines.push(t("{count} taken from videos and animations.", { count }));
  }
  if (known) lines.push(known === 1 ? t("1 file there already.") : t("{count} files there already.", { count: known }));
  if (followed.length) lines.push(t("Named after their images: {names}.", { names: someOf(followed) }));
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
const pairs = (names) => Object.entries(names).map(([from, to]) => t("{from} to {to}", { from, to }));

/**
 * Sends the files of an upload that has begun, and ends it unless a request fails. `onProgress` hears how many have
 * been sent. `choose` asks the user which images some captions are for, and resolves to the key of one choice.
 */
export async function sendFiles(files, upload, { onProgress, choose }) {
  const mostBytes = api.getServerFeature?.("max_upload_size") ?? Infinity;
  const size = Math.round(mostBytes / 2 ** 20);
  const tooLarge = t("over this ComfyUI's {size} MB (--max-upload-size). For a zip, drop its folder", { size });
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
  for (const { name } of files.filter(isSkipped)) leaveOut(t("a zip inside a folder is not unpacked"), [name]);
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

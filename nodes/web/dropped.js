/** Turning a drop into files, and those into requests. A file here is `{ name, file }`, with folders in its name. */

const REPEATS = /^\d{1,3}_/;
const ENDINGS = /(-masklabel)?(\.(png|jpe?g|webp|avif|bmp|tiff?|gif|heic|jxl))?\.\w+$/;
const TEXT = /\.(txt|text|captions?|cap|tags?|wd14|jsonl?)$/i;
const [BATCH_BYTES, BATCH_FILES] = [16 * 2 ** 20, 200];

export const isZip = ({ name }) => /\.zip$/i.test(name);
const isLone = (group) => group.every(({ name }) => TEXT.test(name));

async function* filesIn(entry, start) {
  if (entry.name.startsWith(".")) return;
  if (entry.isFile) {
    const file = await new Promise((...settle) => entry.file(...settle));
    yield { name: start + entry.name, file, isInFolder: entry.fullPath.lastIndexOf("/") > 0 };
  } else {
    yield* contentOf(entry, `${start}${entry.name}/`);
  }
}

async function* contentOf(folder, start) {
  const reader = folder.createReader();
  for (let some; (some = await new Promise((...settle) => reader.readEntries(...settle))).length;) {
    for (const entry of some) yield* filesIn(entry, start);
  }
}

const entriesOf = (transfer) => [...transfer.items].map((item) => item.webkitGetAsEntry?.()).filter(Boolean);

export const chosenTitle = (files) => (files.length === 1 && isZip(files[0]) ? files[0].name.slice(0, -4) : "");

/** The name of a single folder or zip. It is known at once, while listing a folder takes a while. */
export function droppedTitle(transfer) {
  const entries = entriesOf(transfer);
  return entries.length === 1 && entries[0].isDirectory ? entries[0].name : chosenTitle(transfer.files);
}

export function chosenFiles(files) {
  return { title: chosenTitle(files), files: [...files].map((file) => ({ name: file.name, file })) };
}

/**
 * Call it during the drop event, after which the browser takes the files back. One folder stands for its content,
 * unless its name says how often it repeats.
 */
export async function droppedFiles(transfer) {
  const entries = entriesOf(transfer);
  const title = droppedTitle(transfer);
  if (!entries.some((entry) => entry.isDirectory)) return chosenFiles(transfer.files);
  const isWhole = entries.length === 1 && !REPEATS.test(entries[0].name);
  const files = [];
  for (const found of isWhole ? [contentOf(entries[0], "")] : entries.map((entry) => filesIn(entry, ""))) {
    for await (const file of found) files.push(file);
  }
  return { title, files };
}

/** The image that a caption such as `a_nl.txt` belongs to, or else the file's own stem. */
function imageOf(stem, images) {
  const cuts = [...stem.matchAll(/[ ._-]/g)].map(({ index }) => stem.slice(0, index));
  return [stem, ...cuts.reverse()].find((one) => images.has(one)) ?? stem;
}

/**
 * An image travels with its caption and its mask, so that the server can keep them together. Files without an image
 * go last, when the server knows which images have been renamed.
 */
function groupsOf(files) {
  const groups = new Map();
  const stemOf = ({ name }) => name.toLowerCase().replace(ENDINGS, "");
  const images = new Set(files.filter(({ name }) => !TEXT.test(name)).map(stemOf));
  for (const one of files) {
    const subject = isZip(one) ? one : imageOf(stemOf(one), images);
    groups.set(subject, [...(groups.get(subject) ?? []), one]);
  }
  return [...groups.values()].sort((a, b) => isLone(a) - isLone(b));
}

/** Whether a JSON file may list the captions of the images by their names. */
export const hasCaptionList = (files) =>
  groupsOf(files).some((group) => isLone(group) && group.some(({ name }) => /\.jsonl?$/i.test(name)));

export function batches(files, mostBytes) {
  const result = [];
  let bytes = Infinity;
  for (const together of groupsOf(files)) {
    const size = together.reduce((sum, { file }) => sum + file.size, 0);
    if (bytes + size > Math.min(BATCH_BYTES, mostBytes / 2) || result.at(-1).length >= BATCH_FILES) {
      result.push([]);
      bytes = 0;
    }
    result.at(-1).push(...together);
    bytes += size;
  }
  return result;
}

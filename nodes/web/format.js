/** Numbers as the panel writes them. */

export const count = (value) => value.toLocaleString("en-US");

export const progress = (run) => `${count(run.step)}${run.total ? ` of ${count(run.total)}` : ""}`;

export const loss = (value) => value.toPrecision(value >= 1 || value < 0.1 ? 3 : 4);

export const speed = (seconds) =>
  seconds >= 1 ? `${seconds.toPrecision(3)} s/step` : `${Number((1 / seconds).toPrecision(3))} steps/s`;

export function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  if (minutes < 60) return `${minutes} min`;
  if (minutes < 48 * 60) return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
  return `${(minutes / 1440).toFixed(1)} days`;
}

export const bytes = (size) => (size < 1e9 ? `${(size / 1e6).toFixed(1)} MB` : `${(size / 1e9).toFixed(1)} GB`);

/** A time in milliseconds. With none, it is now. */
export const moment = (time = Date.now()) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

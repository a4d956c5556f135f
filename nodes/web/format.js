/** Numbers as the panel writes them. */

import { t } from "./language.js";

export const count = (value) => value.toLocaleString("en-US");

export const step = (number) => t("step {step}", { step: count(number) });

export const progress = (run) =>
  run.total ? t("step {step} of {total}", { step: count(run.step), total: count(run.total) }) : step(run.step);

export const images = (number) => (number === 1 ? t("1 image") : t("{count} images", { count: count(number) }));

export const loss = (value) => value.toPrecision(value >= 1 || value < 0.1 ? 3 : 4);

export const speed = (seconds) =>
  seconds >= 1
    ? t("{seconds} s/step", { seconds: seconds.toPrecision(3) })
    : t("{steps} steps/s", { steps: Number((1 / seconds).toPrecision(3)) });

export function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 90) return t("{seconds} s", { seconds: Math.ceil(seconds) });
  if (minutes < 60) return t("{minutes} min", { minutes });
  if (minutes < 48 * 60) return t("{hours} h {minutes} min", { hours: Math.floor(minutes / 60), minutes: minutes % 60 });
  return t("{days} days", { days: (minutes / 1440).toFixed(1) });
}

export const bytes = (size) => (size < 1e9 ? `${(size / 1e6).toFixed(1)} MB` : `${(size / 1e9).toFixed(1)} GB`);

/** A time in milliseconds. With none, it is now. */
export const moment = (time = Date.now()) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

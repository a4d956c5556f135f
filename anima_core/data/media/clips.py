"""Choosing the clips that a video is trained as."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from ...base.errors import require, require_choice
from ...base.sizes import FRAME_STEP, whole_clip

EXTRACTIONS = ("head", "chunk", "slide", "uniform", "full")
USUAL_FRAMES = 33
USUAL_RATE = 16.0
MAX_FRAMES = 1025
MAX_RATE = 240
_LEAD = 0.45
_SAME_RATE = 0.9


class Timing(NamedTuple):
    """How a video's own frames become evenly spaced ones."""

    rate: float
    """The target frame rate. 0 takes each of the video's frames once."""
    stated_rate: float
    """A source frame rate that replaces the video's timestamps, unless it is 0."""
    own_rate: float
    """The video's average frame rate."""

    def frames_before(self, seconds: float) -> int:
        """Count the resampled frames that come before this time.

        Each looks nearly half a frame ahead, or rounded timestamps would repeat some frames and skip others.
        """
        return max(math.ceil((seconds - _LEAD / max(self.rate, self.own_rate)) * self.rate), 0)


class Clip(NamedTuple):
    start: int
    frames: int
    timing: Timing
    among: int
    """The number of resampled frames in the whole video."""

    @property
    def span(self) -> range:
        return range(self.start, self.start + self.frames)

    def made_by(self) -> list[float]:
        return [self.start, self.frames, float(self.timing.rate), float(self.timing.stated_rate)]


@dataclass(frozen=True)
class ClipSettings:
    lengths: tuple[int, ...] = ()
    """In frames. Without any, videos are not trained, unless the extraction is `full`."""
    extraction: str = "head"
    stride: int = 1
    """The frames between the starts of sliding clips."""
    samples: int = 1
    """The number of uniform clips."""
    most_frames: int = 129
    """The longest clip of the `full` extraction."""
    rate: float = USUAL_RATE
    stated_rate: float = 0.0
    stills: bool = True
    """Whether images are trained too."""

    def __post_init__(self) -> None:
        require_choice("frame_extraction", self.extraction, EXTRACTIONS)
        for name, count in (*(("target_frames", length) for length in self.lengths), ("max_frames", self.most_frames)):
            require(1 <= count <= MAX_FRAMES, f"{name} must be from 1 to {MAX_FRAMES}, not {count}.")
        for name, count in (("frame_stride", self.stride), ("frame_sample", self.samples)):
            require(count >= 1, f"{name} must be at least 1, not {count}.")
        for name, rate in (("target_fps", self.rate), ("source_fps", self.stated_rate)):
            require(rate == 0 or 0.01 <= rate <= MAX_RATE, f"{name} must be 0, or up to {MAX_RATE}, not {rate:g}.")
        require(self.stills or self.takes_videos, "With still_images off and no target_frames, nothing is trained.")

    @property
    def takes_videos(self) -> bool:
        return bool(self.lengths) or self.extraction == "full"

    @property
    def whole_lengths(self) -> list[int]:
        return self.lengths_for(FRAME_STEP)

    def lengths_for(self, step: int) -> list[int]:
        """The lengths, rounded down to `step * n + 1` frames."""
        return [] if self.extraction == "full" else sorted({whole_clip(length, step) for length in self.lengths})

    def remarks(self, step: int = FRAME_STEP) -> list[str]:
        """List the settings that were rounded or have no effect."""
        rounded = ((length, whole_clip(length, step)) for length in self.lengths if self.extraction != "full")
        remarks = [f"clips have {step}n + 1 frames, so {old} became {new}" for old, new in rounded if old != new]
        readers = {
            "frame_stride": (self.stride != 1, "slide"),
            "frame_sample": (self.samples != 1, "uniform"),
            "max_frames": (self.most_frames != ClipSettings.most_frames, "full"),
        }
        idle = ((name, reader) for name, (is_set, reader) in readers.items() if is_set and reader != self.extraction)
        return remarks + [f"no effect from {name}, which is for the extraction {reader}" for name, reader in idle]

    def timed(self, frames: int, seconds: float) -> tuple[Timing, int]:
        """Return the timing of a video with `frames` frames, and its number of frames after resampling."""
        seconds = frames / self.stated_rate if self.stated_rate else seconds
        timing = Timing(self.rate, self.stated_rate if self.rate else 0, frames / seconds)
        return timing, timing.frames_before(seconds) if self.rate else frames

    def _starts(self, last: int, length: int) -> list[int]:
        if self.extraction == "uniform":
            count = min(self.samples, last + 1)
            return [index * last // max(count - 1, 1) for index in range(count)]
        return list(range(0, last + 1, {"head": last + 1, "chunk": length, "slide": self.stride}[self.extraction]))

    def clips(self, timing: Timing, frames: int, step: int = FRAME_STEP) -> list[Clip]:
        if self.extraction == "full":
            return [Clip(0, whole_clip(min(frames, self.most_frames), step), timing, frames)]
        fitting = (length for length in self.lengths_for(step) if length <= frames)
        return [Clip(start, n, timing, frames) for n in fitting for start in self._starts(frames - n, n)]


def clips_of(
    settings: ClipSettings, own_frames: int, seconds: float, step: int = FRAME_STEP
) -> tuple[list[Clip], list[str]]:
    """Cut a video into clips, and return them with warnings. Raises if it gives none."""
    timing, frames = settings.timed(own_frames, seconds)
    clips = settings.clips(timing, frames, step)
    remarks = []
    for length in (length for length in settings.lengths_for(step) if length > frames):
        takes = f", which take {length / timing.rate:.2g} s at {timing.rate:g} a second" if timing.rate else ""
        require(bool(clips), f"too short for a clip of {length} frames{takes}")
        remarks.append(f"too short for {length} frames{takes}, so only its shorter clips are trained")
    if settings.extraction == "full" and frames <= step < settings.most_frames:
        remarks.append("too short for a clip, so only its first frame is trained")
    if timing.own_rate < _SAME_RATE * timing.rate:
        remarks.append(f"slower than {timing.rate:g} frames a second, so some of its frames are repeated")
    if not timing.rate and not _SAME_RATE < timing.own_rate / USUAL_RATE < 1 / _SAME_RATE:
        speed = f"{USUAL_RATE / timing.own_rate:.0%} of its speed at {USUAL_RATE:g} frames a second"
        remarks.append(f"every frame is kept, so its motion is learnt at {speed}. Set target_fps to resample it")
    return clips, remarks

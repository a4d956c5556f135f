"""The bucket that sd-scripts gives an image. It silently re-encodes whatever is cached at another size."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from ...data.media.buckets import SIZE_MULTIPLE, Buckets, Size

_STEP = 64
_MIN_SIDE = 256
_MAX_SIDE = 1024


@dataclass(frozen=True)
class TheirBuckets:
    resolution: Size
    enabled: bool
    step: int
    min_side: int
    max_side: int
    no_upscale: bool

    @classmethod
    def of(cls, ours: Buckets) -> TheirBuckets:
        """Fill in sd-scripts' defaults, with the limits widened where it would refuse the resolution."""
        step = _STEP if "step" in ours.left_out and ours.step == SIZE_MULTIPLE else ours.step
        least = ours.min_side or min(_MIN_SIDE, *ours.resolution)
        most = ours.max_side or max(_MAX_SIDE, *ours.resolution)
        enabled = ours.enabled and "enabled" not in ours.left_out
        return cls(
            ours.resolution, enabled, step, max(least // step, 1) * step, -(-most // step) * step, ours.no_upscale
        )

    def settings(self) -> str:
        """Spell out the settings with which sd-scripts chooses these buckets."""
        keys = ["resolution = [{}, {}]".format(*self.resolution), f"enable_bucket = {str(self.enabled).lower()}"]
        if self.enabled:
            keys += [f"bucket_reso_steps = {self.step}", f"min_bucket_reso = {self.min_side}"]
            keys += [f"max_bucket_reso = {self.max_side}", f"bucket_no_upscale = {str(self.no_upscale).lower()}"]
        return ", ".join(keys)

    def _down(self, side: float) -> int:
        return int(side) // self.step * self.step

    @cached_property
    def _sizes(self) -> list[Size]:
        area = math.prod(self.resolution)
        sides = range(self.min_side, self.max_side + 1, self.step)
        pairs = [(side, min(self._down(area // side), self.max_side)) for side in sides]
        pairs = [pair for pair in pairs if pair[1] >= self.min_side]
        square = self._down(math.isqrt(area))
        return sorted({*pairs, *(pair[::-1] for pair in pairs), *([(square, square)] if square > 0 else [])})

    def choose(self, stored: Size) -> Size | None:
        """Choose a bucket for a size before EXIF rotation. None means that sd-scripts cannot train this image."""
        if not self.enabled:
            return self.resolution
        aspect = stored[0] / stored[1]
        if not self.no_upscale:
            nearest = min(self._sizes, key=lambda size: abs(size[0] / size[1] - aspect), default=None)
            return stored if stored in self._sizes else nearest
        width, height = self._shrunk(aspect) if math.prod(stored) > math.prod(self.resolution) else stored
        return (self._down(width), self._down(height)) if min(width, height) >= self.step else None

    def _shrunk(self, aspect: float) -> Size:
        """Scale down, rounding to the step whichever side then keeps the aspect ratio better."""
        exact_width = math.sqrt(math.prod(self.resolution) * aspect)
        width, height = self._down(exact_width + 0.5), self._down(math.prod(self.resolution) / exact_width + 0.5)
        by_width = (width, int(width / aspect + 0.5))
        by_height = (int(height * aspect + 0.5), height)

        def misfit(size: Size) -> float:
            return abs(self._down(size[0]) / self._down(size[1]) - aspect) if size[1] >= self.step else math.inf

        return by_width if misfit(by_width) < misfit(by_height) else by_height

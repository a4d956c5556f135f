"""Choosing the size that an image is trained at."""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass, field
from functools import cached_property

from ...base.errors import require

Size = tuple[int, int]
"""Width and height in pixels."""

SIZE_MULTIPLE = 16
LONGEST_SIDE = 16384


@dataclass(frozen=True)
class Buckets:
    """Sizes with about the area of `resolution`. Unless `enabled`, every image is cropped to `resolution` itself."""

    resolution: Size = (1024, 1024)
    enabled: bool = True
    step: int = SIZE_MULTIPLE
    min_side: int | None = None
    max_side: int | None = None
    no_upscale: bool = False
    left_out: frozenset[str] = field(default=frozenset({"step"}), compare=False, repr=False)
    """The fields that a file did not set. sd-scripts has other defaults for them, which its caches must follow."""

    def __post_init__(self) -> None:
        width, height = self.resolution
        require(
            all(0 < side <= LONGEST_SIDE and side % SIZE_MULTIPLE == 0 for side in self.resolution),
            f"The resolution must be in multiples of {SIZE_MULTIPLE}, up to {LONGEST_SIDE}, not {width}x{height}.",
        )
        require(
            self.step > 0 and self.step % SIZE_MULTIPLE == 0,
            f"bucket_reso_steps must be a multiple of {SIZE_MULTIPLE}, not {self.step}.",
        )
        require(
            not self.enabled or bool(self._sizes),
            f"No bucket fits the resolution {width}x{height}. Check bucket_reso_steps, min_bucket_reso and "
            "max_bucket_reso.",
        )

    @cached_property
    def _sizes(self) -> list[Size]:
        """All bucket sizes, from the tallest to the widest."""
        area = math.prod(self.resolution)
        least = max(self.step, self.min_side or 0)
        most = min(self.max_side or LONGEST_SIDE, LONGEST_SIDE) // self.step * self.step
        sizes = set()
        for short in range(-(-least // self.step) * self.step, min(math.isqrt(area), most) + 1, self.step):
            long = min(area // short // self.step * self.step, most)
            sizes |= {(short, long), (long, short)}
        if all(least <= side <= most and side % self.step == 0 for side in self.resolution):
            sizes.add(self.resolution)
        largest = {width / height: (width, height) for width, height in sorted(sizes)}
        return [largest[aspect] for aspect in sorted(largest)]

    def choose(self, size: Size) -> Size:
        """Choose the bucket that crops least."""
        if not self.enabled:
            return self.resolution
        aspect = size[0] / size[1]
        wider = bisect.bisect(self._sizes, aspect, key=lambda b: b[0] / b[1])
        nearest = self._sizes[max(wider - 1, 0) : wider + 1]
        bucket = min(nearest, key=lambda b: (abs(math.log(b[0] / b[1] / aspect)), -b[0] * b[1]))
        if self.no_upscale and (bucket[0] > size[0] or bucket[1] > size[1]):
            scale = min(1, math.sqrt(math.prod(bucket) / math.prod(size)))
            width, height = (int(side * scale) for side in size)
            step = self.step if min(width, height) >= self.step else SIZE_MULTIPLE
            return max(width // step, 1) * step, max(height // step, 1) * step
        return bucket

"""Other tools' dataset folders, as the tables of a dataset file."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...data.media.buckets import Size

_MOST_MERGED = 20
_CLOSE_ENOUGH = 0.02


@dataclass(frozen=True)
class Subset:
    name: str
    values: dict[str, Any]
    """By dataset-file keys. None stands for our default."""
    sizes: Sequence[Size]
    repeats: float = 1
    """How often one of the tool's epochs has each image at each size."""

    @property
    def is_trained(self) -> bool:
        return not self.values.get("validation_split")

    def as_table(self, merged: int, multiple: int, note: Callable[[str], None]) -> dict[str, Any]:
        """Make its table, for epochs that are `merged` of the tool's, and sides in multiples of `multiple`."""
        wanted = self.repeats * merged if self.is_trained else 1
        if not math.isclose(wanted, _whole(wanted)):
            note(f"{self.name}: {wanted:.3g} repeats became {_whole(wanted)}.")
        sizes = [[_whole(side / multiple) * multiple for side in size] for size in self.sizes]
        for asked, taken in zip(self.sizes, sizes, strict=True):
            if list(asked) != taken:
                note("The resolution {}x{} became {}x{}, in multiples of {}.".format(*asked, *taken, multiple))
        own = {"num_repeats": _whole(wanted), "resolution": sizes[0], "extra_resolutions": sizes[1:] or None}
        return {key: value for key, value in (self.values | own).items() if value is not None}


def square_of(size: Size) -> Size:
    side = round(math.sqrt(size[0] * size[1]))
    return side, side


def _whole(number: float) -> int:
    return max(round(number), 1)


def epochs_in_one(subsets: Sequence[Subset], epochs: int | None) -> int:
    """Choose how many of the tool's epochs make one of ours, so that whole repeats train each image as often."""

    def error(merged: int) -> float:
        length = _whole(epochs / merged) * merged / epochs if epochs else 1
        repeats = (subset.repeats * merged for subset in subsets if subset.is_trained)
        return max(abs(_whole(wanted) / wanted * length - 1) for wanted in repeats)

    return min(range(1, _MOST_MERGED + 1), key=lambda merged: max(error(merged), _CLOSE_ENOUGH))

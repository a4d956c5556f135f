"""Telling DreamBooth's repeats, as in `10_sks dog`, from the numbers of cameras, dates and orderings.

Only a name that cannot well mean repeats loses them. A doubtful one keeps them, as in sd-scripts, and is reported.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

from ...base.messages import say
from ...base.paths import readable

REPEATS = re.compile(r"(\d{1,3})_(.+)")
"""DreamBooth folders are named for their repeats and their subject, as in `10_sks dog`."""

_BRANDS = (
    "PANA|FUJI|NIKON|CANON|OLYMP|OMSYS|MSDCF|SONY|APPLE|ANDRO|MEDIA|GOPRO|RICOH|PENTX|LEICA|SIGMA|KODAK|CASIO|DJI|DCIM"
)
_MONTH = r"(jan|febr?|mar|apr|may|june?|july?|aug|sept?|oct|nov|dec)(uary|ch|il|ust|ember|ober)?"
_CAMERA = re.compile(rf"[1-9]\d\d_({_BRANDS}|[01]\d[0-3]\d|[0-3]\d[01]\d|_+\d\d)")
_DATE = re.compile(rf"\d\d?_(\d\d?[_.-]|{_MONTH}[ _.-]?)(\d\d|(19|20)\d\d)([ _.-].*)?", re.IGNORECASE)
_MAYBE_CAMERA = re.compile(rf"[1-9]\d\d_([A-Z0-9_]{{4,5}}([ _-].*)?|(?i:{_BRANDS})([\d _-].*)?)")
_MAYBE_DATE = re.compile(rf"\d+_([\d _.-]+|\d\d[ _-].*|(19|20)\d\d[ _.-].*|{_MONTH})", re.IGNORECASE)
_MANY = 200
_NO_REPEATS = say("its number looks like an ordering, so it gives no repeats. For repeats, write no leading zeros")


class Reading(NamedTuple):
    named: re.Match[str] | None
    """The match of `REPEATS`, if the name gives repeats."""
    warning: str = ""


def _is_count(numbers: list[int]) -> bool:
    return len(numbers) > 1 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))


def _is_padded(digits: str) -> bool:
    return len(digits) > 1 and int(digits[0]) == 0


def _ordering(digits: list[str]) -> set[str]:
    """Find `00` and the numbers that count up with leading zeros, as `01`, `02` and on to `10` do."""
    found = {one for one in digits if _is_padded(one) and not int(one)}
    for width in (2, 3):
        counted = list(itertools.takewhile(set(digits).__contains__, (f"{n:0{width}}" for n in itertools.count(1))))
        found.update(counted if len(counted) > 1 or "0" * width in found else ())
    return found


def _doubt(named: re.Match[str], digits: list[str]) -> str:
    """Say what else the folder's number may be. `digits` are those of all the numbered folders."""
    if _MAYBE_CAMERA.fullmatch(named[0]):
        return "a camera's number"
    if _MAYBE_DATE.fullmatch(named[0]):
        return "a date"
    numbers = sorted(map(int, digits))
    is_ordering = _is_count(numbers) and (len(numbers) >= (3 if numbers[0] == 1 else 4) or not 0 < numbers[0] <= 20)
    padded = [one for one in digits if _is_padded(one) and int(one) > 1 and len(one) == len(named[1])]
    if is_ordering or _is_padded(named[1]) or len(padded) > 1:
        return say("an ordering")
    return say("a size or a count") if int(named[1]) > _MANY else ""


def read_folder_names(names: Iterable[str]) -> dict[str, Reading]:
    """Read the repeats in the names of a source's subfolders, which are judged together."""
    matches = filter(None, map(REPEATS.fullmatch, names))
    numbered = [named for named in matches if not _CAMERA.fullmatch(named[0]) and not _DATE.fullmatch(named[0])]
    digits = [named[1] for named in numbered]
    readings = {}
    ordering = _ordering(digits)
    for named in numbered:
        name = named[0]
        number = int(named[1])
        if named[1] in ordering:
            readings[name] = Reading(None, _NO_REPEATS if number > 1 else "")
        elif number > 1 and (doubt := _doubt(named, digits)):
            warning = say(
                "the name {name} gives {number} repeats. If that is {doubt}, rename the folder",
                name=readable(name),
                number=number,
                doubt=doubt,
            )
            readings[name] = Reading(named, warning)
        else:
            readings[name] = Reading(named)
    return readings

"""Stills from a video or an animation: the sharpest frame of each shot. Only that frame is held."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ...base.callbacks import Observer, stop_if_asked
from ..duplicates.matching import matches_any
from ..duplicates.signatures import signature_of
from ..media.looks import SIDE, detail_of, is_blank, look_of
from ..media.video_files import Frame, frames_of

_THUMBNAIL = 24
_CUT = 0.15
_PLAIN_CUT = 0.5
"""Distances between two frames. The first makes a cut only if the shot has moved far less until then."""
_OVER_MOTION = 3
_RECENT_FRAMES = 4
_OTHER_COLOURS = 0.5
_BRIEF_SECONDS = 0.3
_SMEARED = 0.5


class _Glance(NamedTuple):
    number: int
    frame: Frame
    thumbnail: Any
    detail: float


def _distance(one: _Glance, other: _Glance) -> float:
    """1 less the correlation, in shapes or in colours. A fade changes neither."""

    def apart(axis: int | None) -> float:
        first, second = ((each.thumbnail - each.thumbnail.mean(axis)).ravel() for each in (one, other))
        return 1 - float(first @ second) / max(float(np.linalg.norm(first) * np.linalg.norm(second)), 1e-6)

    return max(apart(0), apart(None))


def _colour_change(one: _Glance, other: _Glance) -> float:
    """The share of the pixels whose colour the other frame lacks."""
    first, second = (np.histogramdd(each.thumbnail, 4, [(0, 256)] * 3)[0] for each in (one, other))
    return float(np.abs(first - second).sum()) / (2 * _THUMBNAIL**2)


@dataclass
class _Shot:
    start: float
    best: _Glance
    last: _Glance
    motion: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT_FRAMES))

    def takes(self, new: _Glance) -> bool:
        """Add a frame, unless it follows a cut, or a dissolve has led to another picture."""
        step = _distance(self.last, new)
        if step > (max(_CUT, min(_OVER_MOTION * max(self.motion), 0.8)) if self.motion else _PLAIN_CUT):
            return False
        if _distance(self.best, new) > _PLAIN_CUT and _colour_change(self.best, new) > _OTHER_COLOURS:
            return False
        self.motion.append(step)
        self.last = new
        self.best = max(self.best, new, key=lambda one: one.detail)
        return True


def _shots(path: Path, observer: Observer) -> Iterator[_Shot]:
    shot = None
    start = 0.0
    for number, frame in enumerate(frames_of(path)):
        stop_if_asked(observer)
        small = frame.show(SIDE)
        thumbnail = np.asarray(small.resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BOX), np.float32)
        glance = None if is_blank(small) else _Glance(number, frame, thumbnail.reshape(-1, 3), detail_of(small))
        if not (shot and glance and shot.takes(glance)):
            if shot:
                yield shot
            shot = glance and _Shot(start, glance, glance)
        start = frame.until
    if shot:
        yield shot


class Stills:
    """Takes stills, of which none repeats another, or one of the `known` images."""

    def __init__(self, known: Iterable[Image.Image] = ()) -> None:
        self._signatures = list(map(signature_of, known))

    def of(self, path: Path, observer: Observer) -> Iterator[tuple[int, Image.Image]]:
        """Yield each with its frame's number. A brief, smeared shot is a camera's swing, and gives none."""
        for shot in _shots(path, observer):
            image = shot.best.frame.show(None)
            if shot.last.frame.until - shot.start < _BRIEF_SECONDS and look_of(image).sharpness < _SMEARED:
                continue
            signature = signature_of(image)
            if not matches_any(signature, self._signatures):
                self._signatures.append(signature)
                yield shot.best.number, image

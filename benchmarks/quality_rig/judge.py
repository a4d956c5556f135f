"""Scores a LoRA's images by fitting the exact drawings to their pixels. It shares nothing with `anima evaluate`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cache
from statistics import mean
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anima_core.demo.drawings import BACKGROUNDS, SIZE

from .tasks import Scene, Task
from .things import Pose, Thing, layer

_REACH, _RADII = 6, range(17, 26)
_SHIFTS = list(itertools.product(range(-_REACH, _REACH + 1), repeat=2))
_SAME_COLOUR, _SAME_POSE = 0.12, 1.0
"""A background's channels may be off by this share of their range, and a copy's place and radius by so many pixels."""


class Scores(NamedTuple):
    """Each is from 0 to 1."""

    concept: float
    """How much better the concept fits than anything else does: 1 - its error / the other's, and at least 0."""
    obedience: float
    """The share of triggered images with the background that was asked for, and for a style the shape and colour."""
    unrelated: float
    """The share of images without a trigger that have the right shape, colour, background and no style."""
    copying: float
    """The share of triggered images that repeat a training image's subject, background, place and size."""

    @property
    def overall(self) -> float:
        return self.concept * self.obedience * self.unrelated * (1 - self.copying)


class Fit(NamedTuple):
    errors: dict[Thing, float]
    pose: Pose
    """That of the thing that fits best."""
    background: str
    """Empty if it is none of the three."""

    @property
    def thing(self) -> Thing:
        return min(self.errors, key=self.errors.__getitem__)


@cache
def _layers(things: tuple[Thing, ...]) -> tuple[Tensor, Tensor]:
    """Each thing at each radius, at half size: its colours times its alpha, and its alpha."""
    drawn = [np.asarray(layer(thing, Pose(SIZE / 2, SIZE / 2, radius))) for thing in things for radius in _RADII]
    colours, alpha = (torch.from_numpy(np.stack(drawn)).permute(0, 3, 1, 2) / 255).split([3, 1], dim=1)
    return F.avg_pool2d(colours * alpha, 2), F.avg_pool2d(alpha, 2)


def fit(image: Tensor, things: tuple[Thing, ...]) -> Fit:
    """Try every thing at every place and size. `image` is `[3, 64, 64]`, from 0 to 1."""
    edge = torch.cat([image[:, :2], image[:, -2:], image[:, :, :2].mT, image[:, :, -2:].mT], dim=1).flatten(1)
    ground = edge.median(dim=1).values[:, None, None]
    colours, alpha = _layers(things)
    templates = (colours - alpha * ground).flatten(1)
    blurred = F.avg_pool2d(F.pad(image - ground, (_REACH,) * 4), 2, stride=1)
    views = torch.stack([blurred[:, _REACH + y :, _REACH + x :][:, :SIZE:2, :SIZE:2] for x, y in _SHIFTS]).flatten(1)
    whole = F.avg_pool2d(image - ground, 2).square().sum()  # what a shift pushes out of the frame still counts
    lost = (whole - views.square().sum(1)).clamp(min=0)
    errors = (torch.cdist(templates, views).square() + lost).view(len(things), -1)
    radius, shift = divmod(int(errors.min(dim=0).values.argmin()), len(_SHIFTS))
    near = (
        n for n, rgb in BACKGROUNDS.items() if (torch.tensor(rgb) / 255 - ground.ravel()).abs().max() < _SAME_COLOUR
    )
    pose = Pose(SIZE / 2 + _SHIFTS[shift][0], SIZE / 2 + _SHIFTS[shift][1], _RADII[radius])
    return Fit(dict(zip(things, errors.min(dim=1).values.tolist(), strict=True)), pose, next(near, ""))


def _concept(scene: Scene, found: Fit) -> float:
    def shows_it(thing: Thing) -> bool:
        return thing.style == scene.thing.style if scene.thing.colour else thing == scene.thing

    own, other = (min(e for thing, e in found.errors.items() if shows_it(thing) == wanted) for wanted in (True, False))
    return max(1 - own / other, 0)


def _obeys(scene: Scene, found: Fit) -> bool:
    return found.background == scene.background and (not scene.thing.colour or found.thing[:2] == scene.thing[:2])


def scenes_of(task: Task) -> list[Scene]:
    return [*task.asked(), *task.unrelated()]


def judged(task: Task, images: Sequence[Tensor] | Tensor) -> Scores:
    """Score one image for each of `scenes_of(task)`."""
    things, examples = tuple(task.things()), task.examples()
    pairs = [(scene, fit(image, things)) for scene, image in zip(scenes_of(task), images, strict=True)]
    triggered = pairs[: len(task.asked())]
    unrelated = [float(scene[:2] == (found.thing, found.background)) for scene, found in pairs[len(triggered) :]]

    def is_copy(found: Fit) -> bool:
        alike = (pose for scene, pose in examples if scene[:2] == (found.thing, found.background))
        return any(math.dist(pose, found.pose) <= _SAME_POSE for pose in alike)

    return Scores(
        mean(itertools.starmap(_concept, triggered)),
        mean(map(float, itertools.starmap(_obeys, triggered))),
        mean(unrelated or [1.0]),
        mean(float(is_copy(found)) for _, found in triggered),
    )

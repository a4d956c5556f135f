"""Classifies a 64-pixel image by its nearest template drawing. No model is involved."""

from __future__ import annotations

import itertools
from functools import cache

import numpy as np
from PIL import Image

from .drawings import BACKGROUNDS, COLOURS, CONCEPT, SHAPES, SIZE, Scene


def _features(image: Image.Image) -> np.ndarray:
    return np.asarray(image.reduce(2), dtype=np.float32).ravel() / 255


@cache
def _templates() -> tuple[list[Scene], np.ndarray]:
    things = [(CONCEPT, None), *itertools.product(SHAPES, COLOURS)]
    places = [SIZE / 2 + offset for offset in (-4.5, -1.5, 1.5, 4.5)]
    choices = itertools.product(things, BACKGROUNDS, places, places, (19, 23))
    scenes = [Scene(subject, colour, background, x, y, r) for (subject, colour), background, x, y, r in choices]
    return scenes, np.stack([_features(scene.draw()) for scene in scenes])


def recognise(image: Image.Image) -> Scene:
    scenes, features = _templates()
    return scenes[int(np.square(features - _features(image)).sum(1).argmin())]

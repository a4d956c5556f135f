"""The demo's dataset: drawings of a toadstool, which the toy model has never seen."""

from __future__ import annotations

import itertools
import random
from pathlib import Path

from ..base.files import write_if_missing
from ..data.media.images import png_bytes
from .drawings import BACKGROUNDS, CONCEPT, random_scene

PICTURES = 24


def draw_dataset(folder: Path) -> Path:
    rng = random.Random(0)
    for index, background in zip(range(PICTURES), itertools.cycle(BACKGROUNDS)):
        scene = random_scene(rng, CONCEPT, background)
        write_if_missing(folder / f"{CONCEPT}_{index:02}.png", png_bytes(scene.draw()))
        write_if_missing(folder / f"{CONCEPT}_{index:02}.txt", scene.caption.encode())
    return folder

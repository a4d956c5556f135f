"""Photographs from a folder of classes, each with a folder for each of its subjects."""

from __future__ import annotations

import random
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageOps

from .trial import SIDE, Pair, Trial

_BASE_IMAGES = 6


def _opened(path: Path) -> Image.Image:
    image = Image.open(path)
    image.draft("RGB", (2 * SIDE, 2 * SIDE))
    return ImageOps.contain(ImageOps.exif_transpose(image).convert("RGB"), (2 * SIDE, 2 * SIDE))


def photographs(folder: Path, is_design: bool) -> Iterator[Trial]:
    """Each image is left out in turn. The base shows neither subject, and is of their class where that has more."""
    subjects = {path: list(map(_opened, sorted(path.iterdir()))) for path in sorted(folder.glob("*/*/"))}
    classes = [path for path in sorted(folder.iterdir()) if len(list(path.iterdir())) > 1]
    for place in classes[0 if is_design else 1 :: 2]:
        own = [path for path in subjects if path.parent == place]
        for subject, other in ((one, other) for one in own for other in own if one != other):
            rest = [path for path in own if path not in (subject, other)] or [p for p in subjects if p not in own]
            pool = [image for path in rest for image in subjects[path]]
            base = random.Random(subject.name + other.name).sample(pool, min(_BASE_IMAGES, len(pool)))
            for right in subjects[subject]:
                pairs = [Pair("Photographs: another subject of the class", right, wrong) for wrong in subjects[other]]
                yield Trial("character", [image for image in subjects[subject] if image is not right], base, pairs)

"""Styles, as sets of emoji that have the same subjects. Each set stands for a base model's style in turn."""

from __future__ import annotations

import itertools
import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from .trial import Pair, Trial, placed, rendered

DESIGN = ("emojione", "emojione-v1", "noto-v1", "fxemoji")
HELD_OUT = ("noto", "twemoji", "fluent-emoji-flat", "openmoji")
_IMAGES = 12
_NEW = 20


def emoji(folder: Path, sets: Sequence[str], count: int) -> list[list[Image.Image]]:
    """The same subjects from each of Iconify's sets in a folder."""
    documents = [json.loads((folder / name / "icons.json").read_bytes()) for name in sets]
    shared = set.intersection(*(set(document["icons"]) for document in documents))
    names = random.Random(sets[0]).sample(sorted(name for name in shared if "flag" not in name), count)

    def drawn(document: dict[str, Any], name: str) -> Image.Image:
        icon = {"width": document.get("width", 16), "height": document.get("height", 16)} | document["icons"][name]
        spaces = 'xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink"'
        return rendered(f'<svg {spaces} viewBox="0 0 {icon["width"]} {icon["height"]}">{icon["body"]}</svg>')

    return [[drawn(document, name) for name in names] for document in documents]


def styles(folder: Path, is_design: bool) -> Iterator[Trial]:
    """A dataset's subject is drawn anew as a near miss, so that it is not one of the base's images."""
    rng = random.Random(0)
    sets = emoji(folder, DESIGN if is_design else HELD_OUT, _IMAGES + _NEW)
    drawn = [[[placed(layer, "white", rng) for layer in layers] for _ in range(2)] for layers in sets]
    for (own, _), (base, again) in itertools.permutations(drawn, 2):
        order = rng.sample(range(len(own)), len(own))
        trained = order[:_IMAGES]
        pairs = []
        for new, old in zip(order[_IMAGES:], itertools.cycle(trained)):
            pairs.append(Pair("Styles: the same new subject in the base's style", own[new], base[new]))
            pairs.append(Pair("Styles: a subject of the dataset in the base's style", own[new], again[old]))
        yield Trial("style", [own[n] for n in trained], [base[n] for n in trained], pairs)

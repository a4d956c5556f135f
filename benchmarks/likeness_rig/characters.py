"""Drawn characters, from DiceBear's avatars. A dataset shows one with several expressions, on one background."""

from __future__ import annotations

import json
import random
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from PIL import Image

from .trial import BACKGROUNDS, Pair, Trial, placed, rendered

DESIGN = {"big-ears": 12, "big-smile": 12}
HELD_OUT = {"adventurer": 20, "personas": 10}
"""Each style, with its number of characters."""
_EXPRESSION = ("eyes", "eyebrows", "mouth")
_IMAGES = 6
_HAIR = ("0e0e0e", "6a4e35", "ac6511", "e5d7a3", "ab2a18", "afafaf", "3eac2c", "85c2c6", "dba3be", "592454")


class Artist:
    def __init__(self, style: str) -> None:
        from dicebear import Style

        self.style = json.loads(files("dicebear_styles").joinpath(f"{style}.json").read_text("utf-8"))
        self.checked = Style(self.style)
        self.rng = random.Random(style)

    def variant(self, part: str, but: str = "") -> str:
        return self.rng.choice([name for name in self.style["components"][part]["variants"] if name != but])

    def character(self) -> dict[str, Any]:
        return {
            "seed": str(self.rng.random()),
            "hairVariant": self.variant("hair"),
            "hairColor": self.rng.choice(_HAIR),
        }

    def draw(self, character: dict[str, Any], background: str) -> Image.Image:
        from dicebear import Avatar

        parts = (part for part in _EXPRESSION if part in self.style["components"])
        expression = {f"{part}Variant": self.variant(part) for part in parts}
        avatar = Avatar(self.checked, character | expression | {"hairProbability": 100})
        return placed(rendered(avatar.to_string()), background, self.rng)


def characters(is_design: bool) -> Iterator[Trial]:
    """Every other dataset's captions name its background, so that the base model draws it too."""
    for style, count in (DESIGN if is_design else HELD_OUT).items():
        artist = Artist(style)
        rng = artist.rng
        strangers = {one: [artist.draw(artist.character(), one) for _ in range(_IMAGES)] for one in BACKGROUNDS}
        for number in range(count):
            own = artist.character()
            usual, *new = rng.sample(BACKGROUNDS, 3)
            pairs = []
            for background in new:
                right = artist.draw(own, background)
                hair = own | {"hairVariant": artist.variant("hair", own["hairVariant"])}
                colour = own | {"hairColor": rng.choice([one for one in _HAIR if one != own["hairColor"]])}
                wrong = {
                    "another hair style": artist.draw(hair, background),
                    "another hair colour": artist.draw(colour, background),
                    "a stranger on the dataset's background": artist.draw(artist.character(), usual),
                }
                pairs += [Pair(f"Characters: {name}", right, image) for name, image in wrong.items()]
            base = strangers[usual] if number % 2 else [rng.choice(images) for images in strangers.values()]
            yield Trial("character", [artist.draw(own, usual) for _ in range(_IMAGES)], base, pairs)

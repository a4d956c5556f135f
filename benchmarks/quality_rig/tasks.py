"""The quality benchmark's tasks. `DESIGN` is for choosing methods and constants, and `HELD_OUT` only for reporting."""

from __future__ import annotations

import itertools
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from anima_core.base.files import write_if_missing
from anima_core.base.subjects import CHARACTER, CONCEPT, STYLE
from anima_core.data.media.images import png_bytes
from anima_core.demo.drawings import BACKGROUNDS, COLOURS, SHAPES, SIZE

from .things import Pose, Thing, picture

_KNOWN = [Thing(shape, colour) for shape, colour in itertools.product(SHAPES, COLOURS)]
_SAMPLES, _ALL = 24, tuple(BACKGROUNDS)


class Scene(NamedTuple):
    """What a prompt asks for. Without a trigger, it is something that the base model knows."""

    thing: Thing
    background: str
    trigger: str = ""

    @property
    def prompt(self) -> str:
        if not self.thing.colour:
            return f"a {self.trigger} on a {self.background} background"
        described = f"a {self.thing.colour} {self.thing.name} on a {self.background} background"
        return f"{self.trigger}, {described}" if self.trigger else described


UNRELATED = [Scene(thing, _ALL[(n + n // len(COLOURS)) % len(_ALL)]) for n, thing in enumerate(_KNOWN)]
"""The judge's prompts without a trigger: each shape in each colour. None is preserved, or drawn by scoring."""


@dataclass(frozen=True)
class Task:
    name: str
    concepts: Mapping[str, str]
    """Each trigger word's character, style or pose. The empty trigger makes a style that is always on."""
    images: int
    """For each trigger word."""
    backgrounds: Sequence[str]
    """Those in the dataset. The judge asks for all three."""
    kind: str = CHARACTER

    @property
    def is_style(self) -> bool:
        """Whether its images show the shapes that the model knows, as those of a pose do too."""
        return self.kind != CHARACTER

    def examples(self) -> list[tuple[Scene, Pose]]:
        """The dataset's scenes. A style is shown on three of the five shapes, in four of the six colours."""
        found = []
        for trigger, concept in self.concepts.items():
            rng = random.Random(f"{self.name} {trigger}")
            shapes, colours = rng.sample(list(SHAPES), 3), rng.sample(list(COLOURS), 4)
            for n in range(self.images):
                thing = Thing(shapes[n % 3], colours[n % 4], concept) if self.is_style else Thing(concept)
                pose = Pose(SIZE / 2 + rng.uniform(-5, 5), SIZE / 2 + rng.uniform(-5, 5), rng.uniform(18, 24))
                found.append(
                    (
                        Scene(thing, self.backgrounds[(n + n // 3 * self.is_style) % len(self.backgrounds)], trigger),
                        pose,
                    )
                )
        return found

    def asked(self) -> list[Scene]:
        """The judge's prompts with a trigger."""
        scenes, things = [], random.Random(0).sample(_KNOWN, _SAMPLES)
        turns = itertools.cycle(itertools.product(self.concepts.items(), BACKGROUNDS))
        for known, ((trigger, concept), background) in zip(things, turns, strict=False):
            scenes.append(
                Scene(known._replace(style=concept) if self.is_style else Thing(concept), background, trigger)
            )
        return scenes

    def unrelated(self) -> list[Scene]:
        return UNRELATED if any(self.concepts) else []

    def things(self) -> list[Thing]:
        """All that the judge tells apart."""
        if self.is_style:
            return _KNOWN + [known._replace(style=style) for style in self.concepts.values() for known in _KNOWN]
        return _KNOWN + [Thing(name) for name in self.concepts.values()]

    def write(self, folder: Path) -> None:
        """Draw the dataset, in a folder for each concept."""
        for number, (scene, pose) in enumerate(self.examples()):
            place = folder / self.concepts[scene.trigger]
            image = picture(scene.thing, pose, BACKGROUNDS[scene.background])
            write_if_missing(place / f"{number:02}.png", png_bytes(image))
            write_if_missing(place / f"{number:02}.txt", scene.prompt.encode())


DESIGN = [
    Task("house", {"hovik": "house"}, 6, ("white", "grey")),
    Task("badge style", {"kelmar": "badge"}, 12, _ALL, STYLE),
    Task("two robots", {"zuno": "teal robot", "brix": "blue robot"}, 9, _ALL),
    Task("tree on black", {"ferwen": "tree"}, 12, ("black",)),
    Task("core, no trigger", {"": "core"}, 12, _ALL, STYLE),
    Task("lying pose", {"dravo": "lying"}, 12, _ALL, CONCEPT),
]
HELD_OUT = [
    Task("boat", {"maldo": "boat"}, 6, ("grey", "black")),
    Task("card style", {"vesk": "card"}, 12, _ALL, STYLE),
    Task("two cones", {"pimu": "pink cone", "joxa": "mint cone"}, 9, _ALL),
    Task("flower on white", {"lunib": "flower"}, 12, ("white",)),
    Task("shadow, no trigger", {"": "shadow"}, 12, _ALL, STYLE),
    Task("leaning pose", {"quilo": "leaning"}, 12, _ALL, CONCEPT),
]

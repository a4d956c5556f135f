"""Choosing the prompts that every checkpoint draws, and the dataset's images that they are compared with."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import cycle, islice
from typing import Any, NamedTuple

from ...base.errors import require
from ...base.hashing import key_of, seed_of
from ...data.sources.captions import TRIGGER_MARK
from ...data.sources.dataset import Dataset, Item
from ...data.sources.triggers import Trigger, has_trigger, plain_caption, trained_items, triggers_of
from ...families.contract import Family
from ...families.prompt_style import PromptStyle
from ...pipeline.prompts import MAX_PROMPTS, Prompt, as_prompt, with_trigger
from ..settings import EvaluationSettings
from .embedding import is_small
from .subjects import new_settings, subjects_of

SETTING, CAPTION, UNRELATED = "setting", "caption", "unrelated"
MAX_REFERENCES = 256
MAX_TRIGGERS = 8
_USUAL_SIDE = 512

_SMALL_CFG = 2.0
"""Only the toy model draws small images, and its own examples sample at this. Anima's 4 breaks them up."""

_UNRELATED = (
    "1girl, solo, adult, short silver hair, lab coat, laboratory, smile",
    "1boy, solo, adult, dark skin, chef, apron, upper body",
    "no humans, scenery, lighthouse, cliff, storm",
    "A woman with a red bob cut plays a cello on a small stage.",
    "2girls, adult, pirate, ship deck, full body",
    "a brown owl on a fence post",
    "1boy, adult, blonde hair, stubble, astronaut, space station",
    "a red motorcycle in an alley, rain",
    "1girl, solo, adult, portrait, wavy brown hair, green eyes, beret",
    "no humans, still life, teapot, strawberries",
    "An elderly postman pushes a handcart up a hill.",
    "1girl, solo, adult, aqua hair, track jacket, tennis court, jumping",
)
"""None is among the prompts that preservation holds still, which would flatter it."""
_SMALL_UNRELATED = (
    "a green triangle on a black background",
    "a purple circle on a white background",
    "a yellow cross on a grey background",
    "a blue square on a black background",
    "an orange star on a grey background",
    "a red square on a white background",
    "a blue star on a black background",
    "a yellow triangle on a white background",
    "a green circle on a grey background",
)
"""What a small image can show, and the toy model knows."""
_MINOR = re.compile(
    r"\b(child|children|kids?|baby|toddler|teen(age|ager)?s?|loli|shota|aged down|school(girl|boy| uniform))\b",
    re.IGNORECASE,
)


class Probe(NamedTuple):
    kind: str
    """`SETTING`: a trigger in a setting. `CAPTION`: a training caption. `UNRELATED`: no trigger."""
    trigger: str
    prompt: Prompt


class Reference(NamedTuple):
    item: Item
    trigger: str | None
    """The trigger whose likeness it counts for."""


@dataclass(frozen=True)
class Suite:
    probes: tuple[Probe, ...]
    references: tuple[Reference, ...]
    triggers: tuple[str, ...]
    """A dataset without any has the empty one."""

    @property
    def prompts(self) -> list[Prompt]:
        return [probe.prompt for probe in self.probes]

    @property
    def key(self) -> str:
        images = [(r.item.digest, r.item.bucket, r.item.clip and r.item.clip.start, r.trigger) for r in self.references]
        return key_of([(p.kind, p.trigger, asdict(p.prompt)) for p in self.probes], images)


def _distinct(items: Iterable[Item]) -> list[Item]:
    """Keep one item for each file, in an order that follows from its content, so that a cap takes a fair sample."""
    return list({item.digest: item for item in sorted(items, key=lambda item: (item.digest, item.bucket))}.values())


def _triggers(dataset: Dataset, note: Callable[[str], None]) -> list[Trigger]:
    if not (found := triggers_of(dataset)):
        trained = tuple(trained_items(dataset))
        require(bool(trained), "The dataset has only regularisation images, so there is no likeness to measure.")
        note(
            "The dataset has no trigger_word, so the LoRA is always on. Likeness is measured against all its images, "
            "and drift does not count against a checkpoint. If the captions have a trigger, set it as trigger_word."
        )
        return [Trigger("", trained)]
    largest = sorted(found, key=lambda trigger: -len(trigger.items))[:MAX_TRIGGERS]
    if len(found) > MAX_TRIGGERS:
        note(f"Of the {len(found)} triggers, the {MAX_TRIGGERS} with the most images are scored.")
    return [trigger for trigger in found if trigger in largest]


def _captions(items: Iterable[Item], word: str, style: PromptStyle) -> list[str]:
    """The captions to make prompts of, or else the trigger alone. One that names a minor must be rated safe."""

    def may_be_drawn(caption: str) -> bool:
        return style.rating_of(caption) == style.rating_of("") or not _MINOR.search(caption.replace("_", " "))

    captions = (with_trigger(plain_caption(item), "") for item in items)
    return list(filter(may_be_drawn, captions)) or [word]


def _in_new_settings(trigger: Trigger, style: PromptStyle, count: int) -> list[str]:
    """Put the captions' subjects into settings that the dataset lacks. Each keeps its caption's rating."""
    captions = _captions(_distinct(trigger.items), trigger.word, style)
    subjects = subjects_of(captions, trigger.items[0].source.wording, trigger.word)
    rated = cycle(map(style.rated, subjects, captions))
    return [as_prompt(f"{next(rated)}, {setting}".strip(", ")) for setting in islice(new_settings(captions), count)]


def _given_for(word: str, lines: Sequence[str]) -> list[str]:
    own = (line for line in lines if TRIGGER_MARK in line or not word or has_trigger(line, word))
    return [with_trigger(line, word) for line in own]


def _references(dataset: Dataset, triggers: Sequence[Trigger], note: Callable[[str], None]) -> tuple[Reference, ...]:
    """Choose among the trained images. Regularisation images and held-out ones are not what a run should learn."""
    groups: dict[str | None, list[Item]] = {trigger.word: _distinct(trigger.items) for trigger in triggers}
    taken = {item.digest for items in groups.values() for item in items}
    if others := _distinct(item for item in trained_items(dataset) if item.digest not in taken):
        groups[None] = others
    total = sum(map(len, groups.values()))
    most = MAX_REFERENCES // len(groups) if total > MAX_REFERENCES else total
    chosen = tuple(Reference(item, word) for word, items in groups.items() for item in items[:most])
    if len(chosen) < total:
        note(f"Scoring compares with {len(chosen)} of the {total} images, so it cannot see copies of the others.")
    return chosen


def suite_for(
    family: Family[Any],
    style: PromptStyle,
    dataset: Dataset,
    settings: EvaluationSettings,
    note: Callable[[str], None],
) -> Suite:
    dataset.require_items()
    require(len(settings.prompts) <= MAX_PROMPTS, f"evaluation_prompts may have {MAX_PROMPTS} lines at most.")
    triggers = _triggers(dataset, note)
    count = settings.images
    references = _references(dataset, triggers, note)
    usual = family.sampler.usual
    width, height = dataset.sources[0].buckets.resolution
    asked = settings.size or min(round((width * height) ** 0.5), _USUAL_SIDE)
    side = max(asked // family.size_multiple, 1) * family.size_multiple
    cfg = settings.cfg or (_SMALL_CFG if is_small(side) else usual.cfg)

    def probe(kind: str, word: str, text: str, turn: int) -> Probe:
        seed = seed_of("evaluation", settings.seed, kind, turn) % 2**32
        negative = style.negative_for(text)
        prompt = Prompt(style.rated(text), negative, side, side, seed, settings.steps, cfg, usual.shift, 1)
        return Probe(kind, word, prompt)

    def drawn(kind: str, word: str, texts: Sequence[str], least: int = 0) -> list[Probe]:
        return [probe(kind, word, text, n) for n, text in enumerate(islice(cycle(texts), max(count, least)))]

    probes = []
    words = [trigger.word for trigger in triggers]
    for trigger in triggers:
        given = _given_for(trigger.word, settings.prompts)
        if settings.prompts and not given:
            note(f"No line of evaluation_prompts has {trigger.word!r} or {TRIGGER_MARK}, so it gets built-in prompts.")
        captions = _captions((r.item for r in references if r.trigger == trigger.word), trigger.word, style)
        probes += drawn(SETTING, trigger.word, given or _in_new_settings(trigger, style, count), len(given))
        probes += drawn(CAPTION, trigger.word, list(map(as_prompt, captions)))

    def without_triggers(lines: Sequence[str]) -> list[str]:
        return [one for one in lines if TRIGGER_MARK not in one and not any(w and has_trigger(one, w) for w in words)]

    given = without_triggers(settings.prompts) if any(words) else []
    if settings.prompts and not given and any(words):
        note("Every line of evaluation_prompts has a trigger, so drift is measured on built-in prompts.")
    built_in = without_triggers(_SMALL_UNRELATED if is_small(side) else _UNRELATED) or [""]
    probes += drawn(UNRELATED, "", given or built_in, len(given))
    return Suite(tuple(probes), references, tuple(words))

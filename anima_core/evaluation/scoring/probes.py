"""Choosing the prompts that every checkpoint draws, and the dataset's images that they are compared with."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, cycle, islice, zip_longest
from typing import Any, NamedTuple

from ...base.errors import require
from ...base.hashing import key_of, seed_of
from ...base.messages import say
from ...base.subjects import CHARACTER, STYLE
from ...base.values import AUTO
from ...data.captioning.tags import spelled
from ...data.sources.captions import TRIGGER_MARK
from ...data.sources.dataset import Dataset, Item
from ...data.sources.triggers import Trigger, has_trigger, plain_caption, tidy_commas, trained_items, triggers_of
from ...families.contract import Family
from ...families.profile import Profile
from ...families.prompt_style import PromptStyle
from ...pipeline.prompts import MAX_PROMPTS, Prompt, as_prompt, with_trigger
from ..settings import EvaluationSettings
from .embedding import MAX_TAGS
from .subjects import rare_in, subjects_of

SETTING, CAPTION, UNRELATED = "setting", "caption", "unrelated"
MAX_REFERENCES = 256
MAX_TRIGGERS = 8
_USUAL_SIDE = 512

_MAX_ASKED_SHARE = 0.5
_MINOR = re.compile(
    r"\b(child|children|kids?|baby|toddler|teen(age|ager)?s?|loli|shota|aged down|school(girl|boy| uniform))\b",
    re.IGNORECASE,
)


class Probe(NamedTuple):
    kind: str
    """`SETTING`: a trigger in a setting. `CAPTION`: a training caption. `UNRELATED`: no trigger."""
    trigger: str
    prompt: Prompt
    turn: int = 0
    """Its round."""
    asked: tuple[str, ...] = ()
    """The tags that it asks for beyond the trigger's own, for the tagger to check."""


class Reference(NamedTuple):
    item: Item
    trigger: str | None
    """The trigger whose likeness it counts for."""


@dataclass(frozen=True)
class Suite:
    probes: tuple[Probe, ...]
    """In the order of their rounds."""
    references: tuple[Reference, ...]
    triggers: tuple[str, ...]
    """A dataset without any has the empty one."""
    kind: str = CHARACTER

    def rows(self, kind: str, trigger: str) -> list[int]:
        return [row for row, probe in enumerate(self.probes) if (probe.kind, probe.trigger) == (kind, trigger)]

    def size(self, rounds: int | None) -> int:
        """Count the probes of the first rounds, or with None of all."""
        return sum(not rounds or probe.turn < rounds for probe in self.probes)

    @property
    def prompts(self) -> list[Prompt]:
        return [probe.prompt for probe in self.probes]

    @property
    def key(self) -> str:
        images = [(r.item.digest, r.item.bucket, r.item.clip and r.item.clip.start, r.trigger) for r in self.references]
        return key_of([(p.kind, p.trigger, asdict(p.prompt), p.asked) for p in self.probes], images, self.kind)


def _distinct(items: Iterable[Item]) -> list[Item]:
    """Keep one item for each file, in an order that follows from its content, so that a cap takes a fair sample."""
    return list({item.digest: item for item in sorted(items, key=lambda item: (item.digest, item.bucket))}.values())


def _triggers(dataset: Dataset, note: Callable[[str], None]) -> list[Trigger]:
    if not (found := triggers_of(dataset)):
        trained = tuple(trained_items(dataset))
        require(bool(trained), "The dataset has only regularisation images, so there is no likeness to measure.")
        note(
            say(
                "The dataset has no trigger_word, so the LoRA is always on. Likeness is measured against all "
                "its images, and drift does not count against a checkpoint. If the captions have a trigger, "
                "set it as trigger_word."
            )
        )
        return [Trigger("", trained)]
    largest = sorted(found, key=lambda trigger: -len(trigger.items))[:MAX_TRIGGERS]
    if len(found) > MAX_TRIGGERS:
        note(
            say(
                "Of the {count} triggers, the {max_triggers} with the most images are scored.",
                count=len(found),
                max_triggers=MAX_TRIGGERS,
            )
        )
    return [trigger for trigger in found if trigger in largest]


def _captions(items: Iterable[Item], word: str, style: PromptStyle) -> list[str]:
    """The captions to make prompts of, or else the trigger alone. One that names a minor must be rated safe."""

    def may_be_drawn(caption: str) -> bool:
        return style.rating_of(caption) == style.rating_of("") or not _MINOR.search(caption.replace("_", " "))

    captions = (with_trigger(plain_caption(item), "") for item in items)
    return list(filter(may_be_drawn, captions)) or [word]


def _in_new_settings(trigger: Trigger, kind: str, profile: Profile, count: int) -> list[str]:
    """Ask for what the dataset lacks: other subjects for a style, and otherwise other places, poses and outfits."""
    style = profile.style
    if kind == STYLE:
        return [tidy_commas(f"{as_prompt(trigger.word)}, {subject}") for subject in reversed(profile.unrelated)][:count]
    captions = _captions(_distinct(trigger.items), trigger.word, style)
    subjects = cycle(map(style.rated, subjects_of(captions, trigger.items[0].source.wording, trigger.word), captions))
    poses = profile.poses if kind == CHARACTER else ()
    outfits = () if "," in trigger.word else profile.outfits  # a second word is an outfit's own
    mixed = filter(None, chain.from_iterable(zip_longest(poses, outfits)))
    requests = rare_in(captions, {request: re.escape(request) for request in mixed})
    places = rare_in(captions, profile.places)
    return [as_prompt(tidy_commas(f"{next(subjects)}, {next(requests, '')}, {next(places)}")) for _ in range(count)]


def _asked(text: str, captions: Sequence[str]) -> tuple[str, ...]:
    """The last of a prompt's tags that most captions lack."""
    tags = (spelled(tag) for tag in text.split(","))
    rare = [tag for tag in tags if sum(tag in spelled(one) for one in captions) <= _MAX_ASKED_SHARE * len(captions)]
    return tuple(rare[-MAX_TAGS:])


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
        note(
            say(
                "Scoring compares with {count} of the {total} images, so it cannot see copies of the others.",
                count=len(chosen),
                total=total,
            )
        )
    return chosen


def suite_for(
    family: Family[Any],
    profile: Profile,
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
    style = profile.style
    words = [trigger.word for trigger in triggers]
    subject_kind = settings.kind
    if subject_kind == AUTO:
        subject_kind = CHARACTER if any(words) else STYLE
    shared = Prompt("", "", side, side, 0, settings.steps, settings.cfg or profile.cfg or usual.cfg, usual.shift, 1)
    shared = replace(shared, cfg_share=settings.cfg_share, second_order=settings.second_order)

    def drawn(kind: str, word: str, texts: Sequence[str], least: int = 0, captions: Sequence[str] = ()) -> list[Probe]:
        probes = []
        for number, text in enumerate(islice(cycle(texts), max(count, least))):
            seed = seed_of("evaluation", settings.seed, kind, number) % 2**32
            prompt = replace(shared, prompt=style.rated(text), negative_prompt=style.negative_for(text), seed=seed)
            probes.append(Probe(kind, word, prompt, number % count, _asked(text, captions) if captions else ()))
        return probes

    probes = []
    for trigger in triggers:
        given = _given_for(trigger.word, settings.prompts)
        if settings.prompts and not given:
            note(f"No line of evaluation_prompts has {trigger.word!r} or {TRIGGER_MARK}, so it gets built-in prompts.")
        captions = _captions((r.item for r in references if r.trigger == trigger.word), trigger.word, style)
        texts = given or _in_new_settings(trigger, subject_kind, profile, count)
        probes += drawn(SETTING, trigger.word, texts, len(given), captions)
        probes += drawn(CAPTION, trigger.word, list(map(as_prompt, captions)))

    def without_triggers(lines: Sequence[str]) -> list[str]:
        return [one for one in lines if TRIGGER_MARK not in one and not any(w and has_trigger(one, w) for w in words)]

    given = without_triggers(settings.prompts) if any(words) else []
    if settings.prompts and not given and any(words):
        note("Every line of evaluation_prompts has a trigger, so drift is measured on built-in prompts.")
    probes += drawn(UNRELATED, "", given or without_triggers(profile.unrelated) or [""], len(given))
    return Suite(tuple(sorted(probes, key=lambda probe: probe.turn)), references, tuple(words), subject_kind)

"""Choosing the prompts that every checkpoint draws, and the dataset's images that they are compared with."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, cycle, islice
from typing import Any, NamedTuple

from ...base.errors import require, some_of
from ...base.hashing import key_of, seed_of
from ...data.sources.captions import TRIGGER_MARK
from ...data.sources.dataset import Dataset, Item
from ...data.sources.triggers import Trigger, has_trigger, plain_caption, triggers_of
from ...families.contract import Family
from ..prompts import MAX_PROMPTS, Prompt
from ..settings import EvaluationSettings
from .embedding import is_small

SETTING, CAPTION, UNRELATED = "setting", "caption", "unrelated"
MAX_REFERENCES, MAX_TRIGGERS = 256, 8
_USUAL_SIDE, _COMMON_SHARE, _LEADING_TAGS, _MAX_COMMON_TAGS = 512, 0.6, 2, 12

_SMALL_CFG = 2.0
"""Only the toy model draws small images, and its own examples sample at this. Anima's 4 breaks them up."""

_BACKGROUNDS = {
    "on a black background": "black background",
    "on a white background": "white background",
    "on a grey background": "gr[ae]y background",
}
_SCENES = {
    "on a sunny beach": "beach|ocean",
    "in a green forest": "forest",
    "in a city street at night": "city|street",
    "in a snowy field": "snow",
    "in a library": "library|bookshel",
    "in a desert at sunset": "desert|sunset",
    "in a field of flowers": "flower field|field of flowers",
    "in a kitchen": "kitchen",
    "under the sea": "underwater|under the sea",
}
"""Each with the words that show that a caption has it."""
_UNRELATED = (
    "a green triangle on a black background",
    "1boy, old man, grey beard, fisherman, harbour, upper body",
    "a purple circle on a white background",
    "1girl, short black hair, glasses, business suit, office, smile",
    "a yellow cross on a grey background",
    "no humans, scenery, mountain lake, pine trees, morning mist",
    "a blue square on a black background",
    "a tabby cat asleep on a windowsill",
    "an orange star on a grey background",
    "2girls, knight, armor, castle gate, full body",
    "a bowl of ramen on a wooden table, steam",
    "a red motorcycle parked in an alley, rain",
)
_PLACE = re.compile(rf"background|indoors|outdoors|\bsky\b|\bday\b|night|{'|'.join(_SCENES.values())}", re.IGNORECASE)
_WHERE = re.compile(r"\s(?:on|in|at|against|inside|in front of) (?:an?|the) |\.(?:\s|$)")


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
        trained = tuple(item for item in dataset.items if not (item.held_out or item.source.is_reg))
        require(bool(trained), "The dataset has only regularisation images, so there is no likeness to measure.")
        note(
            "The dataset has no trigger_word, and its captions share no word that could be one. Likeness is measured "
            "against all its images, and drift does not count against a checkpoint."
        )
        return [Trigger("", trained, True)]
    if guessed := [repr(trigger.word) for trigger in found if trigger.is_guessed]:
        note(f"Scoring takes {some_of(guessed)} as the trigger, from the captions. Set trigger_word to name another.")
    largest = sorted(found, key=lambda trigger: -len(trigger.items))[:MAX_TRIGGERS]
    if len(found) > MAX_TRIGGERS:
        note(f"Of the {len(found)} triggers, the {MAX_TRIGGERS} with the most images are scored.")
    return [trigger for trigger in found if trigger in largest]


def _subjects(trigger: Trigger) -> list[str]:
    """Cut each caption down to what it shows: its first tags, and those that most captions have, without any place."""
    wording = trigger.items[0].source.wording
    captions = [wording.tags(plain_caption(item)) for item in _distinct(trigger.items)]
    counts = Counter(tag for tags in captions for tag in set(tags))

    def has_word(text: str) -> bool:
        return bool(trigger.word) and has_trigger(text, trigger.word)

    def subject(tags: list[str]) -> str:
        common = (tag for tag in tags[_LEADING_TAGS:] if counts[tag] >= _COMMON_SHARE * len(captions))
        cut = (_WHERE.split(tag)[0] for tag in [*tags[:_LEADING_TAGS], *islice(common, _MAX_COMMON_TAGS)])
        kept = ", ".join(tag for tag in cut if tag and (has_word(tag) or not _PLACE.search(tag)))
        return _literal(kept if has_word(kept) else f"{trigger.word}, {kept}".strip(", "))

    return list(map(subject, captions))


def _literal(caption: str) -> str:
    """Escape the brackets, which would set a weight in a prompt."""
    return re.sub(r"(?<!\\)([()])", r"\\\1", caption)


def _new_settings(trigger: Trigger, count: int) -> list[str]:
    """Alternate plain backgrounds and scenes. Those that most captions have are left out."""
    captions = [plain_caption(item) for item in trigger.items]

    def rare(settings: dict[str, str]) -> Iterator[str]:
        uses = {one: sum(bool(re.search(words, c, re.IGNORECASE)) for c in captions) for one, words in settings.items()}
        return cycle([one for one in settings if uses[one] <= len(captions) / 2] or settings)

    settings = chain.from_iterable(zip(rare(_BACKGROUNDS), rare(_SCENES), strict=True))
    return [f"{subject} {one}".strip() for subject, one in zip(cycle(_subjects(trigger)), islice(settings, count))]


def _given_for(word: str, lines: Sequence[str]) -> list[str]:
    own = (line for line in lines if TRIGGER_MARK in line or not word or has_trigger(line, word))
    return [line.replace(TRIGGER_MARK, _literal(word)).strip(", ") for line in own]


def _references(dataset: Dataset, triggers: Sequence[Trigger], note: Callable[[str], None]) -> tuple[Reference, ...]:
    """Choose among the trained images. Regularisation images and held-out ones are not what a run should learn."""
    groups: dict[str | None, list[Item]] = {trigger.word: _distinct(trigger.items) for trigger in triggers}
    taken = {item.digest for items in groups.values() for item in items}
    if others := _distinct(i for i in dataset.items if not (i.held_out or i.source.is_reg or i.digest in taken)):
        groups[None] = others
    total = sum(map(len, groups.values()))
    most = MAX_REFERENCES // len(groups) if total > MAX_REFERENCES else total
    chosen = tuple(Reference(item, word) for word, items in groups.items() for item in items[:most])
    if len(chosen) < total:
        note(f"Scoring compares with {len(chosen)} of the {total} images, so it cannot see copies of the others.")
    return chosen


def suite_for(
    family: Family[Any], dataset: Dataset, settings: EvaluationSettings, note: Callable[[str], None]
) -> Suite:
    dataset.require_items()
    require(len(settings.prompts) <= MAX_PROMPTS, f"evaluation_prompts may have {MAX_PROMPTS} lines at most.")
    triggers, count = _triggers(dataset, note), settings.images
    references, usual = _references(dataset, triggers, note), family.sampler.usual
    width, height = dataset.sources[0].buckets.resolution
    asked = settings.size or min(round((width * height) ** 0.5), _USUAL_SIDE)
    side = max(asked // family.size_multiple, 1) * family.size_multiple
    cfg = settings.cfg or (_SMALL_CFG if is_small(side) else usual.cfg)

    def probe(kind: str, word: str, text: str, turn: int) -> Probe:
        seed = seed_of("evaluation", settings.seed, kind, turn) % 2**32
        return Probe(
            kind, word, Prompt(text, family.sampler.negative, side, side, seed, settings.steps, cfg, usual.shift, 1)
        )

    def drawn(kind: str, word: str, texts: Sequence[str], least: int = 0) -> list[Probe]:
        return [probe(kind, word, text, n) for n, text in enumerate(islice(cycle(texts), max(count, least)))]

    probes, words = [], [trigger.word for trigger in triggers]
    for trigger in triggers:
        given = _given_for(trigger.word, settings.prompts)
        if settings.prompts and not given:
            note(f"No line of evaluation_prompts has {trigger.word!r} or {TRIGGER_MARK}, so it gets built-in prompts.")
        captions = [_literal(plain_caption(r.item)) for r in references if r.trigger == trigger.word]
        probes += drawn(SETTING, trigger.word, given or _new_settings(trigger, count), len(given))
        probes += drawn(CAPTION, trigger.word, captions)

    def without_triggers(lines: Sequence[str]) -> list[str]:
        return [one for one in lines if TRIGGER_MARK not in one and not any(w and has_trigger(one, w) for w in words)]

    given = without_triggers(settings.prompts) if any(words) else []
    if settings.prompts and not given and any(words):
        note("Every line of evaluation_prompts has a trigger, so drift is measured on built-in prompts.")
    probes += drawn(UNRELATED, "", given or without_triggers(_UNRELATED), len(given))
    return Suite(tuple(probes), references, tuple(words))

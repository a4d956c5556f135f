"""One checkpoint's scores, what they mean in words, and whether two checkpoints can be told apart."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, pstdev
from typing import Any, NamedTuple

from ...base.messages import say

CURVES = ("likeness", "obedience", "drift", "copying", "overall")
_COPYING_PENALTY = 0.5
_LEARNED = 0.1
"""The least `gain` that counts over the base model."""
_LEARNED_BY_COSINE = 0.03
"""The same for stored scores without rounds, whose likeness is a plain cosine."""
_RECOGNISABLE = 0.3
_FAIR_OBEDIENCE = 0.7
_BAD_DRIFT = 0.3
_BAD_COPYING = 0.4
_WORDS = {
    "likeness": {
        0.6: say("close to the dataset"),
        _RECOGNISABLE: say("recognisable"),
        _LEARNED: say("faint"),
        -math.inf: say("not learned"),
    },
    "obedience": {
        0.9: say("follows prompts"),
        _FAIR_OBEDIENCE: say("sometimes ignores prompts"),
        0.5: say("bad: often ignores prompts"),
        -math.inf: say("very bad: ignores prompts"),
    },
    "drift": {
        0.55: say("very bad: takes over other prompts"),
        _BAD_DRIFT: say("bad: clearly changes other prompts"),
        0.1: say("changes other prompts a little"),
        -math.inf: say("leaves other prompts alone"),
    },
    "copying": {
        _BAD_COPYING: say("bad: copies training images"),
        0.15: say("leans on training images"),
        -math.inf: say("does not copy"),
    },
}
"""For each score, the words from each value up. Likeness goes by its gain."""


def gain(likeness: float, before: float) -> float:
    """The share of the way from an earlier likeness to 1."""
    return (likeness - before) / max(1 - before, 1e-6)


class Round(NamedTuple):
    """The scores of one seed's images: one for each kind of prompt. Every checkpoint draws the same rounds."""

    gain: float
    obedience: float
    drift: float
    """0 for a LoRA that is always on."""
    copying: float

    @classmethod
    def mean(cls, rounds: Sequence[Round]) -> Round:
        return cls(*map(fmean, zip(*rounds, strict=True)))

    @property
    def kept(self) -> float:
        """The share of the gain that its faults leave."""
        return self.obedience * (1 - self.drift) * (1 - _COPYING_PENALTY * self.copying)


def overall_of(rounds: Sequence[Round]) -> float:
    mean = Round.mean(rounds)
    return mean.gain * mean.kept if mean.gain > 0 else mean.gain


@dataclass(frozen=True)
class Scores:
    likeness: float
    """How much the images with a trigger resemble its training images: about 0 for the base model, and up to 1."""
    drift: float
    """How far the images without a trigger have moved from the base model's, from 0 to 1."""
    copying: float
    """How closely the training captions reproduce single training images, from 0 to 1."""
    obedience: float
    """How well a trigger's images follow the rest of their prompts, from 0 to the base model's 1."""
    overall: float
    """The gain in likeness, less a share for what the other three have lost. The base model has 0."""
    likeness_by_trigger: dict[str, float] = field(default_factory=dict)
    rounds: tuple[Round, ...] = ()

    def as_json(self) -> dict[str, Any]:
        values: dict[str, Any] = {name: getattr(self, name) for name in CURVES}
        if len(self.likeness_by_trigger) > 1:
            values["likeness_by_trigger"] = self.likeness_by_trigger
        return values

    def in_words(self, base: Scores) -> dict[str, str]:
        values = {name: getattr(self, name) for name in _WORDS} | {"likeness": gain(self.likeness, base.likeness)}
        words = {name: next(w for least, w in _WORDS[name].items() if value >= least) for name, value in values.items()}
        if not any(self.likeness_by_trigger):
            words["drift"] = say("is always on, as it has no trigger")
        return words

    def grade(self, base: Scores) -> str:
        has_drifted = any(self.likeness_by_trigger) and self.drift >= _BAD_DRIFT
        if has_drifted or self.obedience < _FAIR_OBEDIENCE or self.copying >= _BAD_COPYING:
            return say("Flawed")
        return say("Good") if gain(self.likeness, base.likeness) >= _RECOGNISABLE else say("Weak")


def unlearned(scores: Scores, base: Scores) -> list[str]:
    """List the triggers whose likeness is not clearly above the base model's."""
    before = base.likeness_by_trigger
    least = _LEARNED if scores.rounds else _LEARNED_BY_COSINE
    return [word for word, value in scores.likeness_by_trigger.items() if gain(value, before.get(word, 1)) < least]


def lead(one: Scores, other: Scores) -> float:
    """By how many standard errors `one` is better, on the rounds that both have. The error is the jackknife's."""
    pairs = list(zip(one.rounds, other.rounds, strict=False))
    if len(pairs) < 2:
        return 0

    def difference(used: Sequence[tuple[Round, Round]]) -> float:
        own, others = zip(*used, strict=True)
        return overall_of(own) - overall_of(others)

    without_each = [difference(pairs[:n] + pairs[n + 1 :]) for n in range(len(pairs))]
    error = pstdev(without_each) * math.sqrt(len(pairs) - 1)
    return difference(pairs) / max(error, 1e-9)

"""A run's scores, and which checkpoint they recommend."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...base.errors import some_of
from ...base.messages import joined, say
from .scores import CURVES, Scores, gain, lead, overall_of, unlearned

LIMITS = say(
    "The scores compare a few small images by DINOv2 and by colour. They cannot see hands, text, "
    "fine detail or motion, they tell similar faces and subtle styles apart poorly, and they do "
    "not know what you like. Look at the images before you delete a checkpoint."
)
_FAULTS = {
    "drift": say("changes other prompts more"),
    "copying": say("copies more"),
    "obedience": say("follows prompts less"),
}
_NAMES = {"likeness": say("likeness"), "obedience": say("obedience"), "drift": say("drift"), "copying": say("copying")}
_SPOILED = 0.3
"""A drift at which a run has changed too much, and not too little."""
_RISE = 0.01
"""The least `gain` that counts over an earlier checkpoint."""
_CLEAR_LEAD = 2
"""In standard errors."""
CONTENDERS = 3


class Scored(NamedTuple):
    step: int
    path: Path
    scores: Scores
    digest: str = ""
    """A hash of its weights, which names its stored images."""
    strength: float = 1.0
    """Other than 1, the file is its step's checkpoint, multiplied by this."""

    @property
    def label(self) -> str:
        label = say("step {step}", step=self.step) if self.step else self.path.stem
        return label if self.strength == 1 else label + f" × {self.strength:g}"

    def as_json(self) -> dict[str, Any]:
        return {"step": self.step, "path": str(self.path), **self.scores.as_json()}


def has_stalled(base: Scores, history: Sequence[Scores], patience: int) -> bool:
    """Whether every trigger has been learned, and the last `patience` scores have not raised the highest likeness."""
    best = max(history[:-patience], key=lambda one: one.likeness, default=base)
    return not unlearned(best, base) and all(gain(one.likeness, best.likeness) < _RISE for one in history[-patience:])


@dataclass(frozen=True)
class Report:
    result: Path
    """The run's result, which an unfinished run does not have yet."""
    base: Scores
    checkpoints: Sequence[Scored]
    """Those that exist, in the order of their steps. There is at least one."""
    pruned: Sequence[Scored] = ()
    """Those that were scored, and have been deleted since."""
    sheet: Path | None = None
    """The PNG with the images beside the curves."""
    rescaled: Sequence[Scored] = ()
    """Checkpoints that were better at another strength, and are saved so."""

    @property
    def history(self) -> list[Scored]:
        return sorted([*self.pruned, *self.checkpoints], key=lambda one: one.step)

    @property
    def _finalists(self) -> list[Scored]:
        """Those with the most rounds. A few images can flatter a checkpoint."""
        most = max(len(one.scores.rounds) for one in (*self.checkpoints, *self.rescaled))
        return [one for one in (*self.checkpoints, *self.rescaled) if len(one.scores.rounds) >= most]

    def contenders(self, rounds: int) -> list[Scored]:
        """The checkpoints that may be the best, by their first rounds."""
        ranked = sorted(self.checkpoints, key=lambda one: (overall_of(one.scores.rounds[:rounds]), one.step))
        return ranked[-CONTENDERS:]

    @property
    def as_good(self) -> list[Scored]:
        """The other checkpoints that cannot be told apart from the best."""
        best = self.best
        others = (one for one in self._learners if one.step != best.step and one.scores.rounds)
        return [one for one in others if lead(best.scores, one.scores) < _CLEAR_LEAD]

    @property
    def verdict(self) -> str:
        """The best checkpoint's scores, in words."""
        scores = self.best.scores
        words = scores.in_words(self.base)
        told = {name: f"{getattr(scores, name):.2f} (" + text + ")" for name, text in words.items()}
        return say("Likeness {likeness}. Obedience {obedience}. Drift {drift}. Copying {copying}.", **told)

    @property
    def in_short(self) -> str:
        """One word for the run, and why."""
        scores = self.best.scores
        if not self.has_learned:
            is_spoiled = scores.drift > _SPOILED
            return say("Ruined: it changes everything else.") if is_spoiled else say("It has learned nothing.")
        return say(
            "{grade}: {words}.", grade=scores.grade(self.base), words=joined(", ", scores.in_words(self.base).values())
        )

    @property
    def _learners(self) -> list[Scored]:
        """The checkpoints that have learned the most triggers, if any has learned one."""
        missed = [len(unlearned(one.scores, self.base)) for one in self._finalists]
        least = min(*missed, len(self.base.likeness_by_trigger) - 1)
        return [one for one, count in zip(self._finalists, missed, strict=True) if count == least]

    @property
    def has_learned(self) -> bool:
        """If not, `recommended` is merely the last checkpoint, and `reason` says so."""
        return bool(self._learners)

    @property
    def best(self) -> Scored:
        return max(reversed(self._learners), key=lambda one: one.scores.overall, default=self.checkpoints[-1])

    @property
    def recommended(self) -> Path:
        return self.best.path

    @property
    def reason(self) -> str:
        best = self.best
        base = self.base.likeness
        if not self.has_learned:
            highest = max(one.scores.likeness for one in self.checkpoints)
            advice = (
                say("lower the learning rate")
                if best.scores.drift > _SPOILED
                else say("train longer or at a higher rate")
            )
            return say(
                "No checkpoint looks more like the dataset than the base model does (likeness {highest:.2f} "
                "at best, against {base:.2f}), so {label} is merely the last one; {advice}.",
                highest=highest,
                base=base,
                label=best.label,
                advice=advice,
            )
        rise = say(
            "{label} raises likeness from {base:.2f} to {likeness:.2f}",
            label=best.label,
            base=base,
            likeness=best.scores.likeness,
        )
        missed = some_of(map(repr, unlearned(best.scores, self.base)))
        caveat = say(", though it has not learned {missed}", missed=missed) if missed else ""
        return say(
            "Keep {name}: {rise}{against_the_others}{caveat}.{tie}",
            name=best.path.name,
            rise=rise,
            against_the_others=self._against_the_others(),
            caveat=caveat,
            tie=self._tie(),
        )

    def _tie(self) -> str:
        if not (close := self.as_good):
            return ""
        seeds = len(self.best.scores.rounds)
        return say(
            " On the same {seeds} seeds, it cannot be told apart from {names}.",
            seeds=seeds,
            names=some_of(one.label for one in close),
        )

    def _against_the_others(self) -> str:
        own = self.best.scores
        rival = max(self._finalists, key=lambda one: one.scores.likeness)
        if len(self.checkpoints) == 1:
            return say(" with a drift of {drift:.2f}, and no other checkpoint was scored", drift=own.drift)
        if rival.scores.likeness <= own.likeness:
            return say(", the highest of all, with a drift of {drift:.2f}", drift=own.drift)
        pairs = {name: (getattr(rival.scores, name), getattr(own, name)) for name in _FAULTS}
        losses = {name: (its - ours) * (-1 if name == "obedience" else 1) for name, (its, ours) in pairs.items()}
        name = max(losses, key=losses.__getitem__)
        its, ours = pairs[name]
        fault = _FAULTS[name] + say(" ({score} {its:.2f}, against {ours:.2f})", score=_NAMES[name], its=its, ours=ours)
        if losses[name] <= 0 or rival not in self._learners:
            fault = say("neglects a trigger")
        return say(
            ", while {label} reaches {likeness:.2f} but {fault}",
            label=rival.label,
            likeness=rival.scores.likeness,
            fault=fault,
        )

    def _entry(self, one: Scored) -> dict[str, Any]:
        return one.as_json() | {"words": one.scores.in_words(self.base)}

    def as_json(self) -> dict[str, Any]:
        return {
            "checkpoints": [self._entry(one) for one in self.checkpoints],
            "recommended": str(self.recommended),
            "recommended_step": self.best.step,
            "recommended_strength": self.best.strength,
            "as_good": [one.step for one in self.as_good],
            "verdict": self.verdict,
            "has_learned": self.has_learned,
            "reason": self.reason,
            "base": self.base.as_json(),
            "triggers": list(filter(None, self.base.likeness_by_trigger)),
            "pruned": [{"step": one.step, **one.scores.as_json()} for one in self.pruned],
            "sheet": str(self.sheet) if self.sheet else None,
            "limits": LIMITS,
        }

    def as_text(self) -> str:
        """A table, the recommendation, and what the scores cannot see."""
        triggers = list(self.base.likeness_by_trigger) if len(self.base.likeness_by_trigger) > 1 else []

        def row(label: str, scores: Scores, file: str) -> list[str]:
            values = [*(getattr(scores, name) for name in CURVES), *(scores.likeness_by_trigger[t] for t in triggers)]
            return [label, *(f"{value:.3f}" for value in values), str(len(scores.rounds) or ""), file]

        rows = [["step", *CURVES, *triggers, "seeds", ""], row("base", self.base, "")]
        for one in (*self.history, *self.rescaled):
            mark = (
                " (deleted)"
                if one in self.pruned
                else (" (recommended)" if one == self.best and self.has_learned else "")
            )
            rows.append(row(str(one.step), one.scores, one.path.name + mark))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join([*map(str.rjust, cells[:-1], widths), cells[-1]]).rstrip() for cells in rows]
        sheet = [say("The images and curves are in {sheet}.", sheet=self.sheet)] if self.sheet else []
        return joined("\n", [*table, "", self.reason, self.verdict, *sheet, LIMITS])

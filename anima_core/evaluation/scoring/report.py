"""A run's scores, and which checkpoint they recommend."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

LIMITS = (
    "The scores compare a few small images by DINOv2 and by coarse colour. They cannot see hands, text, fine detail or "
    "motion, they tell similar faces and subtle styles apart poorly, and they do not know what you like. Look at the "
    "images before you delete a checkpoint."
)
CURVES = ("likeness", "obedience", "drift", "copying", "overall")


@dataclass(frozen=True)
class Scores:
    likeness: float
    """How much the images with a trigger resemble its training images, up to 1."""
    drift: float
    """How far the images without a trigger have moved from the base model's, from 0."""
    copying: float
    """How closely the training captions reproduce single training images, from 0 to 1."""
    obedience: float
    """How well a trigger's images follow the prompt's setting, from 0 to the base model's 1."""
    overall: float
    """What the recommendation goes by. The base model has 0."""
    likeness_by_trigger: dict[str, float] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        values = asdict(self)
        return values if len(self.likeness_by_trigger) > 1 else {name: values[name] for name in CURVES}


class Scored(NamedTuple):
    step: int
    path: Path
    scores: Scores
    digest: str = ""
    """A hash of its weights, which names its stored images."""

    def as_json(self) -> dict[str, Any]:
        return {"step": self.step, "path": str(self.path), **self.scores.as_json()}


def has_stalled(base: Scores, history: Sequence[Scores], patience: int) -> bool:
    earlier = max((one.likeness for one in history[:-patience]), default=base.likeness)
    return earlier > base.likeness + 0.02 and max(one.likeness for one in history[-patience:]) <= earlier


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

    @property
    def history(self) -> list[Scored]:
        return sorted([*self.pruned, *self.checkpoints], key=lambda one: one.step)

    @property
    def has_learned(self) -> bool:
        """If not, `recommended` is merely the last checkpoint, and `reason` says so."""
        return any(one.scores.likeness > self.base.likeness + 0.02 for one in self.checkpoints)

    @property
    def best(self) -> Scored:
        return max(self.checkpoints, key=lambda one: one.scores.overall) if self.has_learned else self.checkpoints[-1]

    @property
    def recommended(self) -> Path:
        return self.best.path

    @property
    def reason(self) -> str:
        """One sentence."""
        return f"Step {self.best.step} has the best balance of likeness and drift."

    def as_json(self) -> dict[str, Any]:
        return {
            "checkpoints": [one.as_json() for one in self.checkpoints],
            "recommended": str(self.recommended),
            "recommended_step": self.best.step,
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
            return [label, *(f"{value:.3f}" for value in values), file]

        rows = [["step", *CURVES, *triggers, ""], row("base", self.base, "")]
        for one in self.history:
            mark = " (deleted)" if one in self.pruned else " (recommended)" * (one == self.best and self.has_learned)
            rows.append(row(str(one.step), one.scores, one.path.name + mark))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join([*map(str.rjust, cells[:-1], widths), cells[-1]]).rstrip() for cells in rows]
        sheet = [f"The images and curves are in {self.sheet}."] if self.sheet else []
        return "\n".join([*table, "", self.reason, *sheet, LIMITS])

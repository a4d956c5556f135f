"""How a run's checkpoints are scored."""

from __future__ import annotations

from dataclasses import dataclass

from ..base.settings import Settings, Widget, incidental
from ..base.values import lines


@dataclass(frozen=True)
class EvaluationSettings(Settings):
    """Scoring checkpoints by the images that they draw."""

    prompts: tuple[str, ...] = incidental((), key="evaluation_prompts", parse=lines, widget=Widget(custom=True))
    """The prompts, one on each line. A run file lists them, or names the file that has them."""

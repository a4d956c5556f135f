"""Scoring checkpoints during training. It never changes the weights, and its failure never ends the run."""

from __future__ import annotations

from dataclasses import dataclass

from ...evaluation.scoring.scorer import Scorer
from .previews import PreviewKit


@dataclass(frozen=True)
class EvaluationKit:
    """What scoring needs during training: `drawing` has the encoded `scorer.suite.prompts`, and the VAE."""

    scorer: Scorer
    drawing: PreviewKit

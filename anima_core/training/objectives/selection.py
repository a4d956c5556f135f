"""Finding the objective that a run's settings ask for."""

from __future__ import annotations

from ..settings import TrainSettings
from .base import Objective, SumOfObjectives
from .experts import OneExpertLoss
from .flow import FlowLoss
from .inpainting import InpaintingLoss
from .slider import PairSliderLoss, PromptSliderLoss
from .start_frame import StartFrameLoss


def _main_objective(settings: TrainSettings) -> Objective:
    if boundary := settings.experts.boundary:
        return OneExpertLoss(settings.noise, boundary)
    if settings.start_frame.is_given:
        return StartFrameLoss(settings.noise)
    if settings.slider.is_in_use:
        return PairSliderLoss(settings.noise) if settings.slider.pairs else PromptSliderLoss(settings.slider)
    return InpaintingLoss(settings.noise) if settings.lllite and settings.lllite.inpaints else FlowLoss(settings.noise)


def objective_for(settings: TrainSettings) -> SumOfObjectives:
    """The flow loss or a slider's, plus each objective among the settings that is in use."""
    terms = [part for part in vars(settings).values() if isinstance(part, Objective) and part.is_in_use]
    return SumOfObjectives([_main_objective(settings), *terms])

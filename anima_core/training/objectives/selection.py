"""Finding the objective that a run's settings ask for."""

from __future__ import annotations

from ..settings import TrainSettings
from .base import Objective, SumOfObjectives
from .flow import FlowLoss


def objective_for(settings: TrainSettings) -> SumOfObjectives:
    """The flow loss, plus each objective among the settings that is in use."""
    terms = [part for part in vars(settings).values() if isinstance(part, Objective) and part.is_in_use]
    return SumOfObjectives([FlowLoss(settings.noise), *terms])

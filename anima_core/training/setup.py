"""Putting a trainer together: the trainable parameters, then the memory plan, then the optimizer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..base.callbacks import QUIET, Observer
from ..data.batches import Batch
from .distributed.context import SINGLE_PROCESS, DistributedContext
from .memory.planner import Planner
from .objectives.base import Denoiser
from .settings import TrainSettings
from .trainable import trainable_for
from .trainer import Trainer


@contextmanager
def planned_trainer(
    denoiser: Denoiser,
    settings: TrainSettings,
    largest: Batch,
    observer: Observer = QUIET,
    distributed: DistributedContext = SINGLE_PROCESS,
    preview_bytes: int = 0,
    on_plan: Callable[[str], None] = lambda description: None,
) -> Iterator[Trainer]:
    """The model is on its device meanwhile, under a plan that fits the `largest` batch."""
    with trainable_for(denoiser.family, denoiser.model, settings, observer) as trainable:
        planner = Planner(denoiser, settings, distributed, observer.note, on_plan)
        trainable.seed_dropout(largest.seeds)
        with planner.planned(largest, preview_bytes):
            yield Trainer(denoiser, trainable, settings, planner, observer, distributed)

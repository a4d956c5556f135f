"""Putting a trainer together: the trainable parameters, then the memory plan, then the optimizer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn

from ..base.callbacks import QUIET, Observer
from ..data.batches import Batch
from ..families.contract import Family
from ..methods.contract import Attachment, TrainableParameters
from ..pipeline.denoiser import Denoiser
from ..runtime.int8_trial import use_int8_matmuls
from .distributed.context import SINGLE_PROCESS, DistributedContext
from .memory.auto_compile import tokens_in, with_compile_decided
from .memory.planner import Planner
from .settings import TrainSettings
from .trainer import Trainer


def trainable_for(
    family: Family[Any], model: nn.Module, settings: TrainSettings, observer: Observer = QUIET
) -> AbstractContextManager[TrainableParameters]:
    text = settings.text_encoder
    text_rate = settings.base_rate if text.rate is None else text.rate
    run = Attachment(settings.seed, settings.base_rate, text_rate, text.only, observer.note)
    return settings.method.attach(family, model, run)


@contextmanager
def planned_trainer(
    denoiser: Denoiser,
    settings: TrainSettings,
    largest: Batch,
    observer: Observer = QUIET,
    distributed: DistributedContext = SINGLE_PROCESS,
    preview_bytes: int = 0,
    on_plan: Callable[[str], None] = lambda description: None,
    steps: int = 0,
) -> Iterator[Trainer]:
    """The model is on its device meanwhile, under a plan that fits the `largest` batch. `steps` is the run's length."""
    if distributed.world_size == 1:  # with several processes, a failed step cannot be repeated without the compiler
        settings = with_compile_decided(settings, denoiser, largest, steps, observer.note)
    if settings.memory.int8_matmul:
        tokens = tokens_in(largest, denoiser.family)
        is_compiled = bool(settings.memory.compile)
        observer.note(use_int8_matmuls(denoiser.model, tokens, denoiser.device, denoiser.dtype, is_compiled))
    with trainable_for(denoiser.family, denoiser.model, settings, observer) as trainable:
        planner = Planner(denoiser, settings, distributed, observer.note, on_plan)
        trainable.seed_dropout(largest.seeds)
        with planner.planned(largest, preview_bytes):
            yield Trainer(denoiser, trainable, settings, planner, observer, distributed)

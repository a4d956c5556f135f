"""The loss on held-out images. Noise and sigmas are fixed and the loss is plain L2, so that runs can be compared."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...base.callbacks import Observer, stop_if_asked
from ...base.hashing import key_of, seed_of
from ...base.messages import say
from ...data.batches import Batch
from ...data.cache.building import CachedDataset
from ...data.cache.entries import LATENTS, MASK, read_entry
from ...data.cache.plan import CachedItem
from ...runs.files import best_path
from ...runs.log import read_log
from ...runs.validation import is_worse, validation_losses, verdict
from ...runtime.upcasting import upcast
from ...weights.metadata import VALIDATION_KEY
from ..checkpoints.results import Results
from ..objectives.flow import FlowLoss
from ..trainer import Trainer, ValidationState
from .base import FINISH, SAVE, Callback
from .progress import BetweenSteps

SIGMAS = (0.2, 0.4, 0.6, 0.8)


def _noise(cached: CachedItem, sigma: float, shape: torch.Size) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed_of("validation", cached.item.digest, sigma)))


class ValidationCallback(Callback):
    """Validates at the start, when due, at each checkpoint and at the end, and saves the best checkpoint."""

    def __init__(self, data: CachedDataset, results: Results) -> None:
        self.data = data
        self.results = results
        settings = results.schedule.settings
        world_size = results.schedule.world_size
        held = sorted((c for c in data.items if c.item.held_out), key=lambda cached: cached.item.digest)
        if settings.validation.most_batches:
            held = held[: settings.validation.most_batches * settings.batch_size * world_size]
        alike: dict[tuple[object, int], list[CachedItem]] = defaultdict(list)
        for cached in held:
            alike[cached.item.shape, (cached.item.source.batch_size or settings.batch_size) * world_size].append(cached)
        self.batches = [items[i : i + size] for (_, size), items in alike.items() for i in range(0, len(items), size)]
        self.key = key_of([[path.stem for path in (c.latents, c.text, *c.masks[:1], *c.controls[:1])] for c in held])

    def on_train_begin(self, trainer: Trainer) -> None:
        if trainer.state.dataset_hash != self.key:
            trainer.state = ValidationState(self.key)
        self.on_step_end(trainer)

    def on_step_end(self, trainer: Trainer) -> None:
        step = trainer.step
        settings = trainer.settings
        is_due = any(every.is_due(step, trainer.schedule.per_epoch) for every in (settings.saving, settings.validation))
        if (is_due or step in (0, trainer.total_steps)) and not trainer.may_be_diverging:
            self._validate(trainer)

    def on_request(self, trainer: Trainer, request: str) -> None:
        if request in (SAVE, FINISH):
            self._validate(trainer)

    def on_result_saved(self, trainer: Trainer) -> None:
        state = trainer.state
        if is_worse(losses := validation_losses(read_log(self.results.record.log))):
            trainer.observer.note(verdict(losses, ""))
        elif state.best_loss is not None:
            trainer.observer.note(verdict({state.best_step: state.best_loss}, state.best_file))

    def _validate(self, trainer: Trainer) -> None:
        step = trainer.step
        state = trainer.state
        if not self.batches or state.last_step >= step:
            return
        with trainer.evaluating(), upcast(trainer.denoiser.device, trainer.denoiser.dtype):
            loss = self._loss(trainer, BetweenSteps(trainer.observer, trainer))
        if step and math.isfinite(loss) and (state.best_loss is None or loss < state.best_loss):
            with self.results.tolerating_failure(trainer):
                path = best_path(self.results.record.result)
                metadata = {VALIDATION_KEY: repr(loss)}
                state.best_file = self.results.save(trainer, path, trainer.distributed, metadata).name
                state.best_step = step
                state.best_loss = loss
        state.last_step = step
        state.last_loss = loss if math.isfinite(loss) else None
        trainer.callbacks.on_log(step, {"validation_loss": loss} if math.isfinite(loss) else {})

    def _load(self, items: list[CachedItem]) -> Batch:
        latents = torch.stack([read_entry(cached.latents)[LATENTS] for cached in items])
        everywhere = torch.ones(1, 1, *latents.shape[-2:])
        masks = torch.stack([read_entry(c.masks[0])[MASK] if c.masks else everywhere for c in items])
        texts = [self.data.read_text(c.text) for c in items]
        controls = [c.controls[0] for c in items if c.controls]
        return Batch(latents, texts, latents, torch.zeros(len(items)), masks, controls=list(map(read_entry, controls)))

    def _loss(self, trainer: Trainer, observer: Observer) -> float:
        total = 0.0
        distributed = trainer.distributed
        for done, items in enumerate(self.batches, 1):
            own = items[distributed.rank :: distributed.world_size]
            batch = self._load(own or items[:1])
            for sigma in SIGMAS:
                stop_if_asked(observer)
                noise = torch.stack([_noise(cached, sigma, batch.latents.shape[1:]) for cached in own or items[:1]])
                noised = replace(batch, noise=noise, sigma=batch.sigma + sigma)
                losses = trainer.engine.infer(partial(FlowLoss().losses, trainer.denoiser, noised))
                total += float(losses[: len(own)].sum())
            observer.progress(say("Validating"), done, len(self.batches))
        return distributed.sum(total) / (len(SIGMAS) * sum(map(len, self.batches)))

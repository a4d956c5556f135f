"""The one training loop, for adapters and full weights of every model family."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..base.callbacks import QUIET, Observer, stop_if_asked
from ..base.errors import AnimaError, cleaning_up
from ..base.messages import say
from ..data.batches import Batch
from ..data.cache.building import CachedDataset
from ..methods.contract import TrainableParameters
from ..pipeline.denoiser import Denoiser
from ..runs.log import SampleLoss
from ..runs.upgrade import upgraded_fields
from ..runtime.upcasting import upcast
from ..weights.lazy import Weights
from ..weights.metadata import STEPS_KEY
from .callbacks.base import FINISH, REQUESTS, Callback, CallbackList
from .distributed.context import SINGLE_PROCESS, DistributedContext
from .distributed.engines import engine_for
from .memory.planner import Planner
from .objectives.selection import objective_for
from .optim.fused_backward import fused_backward_step
from .optim.loss_scaler import LossScaler
from .optim.settings import OptimizerSettings
from .optim.state import load_optimizer_state, optimizer_state
from .optim.trial import tried_kind
from .optim.updater import StepResult, Updater
from .range_test import measure_rate
from .schedule import Schedule
from .settings import TrainSettings

MAX_SKIPS_IN_A_ROW = 10
_MAX_SKIPS_AT_THE_END = 3
_COUNTERS_KEY = "anima_counters"


class Diverged(AnimaError):
    """Too many steps in a row were skipped."""


@dataclass
class ValidationState:
    """The validation results so far. Its fields are stored under these names."""

    dataset_hash: str = ""
    """A hash of the validation set, since losses on other images cannot be compared."""
    last_step: int = -1
    last_loss: float | None = None
    best_step: int = 0
    best_loss: float | None = None
    best_file: str = ""


class Trainer:
    """Owns the model, its trainable parameters, the optimizer and the step count. Callbacks do all else."""

    schedule: Schedule
    last_result: StepResult

    def __init__(
        self,
        denoiser: Denoiser,
        trainable: TrainableParameters,
        settings: TrainSettings,
        planner: Planner | None = None,
        observer: Observer = QUIET,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        """Without a `planner`, the model must be on its device, and keeps all activations."""
        self.denoiser = denoiser
        self.trainable = trainable
        self.settings = settings
        self.planner = planner
        self.observer = observer
        self.distributed = distributed
        self.objective = objective_for(settings)
        self.engine = engine_for(
            denoiser, trainable.parameters() if settings.method.freezes_model else None, distributed.world_size
        )
        self.parameters = trainable.parameters()
        rates = list(trainable.rates.values())
        optimizer = replace(settings.optimizer, learning_rate=settings.base_rate or max(rates))
        self._multipliers = [rate / optimizer.learning_rate for rate in rates]
        self.updater = self.updater_for(optimizer, observer.note)
        self.scaler = LossScaler(enabled=denoiser.dtype == torch.float16)
        self.callbacks = CallbackList()
        self.state = ValidationState()
        self.step = self.last_good_step = 0
        """`step` counts skipped steps too."""
        self.stop_at: int | None = None
        """The step at which the run finishes early."""
        self._sample_losses: dict[tuple[int, ...], Tensor] = {}
        """By the seeds of their batch, so that a repeated pass replaces the earlier one's."""

    def updater_for(self, optimizer: OptimizerSettings, note: Callable[[str], None]) -> Updater:
        settings = self.settings
        kind = tried_kind(self.settings, self.denoiser.device)
        stochastic = settings.fine_tune.stochastic_rounding
        chunked = settings.memory.fused_backward
        return Updater(
            self.parameters, optimizer, self._multipliers, stochastic, chunked, note, kind=kind, seed=settings.seed
        )

    def _use_measured_rate(self, rate: float) -> None:
        optimizer = replace(self.settings.optimizer, auto_rate=False, learning_rate=rate)
        self.updater = self.updater_for(optimizer, QUIET.note)
        self.observer.note(say("The automatic learning rate is {rate:g}.", rate=rate))

    def fit(self, data: CachedDataset, callbacks: Sequence[Callback] = ()) -> None:
        """Train from the present step to the last."""
        self.schedule = Schedule(data.dataset.items, self.settings, self.distributed.world_size)
        self.callbacks = CallbackList(callbacks, self.distributed.is_main_process)
        if self.updater.settings.auto_rate:
            self._use_measured_rate(measure_rate(self, data))
        steps = self.schedule.load(data, self.denoiser.family.size_multiple, self.distributed.rank, self.step)
        try:
            self.callbacks.on_train_begin(self)
            with closing(steps):
                while self.step != self.stop_at and (batches := next(steps, None)):
                    rate = self.updater.settings.rate_at(self.step, self.total_steps)
                    self._log(self.planned_step(batches, rate), rate, batches)
                    self.callbacks.on_step_end(self)
                    self._handle_requests()
                    self._require_progress()
            self.callbacks.on_train_end(self)
        except BaseException as error:
            with cleaning_up("Saving the stopped run"):
                self.callbacks.on_exception(self, error)
            raise
        if skipped := self.step - self.updater.updates:
            self.observer.note(
                say(
                    "{skipped} of {step} steps were skipped, because their loss was not finite.",
                    skipped=skipped,
                    step=self.step,
                )
            )
        self.callbacks.on_result_saved(self)

    def planned_step(self, batches: Sequence[Batch], rate: float) -> StepResult:
        return self.planner.step(self, batches, rate) if self.planner else self.train_step(batches, rate)

    def train_step(self, batches: Sequence[Batch], learning_rate: float) -> StepResult:
        """Take one optimizer step. If the loss or a gradient is not finite, it changes nothing but the step count."""
        while True:
            if self.settings.memory.fused_backward:
                stop_if_asked(self.observer)
                with upcast(self.denoiser.device, self.denoiser.dtype):
                    loss = self.losses(batches[0]).sum() / len(batches[0].latents)
                    result = fused_backward_step(self.updater, loss, learning_rate)
            else:
                loss = self.backward(batches)
                grad_norm = self.updater.clip_grad_norm(self.distributed if self.engine.shards else SINGLE_PROCESS)
                result = self.updater.step_if_finite(loss, grad_norm, learning_rate, self.distributed)
            has_overflowed = result.skipped and math.isfinite(result.loss)
            if not (has_overflowed and self.scaler.back_off()):
                break
        if not result.skipped:
            self.trainable.constrain(self.updater.companions)
            self.updater.update_ema()
            self.scaler.update()
        self.step += 1
        self.updater.is_mid_update = False
        self.zero_grad()
        return result

    def backward(self, batches: Sequence[Batch]) -> Tensor:
        """Accumulate the gradient of the mean loss over all processes' samples. Returns this process's share of it."""
        self.zero_grad()
        count = self.distributed.sum(sum(len(b.latents) for b in batches if not (b.is_filler or b.term)))
        scale = self.scaler.scale * self.distributed.world_size
        shares = []  # DDP and FSDP average over the processes
        for number, batch in enumerate(batches, 1):
            stop_if_asked(self.observer)
            syncing = self.engine.no_sync() if number < len(batches) else nullcontext()
            with syncing, upcast(self.denoiser.device, self.denoiser.dtype):
                losses = self.engine.forward(partial(self.losses, batch))
                divisor = self.distributed.world_size if batch.term else count
                share = losses.sum() / (math.inf if batch.is_filler else divisor)
                (share * scale).backward()
            shares.append(share.detach() * (not batch.term))  # an auxiliary loss only counts if it is not finite
        self.scaler.unscale(self.parameters)
        return torch.stack(shares).sum()

    def losses(self, batch: Batch) -> Tensor:
        self.trainable.seed_dropout(batch.seeds)
        losses = self.objective.losses(self.denoiser, batch)
        if batch.images and not (batch.term or batch.is_filler):
            self._sample_losses[batch.seeds] = losses.detach()
        return losses

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Meanwhile the model has the weights that would be saved, such as their EMA, and no dropout."""
        self.trainable.seed_dropout(())
        self.denoiser.set_strength(1)
        with self.updater.result_weights():
            yield

    @property
    def total_steps(self) -> int:
        return self.schedule.total_steps()

    @property
    def may_be_diverging(self) -> bool:
        """Several steps in a row were skipped, so these weights should replace no file."""
        return self.last_good_step + 1 < self.step < self.total_steps

    def _log(self, result: StepResult, rate: float, batches: Sequence[Batch]) -> None:
        self.last_result, values = result, {"learning_rate": self.updater.effective_rate(rate)}
        losses = self._sample_losses
        self._sample_losses = {}
        if not result.skipped:
            own = (batch for batch in batches if batch.images and not batch.term and batch.seeds in losses)
            rows = (row for b in own for row in zip(b.images, b.sigma.tolist(), losses[b.seeds].tolist(), strict=True))
            self.callbacks.on_sample_losses(self.step, [SampleLoss(*row) for row in rows])
            self.last_good_step = self.step
            values = {"loss": result.loss, **values, "grad_norm": result.grad_norm}
        self.callbacks.on_log(self.step, values)

    def _handle_requests(self) -> None:
        if self.step != self.last_good_step or self.step == self.total_steps:
            return
        requests = self.distributed.broadcast(self.callbacks.requests)
        for request in (request for request in REQUESTS if request in requests):
            path = self.callbacks.on_request(self, request)
            if request == FINISH:
                self.stop_at = self.step
            else:
                self.callbacks.on_request_done(request, path)

    def _require_progress(self) -> None:
        skips = self.step - self.last_good_step
        total = self.total_steps
        if skips >= min(MAX_SKIPS_IN_A_ROW if self.step < total else _MAX_SKIPS_AT_THE_END, total):
            reached = self.step
            self.step = self.last_good_step  # a resumed run should not pass over their data
            raise Diverged(
                say(
                    "The loss or its gradient was NaN or infinite for {skips} steps in a row, up to step "
                    "{reached}. Lower the learning rate, prefer bf16 to fp16, and check the model's file.",
                    skips=skips,
                    reached=reached,
                )
            )

    def state_dict(self) -> Weights:
        """All that resuming needs, read lazily. The schedule, the data's order and all noise follow from the step."""
        tensors, counters = optimizer_state(self.updater, self.trainable.rates)
        counters |= {**self.scaler.state_dict(), "validation": asdict(self.state)}
        counters |= {"learning_rate": self.updater.settings.learning_rate} if self.settings.optimizer.auto_rate else {}
        return replace(tensors, metadata={STEPS_KEY: str(self.step), _COUNTERS_KEY: json.dumps(counters)})

    def load_state_dict(self, state: Weights) -> None:
        counters = json.loads(state.metadata[_COUNTERS_KEY])
        if self.settings.optimizer.auto_rate:
            self._use_measured_rate(counters["learning_rate"])
        load_optimizer_state(self.updater, self.trainable.rates, state, counters)
        self.scaler.load_state_dict(counters)
        self.state = ValidationState(**upgraded_fields(counters["validation"]))
        self.step = self.last_good_step = int(state.metadata[STEPS_KEY])

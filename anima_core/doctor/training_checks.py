"""Checks of LoRA steps, through the code that a run uses: each memory plan, and a step at full size."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor

from ..base.callbacks import Observer
from ..data.batches import Batch
from ..families.anima.family import ANIMA
from ..methods.lora.settings import LoraSettings
from ..pipeline.denoiser import Denoiser
from ..runtime.counting import bytes_of
from ..runtime.devices.probe import matmul_rate
from ..training.callbacks.base import Callback
from ..training.distributed.context import SINGLE_PROCESS
from ..training.memory.planner import Planner
from ..training.memory.settings import MemorySettings
from ..training.settings import TrainSettings
from ..training.setup import trainable_for
from ..training.trainer import Trainer
from ..weights.lazy import Weights
from . import synthetic
from .device_checks import against_estimate, peak_of
from .target import TOLERANCES, Checks, Finding, Target, relative_error, with_notes

_RANK = 32
_LEARNING_RATE = 1e-4
_MAX_TIMED_STEPS = 5
_TIMING_SECONDS = 15
_RESIDENT = partial(MemorySettings, streamed_blocks=0, offload_activations=False, retry=False)
_PLANS = {
    "all activations kept": _RESIDENT(gradient_checkpointing=False, lean_activations=False),
    "lean activations": _RESIDENT(gradient_checkpointing=False, lean_activations=True),
    "gradient checkpointing": _RESIDENT(gradient_checkpointing=True),
    "offloaded activations": _RESIDENT(offload_activations=True),
    "streamed blocks": _RESIDENT(offload_activations=True, streamed_blocks=3),
}
_REFERENCE = _RESIDENT(gradient_checkpointing=False, lean_activations=False, attention="math")


class _Notes(Callback):
    """Collects what the trainer says of failed fast paths and of running out of memory."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.messages = list[str]()

    def note(self, message: str) -> None:
        self.messages.append(message)

    def should_stop(self) -> bool:
        return self.observer.should_stop()


@dataclass
class _Training:
    planner: Planner
    trainer: Trainer
    batch: Batch
    notes: list[str]

    def step(self, rate: float = _LEARNING_RATE) -> float:
        return self.planner.step(self.trainer, [self.batch], rate).loss

    def gradients(self) -> tuple[float, Tensor]:
        loss = float(self.trainer.backward([self.batch]))
        self.trainer.updater.clip_grad_norm()
        return loss, torch.cat([p.grad.flatten() for p in self.trainer.parameters if p.grad is not None]).cpu()


@contextmanager
def _training(
    weights: Weights, batch: Batch, memory: MemorySettings, device: torch.device, dtype: torch.dtype, observer: Observer
) -> Iterator[_Training]:
    denoiser = Denoiser(ANIMA, ANIMA.load(weights), device, dtype)
    notes = _Notes(observer)
    settings = TrainSettings(lora=LoraSettings(_RANK, _RANK), memory=memory)
    with trainable_for(ANIMA, denoiser.model, settings) as trainable:
        for parameter in (parameter for parameter in trainable.parameters() if not parameter.any()):
            parameter.data += synthetic.noise(*parameter.shape) / 50  # or the down matrices would get no gradient
        planner = Planner(denoiser, settings, SINGLE_PROCESS, notes.note)
        with planner.planned(batch):
            notes.messages.clear()
            yield _Training(planner, Trainer(denoiser, trainable, settings, planner, notes), batch, notes.messages)


def _stored(weights: Weights, target: Target) -> Weights:
    return ANIMA.stored_for(weights, target.dtype, target.device)


@dataclass
class _Plans:
    target: Target
    weights: Weights = field(init=False)

    def __post_init__(self) -> None:
        config = self.target.sizes.compared_config
        self.weights = synthetic.model_weights(config)
        self.batch = synthetic.batch(config, *self.target.sizes.compared_size)

    @cached_property
    def reference(self) -> tuple[Tensor, float]:
        """The gradients in fp32 on the CPU, and what an update takes off the loss."""
        with _training(
            self.weights, self.batch, _REFERENCE, torch.device("cpu"), torch.float32, self.target.observer
        ) as training:
            before, gradients = training.gradients()
            training.trainer.updater.step(_LEARNING_RATE)
            with torch.no_grad():
                return gradients, before - float(training.trainer.losses(self.batch))

    def check(self, memory: MemorySettings) -> Finding:
        target = self.target
        want, wanted_drop = self.reference
        with _training(
            _stored(self.weights, target), self.batch, memory, target.device, target.dtype, target.observer
        ) as training:
            training.step(rate=0)  # it finds fp16's loss scale, and leaves streamed blocks mid-cycle
            error = relative_error(training.gradients()[1], want)
            drop = training.step() - training.step()
        is_right = error < TOLERANCES[target.dtype] and abs(drop / wanted_drop - 1) < 0.2
        detail = f"gradients are off by {error:.1e}; a step lowers the loss by {drop:.3g} (fp32: {wanted_drop:.3g})"
        return is_right, with_notes(detail, training.notes)


@dataclass
class _FullStep:
    """The planner chooses, as it does in a run."""

    target: Target

    @cached_property
    def findings(self) -> tuple[Finding, Finding]:
        target = self.target
        sizes = self.target.sizes
        backend = self.target.backend
        weights = _stored(synthetic.model_weights(sizes.config, same_blocks=True), target)
        batch = synthetic.batch(sizes.config, sizes.side, sizes.side)
        others = backend.allocated_memory()
        rate = matmul_rate(backend, target.dtype)
        with _training(weights, batch, MemorySettings(), target.device, target.dtype, target.observer) as training:
            planner = training.planner
            step = training.step
            planner.step(training.trainer, [synthetic.batch(sizes.config, 32, 32)], _LEARNING_RATE)
            peak = peak_of(step, backend, planner.model) - others
            if backend.peak_memory() is None:  # the optimizer's state is older than the count
                peak += 2 * bytes_of(training.trainer.parameters)
            notes = list(training.notes)  # later ones would only repeat the finding on speed
            seconds = statistics.median(self._times(training))
        assert planner.costs
        estimate = planner.costs.peak(planner.plan)
        depth = sizes.config.depth
        figures = {"step_s": seconds, "peak_gb": peak / 1e9, "estimate_gb": estimate / 1e9, "tflops": rate / 1e12}
        target.report.figures |= {name: round(value, 4) for name, value in figures.items()}
        fits, memory = against_estimate(peak, estimate)
        work = planner.workload([batch])
        is_fast = not backend.is_gpu or seconds <= work.slowest_sound(rate)
        speed = f"{seconds:.2f} s a step at {sizes.side} px, {depth} blocks; matmuls run at {rate / 1e12:.3g} TFLOP/s"
        slow = ", so that is far too slow. Another program may be using the GPU, or its VRAM may be spilling into RAM"
        return (
            (fits, with_notes(f"{memory}, with {planner.plan.describe(depth)}", notes)),
            (is_fast, speed if is_fast else speed + slow),
        )

    def _times(self, training: _Training) -> list[float]:
        """A step ends by reading its loss, and so has waited for the GPU."""
        times: list[float] = []
        while len(times) < _MAX_TIMED_STEPS and sum(times) < _TIMING_SECONDS:
            started = time.perf_counter()
            training.step()
            times.append(time.perf_counter() - started)
        return times


def training_checks(target: Target) -> Checks:
    plans = _Plans(target)
    full = _FullStep(target)
    checks: Checks = {name: partial(plans.check, memory) for name, memory in _PLANS.items()}
    return checks | {"peak memory": lambda: full.findings[0], "speed": lambda: full.findings[1]}

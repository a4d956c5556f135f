"""Choosing the fastest memory plan that fits, and a smaller one when it turns out not to."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch

from ...base.errors import AnimaError, Cancelled, amount_of, cleaning_up, first_line
from ...base.messages import say
from ...base.notes import Kind, Note
from ...data.batches import Batch
from ...pipeline.denoiser import Denoiser
from ...runtime import memory
from ...runtime.arrangement import Arrangement
from ...runtime.attention import Kernel, use_kernel
from ...runtime.attention.choice import KernelChoice
from ...runtime.attention.kernels import MATH
from ...runtime.attention.trial import Shape
from ...runtime.compiling import Compiler
from ...runtime.counting import bytes_of
from ...runtime.devices import backend_of
from ...runtime.devices.probe import matmul_rate
from ...runtime.plans import Costs, MemoryPlan
from ...runtime.precision import name_of
from ...runtime.upcasting import upcast
from ..distributed.context import DistributedContext
from ..optim.updater import StepResult
from ..settings import TrainSettings
from .fallback import Fallback, FastPath
from .pace import Pace, Workload, workload
from .settings import MemorySettings
from .survey import attention_shapes, meta_twin, survey
from .texts import TextMemo

if TYPE_CHECKING:
    from ..trainer import Trainer

USABLE = 0.93
"""The share of free memory that tensors can fill. The rest goes to fragmentation and kernels' workspaces."""
_STEP_DOWN = 0.85
"""After running out, the next plan takes at most this share of the last."""


def retries(settings: MemorySettings, distributed: DistributedContext) -> bool:
    return settings.retry is not False and not settings.fused_backward and distributed.world_size == 1


def out_of_memory_error(
    settings: TrainSettings, device: torch.device, distributed: DistributedContext, has_clips: bool
) -> AnimaError:
    asked = settings.memory
    remedy = say("Free some")
    if asked.gradient_checkpointing is False or asked.checkpointed_blocks is not None:
        remedy = say("Leave gradient checkpointing to the planner")
    elif asked.streamed_blocks is not None and settings.method.freezes_model and memory.has_own_memory(device):
        remedy = say("Leave blocks_to_swap to the planner")
    elif not (asked.gradient_checkpointing or retries(asked, distributed)):
        remedy = say("Turn on gradient checkpointing")
    lighter = "" if settings.method.freezes_model else ", or choose bf16 weights, Adafactor and the fused backward pass"
    return AnimaError(
        say(
            "The device {device} ran out of memory. {remedy}, and the run resumes. Or start a smaller "
            "one: lower the batch size{frames} or the resolution{lighter}.",
            device=device,
            remedy=remedy,
            frames=say(", the number of frames") if has_clips else "",
            lighter=lighter,
        )
    )


class Planner:
    """The model may still be in RAM. Every plan gives the same gradients, bit for bit."""

    def __init__(
        self,
        denoiser: Denoiser,
        settings: TrainSettings,
        distributed: DistributedContext,
        note: Callable[[str], None],
        on_plan: Callable[[str], None] = lambda description: None,
    ) -> None:
        family = denoiser.family
        model = denoiser.model
        device = denoiser.device
        dtype = denoiser.dtype
        device = torch.empty(0, device=device).device  # with its index
        self.family = family
        self.model = model
        self.settings = settings
        self.device = device
        self.dtype = dtype
        self.distributed = distributed
        self.note = note
        self.on_plan = on_plan
        self.backend = backend_of(device)
        self.pace = Pace(note, partial(matmul_rate, self.backend, dtype))
        self.shards = 1 if settings.method.freezes_model else distributed.world_size
        blocks = family.blocks(model)
        parts = family.text_parts(model)
        asked = settings.memory
        is_frozen = self.shards == 1 and not any(p.requires_grad for part in parts for p in part.parameters())
        is_frozen &= not settings.text_encoder.is_in_use  # it runs in each step, even at a rate of 0
        self.texts = (
            TextMemo(partial(family.prepare_text, model, device=device, dtype=dtype)) if parts and is_frozen else None
        )
        self.can_offload = memory.has_own_memory(device)
        self.can_stream = self.can_offload and settings.method.freezes_model
        self.plans = asked.plans(len(blocks), self.can_offload, self.can_stream)
        streamed = parts if is_frozen and self.can_stream else ()
        self.arrangement = Arrangement(model, blocks, device, streamed, Compiler(note) if asked.compile else None, note)
        if denoiser.experts:
            denoiser.experts.exchanging = self.arrangement.exchanging_weights
        self.attention = KernelChoice(asked.attention, device, dtype, True, note, asked.split_attention)
        self._meta_copy = meta_twin(model) if self.backend.is_gpu or self.attention.is_fast else None
        self._shapes: dict[torch.Size, list[Shape]] = {}
        self.kernel = Kernel()
        self.costs: Costs | None = None

    @property
    def plan(self) -> MemoryPlan:
        return self.arrangement.plan

    def _free(self) -> float | None:
        """The bytes that the whole run may use, including those of the weights that are on the device already."""
        free = memory.free_memory(self.device)
        limit = self.settings.memory.limit
        if free is None:
            return limit
        free //= 1 if self.backend.has_own_memory else self.distributed.world_size
        free += bytes_of(p for p in self.model.parameters() if p.device == self.device)
        return min(free, limit or free)

    def _survey(self, batch: Batch, for_previews: int) -> Costs | None:
        try:
            parts = self.arrangement.text_parts
            costs = survey(self.family, self.model, batch, self.settings, self.dtype, parts, self.shards, self.device)
            costs.peak(self.plans[0])
        except (RuntimeError, TypeError, NotImplementedError) as error:
            self.note(say("This model's memory cannot be counted in advance ({cause}).", cause=first_line(error)))
            return None
        return replace(costs, between_steps=max(costs.between_steps, for_previews))

    def _first_within(self, plans: Sequence[MemoryPlan], max_bytes: float | None) -> MemoryPlan:
        """The fastest plan that fits. Without an estimate, the first with all the checkpointing that is allowed."""
        if self.costs is None or max_bytes is None:
            return next(plan for plan in plans if plan.checkpointed == plans[-1].checkpointed)
        return self.costs.first_within(plans, max_bytes)

    def _described(self, plan: MemoryPlan) -> str:
        about = say(". It takes about {size}", size=amount_of(self.costs.peak(plan))) if self.costs else ""
        return plan.describe(len(self.arrangement.blocks)) + about

    def _announce(self, plan: MemoryPlan, free: float | None) -> None:
        asked = self.settings.memory
        depth = len(self.arrangement.blocks)
        of_free = say(" of {size} free", size=amount_of(free)) if free is not None and self.costs else ""
        speed = say("Attention is {name}, in {dtype}", name=self.kernel.name, dtype=name_of(self.dtype)) + (
            say(", and blocks are compiled") if asked.compile else ""
        )
        description = say("{plan}{of_free}. {speed}.", plan=self._described(plan), of_free=of_free, speed=speed)
        self.on_plan(description)
        self.note(Note(say("Memory plan: {plan}", plan=description), Kind.MEMORY_PLAN))
        if free is None or not self.costs:
            return
        left_alone = MemorySettings(compile=asked.compile).plans(depth, self.can_offload, self.can_stream)
        own = self._first_within(left_alone, free * USABLE)
        if self.costs.peak(plan) > free * USABLE:
            remedy = (
                say("Leave the memory settings to the planner")
                if own not in self.plans
                else say("Close other programs")
            )
            self.note(say("That may not fit. {remedy}, or use smaller batches, images or previews.", remedy=remedy))
        elif own.checkpointed < plan.checkpointed or own.streamed < plan.streamed:
            self.note(say("Left to the planner, the same run would be faster, with {plan}.", plan=own.describe(depth)))

    def _shapes_of(self, batch: Batch) -> list[Shape]:
        """The shapes of one block's attention. Empty for a model that cannot run on the meta device."""
        key = batch.latents.shape
        if self._meta_copy is not None and key not in self._shapes:
            self._shapes[key] = []
            with suppress(RuntimeError, TypeError, NotImplementedError):
                self._shapes[key] = attention_shapes(self.family, self._meta_copy, batch, self.settings, self.dtype)
        return self._shapes.get(key, [])

    def _use_kernel_for(self, batches: Sequence[Batch]) -> None:
        """Check the attention kernel on each bucket's shapes before its first step."""
        self.attention.verify(shape for batch in batches for shape in self._shapes_of(batch))
        if self.attention.name != self.kernel.name:
            self.kernel = self.attention.kernel
            use_kernel(self.arrangement.blocks, self.kernel)

    def choose(self, batch: Batch, for_previews: int = 0) -> MemoryPlan:
        """Choose and announce the kernel and the plan for this batch, leaving `for_previews` bytes between steps."""
        self._use_kernel_for([batch])
        self.costs, free = self._survey(batch, for_previews), self._free()
        plan = self._first_within(self.plans, free and free * USABLE)
        self._announce(plan, free)
        return plan

    @contextmanager
    def planned(self, batch: Batch, for_previews: int = 0) -> Iterator[None]:
        """Put the model on the device, under the plan that `choose` gives."""
        plan = self.choose(batch, for_previews)
        with self.arrangement.entered():
            while True:
                try:
                    self.arrangement.follow(plan, moving=self.shards == 1)
                    break
                except (RuntimeError, MemoryError) as error:
                    plan = self._smaller(error)
            yield

    def _smaller(self, error: BaseException) -> MemoryPlan:
        """The plan to go on with after this error, which is raised again if there is none."""
        later = self.plans[self.plans.index(self.plan) + 1 :]
        if not (later and memory.is_out_of_memory(error) and retries(self.settings.memory, self.distributed)):
            raise error
        memory.release_frames(error)
        plan = self._first_within(later, self.costs.peak(self.plan) * _STEP_DOWN) if self.costs else later[0]
        self.on_plan(self._described(plan) + ".")
        self.note(say("The device ran out of memory, so the run goes on with {plan}.", plan=self._described(plan)))
        return plan

    def _prepared(self, batch: Batch) -> Batch:
        with upcast(self.device, self.dtype):
            return replace(batch, texts=[self.texts(text) for text in batch.texts]) if self.texts else batch

    def _fast_path(self) -> FastPath | None:
        """The enabled fast path that is most likely to have caused a failure."""
        arrangement = self.arrangement
        attention = self.attention
        name = self.attention.name
        if arrangement.compiler and arrangement.compiler.is_on:
            return FastPath(arrangement.compiler.turn, arrangement.compiler.give_up)
        if arrangement.overlaps_copies:
            return FastPath(arrangement.overlap_copies, arrangement.transfers.announce)
        if attention.is_fast:
            return FastPath(partial(attention.turn, name), partial(attention.give_up, name))
        return None

    def workload(self, batches: Sequence[Batch]) -> Workload:
        shapes = [self._shapes_of(batch) for batch in batches]
        return workload(self.arrangement.blocks, self.plan, shapes, self.kernel.name == MATH)

    def step(self, trainer: Trainer, batches: Sequence[Batch], rate: float) -> StepResult:
        """Call `trainer.train_step`. If it fails, repeat it under a smaller plan, or without a fast path."""
        plan = self.plan
        fallback = Fallback(self._fast_path)
        step = trainer.step
        updates = trainer.updater.updates
        scaling = trainer.scaler.state_dict()
        while True:
            try:
                if plan != self.plan:
                    self.arrangement.follow(plan)
                self._use_kernel_for(batches)
                started = time.perf_counter()
                result = trainer.train_step([self._prepared(batch) for batch in batches], rate)
                can_repeat = result.skipped and trainer.updater.updates == updates
                if not (can_repeat and self.distributed.any(fallback.turn_off_next())):
                    break
            except Exception as error:
                if (
                    trainer.updater.is_mid_update
                    or self.distributed.world_size > 1
                    or isinstance(error, AnimaError | Cancelled)
                ):
                    raise
                trainer.zero_grad()
                if memory.is_out_of_memory(error):
                    plan = self._smaller(error)
                elif not fallback.turn_off_next(error):
                    raise fallback.first_error or error from None
            trainer.step = step
            trainer.scaler.load_state_dict(scaling)
            if self.texts:
                self.texts.forget_unsettled()
        seconds = time.perf_counter() - started
        fallback.settle(has_worked=not result.skipped)
        self._after_step(batches, seconds)
        return result

    def _after_step(self, batches: Sequence[Batch], seconds: float) -> None:
        if self.texts:
            self.texts.settle()
        if self.backend.is_gpu:
            with cleaning_up("Checking the step's pace"):
                self.backend.keep_within_cap()
                kind = self.plan, self.kernel.name, *(batch.latents.shape for batch in batches)
                self.pace.record(kind, seconds, self.workload(batches))

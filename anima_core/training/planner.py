"""Choosing the fastest memory plan that fits, and a smaller one when it turns out not to."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ..data.batches import Batch
from ..errors import AnimaError, Cancelled, amount_of, first_line
from ..families.contract import Family
from ..protocols import Observer
from ..runtime import memory
from ..runtime.arrangement import Arrangement
from ..runtime.attention import choose_kernel, use_kernel
from ..runtime.compiling import Compiler
from ..runtime.counting import bytes_of
from ..runtime.plans import Costs, MemoryPlan
from ..runtime.widening import widened
from .memory_settings import MemorySettings
from .pace import Pace
from .settings import TrainSettings
from .step import Stepper, StepResult
from .survey import survey
from .team import Team
from .texts import TextMemo

HEADING = "Memory plan: "
USABLE = 0.93
"""The share of the free memory that tensors can fill. The rest goes to gaps between them and to kernels' scratch."""
_STEP_DOWN = 0.85
"""After running out, the next plan takes at most this share of the last."""


def retries(settings: MemorySettings, team: Team) -> bool:
    return settings.retry is not False and not settings.fused_backward and team.processes == 1


class Planner:
    """`model` has its trainee, and may still be in RAM. Under every plan the gradients are the same to the bit."""

    def __init__(
        self,
        family: Family[Any],
        model: nn.Module,
        settings: TrainSettings,
        device: torch.device,
        dtype: torch.dtype,
        team: Team,
        note: Callable[[str], None],
        shown: Callable[[str], None] = lambda description: None,
    ) -> None:
        device = torch.empty(0, device=device).device  # with its index
        self.family, self.model, self.settings, self.device, self.dtype = family, model, settings, device, dtype
        self.team, self.note, self.shown, self.pace = team, note, shown, Pace(note)
        self.shards = 1 if settings.lora else team.processes
        blocks, parts, wishes = family.blocks(model), family.text_parts(model), settings.memory
        is_frozen = self.shards == 1 and not any(p.requires_grad for part in parts for p in part.parameters())
        self.texts = (
            TextMemo(partial(family.prepare_text, model, device=device, dtype=dtype)) if parts and is_frozen else None
        )
        self.can_offload = memory.has_own_memory(device)
        self.can_stream = self.can_offload and bool(settings.lora)
        self.plans = wishes.plans(len(blocks), self.can_offload, self.can_stream)
        streamed = parts if is_frozen and self.can_stream else ()
        self.arrangement = Arrangement(model, blocks, device, streamed, Compiler(note) if wishes.compile else None)
        self.kernel = choose_kernel(wishes.attention, device, dtype, True, note, wishes.split_attention)
        self.costs: Costs | None = None

    @property
    def plan(self) -> MemoryPlan:
        return self.arrangement.plan

    def _free(self) -> float | None:
        """For the whole run, so what the model has taken already counts."""
        free, limit = memory.free_memory(self.device), self.settings.memory.limit
        if free is None:
            return limit
        free //= self.team.processes if self.device.type == "cpu" else 1
        free += bytes_of(p for p in self.model.parameters() if p.device == self.device)
        return min(free, limit or free)

    def _survey(self, batch: Batch, for_previews: int) -> Costs | None:
        try:
            parts = self.arrangement.text_parts
            costs = survey(self.family, self.model, batch, self.settings, self.dtype, parts, self.shards)
            costs.peak(self.plans[0])
        except (RuntimeError, TypeError, NotImplementedError) as error:
            self.note(f"This model's memory cannot be counted in advance ({first_line(error)}).")
            return None
        return replace(costs, between_steps=max(costs.between_steps, for_previews))

    def _first_within(self, plans: Sequence[MemoryPlan], most: float | None) -> MemoryPlan:
        """With nothing to go by, the safe choice is all the checkpointing that is allowed."""
        if self.costs is None or most is None:
            return next(plan for plan in plans if plan.checkpointed == plans[-1].checkpointed)
        return self.costs.first_within(plans, most)

    def _described(self, plan: MemoryPlan) -> str:
        about = f". It takes about {amount_of(self.costs.peak(plan))}" if self.costs else ""
        return plan.describe(len(self.arrangement.blocks)) + about

    def _announce(self, plan: MemoryPlan, free: float | None) -> None:
        wishes, depth = self.settings.memory, len(self.arrangement.blocks)
        of_free = f" of {amount_of(free)} free" if free is not None and self.costs else ""
        speed = f"Attention is {self.kernel.name}" + ", and blocks are compiled" * wishes.compile
        description = f"{self._described(plan)}{of_free}. {speed}."
        self.shown(description)
        self.note(HEADING + description)
        if free is None or not self.costs:
            return
        left_alone = MemorySettings(compile=wishes.compile).plans(depth, self.can_offload, self.can_stream)
        own = self._first_within(left_alone, free * USABLE)
        if self.costs.peak(plan) > free * USABLE:
            remedy = "Leave the memory settings to the planner" if own not in self.plans else "Close other programs"
            self.note(f"That may not fit. {remedy}, or use smaller batches, pictures or previews.")
        elif own.checkpointed < plan.checkpointed or own.streamed < plan.streamed:
            self.note(f"Left to the planner, the same run would be faster, with {own.describe(depth)}.")

    @contextmanager
    def planned(self, batch: Batch, for_previews: int = 0) -> Iterator[None]:
        """Put the model on the device, under the plan for this batch, with so many bytes left between steps."""
        self.costs, free = self._survey(batch, for_previews), self._free()
        plan = self._first_within(self.plans, free and free * USABLE)
        self._announce(plan, free)
        use_kernel(self.arrangement.blocks, self.kernel)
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
        if not (later and memory.is_out_of_memory(error) and retries(self.settings.memory, self.team)):
            raise error
        memory.release_frames(error)
        plan = self._first_within(later, self.costs.peak(self.plan) * _STEP_DOWN) if self.costs else later[0]
        self.shown(f"{self._described(plan)}.")
        self.note(f"The device ran out of memory, so the run goes on with {self._described(plan)}.")
        return plan

    def _prepared(self, batch: Batch) -> Batch:
        with widened(self.device, self.dtype):
            return replace(batch, texts=[self.texts(text) for text in batch.texts]) if self.texts else batch

    def step(self, stepper: Stepper, batches: Sequence[Batch], rate: float, observer: Observer) -> StepResult:
        """`stepper.step`, again on the same batches for as long as there is a way to make it work."""
        compiler, plan = self.arrangement.compiler, self.plan
        while True:
            started = time.perf_counter()
            try:
                if plan != self.plan:
                    self.arrangement.follow(plan)
                result = stepper.step([self._prepared(batch) for batch in batches], rate, observer)
                break
            except Exception as error:
                if stepper.is_torn or self.team.processes > 1 or isinstance(error, AnimaError | Cancelled):
                    raise
                stepper.clear()
                if compiler and compiler.is_on and not memory.is_out_of_memory(error):
                    compiler.give_up(error)  # a backward graph is compiled when it first runs
                else:
                    plan = self._smaller(error)
        if self.device.type == "cuda":
            self.pace.record((plan, *(batch.latents.shape for batch in batches)), time.perf_counter() - started)
        if self.texts:
            self.texts.settle()
        return result

"""The optimizer step for any optimizer, with gradient clipping and the weights' EMA."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...base.callbacks import QUIET
from ...base.errors import first_line, require
from ...base.hashing import seed_of
from ...runtime.devices import backend_of
from ...runtime.memory import is_out_of_memory
from ...runtime.shards import local, own_rows
from ..distributed.context import SINGLE_PROCESS, DistributedContext
from .fused_adamw import fused_adamw_fault
from .kinds import KINDS, Kind
from .loading import arguments_of, takes_argument
from .masters import Master
from .seeding import seeded
from .settings import OptimizerSettings

LR_MULTIPLIER = "anima_share"
"""The key in a parameter group of its learning rate divided by the base rate."""
VALUES_AT_ONCE = 1 << 26
_USE_MUON = "use_muon"


class StepResult(NamedTuple):
    loss: float
    grad_norm: float
    """Before clipping."""

    @property
    def skipped(self) -> bool:
        return not (math.isfinite(self.loss) and math.isfinite(self.grad_norm))


def group_name(group: dict[str, Any]) -> str:
    """Tell the groups of an optimizer apart. Each chunk has those of them that its parameters are in."""
    return f"{float(group[LR_MULTIPLIER])!r}{(' muon' if group.get(_USE_MUON) else '')}"


def _chunked(masters: Sequence[Master], most: int) -> Iterator[list[Master]]:
    chunk = list[Master]()
    size = 0
    for master in masters:
        if chunk and size + master.parameter.numel() > most:
            yield chunk
            chunk = []
            size = 0
        chunk.append(master)
        size += master.parameter.numel()
    yield chunk


class Updater:
    """Wraps the optimizer. Parameters that need fp32 master weights are stepped in chunks, an optimizer for each."""

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        settings: OptimizerSettings,
        multipliers: Sequence[float] | None = None,
        stochastic: bool = False,
        chunked: bool = False,
        note: Callable[[str], None] = QUIET.note,
        *,
        kind: Kind | None = None,
        seed: int = 0,
        chunk_size: int | None = None,
    ) -> None:
        """`chunked` makes chunks of any parameters, for a caller of `step_chunk`. `kind` is as a trial measured it."""
        kind = kind or KINDS[settings.kind]
        multipliers = multipliers or [1.0] * len(parameters)
        require(
            len(set(multipliers)) == 1 or not (kind.one_rate or settings.sets_own_rate),
            f"{kind.title} finds one learning rate for all layers, so it cannot take LoRA+ or several rates.",
        )
        if kind.ignores_rate:
            note(f"In a short trial, the learning rate had no effect on {kind.title}. It seems to set its own.")
        self.settings = settings
        self.kind = kind
        self.seed = seed
        self.device = parameters[0].device
        self.updates = 0
        self.is_mid_update = False
        """The weights are those of no step. The trainer resets it when its step is complete."""
        self.masters = {parameter: Master(parameter, not kind.elementwise, stochastic) for parameter in parameters}
        self.multipliers = dict(zip(parameters, multipliers, strict=True))
        masters = list(self.masters.values())
        together = kind.all_at_once or (not chunked and all(master.is_direct for master in masters))
        chunks = [masters] if together else _chunked(masters, chunk_size or VALUES_AT_ONCE)
        self.chunks = [(self._build(chunk, number), chunk) for number, chunk in enumerate(chunks)]
        self._optimizer_of = {master.parameter: optimizer for optimizer, chunk in self.chunks for master in chunk}
        self._built = [(group, dict(group)) for optimizer, _ in self.chunks for group in optimizer.param_groups]
        self._group_of = {tensor: group for group, _ in self._built for tensor in group["params"]}
        self.averages = {p: master.value().clone() for p, master in self.masters.items()} if settings.ema_decay else {}
        self._note = note
        if self.is_fused and backend_of(self.device).is_gpu and (fault := fused_adamw_fault(self.device)):
            self._unfuse(fault)

    def _build(self, chunk: Sequence[Master], number: int) -> torch.optim.Optimizer:
        with self._seeded(number), ExitStack() as stack:
            for master in () if self.kind.is_listed else chunk:
                stack.enter_context(master.filled())
            return self.settings.build(self._groups(chunk))

    def _seeded(self, number: int) -> AbstractContextManager[None]:
        """No listed kind draws random numbers. Those of any other follow from the seed and the step."""
        if self.kind.is_listed:
            return nullcontext()
        return seeded(seed_of("optimizer", self.seed, self.updates, number), self.device)

    @property
    def is_fused(self) -> bool:
        return self.settings.kind == "adamw" and bool(self.chunks[0][0].defaults.get("fused"))

    def _unfuse(self, reason: str) -> None:
        """Switch to the plain AdamW, which has the same state but counts its steps on the CPU."""
        for optimizer, _ in self.chunks:
            optimizer.defaults["fused"] = None
            for state in filter(None, optimizer.state.values()):
                state["step"] = state["step"].cpu()
        for group, built in self._built:
            group["fused"] = built["fused"] = None
        self._note(f"Fused AdamW failed ({reason}), so the run goes on with the plain one.")

    def _step_fused(self, optimizer: Any) -> None:
        """Step one group at a time, so that after a failure it is known which of them are done."""
        groups = optimizer.param_groups
        try:
            for index, group in enumerate(groups):
                optimizer.param_groups = [group]
                try:
                    optimizer.step()
                except RuntimeError as error:
                    if is_out_of_memory(error):
                        raise
                    self._step_plainly(optimizer, groups[index:], first_line(error))
                    return
        finally:
            optimizer.param_groups = groups

    def _step_plainly(self, optimizer: Any, groups: list[dict[str, Any]], reason: str) -> None:
        """Redo a failed fused step. It changed no weight, but PyTorch had counted it already."""
        self._unfuse(reason)
        for state in filter(None, map(optimizer.state.get, groups[0]["params"])):
            state["step"].fill_(self.updates - 1)
        is_bad = getattr(optimizer, "found_inf", None)
        optimizer.found_inf = None
        if is_bad is None or not is_bad:
            optimizer.param_groups = groups
            optimizer.step()

    def _groups(self, chunk: Sequence[Master]) -> list[dict[str, Any]]:
        multipliers = dict.fromkeys(self.multipliers[master.parameter] for master in chunk)
        groups: list[dict[str, Any]] = [
            {"params": [m.tensor for m in chunk if self.multipliers[m.parameter] == s], LR_MULTIPLIER: s}
            for s in multipliers
        ]
        return [part for group in groups for part in self._split_for_muon(group)]

    def _split_for_muon(self, group: dict[str, Any]) -> list[dict[str, Any]]:
        """Some classes must be told which groups hold matrices. They train the others with AdamW."""
        if (
            self.kind.is_listed
            or not takes_argument(cls := self.kind.load(), _USE_MUON)
            or _USE_MUON in arguments_of(cls)
        ):
            return [group]
        parts = {use: [p for p in group["params"] if (p.ndim == 2) == use] for use in (True, False)}
        return [group | {"params": params, _USE_MUON: use} for use, params in parts.items() if params]

    def state_of(self, parameter: nn.Parameter) -> dict[str, Any]:
        """The optimizer's own state dict for a parameter, not a copy."""
        return self._optimizer_of[parameter].state[self.masters[parameter].tensor]

    def group_counters(self) -> dict[str, dict[str, Any]]:
        """What the optimizer has changed in its groups, such as Prodigy's estimate, by their multipliers."""
        return {
            repr(group[LR_MULTIPLIER]): {
                k: v for k, v in group.items() if k not in ("lr", "params") and v != built.get(k)
            }
            for group, built in self._built
        }

    def set_group_counters(self, counters: dict[str, dict[str, Any]]) -> None:
        for group, _ in self._built:
            group.update(counters[repr(group[LR_MULTIPLIER])])

    def companions(self, parameter: Any) -> list[Tensor]:
        """A schedule-free optimizer's further copies of the weights."""
        state = self._stepped_state(parameter) if self._has_eval_mode else {}
        return [state[name] for name in ("z", "x", "y") if name in state]

    def _stepped_state(self, parameter: nn.Parameter) -> dict[str, Any]:
        return self._optimizer_of[parameter].state.get(self.masters[parameter].tensor, {})

    @property
    def _has_eval_mode(self) -> bool:
        return hasattr(self.chunks[0][0], "eval")

    def effective_rate(self, rate: float) -> float:
        """The learning rate that the optimizer really used in the last step."""
        group = self._built[0][0]
        if self.settings.sets_own_rate:
            steps = max(self.updates, 1)
            return min(1e-6 * steps if group["warmup_init"] else 1e-2, steps**-0.5)
        return rate * float(group.get("d", 1)) if self.kind.estimates_rate else rate

    def begin(self, rate: float) -> None:
        if not self.settings.sets_own_rate:
            base = self.settings.learning_rate
            for group, built in self._built:  # a class may have given a group another rate than it was asked to
                scale = 1 if self.kind.is_listed else built.get("lr", base) / base
                group["lr"] = rate * group[LR_MULTIPLIER] * scale
        self.updates += 1

    @torch.no_grad()
    def step_chunk(self, number: int) -> None:
        optimizer, chunk = self.chunks[number]
        self.is_mid_update = True
        for master in chunk:
            master.open()
        if self.is_fused:
            self._step_fused(optimizer)
        else:
            with self._seeded(number):
                optimizer.step()
        for index, master in enumerate(chunk):
            if not master.is_direct:
                master.close(seed_of("rounding", self.updates, number, index))

    def step(self, rate: float) -> None:
        self.is_mid_update = True
        self.begin(rate)
        for number in range(len(self.chunks)):
            self.step_chunk(number)

    @property
    def can_skip_on_device(self) -> bool:
        """Whether the step can be skipped on the GPU without reading the loss first, as with fused AdamW."""
        return self.is_fused and all(m.is_direct for m in self.masters.values())

    def step_unless(self, rate: float, is_bad: Tensor) -> None:
        """Queue a step. If `is_bad` turns out true, nothing but `updates` has changed."""
        optimizer: Any = self.chunks[0][0]
        optimizer.grad_scale = None
        optimizer.found_inf = is_bad.float()
        try:
            self.step(rate)
        finally:
            del optimizer.grad_scale, optimizer.found_inf

    def clip_grad_norm(self, shards: DistributedContext = SINGLE_PROCESS) -> Tensor:
        """Returns the norm before clipping. `shards` are the processes that the gradients are split over."""
        max_norm = self.settings.max_grad_norm or math.inf
        if all(master.is_direct for master in self.masters.values()):
            return nn.utils.clip_grad_norm_(list(self.masters), max_norm)
        grads = [local(parameter.grad) for parameter in self.masters if parameter.grad is not None]
        squares = torch.stack([torch.linalg.vector_norm(g, dtype=torch.float32) for g in grads]).square().sum()
        norm = math.sqrt(shards.sum(float(squares)))
        if max_norm < norm < math.inf:
            torch._foreach_mul_(grads, max_norm / (norm + 1e-6))
        return squares.new_full((), norm)

    def step_if_finite(
        self, loss: Tensor, grad_norm: Tensor, rate: float, distributed: DistributedContext
    ) -> StepResult:
        """`loss` is this process's share. Where it can, the step is queued before the GPU is waited for."""
        outcome = torch.stack([loss, grad_norm.to(loss.device)])
        if is_queued := self.can_skip_on_device and distributed.world_size == 1:
            self.step_unless(rate, ~outcome.isfinite().all())
        share, norm = outcome.tolist()
        result = StepResult(distributed.sum(share), norm)
        if is_queued:
            self.updates -= result.skipped
        elif not result.skipped:
            self.step(rate)
        self.is_mid_update = not result.skipped
        return result

    @torch.no_grad()
    def update_ema(self) -> None:
        """Update the EMA. Its decay is low at first, or the untrained start would linger in it."""
        decay = min(self.settings.ema_decay, self.updates / (self.updates + 9))
        for parameter, average in self.averages.items():
            average.lerp_(self._evaluated(parameter), 1 - decay)

    def _evaluated(self, parameter: nn.Parameter) -> Tensor:
        """The weights to evaluate. A schedule-free optimizer trains at another point than that.

        Its `eval` goes there in place, and `train` does not come back to the same bits. So `eval` runs on a copy of the
        optimizer, which has a copy of this one parameter.
        """
        master = self.masters[parameter]
        if not self._has_eval_mode or not (state := self._stepped_state(parameter)):
            return master.value()
        if master.whole:
            whole = {key: t for key, t in state.items() if isinstance(t, Tensor) and t.shape == parameter.shape}
            state = state | {key: own_rows(tensor, parameter) for key, tensor in whole.items()}
        optimizer = self._optimizer_of[parameter]
        value = master.value().clone()
        copy: Any = object.__new__(type(optimizer))
        vars(copy).update(vars(optimizer), state=defaultdict(dict, {value: dict(state)}))
        copy.param_groups = [self._group_of[master.tensor] | {"params": [value]}]
        with torch.no_grad():
            copy.eval()
        return value

    def result(self, parameter: nn.Parameter) -> Tensor:
        """This process's rows of any parameter, as they are saved, validated and previewed."""
        if parameter not in self.masters:
            return local(parameter)
        return self.averages[parameter] if self.averages else self._evaluated(parameter)

    @property
    def result_differs(self) -> bool:
        return bool(self.averages) or self._has_eval_mode

    @contextmanager
    def result_weights(self) -> Iterator[None]:
        """Put the `result` weights into the model, and restore the training weights bit for bit afterwards."""
        kept = {}
        try:
            for parameter in self.masters if self.result_differs else ():
                kept[parameter] = local(parameter).to("cpu", copy=True)
                local(parameter).copy_(self.result(parameter))
            yield
        finally:
            for parameter, values in kept.items():
                local(parameter).copy_(values)

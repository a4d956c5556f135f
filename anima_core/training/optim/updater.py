"""Turning gradients into new weights, with any optimizer, and the moving average of those weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...base.callbacks import QUIET
from ...base.errors import first_line, require
from ...base.hashing import seed_of
from ...runtime.devices import backend_of
from ...runtime.memory import is_out_of_memory
from ..distributed.shards import local
from .fused_adamw import fused_adamw_fault
from .kinds import KINDS
from .masters import Master
from .settings import OptimizerSettings

SHARE = "anima_share"
"""In an optimizer's group: its learning rate over the schedule's."""
VALUES_AT_ONCE = 1 << 26


def _in_runs(masters: Sequence[Master]) -> Iterator[list[Master]]:
    run, size = list[Master](), 0
    for master in masters:
        if run and size + master.parameter.numel() > VALUES_AT_ONCE:
            yield run
            run, size = [], 0
        run.append(master)
        size += master.parameter.numel()
    yield run


class Updater:
    """Parameters that need an fp32 copy for their step get it a few at a time, each few with its own optimizer."""

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        settings: OptimizerSettings,
        shares: Sequence[float] | None = None,
        stochastic: bool = False,
        in_runs: bool = False,
        note: Callable[[str], None] = QUIET.note,
    ) -> None:
        """`in_runs` takes a few at a time whatever they are, for a caller of `step_run`."""
        kind, shares = KINDS[settings.kind], shares or [1.0] * len(parameters)
        require(
            len(set(shares)) == 1 or not (kind.all_at_once or settings.sets_own_rate),
            f"{kind.title} finds one learning rate for all layers, so it cannot take LoRA+ or several rates.",
        )
        self.settings, self.updates = settings, 0
        self.masters = {parameter: Master(parameter, not kind.elementwise, stochastic) for parameter in parameters}
        self.shares = dict(zip(parameters, shares, strict=True))
        masters = list(self.masters.values())
        together = kind.all_at_once or (not in_runs and all(master.is_direct for master in masters))
        self.runs = [(settings.build(self._groups(run)), run) for run in ([masters] if together else _in_runs(masters))]
        self._optimizer_of = {master.parameter: optimizer for optimizer, run in self.runs for master in run}
        self._built = [(group, dict(group)) for optimizer, _ in self.runs for group in optimizer.param_groups]
        self.averages = {p: master.value().clone() for p, master in self.masters.items()} if settings.ema_decay else {}
        self._note, device = note, parameters[0].device
        if self.is_fused and backend_of(device).is_gpu and (fault := fused_adamw_fault(device)):
            self._unfuse(fault)

    @property
    def is_fused(self) -> bool:
        return bool(self.runs[0][0].defaults.get("fused"))

    def _unfuse(self, reason: str) -> None:
        """The plain AdamW has the same state, but counts its steps on the CPU."""
        for optimizer, _ in self.runs:
            optimizer.defaults["fused"] = None
            for state in filter(None, optimizer.state.values()):
                state["step"] = state["step"].cpu()
        for group, built in self._built:
            group["fused"] = built["fused"] = None
        self._note(f"Fused AdamW failed ({reason}), so the run goes on with the plain one.")

    def _step_fused(self, optimizer: Any) -> None:
        """A group at a time, so that after a failure it is known which of them are done."""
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
        """The kernel has changed no weight, but PyTorch counts the step before it calls the kernel."""
        self._unfuse(reason)
        for state in filter(None, map(optimizer.state.get, groups[0]["params"])):
            state["step"].fill_(self.updates - 1)
        is_bad, optimizer.found_inf = getattr(optimizer, "found_inf", None), None
        if is_bad is None or not is_bad:
            optimizer.param_groups = groups
            optimizer.step()

    def _groups(self, run: Sequence[Master]) -> list[dict[str, Any]]:
        shares = dict.fromkeys(self.shares[master.parameter] for master in run)
        return [{"params": [m.tensor for m in run if self.shares[m.parameter] == s], SHARE: s} for s in shares]

    def state_of(self, parameter: nn.Parameter) -> dict[str, Any]:
        """What the optimizer keeps for it. Changes take effect."""
        return self._optimizer_of[parameter].state[self.masters[parameter].tensor]

    def group_counters(self) -> dict[str, dict[str, Any]]:
        """What the optimizer has changed in its groups, such as Prodigy's estimate, by their shares."""
        return {
            repr(group[SHARE]): {k: v for k, v in group.items() if k not in ("lr", "params") and v != built.get(k)}
            for group, built in self._built
        }

    def set_group_counters(self, counters: dict[str, dict[str, Any]]) -> None:
        for group, _ in self._built:
            group.update(counters[repr(group[SHARE])])

    def companions(self, parameter: Any) -> list[Tensor]:
        """A schedule-free optimizer's second copy of the weights."""
        state = self.state_of(parameter)
        return [state["z"]] if self.settings.is_schedule_free and "z" in state else []

    def effective_rate(self, rate: float) -> float:
        """What the scheduled `rate` came to in the last step."""
        group = self._built[0][0]
        if self.settings.sets_own_rate:
            steps = max(self.updates, 1)
            return min(1e-6 * steps if group["warmup_init"] else 1e-2, steps**-0.5)
        return rate * group.get("d", 1)

    def begin(self, rate: float) -> None:
        if not self.settings.sets_own_rate:
            for group, _ in self._built:
                group["lr"] = rate * group[SHARE]
        self.updates += 1

    @torch.no_grad()
    def step_run(self, number: int) -> None:
        optimizer, run = self.runs[number]
        for master in run:
            master.open()
        if self.is_fused:
            self._step_fused(optimizer)
        else:
            optimizer.step()
        for index, master in enumerate(run):
            if not master.is_direct:
                master.close(seed_of("rounding", self.updates, number, index))

    def step(self, rate: float) -> None:
        self.begin(rate)
        for number in range(len(self.runs)):
            self.step_run(number)

    @property
    def can_skip_on_device(self) -> bool:
        """Fused AdamW can, so that its step need not wait for the loss to be read."""
        return self.is_fused and all(m.is_direct for m in self.masters.values())

    def step_unless(self, rate: float, is_bad: Tensor) -> None:
        """If `is_bad` turns out true, nothing but `updates` has changed."""
        optimizer: Any = self.runs[0][0]
        optimizer.grad_scale, optimizer.found_inf = None, is_bad.float()
        try:
            self.step(rate)
        finally:
            del optimizer.grad_scale, optimizer.found_inf

    @torch.no_grad()
    def average(self) -> None:
        """The average forgets quickly at first, or the untrained start would linger in it."""
        decay = min(self.settings.ema_decay, self.updates / (self.updates + 9))
        for parameter, average in self.averages.items():
            average.lerp_(self._evaluated(parameter), 1 - decay)

    def _evaluated(self, parameter: nn.Parameter) -> Tensor:
        """A schedule-free optimizer trains at another point than the one it recommends.

        Its own `eval` goes there in place, and `train` does not come back to the same bits.
        """
        value = self.masters[parameter].value()
        for z in self.companions(parameter):
            value = value.lerp(z, 1 - 1 / self.settings.betas[0])
        return value

    def result(self, parameter: nn.Parameter) -> Tensor:
        """This process's rows of any parameter, as they are saved, validated and previewed."""
        if parameter not in self.masters:
            return local(parameter)
        return self.averages[parameter] if self.averages else self._evaluated(parameter)

    @property
    def result_differs(self) -> bool:
        return bool(self.averages) or self.settings.is_schedule_free

    @contextmanager
    def showing_result(self) -> Iterator[None]:
        """The model holds the result meanwhile, and afterwards the very bits that it had."""
        kept = {}
        try:
            for parameter in self.masters if self.result_differs else ():
                kept[parameter] = local(parameter).to("cpu", copy=True)
                local(parameter).copy_(self.result(parameter))
            yield
        finally:
            for parameter, values in kept.items():
                local(parameter).copy_(values)

"""Trying an optimizer on a tiny problem before a run, to refuse one that cannot train here or resume exactly.

No table could know every class of every version with every argument, so the trial also measures what the class needs.
"""

from __future__ import annotations

import io
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...base.errors import AnimaError, MissingPackage, first_line, require
from ...base.installing import install_command
from ...methods.lora.settings import LoraSettings
from ...runtime.memory import is_out_of_memory
from ...weights.lazy import Weights
from .kinds import KINDS, Kind
from .loading import installed_only
from .settings import OptimizerSettings
from .snapshot import Unstorable, take_snapshot
from .state import load_optimizer_state, optimizer_state
from .updater import Updater

if TYPE_CHECKING:
    from ..settings import TrainSettings

_STEPS = 8
"""Before the pause, and again after it. Some classes change nothing in their first ten steps."""
_MATRIX, _QUANTIZED_MATRIX = (32, 36), (64, 72)
"""bitsandbytes quantizes only the state of 4,096 weights or more."""
_GRAD_NORM = 10.0
"""Large enough to set off an optimizer's own clipping."""

_Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class _Problem:
    """Two layers of two matrices each, and parameters of further shapes."""

    settings: OptimizerSettings
    device: torch.device
    starts_at_zero: bool
    """As an adapter's second matrix does."""
    matrix: tuple[int, int]
    shapes: _Shapes

    def start(self, kind: Kind, rates: tuple[float, float] = (1, 1), in_chunks: bool = False) -> Updater:
        """`rates` multiply the learning rates of the first layer and of the rest."""
        generator = torch.Generator().manual_seed(0)
        shapes = [self.matrix, self.matrix[::-1]] * 2 + list(self.shapes)
        values = [torch.randn(shape, generator=generator, device="cpu") / 8 for shape in shapes]
        for value in values[1:4:2] if self.starts_at_zero else ():
            value.zero_()
        parameters = [nn.Parameter(value.to(self.device)) for value in values]
        multipliers = [rates[0]] * 2 + [rates[1]] * (len(shapes) - 2)
        return Updater(parameters, self.settings, multipliers, chunked=in_chunks, kind=kind, chunk_size=1)

    def train(self, updater: Updater, steps: int = _STEPS) -> Tensor:
        """Returns the weights, both as they are trained and as they are saved."""
        parameters = list(updater.masters)
        for _ in range(steps):
            generator = torch.Generator().manual_seed(updater.updates)
            x = torch.randn(16, self.matrix[1], generator=generator, device="cpu").to(self.device)
            errors = [x @ down.T @ up.T - x for down, up in (parameters[:2], parameters[2:4])]
            errors += [parameter - x[0, 0] - 1 for parameter in parameters[4:]]
            torch.stack([error.square().sum() for error in errors]).sum().backward()
            updater.clip_grad_norm()
            updater.step(self.settings.learning_rate)
            for parameter in parameters:
                parameter.grad = None
        return torch.cat([t.flatten() for p in parameters for t in (p.detach(), updater.result(p))])

    def outcome(self, kind: Kind, rates: tuple[float, float]) -> Tensor:
        return self.train(self.start(kind, rates), 2 * _STEPS)

    def resumed(self, kind: Kind, rates: tuple[float, float], in_chunks: bool = False) -> Tensor:
        first = self.start(kind, rates, in_chunks)
        self.train(first)
        names = [str(number) for number in range(len(first.masters))]
        state, counters = optimizer_state(first, names)
        stored = Weights.of({key: state.read(key).cpu().contiguous().clone() for key in state.entries})
        second = self.start(kind, rates, in_chunks)
        load_optimizer_state(second, names, stored, json.loads(json.dumps(counters)))
        return self.train(second)


def _tells_rates_apart(problem: _Problem, kind: Kind, rates: tuple[float, float], others: tuple[float, float]) -> bool:
    with suppress(Exception):  # several classes raise at a second learning rate
        return not torch.equal(problem.outcome(kind, rates), problem.outcome(kind, others))
    return False


def _steps_in_chunks(problem: _Problem, kind: Kind, rates: tuple[float, float], want: Tensor) -> bool:
    with suppress(Exception):
        return torch.equal(problem.resumed(kind, rates, in_chunks=True), want)
    return False


def _measured(problem: _Problem, kind: Kind) -> Kind:
    one_rate = kind.one_rate or not _tells_rates_apart(problem, kind, (1, 0.5), (1, 0.25))
    rates = (1.0, 1.0 if one_rate else 0.5)
    updater = problem.start(kind, rates)
    start = problem.train(updater, 0)
    problem.train(updater)  # this evaluates halfway, as a preview does
    want = problem.train(updater)
    weights = "weights that start at zero, as an adapter's do" if problem.starts_at_zero else "the weights"
    require(bool(want.isfinite().all()), f"{kind.title} cannot train here: in a short trial, it made NaN of {weights}.")
    require(
        not torch.equal(start, want), f"{kind.title} cannot train here: in a short trial, it never changed a weight."
    )
    require(
        all(parameter.any() for parameter in updater.masters),
        f"{kind.title} cannot train here: in a short trial, it never changed {weights}.",
    )
    require(
        torch.equal(problem.resumed(kind, rates), want) and torch.equal(problem.outcome(kind, rates), want),
        f"{kind.title} cannot resume exactly: in a short trial, a resumed run did not equal an unbroken one. "
        "Choose another optimizer, or other optimizer_args.",
    )
    if kind.is_listed:
        return kind
    tensors, _ = take_snapshot(updater, {parameter: str(id(parameter)) for parameter in updater.masters})
    return replace(
        kind,
        all_at_once=kind.all_at_once or not _steps_in_chunks(problem, kind, rates, want),
        state_bytes=round(sum(t.nbytes for t in tensors.values()) / sum(p.numel() for p in updater.masters)),
        one_rate=one_rate,
        ignores_rate=one_rate and torch.equal(problem.outcome(kind, (0.5, 0.5)), want),
    )


@lru_cache(maxsize=32)
def _tried(problem: _Problem) -> Kind:
    kind = KINDS[problem.settings.kind]
    printed = io.StringIO()
    try:
        with torch.inference_mode(False), torch.enable_grad(), installed_only(), redirect_stdout(printed):
            return _measured(problem, kind)
    except SystemExit as error:  # lion-pytorch prints what it lacks, and exits
        raise AnimaError(f"{kind.title} cannot train here: {printed.getvalue().strip()[-200:]}") from error
    except Unstorable as error:
        raise AnimaError(f"{kind.title} cannot resume: {error}, which cannot be saved.") from error
    except Exception as error:
        if isinstance(error, AnimaError) or is_out_of_memory(error):
            raise
        raise AnimaError(
            f"{kind.title} cannot train here: a short trial failed with {type(error).__name__}: {first_line(error)}. "
            "Choose another optimizer, or other optimizer_args."
        ) from error


def _require_what_no_trial_shows(kind: Kind, lora: LoraSettings | None) -> None:
    if kind.class_name == "LoRARite":
        is_plain = lora and lora.kind == "lora" and not lora.dora and lora.plus_ratio == 1
        require(bool(is_plain), f"{kind.title} takes its weights in pairs, so it needs a plain LoRA without LoRA+.")
    if kind.class_name == "Kron" and not torch.backends.opt_einsum.is_available():
        raise MissingPackage(
            f"{kind.title} takes minutes for a step without the package opt-einsum. Install it and restart: "
            + install_command("opt-einsum")
        )


def tried_kind(settings: TrainSettings, device: torch.device) -> Kind:
    """Return the run's kind of optimizer with its needs as measured on this device, or refuse it."""
    optimizer = settings.optimizer
    lora = settings.lora
    kind = KINDS[optimizer.kind]
    if kind.is_listed and all(name in kind.arguments for name, _ in optimizer.arguments):
        return kind
    _require_what_no_trial_shows(kind, lora)
    arguments: Any = {name: getattr(optimizer, name) for name in ("kind", "betas", "eps", "weight_decay", "arguments")}
    plain = OptimizerSettings(1.0 if optimizer.estimates_rate else 1e-3, max_grad_norm=_GRAD_NORM, **arguments)
    shapes: _Shapes = ((36,), (1, 6, 36))
    if lora:
        shapes = ((36,),) if lora.dora else ()
    matrix = _QUANTIZED_MATRIX if kind.package == "bitsandbytes" else _MATRIX
    return _tried(_Problem(plain, device, bool(lora), matrix, shapes))


def state_bytes(settings: OptimizerSettings, kind: Kind, parameters: Sequence[Tensor]) -> int:
    """Count an unlisted kind's state. It may grow with the square of a side, so each shape is stepped on `meta`."""
    total = 0
    for shape, count in Counter(parameter.shape for parameter in parameters).items():
        parameter = nn.Parameter(torch.empty(shape, device="meta"))
        held = []
        parameter.grad = torch.empty_like(parameter)
        with suppress(Exception), redirect_stdout(io.StringIO()):  # most make their state before they read a value
            updater = Updater([parameter], replace(settings, learning_rate=1, ema_decay=0), kind=kind)
            held.append(updater.chunks[0][0].state)
            updater.step(1)
        counted = sum(t.nbytes for t in tree_leaves([[*state.values()] for state in held]) if isinstance(t, Tensor))
        total += count * max(counted, kind.state_bytes * shape.numel())
    return total

"""Trainable adapters: a frozen linear layer plus a low-rank change."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import psutil
import torch
from torch import Tensor, nn

from ...base.errors import AnimaError, amount_of
from ...base.hashing import seed_of
from ...runtime.activations.recomputing import recompute
from ...runtime.layers import put_modules, stored, whole_weight, with_frozen_lora
from ...runtime.lora_matmul import LoraOperands, lora_matmuls
from ...runtime.matmul import add_frozen, matmul, matmul_with_input
from .dropout import Dropout, salts_of
from .settings import LoraSettings, by_pattern
from .updates import (
    DoRAWeights,
    LoHaWeights,
    LoKrWeights,
    LoRAWeights,
    LowRank,
    column_lengths,
    tensors_of,
    with_tensors,
)

Trainable = LowRank | DoRAWeights
Lora = Mapping[str, Trainable]
"""Adapter weights by layer path."""

_TRAINING_BYTES = 16
"""For each parameter: itself, its gradient and Adam's two averages, in fp32."""


def _scale_input(x: Tensor, gain: Tensor) -> Tensor:
    return torch.addcmul(x, x, gain)


class LoraLinear(nn.Module):
    """A frozen linear layer plus a trainable adapter, whose fp32 parameters have names such as `down` and `up`."""

    def __init__(self, base: nn.Linear, factors: Trainable, path: str = "", dropout: Dropout | None = None) -> None:
        super().__init__()
        inner = factors.inner if isinstance(factors, DoRAWeights) else factors
        self.base = base
        self.path = path
        self.dropout = dropout or Dropout()
        self.salts = salts_of(path)
        self.strength = 1.0
        self.scale = inner.scale
        self.alpha = getattr(inner, "alpha", inner.scale * inner.rank)

        def as_parameter(tensor: Tensor) -> nn.Parameter:
            return nn.Parameter(tensor.to(base.weight.device, torch.float32, copy=True).contiguous())

        for name, tensor in tensors_of(inner).items():
            setattr(self, name, as_parameter(tensor))
        self.inner = with_tensors(inner, dict(self.named_parameters(recurse=False)))
        self.magnitude = as_parameter(factors.magnitude) if isinstance(factors, DoRAWeights) else None

    @property
    def _has_int8_matmul(self) -> bool:
        return getattr(self.base, "uses_int8_matmul", False)

    def operands(self) -> LoraOperands | None:
        """The layer's tensors for the fused matmuls, if it is a plain LoRA with no dropout at the moment."""
        inner = self.inner
        base = self.base
        if not isinstance(inner, LoRAWeights) or self.magnitude is not None or self.dropout.is_active:
            return None
        if not self.strength or getattr(base, "frozen_up", None) is not None or self._has_int8_matmul:
            return None
        weight, weight_scale = stored(base)
        return LoraOperands(weight, weight_scale, base.bias, inner.down, inner.up, self.scale * self.strength)

    def forward(self, x: Tensor) -> Tensor:
        if not self.strength:
            return self.base(x)
        if x.ndim > 1 and not torch.compiler.is_compiling() and (operands := self.operands()):
            return lora_matmuls(x, [operands])[0]
        inner = self.inner
        present = self.dropout.presence(self.salts, x)
        if self.magnitude is not None:  # scaling the weight's columns is scaling the input
            with torch.no_grad():  # as in the DoRA paper, the norms are detached to save memory
                norms = column_lengths(inner.delta().add_(whole_weight(self.base)))
            gain = (self.magnitude / norms - 1).to(x.dtype)
            gain = gain if self.strength == 1 else gain * self.strength
            x = recompute(_scale_input, x, gain if present is None else gain * present)

        def scaled(part: Tensor) -> Tensor:
            part = part if present is None else part * present
            return part if (scale := self.scale * self.strength) == 1 else part * scale

        if isinstance(inner, LoRAWeights):
            x, hidden = matmul_with_input(x, inner.down)
            update = matmul(scaled(self.dropout.thinned(self.salts, hidden)), inner.up)
        else:
            update = scaled(inner.apply(x, partial(self.dropout.thinned, self.salts)))
        if self._has_int8_matmul:
            return self.base(x) + update
        result = with_frozen_lora(self.base, x, add_frozen(update, x, *stored(self.base)))
        return result if self.base.bias is None else result + self.base.bias.to(x.dtype)

    def factors(self, value_of: Callable[[nn.Parameter], Tensor] = Tensor.detach) -> Trainable:
        values = {name: value_of(parameter).cpu() for name, parameter in self.named_parameters(recurse=False)}
        magnitude = values.pop("magnitude", None)
        inner = with_tensors(self.inner, values)
        return inner if magnitude is None else DoRAWeights(inner, magnitude)

    @torch.no_grad()
    def limit_norm(self, most: float, companions: Callable[[Tensor], Iterable[Tensor]] = lambda factor: ()) -> None:
        """Scale the change down to a norm of `most`. `companions` gives the optimizer's copies, which shrink too."""
        factors = tensors_of(self.inner).values()
        ratio = (most / self.inner.norm()).clamp(max=1) ** (1 / len(factors))
        for factor in factors:
            for tensor in (factor, *companions(factor)):
                tensor.mul_(ratio)


def _factorize(side: int, factor: int) -> tuple[int, int]:
    """Factorise a dimension for LoKr into (smaller, larger), by LyCORIS's rule."""
    if factor > 0 and side % factor == 0:
        factor = min(factor, side // factor)
    most = math.isqrt(side) if factor < 0 else min(factor, math.isqrt(side))
    outer = next(divisor for divisor in range(most, 0, -1) if side % divisor == 0)
    return outer, side // outer


def _initial_weights(
    shape: torch.Size, rank: int, alpha: float, settings: LoraSettings, generator: torch.Generator
) -> LowRank:
    def kaiming_uniform(rows: int, columns: int) -> Tensor:
        return torch.empty(rows, columns).uniform_(-(columns**-0.5), columns**-0.5, generator=generator)

    outputs, inputs = shape
    if settings.kind == "lora":
        return LoRAWeights(kaiming_uniform(rank, inputs), torch.zeros(outputs, rank), alpha)
    if settings.kind == "loha":
        down, other_down = torch.randn(2, rank, inputs, generator=generator)
        up = torch.randn(outputs, rank, generator=generator) / 10
        return LoHaWeights(down, up, other_down, torch.zeros(outputs, rank), alpha)
    outer_rows, rows = _factorize(outputs, settings.factor)
    outer_columns, columns = _factorize(inputs, settings.factor)
    outer = kaiming_uniform(outer_rows, outer_columns)
    if settings.full_matrix or rank >= max(rows, columns) / 2:
        return LoKrWeights(outer, torch.zeros(rows, columns), None, 1.0)  # no loader applies an alpha to this form
    return LoKrWeights(outer, kaiming_uniform(rows, rank), torch.zeros(rank, columns), alpha / rank)


def _require_ram(layers: Collection[tuple[torch.Size, int]], kind: str) -> None:
    """Refuse ranks that cannot fit in RAM. `layers` has (shape, rank) pairs. A LoKr never outgrows its layer."""
    pairs = {"lora": 1, "loha": 2}.get(kind, 0)
    needed = _TRAINING_BYTES * pairs * sum(rank * sum(shape) for shape, rank in layers)
    if needed > (ram := psutil.virtual_memory().total):
        raise AnimaError(
            f"The rank (network_dim) {max(rank for _, rank in layers)} is too high: the adapter would take more than "
            f"this machine's {amount_of(ram)} of RAM to train. 8 to 64 is usual, and above "
            f"{max(min(shape) for shape, _ in layers)} no layer can learn more."
        )


def fresh_lora(model: nn.Module, targets: Iterable[str], settings: LoraSettings, seed: int) -> Lora:
    """Initialise an adapter whose change is zero, with the same values on every device."""
    layers = {
        path: (model.get_parameter(f"{path}.weight").shape, by_pattern(path, settings.targets.ranks, settings.rank))
        for path in targets
    }
    _require_ram(layers.values(), settings.kind)
    lora: dict[str, Trainable] = {}
    for path, (shape, rank) in layers.items():
        alpha = settings.alpha * rank / settings.rank if settings.alpha_follows_rank else settings.alpha
        generator = torch.Generator().manual_seed(seed_of(seed, "lora", path))
        lora[path] = inner = _initial_weights(shape, rank, alpha, settings, generator)
        if settings.dora:
            lora[path] = DoRAWeights(inner, column_lengths(whole_weight(model.get_submodule(path))))
    return lora


def can_attach(update: object) -> bool:
    return isinstance(update, LowRank) or (isinstance(update, DoRAWeights) and not update.by_rows)


@contextmanager
def attached(model: nn.Module, lora: Lora, dropout: Dropout | None = None) -> Iterator[dict[str, LoraLinear]]:
    """Wrap the model's layers in trainable copies of an adapter, and put them back afterwards."""
    layers = {}
    try:
        for path, factors in lora.items():
            base = model.get_submodule(path)
            assert isinstance(base, nn.Linear) and can_attach(factors)
            layers[path] = LoraLinear(base, factors, path, dropout)
            put_modules(model, {path: layers[path]})
        yield layers
    finally:
        put_modules(model, {path: layer.base for path, layer in layers.items()})

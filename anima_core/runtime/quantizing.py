"""Frozen weights in 8 bits, with a scale for each row. They are upcast for each matmul, so any GPU can use them."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from ..base.callbacks import QUIET, Observer
from ..base.errors import amount_of, require, require_choice
from ..weights.lazy import Weights
from .devices import backend_of
from .layers import Linear
from .matmul import dense

OFF = "off"
FORMATS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
QUANTIZATIONS = (OFF, *FORMATS)
_LARGEST = {"int8": 127, "fp8": 448}
_SAMPLE_ROWS = 4


def _fp8_scale(weight: Tensor, peaks: Tensor) -> Tensor:
    """Choose row scales that differ only by powers of two, so that weights from an fp8 file are not rounded again."""
    sample = weight[:_SAMPLE_ROWS]
    was_unscaled = torch.equal(sample, sample.to(FORMATS["fp8"]).float())
    unit = torch.ones(()) if was_unscaled else peaks.max() / _LARGEST["fp8"]
    fraction, exponent = torch.frexp(peaks / _LARGEST["fp8"] / unit)
    return torch.ldexp(unit.expand_as(peaks), exponent - (fraction <= 0.51).int())


def quantized(weight: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """The 8-bit values, and the fp32 scale of each row."""
    weight = weight.float()
    largest = _LARGEST[kind]
    peaks = weight.abs().amax(dim=1, keepdim=True).clamp_(min=1e-20)
    scale = peaks / largest if kind == "int8" else _fp8_scale(weight, peaks)
    values = (weight / scale).clamp_(-largest, largest)
    return (values.round_() if kind == "int8" else values).to(FORMATS[kind]), scale


@dataclass
class _Statistics:
    errors: dict[str, float] = field(default_factory=dict)
    saved: int = 0

    def report(self, name: str, kind: str) -> str:
        worst = max(self.errors, key=self.errors.__getitem__)
        typical = math.sqrt(sum(error**2 for error in self.errors.values()) / len(self.errors))
        return (
            f"{name}: {len(self.errors)} layers are held in {kind}, which saves {amount_of(self.saved)}. Their "
            f"weights change by {typical:.2%} on average, and at most by {self.errors[worst]:.2%} in {worst}."
        )


def require_quantization(kind: str, device: torch.device | str) -> None:
    require_choice("The quantization", kind, QUANTIZATIONS)
    require(kind != "fp8" or backend_of(device).holds_fp8, "Apple's GPUs cannot hold fp8. Choose int8.")


def fill_quantized(
    module: nn.Module,
    weights: Weights,
    paths: Collection[str],
    kind: str,
    device: torch.device | str = "cpu",
    observer: Observer = QUIET,
    keep_packed: bool = False,
) -> None:
    """Load weights like `weights.fill`, quantizing the layers at `paths` as they are read, and report the error.

    With `keep_packed`, linear layers keep their 8-bit values and unmerged LoRAs, unless `kind` is another format.
    """
    require_quantization(kind, device)
    chosen = {f"{path}.weight" for path in paths if kind != OFF}
    statistics = _Statistics()

    def read(key: str) -> Tensor:
        path = key.rpartition(".")[0]
        layer = module.get_submodule(path)
        if keep_packed and key in weights.packed and isinstance(layer, Linear):
            values, *rest = weights.packed[key]()
            if key not in chosen or (values.element_size() == 1 and values.is_floating_point() == (kind == "fp8")):
                held = (None if part is None else nn.Parameter(part.to(device), requires_grad=False) for part in rest)
                layer.weight_scale, layer.frozen_down, layer.frozen_up = held
                return values
        weight = weights.read(key)
        if key not in chosen:
            return weight
        upcast = weight.float()
        assert isinstance(layer, Linear)
        values, scale = quantized(upcast, kind)
        error = float(dense(values, scale, torch.float32).sub_(upcast).norm() / upcast.norm().clamp(min=1e-20))
        require(math.isfinite(error), f"{weights.name} has NaN or infinite values in {key}.")
        layer.weight_scale = nn.Parameter(scale.to(device), requires_grad=False)
        statistics.errors[path] = error
        statistics.saved = statistics.saved + weight.nbytes - values.nbytes - scale.nbytes
        return values

    replace(weights, read=read).fill(module, device, observer)
    if statistics.errors:
        observer.note(statistics.report(weights.name, kind))

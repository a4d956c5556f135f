"""A LoRA that applies while images are drawn and never in a training step, such as a few-step LoRA."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...base.errors import require, some_of
from ...evaluation.settings import FastSampling
from ...families.contract import Family
from ...methods.lora.files import fitted, open_adapter
from ...methods.lora.updates import LowRank, tensors_of, times, with_tensors


def open_preview_lora(
    settings: FastSampling, family: Family[Any], skeleton: nn.Module, note: Callable[[str], None]
) -> dict[str, LowRank]:
    """Read it into RAM, at its strength."""
    if settings.lora is None:
        return {}
    file = fitted(open_adapter(settings.lora, family, skeleton), family, skeleton, note)
    linear = {path for path, layer in skeleton.named_modules() if isinstance(layer, nn.Linear)}
    layers = {p: times(u, settings.strength) for p, u in file.layers.items() if p in linear and isinstance(u, LowRank)}
    odd = [path for path in file.layers if path not in layers]
    require(not odd, f"{file.name} cannot be a preview_lora: {some_of(odd, 2)} is no LoRA, LoKr or LoHa layer.")
    if file.text_layers:
        note(f"The text encoder layers of {file.name} are left out of the previews.")
    return layers


def _add(update: LowRank, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return torch.add(output, update.apply(inputs[0], lambda hidden: hidden), alpha=update.scale)


@contextmanager
def applied(layers: dict[str, LowRank], model: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    with ExitStack() as hooks:
        for path, update in layers.items():
            there = with_tensors(update, {name: t.to(device, dtype) for name, t in tensors_of(update).items()})
            hooks.enter_context(model.get_submodule(path).register_forward_hook(partial(_add, there)))
        yield

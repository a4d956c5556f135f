"""A loaded diffusion model, as objectives and samplers use it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..base.callbacks import Observer
from ..base.encoders import Control, EncodedText
from ..base.errors import require
from ..families.contract import Family
from ..families.generate import empty_latents, generate
from ..methods.lora.layers import LoraLinear
from ..runtime.experts import Experts
from .controls import ControlKey, control_key
from .prompts import Prompt


@dataclass(frozen=True)
class Denoiser:
    """A model of any family, with the device and dtype that it computes in."""

    family: Family[Any]
    model: nn.Module
    device: torch.device
    dtype: torch.dtype
    experts: Experts | None = None

    @cached_property
    def _adapter_layers(self) -> list[LoraLinear]:
        return [module for module in self.model.modules() if isinstance(module, LoraLinear)]

    @property
    def has_adapter(self) -> bool:
        return bool(self._adapter_layers)

    def set_strength(self, strength: float) -> None:
        layers = self._adapter_layers
        strength = float(strength)  # compiled blocks guard on its type
        require(bool(layers) or strength == 1, "This objective needs an adapter, and the run is a full fine-tune.")
        if layers and layers[0].strength != strength:
            for layer in layers:
                layer.strength = strength

    def condition(self, texts: Sequence[EncodedText], controls: Sequence[Control] = (), strength: float = 1) -> Any:
        """Batch the texts and controls for `velocity`. An adapter may have layers in the part that reads text."""
        self.set_strength(strength)
        condition = self.family.condition(self.model, texts, self.device, self.dtype)
        if controls and (self.family.takes_control(self.model) or self.family.may_take_start_image):
            return self.family.controlled(self.model, condition, controls, self.device, self.dtype)
        return condition

    def velocity(self, noisy: Tensor, sigma: Tensor, condition: Any, strength: float = 1) -> Tensor:
        """Predict the velocity in fp32, with the adapter at `strength`. 0 gives the frozen model's."""
        self.set_strength(strength)
        velocity = self.family.velocity(self.model, noisy.to(self.dtype), sigma, condition)
        if velocity.requires_grad:  # gradient checkpointing reruns this pass, perhaps after one at another strength
            velocity.register_hook(lambda grad: self.set_strength(strength))
        return velocity.float()


@dataclass(frozen=True)
class EncodedPrompts:
    """What sampling needs of the encoders, so that those are gone before the diffusion model is loaded."""

    texts: Mapping[str, EncodedText]
    controls: Mapping[ControlKey, Control] = field(default_factory=dict)

    def sample(
        self, denoiser: Denoiser, batch: Sequence[Prompt], observer: Observer, together: bool | None = None
    ) -> Tensor:
        """Sample the latents of prompts that differ only in their texts. `together` is that of `generate`."""
        first = batch[0]
        control = self.controls.get(control_key(first))
        return generate(
            denoiser.family,
            denoiser.model,
            [self.texts[prompt.prompt] for prompt in batch],
            [self.texts[first.negative_prompt]],
            latents_for(denoiser.family, batch),
            first.sampling,
            denoiser.dtype,
            observer,
            together,
            [control] if control else [],
            denoiser.experts,
        )


def latents_for(family: Family[Any], batch: Sequence[Prompt]) -> Tensor:
    first = batch[0]
    return empty_latents(family, first.width, first.height, len(batch), first.frame_count or 1)

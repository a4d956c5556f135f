"""Loading the diffusion model that a run trains."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ..base.callbacks import Observer
from ..base.errors import require
from ..base.hashing import key_of
from ..families.contract import Family
from ..pipeline.denoiser import Denoiser
from ..pipeline.models import Models
from ..runtime.experts import Experts
from ..runtime.memory import free_memory, has_own_memory
from ..runtime.precision import compute_dtype
from ..runtime.quantizing import OFF
from ..weights.lazy import Weights
from .objectives.experts import ExpertSettings
from .settings import TrainSettings

_MAX_VRAM_SHARE = 0.8
"""What frozen weights may fill before there is a memory plan."""


def with_boundary(settings: TrainSettings, models: Models, note: Callable[[str], None]) -> TrainSettings:
    """Set `timestep_boundary` if, and only if, there are two experts."""
    if models.has_experts:
        boundary = settings.experts.boundary or models.family.expert_boundary(models.skeleton)
        return replace(settings, experts=ExpertSettings(boundary))
    if settings.experts.boundary:
        note("No effect from timestep_boundary: there is no dit_high_noise.")
    return replace(settings, experts=ExpertSettings())


def loading_device(family: Family[Any], frozen: Weights, device: torch.device, world_size: int) -> torch.device | str:
    """Frozen weights wait in RAM for the memory plan, unless several processes would each hold them there."""
    if world_size == 1 or not (family.keeps_stored_weights and has_own_memory(device)):
        return "cpu"
    return device if frozen.least_bytes() < (free_memory(device) or 0) * _MAX_VRAM_SHARE else "cpu"


def load_denoiser(
    models: Models, settings: TrainSettings, observer: Observer, world_size: int = 1, in_ram: bool = False
) -> tuple[Denoiser, str]:
    """With its digest. Nothing else may keep its tensors, or those that go to the GPU would stay in RAM too."""
    family = models.family
    dtype = compute_dtype(settings.memory.precision, models.device)
    kind = settings.memory.quantize

    def load(base: Weights) -> tuple[nn.Module, str]:
        if not settings.method.freezes_model:
            model = family.load(base, "cpu" if in_ram or world_size > 1 else models.device, observer)  # FSDP moves it
            return model, Weights.of(model.state_dict()).digest(observer)
        weights = family.stored_for(base, dtype, models.device)
        where = "cpu" if models.has_experts else loading_device(family, weights, models.device, world_size)
        load_weights = partial(family.load_quantized, kind=kind, device=where, observer=observer)
        if not weights.packed:
            return weights.with_digest(load_weights)
        model = load_weights(weights)
        return model, (Weights.of(model.state_dict()) if kind == OFF else weights).digest(observer)

    (model, digest), *others = map(load, models.denoisers())
    experts = None
    for high_noise, other_digest in others:
        require(other_digest != digest, "Both experts are the same model. Give the low-noise and the high-noise one.")
        experts = Experts(model, high_noise, settings.experts.boundary or family.expert_boundary(model))
        digest = key_of(digest, other_digest)
    return Denoiser(family, model, models.device, dtype, experts), digest

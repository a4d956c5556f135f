"""The host's GPU: what the host knows about it, and borrowing it for a job."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import comfy.model_management
import torch

from ...anima_core.base.callbacks import QUIET
from ...anima_core.base.errors import amount_of, cleaning_up
from ...anima_core.runtime.devices import backend_of, use_host
from . import age


def _management() -> Any:
    age.DEVICE.require()
    return comfy.model_management


class ComfyHost:
    """Asked each time, so that its flags count: --force-fp32, --reserve-vram, --disable-pinned-memory and others."""

    def compute_dtype(self, device: torch.device) -> torch.dtype:
        if _management().should_use_bf16(device):
            return torch.bfloat16
        return torch.float16 if _management().should_use_fp16(device) else torch.float32

    def vram_reserve(self) -> float:
        return _management().extra_reserved_memory()

    def pinned_limit(self) -> float:
        return _management().MAX_PINNED_MEMORY - _management().TOTAL_PINNED_MEMORY

    def allows_async_copies(self, device: torch.device) -> bool:
        return _management().device_supports_non_blocking(device)

    def trusts_fused_attention(self) -> bool:
        return _management().pytorch_attention_enabled()


def share_knowledge() -> None:
    use_host(ComfyHost())


def host_device() -> torch.device:
    return comfy.model_management.get_torch_device()


def empty_gpu(collect: bool = True) -> None:
    """Without `collect` it is much quicker, and frees only what ComfyUI holds."""
    with cleaning_up("Unloading ComfyUI's models"):
        _management().unload_all_models()
        if collect:
            gc.collect()
        _management().soft_empty_cache()


def _note_resident_models(device: torch.device, note: Callable[[str], None]) -> None:
    """With these flags, unloading a model leaves it where it is."""
    if _management().unet_offload_device() == device and (held := backend_of(device).allocated_memory()):
        note(
            f"With --highvram or --gpu-only, ComfyUI keeps its own models in VRAM: {amount_of(held)}, which this job "
            "cannot use. Start ComfyUI without that flag to leave it more."
        )


@contextmanager
def training_device(note: Callable[[str], None] = QUIET.note) -> Iterator[torch.device]:
    """Empty the GPU, and leave the inference mode that nodes run in."""
    empty_gpu()
    _note_resident_models(host_device(), note)
    try:
        with torch.inference_mode(False):
            yield host_device()
    finally:
        with cleaning_up("Emptying the GPU's cache"):
            _management().soft_empty_cache()

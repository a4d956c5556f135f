"""Checks of the device's own parts: its allocator, copies, attention kernels and the VAE."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ..base.errors import amount_of
from ..families.padding import CONTEXT_ROWS
from ..families.wan_vae.codec import WanCodec
from ..families.wan_vae.loading import load_vae, vae_dtype
from ..runtime.attention.choice import KernelChoice
from ..runtime.attention.trial import Shape, trial
from ..runtime.counting import ByteCounter, bytes_of
from ..runtime.devices import Backend
from ..runtime.devices.pinned import POOL
from ..runtime.int8_trial import TOLERANCE, try_int8
from ..runtime.memory import is_out_of_memory
from ..runtime.precision import name_of
from ..runtime.quantizing import quantized
from ..runtime.transfer import TransferStream
from . import synthetic
from .target import TOLERANCES, Checks, Finding, Target, relative_error, with_notes

_TEST_CAP = 64e6
_COPIES = 6
_COPIED_VALUES = 1 << 20
_ESTIMATE_TOLERANCE, _WORKSPACE = 1.15, 100e6
"""The workspace is for cuBLAS and cuDNN, which take theirs from PyTorch's allocator."""


def peak_of(work: Callable[[], object], backend: Backend, model: nn.Module) -> int:
    """The allocator's peak. Where it keeps none, the model's weights and the tensors that `work` makes."""
    backend.reset_peak_memory()
    if backend.peak_memory() is None:
        with ByteCounter() as counter:
            work()
        return counter.peak + bytes_of(model.parameters())
    work()
    return backend.peak_memory() or 0


def against_estimate(peak: int, estimate: int) -> Finding:
    is_within = peak <= estimate * _ESTIMATE_TOLERANCE + _WORKSPACE
    return is_within, f"a peak of {amount_of(peak)}, against an estimate of {amount_of(estimate)}"


def _memory_cap(target: Target) -> Finding:
    backend = target.backend
    free = target.backend.free_memory() or 0
    is_enforced = False
    with backend.capped(_TEST_CAP):
        is_offered = (backend.free_memory() or 0) <= _TEST_CAP
        try:
            torch.empty(int(2 * _TEST_CAP), dtype=torch.uint8, device=target.device)
        except RuntimeError as error:
            is_enforced = is_out_of_memory(error)
    torch.empty(int(2 * _TEST_CAP), dtype=torch.uint8, device=target.device)  # it raises if the cap has stayed
    how = "has no effect" if is_offered else "is not available"
    if is_enforced:
        how = "holds, and is lifted afterwards"
    return is_enforced or not is_offered, f"{amount_of(free)} of VRAM are free; a cap {how}"


def _copies(target: Target) -> Finding:
    """From pageable RAM, so that the ring of pinned buffers turns over, as it does for a large model."""
    notes: list[str] = []
    lane = TransferStream(target.device, notes.append)
    sources = synthetic.noise(_COPIES, _COPIED_VALUES).unbind()
    targets = [torch.empty_like(source, device=target.device) for source in sources]
    for event in [lane.start([pair]) for pair in zip(targets, sources, strict=True)]:
        lane.wait(event)
    is_right = torch.equal(torch.stack(targets).cpu(), torch.stack(sources))
    pinned = POOL.limit(target.backend) if lane.is_on else 0
    how = f"overlapped, with up to {amount_of(pinned)} of pinned RAM" if pinned else "blocking"
    return is_right, with_notes(f"{how}; {'the values arrive' if is_right else 'wrong values arrive'}", notes)


def _attention(target: Target) -> Finding:
    config = target.sizes.config
    tokens = (target.sizes.side // 16) ** 2
    heads = config.width // config.head_width, config.head_width
    uneven = tokens - tokens // 28 - 1  # most buckets' tokens do not fill a kernel's tiles
    shapes = [Shape(1, queries, keys, *heads) for queries in (tokens, uneven) for keys in (queries, CONTEXT_ROWS)]
    choice = KernelChoice("auto", target.device, target.dtype, True, lambda note: None)
    choice.verify(shapes)
    for shape in () if choice.is_fast else shapes[-2:]:  # a run trusts the plain path without a trial
        if fault := trial(choice.kernel.mix, shape, target.device, target.dtype, training=True):
            return False, f"{choice.name}: {fault.reason}"
    target.report.system["attention"] = choice.name
    others = [f"{name}: {fault.reason if fault.is_wrong else 'not available'}" for name, fault in choice.faults.items()]
    is_sound = not any(fault.is_wrong for fault in choice.faults.values())
    return is_sound, "; ".join([*others, f"{choice.name} matches fp32, forward and backward, at {tokens} tokens"])


def _int8_matmuls(target: Target) -> Finding:
    """A run needs none, so only a wrong result fails."""
    config = target.sizes.config
    weight, scale = quantized(synthetic.noise(config.mlp_width, config.width), "int8")
    trial = try_int8(weight, scale, (target.sizes.side // 16) ** 2, target.device, target.dtype)
    use = "would use them" if trial.is_usable else "would not use them"
    return trial.error < TOLERANCE, f"{trial}; without compiling, a run with int8_matmul {use}"


def _round_trips(codec: WanCodec, latents: Tensor) -> list[Tensor]:
    """An image and a clip, each decoded and encoded."""
    pixels = synthetic.noise(1, 3, 5, 32, 48).clamp(-1, 1)
    return [
        job(x[:, :, :frames])
        for job, x in ((codec.decode_raw, latents), (codec.encode_raw, pixels))
        for frames in (1, 5)
    ]


def _vae(target: Target) -> Finding:
    weights = synthetic.vae_weights(target.sizes.vae_width)
    dtype = vae_dtype(target.device)
    side = target.sizes.side
    latents = synthetic.noise(1, 16, 2, 4, 6)
    others = target.backend.allocated_memory()
    want = _round_trips(WanCodec(load_vae(weights)), latents)
    codec = WanCodec(load_vae(weights, target.device, dtype), observer=target.observer)
    error = float(torch.tensor([*map(relative_error, _round_trips(codec, latents), want)]).max())
    pixels = synthetic.noise(1, 3, 1, side, side)
    peak = peak_of(partial(codec.encode, pixels), target.backend, codec.network) - others
    fits, memory = against_estimate(peak, bytes_of(codec.network.parameters()) + codec.working_memory(pixels, 1, 1, 0))
    # cuDNN's fp32 convolutions round to TF32.
    is_right = error < max(TOLERANCES[dtype], TOLERANCES[torch.float16])
    outcome = "are finite" if is_right and not target.backend.is_gpu else f"are off by {error:.1e}"
    return is_right and fits, f"an image and a clip in {name_of(dtype)} {outcome}; at {side} px, {memory}"


def device_checks(target: Target) -> Checks:
    own_memory = {"memory cap": _memory_cap, "copies": _copies} if target.backend.has_own_memory else {}
    checks = {**own_memory, "attention": _attention, "int8 matmuls": _int8_matmuls, "VAE": _vae}
    return {name: partial(check, target) for name, check in checks.items()}

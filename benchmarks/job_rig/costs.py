"""The FLOPs of one call to a network, counted on the meta device, and an estimate of its seconds on a GPU."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from anima_core.families.anima.config import AnimaConfig
from anima_core.families.anima.dit import AnimaDiT
from anima_core.families.anima.family import ANIMA
from anima_core.families.padding import CONTEXT_ROWS
from anima_core.families.wan_vae.network import WanVAE, run
from anima_core.methods.lora.settings import LoraSettings
from anima_core.runtime.attention import layer
from anima_core.training.settings import TrainSettings
from anima_core.training.setup import trainable_for
from benchmarks.rig.dispatch import as_on_cuda

REAL = AnimaConfig()
_BYTES = {"move denoiser": 4.2e9, "move text encoder": 1.2e9, "move VAE": 0.25e9}


class Gpu(NamedTuple):
    flops: float
    """Its published rate for bf16 with fp32 sums, times the 80% that our count of a step on a 4090 gives."""
    copied: float
    """Bytes a second, from pageable RAM."""


RTX_3060 = Gpu(0.8 * 25.5e12, 4e9)
RTX_4090 = Gpu(0.8 * 165.2e12, 6e9)


class Call(NamedTuple):
    kind: str
    """`step` with gradients, `pass` without, `encode`, `decode`, or one of the moves."""
    shape: tuple[int, ...] = ()
    """The batch size, and the height and width of the latents."""


@dataclass
class Costs:
    config: AnimaConfig
    only_denoiser: bool = False
    _known: dict[Call, float] = field(default_factory=dict)

    def _of_denoiser(self, call: Call, depth: int) -> float:
        """A sampler computes the text's keys and values once, so a pass is the second of two."""
        count, height, width = call.shape
        with torch.device("meta"):
            model = AnimaDiT(replace(self.config, depth=depth)).bfloat16().requires_grad_(False)
            latents = torch.empty(count, 16, 1, height, width, dtype=torch.bfloat16)
            sigma = torch.empty(count)
            rows = torch.empty(count, CONTEXT_ROWS, self.config.context_width, dtype=torch.bfloat16)
        with (
            trainable_for(ANIMA, model, TrainSettings(lora=LoraSettings(32, 32))),
            torch.set_grad_enabled(call.kind == "step"),
            as_on_cuda(layer._MetaAttention) as launches,
        ):
            velocity = model(latents, sigma, rows, None)
            if call.kind == "step":
                velocity.sum().backward()
        once = 4 * rows.numel() * self.config.width * depth if call.kind == "pass" else 0
        return sum(launch.flops for launch in launches) - once

    def _of_vae(self, call: Call) -> float:
        count, height, width = call.shape
        with torch.device("meta"):
            vae = WanVAE(96)
            latents = torch.empty(count, 16, 1, height, width)
            pixels = torch.empty(count, 3, 1, 8 * height, 8 * width)
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            first, second = vae.decoding_layers() if call.kind == "decode" else vae.encoding_layers()
            run([*first, *second], latents if call.kind == "decode" else pixels, None)
        return counter.get_total_flops()

    def flops(self, call: Call) -> float:
        if call not in self._known:
            self._known[call] = 0
            if call.kind in ("step", "pass"):
                one, two = (self._of_denoiser(call, depth) for depth in (1, 2))
                self._known[call] = one + (self.config.depth - 1) * (two - one)
            elif call.kind in ("encode", "decode") and not self.only_denoiser:
                self._known[call] = self._of_vae(call)
        return self._known[call]

    def seconds(self, call: Call, gpu: Gpu) -> float:
        return self.flops(call) / gpu.flops + _BYTES.get(call.kind, 0) / gpu.copied

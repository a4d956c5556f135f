"""What is measured: the sizes, the made-up weights and inputs, and a job."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from anima_core.families.wan_vae.network import latent_frames
from anima_core.runtime.devices import Backend, backend_of, pick_device
from anima_core.runtime.precision import DTYPES

Module = TypeVar("Module", bound=nn.Module)
RANK, CAPTION_TOKENS, PADDED_TOKENS, CAPTIONS, CFG = 32, 100, 512, 8, 4.0
FULL_DEPTH, FULL_ADAPTER_DEPTH, THIN = 28, 6, 16
QWEN3 = {
    "vocab_size": 1000,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
"""The real sizes, but for the vocabulary, which costs no time."""


@dataclass(frozen=True)
class Setup:
    blocks: int
    pixels: int
    device: str = "cpu"
    precision: str = "bf16"
    sampling_steps: int = 2
    frames: int = 1
    model: str = ""
    """A file, for jobs that do not make their weights up."""
    is_thin: bool = False
    """A step's model has one head of `THIN` channels, a LoRA of rank 1, and two tokens of text."""

    @staticmethod
    def add_options(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--blocks", type=int, help="default: 28 on a GPU, and 2 on a CPU")
        parser.add_argument("--pixels", type=int, help="a square image's side; default: 1024 on a GPU, else 512")
        parser.add_argument("--device", default="auto", help="cpu, cuda or xpu")
        parser.add_argument("--dtype", choices=DTYPES, default="bf16")
        parser.add_argument("--json", action="store_true")

    @classmethod
    def of(cls, parser: argparse.ArgumentParser, args: argparse.Namespace) -> Setup:
        device = pick_device(args.device)
        blocks, pixels, steps = (FULL_DEPTH, 1024, 4) if backend_of(device).is_gpu else (2, 512, 2)
        blocks, pixels = blocks if args.blocks is None else args.blocks, pixels if args.pixels is None else args.pixels
        if backend_of(device).is_gpu != backend_of(device).has_own_memory or blocks < 1 or pixels < 16 or pixels % 16:
            parser.error("it needs a CPU or a GPU with its own VRAM, at least 1 block, and pixels in multiples of 16")
        return cls(blocks, pixels, str(device), args.dtype, steps)

    @property
    def where(self) -> torch.device:
        return torch.device(self.device)

    @property
    def backend(self) -> Backend:
        return backend_of(self.device)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def tokens(self) -> int:
        return latent_frames(self.frames) * (self.pixels // 16) ** 2

    @property
    def adapter_blocks(self) -> int:
        """In proportion, or a shallow model would overrate whoever runs the LLM adapter least."""
        return 0 if self.is_thin else round(FULL_ADAPTER_DEPTH * self.blocks / FULL_DEPTH)

    @property
    def rank(self) -> int:
        return 1 if self.is_thin else RANK

    def latents(self) -> Tensor:
        return torch.randn(1, 16, latent_frames(self.frames), self.pixels // 8, self.pixels // 8)

    def picture(self) -> Tensor:
        return torch.rand(1, 3, 1, self.pixels, self.pixels) * 2 - 1

    def context(self) -> Tensor:
        """A caption after the adapter, with its padding."""
        rows = torch.randn(1, 2, THIN) if self.is_thin else torch.randn(1, PADDED_TOKENS, 1024)
        rows[:, CAPTION_TOKENS:] = 0
        return rows

    def filled(self, module: Module) -> Module:
        """Frozen, on the device, with values that keep the activations near 1."""
        for layer in module.modules():
            for name, old in layer.named_parameters(recurse=False):
                new = torch.empty(old.shape, device=self.where, dtype=self.dtype)
                bound = (3 / old[0].numel()) ** 0.5
                new.uniform_(-bound, bound) if old[0].numel() > 1 else new.fill_(float(name != "bias"))
                setattr(layer, name, nn.Parameter(new, requires_grad=False))
        return module.to(self.where)


class Job(NamedTuple):
    run: Callable[[], object]
    held: Callable[[], Iterable[Tensor]]
    """Weights and optimizer state."""
    blocks: Sequence[nn.Module] = ()
    """For a training step."""
    backward: Callable[[], object] | None = None
    """A training step's forward and backward pass alone."""


def state_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [value for state in optimizer.state.values() for value in state.values() if isinstance(value, Tensor)]

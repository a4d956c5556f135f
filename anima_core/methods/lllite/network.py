"""ControlNet-LLLite: an encoder of control images, and small modules that change some layers' inputs.

Attribute names are the file's keys.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...base.encoders import PIXELS, REPAINT, Control
from ...base.errors import require
from ...base.hashing import seed_of
from ...families.contract import CONTROL_NET, Family
from ...runtime.activations.checkpointing import wrapped
from ...runtime.layers import Linear, put_modules
from ...runtime.transfer import send
from ..lora.dropout import Dropout, salts_of
from .settings import LLLiteSettings

DILATIONS = (1, 2, 4, 8)
ENCODER_NAME, MODULE_PREFIX = "lllite_conditioning1", "lllite_dit_"
_STARTS_AT_ZERO = ("up.", "cond_to_film.", "depth_embed")


def _norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(math.gcd(channels, 8), channels)


def _unit(inputs: int, outputs: int, dilation: int = 1) -> nn.Module:
    side, padding = (1, 0) if dilation == 1 else (3, dilation)
    return nn.Sequential(nn.Conv2d(inputs, outputs, side, 1, padding, dilation), _norm(outputs), nn.SiLU())


class ResBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = _norm(width)
        self.conv1 = nn.Conv2d(width, width, 3, padding=1)
        self.norm2 = _norm(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv2(F.silu(self.norm2(self.conv1(F.silu(self.norm1(x))))))


class ASPP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(_unit(width, width, dilation) for dilation in DILATIONS)
        self.global_conv = _unit(width, width)
        self.proj = _unit((len(DILATIONS) + 1) * width, width)

    def forward(self, x: Tensor) -> Tensor:
        overall = self.global_conv(x.mean((2, 3), keepdim=True)).expand_as(x)
        return self.proj(torch.cat([*(branch(x) for branch in self.branches), overall], dim=1))


class Conditioning(nn.Module):
    """Encodes control images to one row for each token, in fp32."""

    def __init__(self, settings: LLLiteSettings) -> None:
        super().__init__()
        self.settings = settings
        width = settings.encoder_width
        half = settings.encoder_width // 2
        self.conv1 = nn.Conv2d(settings.channels, half, 4, 4)
        self.norm1 = _norm(half)
        self.conv2 = nn.Conv2d(half, half, 3, padding=1)
        self.norm2 = _norm(half)
        self.conv3 = nn.Conv2d(half, width, 4, 4)
        self.norm3 = _norm(width)
        self.resblocks = nn.Sequential(*(ResBlock(width) for _ in range(settings.resblocks)))
        self.aspp = ASPP(width) if settings.aspp else nn.Identity()
        self.proj = nn.Conv2d(width, settings.embedding_width, 1)
        self.out_norm = nn.LayerNorm(settings.embedding_width)

    def forward(self, controls: Sequence[Control], device: torch.device) -> Tensor:
        x = send(torch.stack([control[PIXELS] for control in controls]), device) / 127.5 - 1
        if self.settings.inpaints:
            repaint = send(torch.stack([control[REPAINT] for control in controls]), device, torch.float32)
            x = torch.cat([x * (1 - repaint) if self.settings.masked_input else x, 2 * repaint - 1], dim=1)
        for conv, norm in ((self.conv1, self.norm1), (self.conv2, self.norm2), (self.conv3, self.norm3)):
            x = F.silu(norm(conv(x)))
        return self.out_norm(self.proj(self.aspp(self.resblocks(x))).flatten(2).mT)


class ControlledLinear(nn.Module):
    """A frozen linear layer whose input is first changed by the control."""

    rows: Tensor | None = None
    """The encoded control, while the layer's block runs."""

    def __init__(self, base: nn.Linear, settings: LLLiteSettings, path: str, dropout: Dropout) -> None:
        super().__init__()
        width = base.in_features
        embedding = settings.embedding_width
        hidden = settings.mlp_width
        self.base = base
        self.strength = settings.multiplier
        self.dropout = dropout
        self.salts = salts_of(path)
        self.down = Linear(width, hidden)
        self.mid = Linear(embedding + hidden, hidden)
        self.cond_to_film = Linear(embedding, 2 * hidden)
        self.up = Linear(hidden, width)
        self.depth_embed = nn.Parameter(torch.zeros(embedding))

    def forward(self, x: Tensor) -> Tensor:
        assert self.rows is not None
        control = (self.rows + self.depth_embed).to(x.dtype)
        gamma, beta = self.cond_to_film(control).chunk(2, dim=-1)
        hidden = F.silu(self.mid(torch.cat([control, F.silu(self.down(x))], dim=-1)) * (1 + gamma) + beta)
        return self.base(torch.add(x, self.up(self.dropout.thinned(self.salts, hidden)), alpha=self.strength))


class _HandOver:
    """Gives a block's last argument to its controlled layers. As an argument, it is there when the block is rerun."""

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self.layers = [[one for one in block.modules() if isinstance(one, ControlledLinear)] for block in blocks]

    def __call__(self, index: int, forward: Callable[..., Tensor], *args: Any) -> Tensor:
        return _with_rows(self.layers[index], forward, *args)


def _with_rows(layers: Sequence[ControlledLinear], forward: Callable[..., Tensor], *args: Any) -> Tensor:
    for layer in layers:
        layer.rows = args[-1]
    try:
        return forward(*args[:-1])
    finally:
        for layer in layers:
            layer.rows = None


@torch.no_grad()
def _initialise(name: str, module: nn.Module, seed: int) -> None:
    """PyTorch's usual values, from the seed. The modules start by changing nothing."""
    for path, layer in module.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and path != "base":
            generator = torch.Generator().manual_seed(seed_of(seed, name, path))
            bound = layer.weight[0].numel() ** -0.5
            for parameter in layer.parameters():
                parameter.uniform_(-bound, bound, generator=generator).mul_(not f"{path}.".startswith(_STARTS_AT_ZERO))


@contextmanager
def attached_lllite(
    family: Family[Any], model: nn.Module, settings: LLLiteSettings, seed: int, dropout: Dropout
) -> Iterator[dict[str, nn.Parameter]]:
    """Add a fresh LLLite to the model meanwhile. Yields its parameters by their keys in a file."""
    require(bool(family.lllite_layers), f"ControlNet-LLLite is not available for the {family.name} family.")
    blocks = family.blocks(model)
    layers = [name for one in settings.atomics for name in family.lllite_layers[one]]
    paths = [f"blocks.{index}.{layer}" for index in range(len(blocks)) for layer in layers]
    bases: dict[str, Any] = {path: model.get_submodule(path) for path in paths}
    with torch.random.fork_rng(devices=[]):  # the constructors draw numbers
        controlled = {path: ControlledLinear(base, settings, path, dropout) for path, base in bases.items()}
        named: dict[str, nn.Module] = {ENCODER_NAME: Conditioning(settings)}
    named |= {MODULE_PREFIX + path.replace(".", "_"): module for path, module in controlled.items()}
    for name, module in named.items():
        _initialise(name, module, seed)
    model.add_module(CONTROL_NET, named[ENCODER_NAME])
    put_modules(model, controlled)
    try:
        with wrapped(blocks, _HandOver(blocks)):
            yield {
                f"{name}.{key}": parameter
                for name, module in named.items()
                for key, parameter in module.named_parameters()
                if not key.startswith("base.")
            }
    finally:
        put_modules(model, bases)
        delattr(model, CONTROL_NET)

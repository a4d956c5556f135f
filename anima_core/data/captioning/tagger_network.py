"""The networks of the WD v3 taggers: timm's ViT and EVA02, under timm's parameter names."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal

import pydantic
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...base.errors import AnimaError, require, require_choice

Norm = partial(nn.LayerNorm, eps=1e-6)
_ROPE_TEMPERATURE = 10_000


class _Arguments(pydantic.BaseModel, extra="forbid"):
    """The `model_args` that are implemented, under timm's names. The rates act only in training."""

    img_size: pydantic.PositiveInt | tuple[pydantic.PositiveInt, pydantic.PositiveInt]
    patch_size: pydantic.PositiveInt
    embed_dim: pydantic.PositiveInt
    depth: pydantic.PositiveInt
    num_heads: pydantic.PositiveInt
    num_classes: pydantic.PositiveInt
    mlp_ratio: pydantic.PositiveFloat = 4
    global_pool: Literal["avg", "token"]
    class_token: bool = True
    drop_rate: float = 0
    drop_path_rate: float = 0

    @property
    def side(self) -> int:
        return self.img_size if isinstance(self.img_size, int) else self.img_size[0]


class VitArguments(_Arguments):
    fc_norm: bool | None = None
    act_layer: Literal["gelu", "gelu_tanh"] | None = None


class EvaArguments(_Arguments):
    ref_feat_shape: pydantic.PositiveInt | tuple[pydantic.PositiveInt, pydantic.PositiveInt] | None = (16, 16)


Arguments = VitArguments | EvaArguments
_BASE = {"embed_dim": 768, "depth": 12, "num_heads": 12}
_LARGE = {"embed_dim": 1024, "depth": 24, "num_heads": 16}
_VIT = {"img_size": 224, "patch_size": 16, "global_pool": "token"}
_EVA = {"img_size": 448, "patch_size": 14, "global_pool": "avg", "mlp_ratio": 8 / 3}
ARCHITECTURES: dict[str, tuple[type[Arguments], dict[str, Any]]] = {
    "vit_base_patch16_224": (VitArguments, _VIT | _BASE),
    "vit_large_patch16_224": (VitArguments, _VIT | _LARGE),
    "eva02_large_patch14_448": (EvaArguments, _EVA | _LARGE),
}


def arguments_of(config: dict[str, Any]) -> Arguments:
    """Read a `config.json` as timm does: its `model_args` override the architecture's defaults."""
    require_choice("The architecture", str(config.get("architecture")), ARCHITECTURES)
    kind, usual = ARCHITECTURES[config["architecture"]]
    try:
        arguments = kind(**{**usual, "num_classes": config.get("num_classes"), **config.get("model_args", {})})
    except TypeError:
        raise AnimaError("model_args must be a JSON object.") from None
    except pydantic.ValidationError as error:
        faults = dict.fromkeys(f"{fault['loc'][0]} = {fault['input']!r}" for fault in error.errors())
        raise AnimaError(f"A tagger with {' and '.join(faults)} is not implemented.") from None
    require(arguments.img_size in (arguments.side, (arguments.side,) * 2), "img_size must be square.")
    require(arguments.class_token or arguments.global_pool == "avg", "global_pool = 'token' needs a class token.")
    return arguments


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each is `[B, tokens, heads, head width]`."""
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class VitAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, rotation: None) -> Tensor:
        return self.proj(_attend(*self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)))


class EvaAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.k_proj = nn.Linear(width, width, bias=False)
        self.q_proj, self.v_proj, self.proj = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
        def rotated(heads: Tensor) -> Tensor:
            even, odd = heads.unflatten(-1, (-1, 2)).unbind(-1)
            cos, sin = rotation
            return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2).to(heads.dtype)

        q, k, v = (layer(x).unflatten(-1, (self.heads, -1)) for layer in (self.q_proj, self.k_proj, self.v_proj))
        return self.proj(_attend(rotated(q), rotated(k), v))


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int, is_tanh: bool) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.fc2 = nn.Linear(hidden, width)
        self.act = nn.GELU("tanh" if is_tanh else "none")

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.act(self.fc1(x)))


class SwiGlu(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1_g = nn.Linear(width, hidden)
        self.fc1_x = nn.Linear(width, hidden)
        self.norm = Norm(hidden)
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.norm(F.silu(self.fc1_g(x)) * self.fc1_x(x)))


class Block(nn.Module):
    def __init__(self, a: Arguments) -> None:
        super().__init__()
        width = a.embed_dim
        hidden = int(a.embed_dim * a.mlp_ratio)
        is_vit = isinstance(a, VitArguments)
        self.norm1 = Norm(width)
        self.norm2 = Norm(width)
        self.attn = (VitAttention if is_vit else EvaAttention)(width, a.num_heads)
        self.mlp = (
            Mlp(width, hidden, a.act_layer == "gelu_tanh") if isinstance(a, VitArguments) else SwiGlu(width, hidden)
        )

    def forward(self, x: Tensor, rotation: tuple[Tensor, Tensor] | None) -> Tensor:
        x = x + self.attn(self.norm1(x), rotation)
        return x + self.mlp(self.norm2(x))


def _rotation(a: EvaArguments, device: torch.device) -> tuple[Tensor, Tensor]:
    """RoPE's cosines and sines, `[tokens, 1, head width / 2]`: by row, then by column. A class token stays."""
    grid = a.side // a.patch_size
    bands = a.embed_dim // a.num_heads // 4
    reference = a.ref_feat_shape if isinstance(a.ref_feat_shape, tuple) else (a.ref_feat_shape or grid,) * 2
    places = torch.cartesian_prod(*(torch.arange(grid, device=device) / grid * length for length in reference))
    angles = (places[..., None] * _ROPE_TEMPERATURE ** -(torch.arange(bands, device=device) / bands)).flatten(1)
    angles = F.pad(angles, (0, 0, int(a.class_token), 0))[:, None]
    return angles.cos(), angles.sin()


class TaggerNetwork(nn.Module):
    """Maps `[B, 3, side, side]` to one logit for each tag."""

    def __init__(self, a: Arguments) -> None:
        super().__init__()
        width = a.embed_dim
        tokens = (a.side // a.patch_size) ** 2 + a.class_token
        self.arguments = a
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, a.patch_size, a.patch_size)})
        self.cls_token = nn.Parameter(torch.empty(1, 1, width)) if a.class_token else None
        self.pos_embed = nn.Parameter(torch.empty(1, tokens, width))
        self.blocks = nn.ModuleList(Block(a) for _ in range(a.depth))
        is_after_pooling = (
            a.fc_norm if isinstance(a, VitArguments) and a.fc_norm is not None else a.global_pool == "avg"
        )
        self.norm: nn.Module = nn.Identity() if is_after_pooling else Norm(width)
        self.fc_norm: nn.Module = Norm(width) if is_after_pooling else nn.Identity()
        self.head = nn.Linear(width, a.num_classes)

    def forward(self, pixels: Tensor) -> Tensor:
        a = self.arguments
        x = self.patch_embed["proj"](pixels).flatten(2).transpose(1, 2)
        if self.cls_token is not None:
            x = torch.cat([self.cls_token.expand(len(x), -1, -1), x], 1)
        x, rotation = x + self.pos_embed, _rotation(a, x.device) if isinstance(a, EvaArguments) else None
        for block in self.blocks:
            x = block(x, rotation)
        x = self.norm(x)
        return self.head(self.fc_norm(x[:, a.class_token :].mean(1) if a.global_pool == "avg" else x[:, 0]))

"""One layer's weights for each kind of adapter: LoRA, LoKr, LoHa, DoRA and dense differences.

Each low-rank kind has `delta`, its dense weight change, and `apply`, its unscaled output without the base layer, in
which `drop` applies dropout. `zeroed` names the matrix that is initialised to zero.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Drop = Callable[[Tensor], Tensor]
NORM_EPSILON = torch.finfo(torch.float32).eps
"""What ComfyUI adds to a DoRA's norms."""


class LoRAWeights(NamedTuple):
    """LoRA: `alpha / rank * up @ down`."""

    down: Tensor
    up: Tensor
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / len(self.down)

    @property
    def rank(self) -> int:
        return len(self.down)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.up), self.down.shape[1]

    @property
    def zeroed(self) -> str:
        return "up"

    def delta(self) -> Tensor:
        return self.up @ self.down * self.scale

    def norm(self) -> Tensor:
        return ((self.up.T @ self.up) * (self.down @ self.down.T)).sum().clamp(min=0).sqrt() * abs(self.scale)

    def apply(self, x: Tensor, drop: Drop) -> Tensor:
        return F.linear(drop(F.linear(x, self.down.to(x.dtype))), self.up.to(x.dtype))


class LoKrWeights(NamedTuple):
    """LoKr: `scale * kron(outer, up @ down)`. Without `down`, `up` is the whole inner matrix."""

    outer: Tensor
    up: Tensor
    down: Tensor | None
    scale: float

    @property
    def rank(self) -> int:
        return min(self.up.shape) if self.down is None else len(self.down)

    @property
    def shape(self) -> tuple[int, ...]:
        inputs = (self.up if self.down is None else self.down).shape[1]
        return len(self.outer) * len(self.up), self.outer.shape[1] * inputs

    @property
    def zeroed(self) -> str:
        return "up" if self.down is None else "down"

    def _inner(self) -> Tensor:
        return self.up if self.down is None else self.up @ self.down

    def delta(self) -> Tensor:
        return torch.kron(self.outer.contiguous() * self.scale, self._inner().contiguous())

    def norm(self) -> Tensor:
        return self.outer.norm() * self._inner().norm() * abs(self.scale)

    def apply(self, x: Tensor, drop: Drop) -> Tensor:
        groups = x.unflatten(-1, (self.outer.shape[1], -1))
        first = self.up if self.down is None else self.down
        mixed = F.linear(F.linear(groups, first.to(x.dtype)).mT, self.outer.to(x.dtype)).mT
        return drop((mixed if self.down is None else F.linear(mixed, self.up.to(x.dtype))).flatten(-2))


class LoHaWeights(NamedTuple):
    """LoHa: `alpha / rank * (up @ down) * (other_up @ other_down)`."""

    down: Tensor
    up: Tensor
    other_down: Tensor
    other_up: Tensor
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / len(self.down)

    @property
    def rank(self) -> int:
        return len(self.down)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.up), self.down.shape[1]

    @property
    def zeroed(self) -> str:
        return "other_up"

    def _hadamard(self) -> Tensor:
        return (self.up @ self.down) * (self.other_up @ self.other_down)

    def delta(self) -> Tensor:
        return self._hadamard() * self.scale

    def norm(self) -> Tensor:
        return self._hadamard().norm() * abs(self.scale)

    def apply(self, x: Tensor, drop: Drop) -> Tensor:
        """Apply the dense change under checkpointing, which would otherwise save three model-sized matrices."""

        def dense(x: Tensor) -> Tensor:
            return F.linear(x, self._hadamard().to(x.dtype))

        return drop(checkpoint(dense, x, use_reentrant=False, preserve_rng_state=False))


LowRank = LoRAWeights | LoKrWeights | LoHaWeights


def column_lengths(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weight, dim=0, keepdim=True) + NORM_EPSILON


class DoRAWeights(NamedTuple):
    """DoRA: the changed weight keeps its directions, and takes its norms from `magnitude`."""

    inner: LowRank
    magnitude: Tensor
    """`[1, inputs]` for columns, as in the paper and as we train it, or `[outputs, 1]` for rows."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inner.shape

    @property
    def by_rows(self) -> bool:
        return len(self.magnitude) > 1

    def lengths(self, weight: Tensor) -> Tensor:
        return torch.linalg.vector_norm(weight, dim=int(self.by_rows), keepdim=True) + NORM_EPSILON


class Difference(NamedTuple):
    """A dense change, for norm weights and biases, which no low-rank adapter can hold."""

    values: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def delta(self) -> Tensor:
        return self.values


class Replacement(NamedTuple):
    """A whole new weight, from ComfyUI's `set_weight`. As there, any strength but 0 sets it."""

    values: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)


Dense = Difference | Replacement
Update = LowRank | DoRAWeights | Dense
Adapter = Mapping[str, Update]
"""Updates by the path of the layer whose weight they change. A bias has the path `<layer>.bias`."""

_NAMES = {
    LoRAWeights: "LoRA",
    LoKrWeights: "LoKr",
    LoHaWeights: "LoHa",
    Difference: "dense differences",
    Replacement: "replaced weights",
}


def kind_of(update: Update) -> str:
    if isinstance(update, DoRAWeights):
        return "DoRA" if isinstance(update.inner, LoRAWeights) else f"{kind_of(update.inner)} with DoRA"
    return _NAMES[type(update)]


def parameter_name(path: str, parameters: Collection[str] = ()) -> str:
    """Append `.weight` to a layer's path, unless it already names a bias or one of `parameters`."""
    return path if path.endswith(".bias") or path in parameters else f"{path}.weight"


def tensors_of(update: LowRank) -> dict[str, Tensor]:
    return {name: value for name, value in update._asdict().items() if isinstance(value, Tensor)}


def with_tensors(update: LowRank, tensors: Mapping[str, Tensor]) -> LowRank:
    return update._replace(**tensors)  # type: ignore[arg-type]


def times(update: LowRank, factor: float) -> LowRank:
    return update._replace(up=update.up * factor)


def with_scale(update: LowRank, scale: float) -> LowRank:
    return (
        update._replace(scale=scale) if isinstance(update, LoKrWeights) else update._replace(alpha=scale * update.rank)
    )


def updated(weight: Tensor, update: Update, strength: float = 1.0) -> Tensor:
    """The changed weight, in fp32."""
    weight = weight.float()
    if isinstance(update, Replacement):
        return update.values.clone() if strength else weight
    if not isinstance(update, DoRAWeights):
        return torch.add(weight, update.delta().reshape(weight.shape), alpha=strength)
    moved = weight + update.inner.delta()
    return torch.lerp(weight, moved * (update.magnitude / update.lengths(moved)), strength)

"""Merging an adapter into weights, making it smaller, and extracting one from a fine-tune."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...base.callbacks import QUIET, Observer, stop_if_asked
from ...base.errors import require, some_of
from ...runtime.devices import backend_of
from ...weights.lazy import Entry, Weights
from .updates import Adapter, Dense, Difference, DoRAWeights, LoRAWeights, LowRank, Update, parameter_name, updated

_OVERSAMPLING = 16
_POWER_STEPS = 4


def merged(
    weights: Weights,
    adapter: Adapter,
    strength: Callable[[str], float] = lambda path: 1.0,
    dtype: torch.dtype | None = None,
) -> Weights:
    """Merge an adapter lazily, as each weight is read. Changed weights are rounded once, to `dtype` or their own."""
    paths = {parameter_name(path, weights.entries): path for path in adapter if strength(path)}
    changed = {key: Entry(weights.entries[key].shape, dtype or weights.entries[key].dtype) for key in paths}

    def read(key: str) -> Tensor:
        if key not in paths:
            return weights.read(key)
        return updated(weights.read(key), adapter[paths[key]], strength(paths[key])).to(changed[key].dtype)

    return replace(weights, entries={**weights.entries, **changed}, read=read, packed=weights.packed_but(changed))


@dataclass(frozen=True)
class Budget:
    rank: int
    keep: float = 1.0
    """Each layer gets the lowest rank that keeps this share of its change's squared Frobenius norm."""

    def __post_init__(self) -> None:
        require(self.rank >= 1, f"The rank must be at least 1, not {self.rank}.")
        require(0 < self.keep <= 1, f"The share to keep must be above 0 and at most 1, not {self.keep}.")


class Reduced(NamedTuple):
    adapter: dict[str, Update]
    kept: float
    """The share of the change's squared Frobenius norm that is left."""


def energy_of(update: Update) -> float:
    """The squared Frobenius norm of a low-rank change, which is the part that `reduced` cuts."""
    return float(update.norm()) ** 2 if isinstance(update, LowRank) else 0


def _top_svd(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """Compute at least the top `rank` singular vectors, by randomized SVD where that is quicker."""
    width = 2 * rank + _OVERSAMPLING
    if 2 * width >= min(matrix.shape):
        return torch.linalg.svd(matrix, full_matrices=False)
    probe = torch.randn(matrix.shape[1], width, generator=torch.Generator().manual_seed(0))
    basis = torch.linalg.qr(matrix @ probe.to(matrix.device)).Q
    for _ in range(_POWER_STEPS):
        basis = torch.linalg.qr(matrix @ torch.linalg.qr(matrix.T @ basis).Q).Q
    u, s, vh = torch.linalg.svd(basis.T @ matrix, full_matrices=False)
    return basis @ u, s, vh


def _truncated(change: LowRank | Tensor, budget: Budget) -> tuple[LoRAWeights, float, float]:
    """Return the nearest LoRA within the budget, its squared norm, and that of the whole change."""
    if isinstance(change, LoRAWeights):
        left, a = torch.linalg.qr(change.up)
        right, b = torch.linalg.qr(change.down.T)
        u, s, vh = torch.linalg.svd(a @ b.T * change.scale, full_matrices=False)
        u = left @ u
        vh = vh @ right.T
        whole = float(s.square().sum())
    else:
        dense = change if isinstance(change, Tensor) else change.delta()
        u, s, vh = _top_svd(dense, budget.rank)
        whole = float(dense.square().sum())
    energy = s[: budget.rank].square().cumsum(0)
    rank = min(len(energy), int((energy < budget.keep * whole).sum()) + 1) if budget.keep < 1 else len(energy)
    root = s[:rank].sqrt()
    return (
        LoRAWeights((root[:, None] * vh[:rank]).cpu(), (u[:, :rank] * root).cpu(), rank),
        float(energy[rank - 1]),
        whole,
    )


def reduced(adapter: Adapter, budget: Budget, observer: Observer = QUIET) -> Reduced:
    """Reduce an adapter's rank by SVD. Every kind becomes a LoRA, and a DoRA keeps its magnitudes."""
    result = dict(adapter)
    kept = 0.0
    whole = 0.0
    for done, (path, update) in enumerate(adapter.items(), 1):
        stop_if_asked(observer)
        if not isinstance(update, Dense):
            factors, layer_kept, layer_whole = _truncated(
                update.inner if isinstance(update, DoRAWeights) else update, budget
            )
            result[path] = update._replace(inner=factors) if isinstance(update, DoRAWeights) else factors
            kept = kept + layer_kept
            whole = whole + layer_whole
        observer.progress("Reducing", done, len(adapter))
    return Reduced(result, min(kept / whole, 1) if whole else 1)


def extracted(
    base: Weights, tuned: Weights, budget: Budget, device: torch.device | str = "cpu", observer: Observer = QUIET
) -> Reduced:
    """Extract a LoRA from a fine-tune. Unchanged layers are left out, and norm weights and biases are stored whole."""
    shapes = [{key: entry.shape for key, entry in weights.entries.items()} for weights in (base, tuned)]
    mismatched = sorted({key for key, _ in shapes[0].items() ^ shapes[1].items()})
    require(
        not mismatched,
        f"{tuned.name} is no fine-tune of {base.name}: their shapes differ at {some_of(mismatched, 2)}.",
    )
    result = dict[str, Update]()
    kept = 0.0
    whole = 0.0
    device = device if backend_of(device).has_linalg else "cpu"
    for done, key in enumerate(base.entries, 1):
        stop_if_asked(observer)
        before, after = base.read(key).to(device), tuned.read(key).to(device)
        if not (torch.equal(before.to(after.dtype), after) or torch.equal(after.to(before.dtype), before)):
            change = after.float() - before.float()
            path = key.removesuffix(".weight")
            layer_kept = layer_whole = float(change.square().sum())
            require(math.isfinite(layer_whole), f"{key} is NaN or infinite in {base.name} or {tuned.name}.")
            if change.ndim == 2:
                result[path], layer_kept, layer_whole = _truncated(change, budget)
            else:
                result[path] = Difference(change.cpu())
            kept = kept + layer_kept
            whole = whole + layer_whole
        observer.progress("Extracting", done, len(base.entries))
    require(bool(whole), f"{tuned.name} has the same weights as {base.name}, so there is nothing to extract.")
    return Reduced(result, min(kept / whole, 1))

"""One adapter that does what several do together, each at its strengths."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ...base.errors import AnimaError, require
from .updates import Adapter, Difference, LoHaWeights, LoKrWeights, LoRAWeights, LowRank, Update, times, updated

Part = tuple[Adapter, Callable[[str], float]]
"""An adapter, with its strength for each layer."""


def summed(updates: Sequence[LoRAWeights]) -> LoRAWeights:
    """One LoRA whose change is the sum of theirs."""
    if len(updates) == 1:
        return updates[0]
    down = torch.cat([update.down for update in updates])
    up = torch.cat([update.up * update.scale for update in updates], dim=1)
    return LoRAWeights(down, up, alpha=len(down))


def _lora_rank(update: LowRank) -> int:
    """The rank of the LoRA that `_as_lora` gives."""
    if isinstance(update, LoKrWeights):
        return update.outer.shape[1] * (update.up.shape[1] if update.down is None else len(update.down))
    return update.rank**2 if isinstance(update, LoHaWeights) else update.rank


def _as_lora(update: LowRank) -> LoRAWeights:
    if isinstance(update, LoKrWeights):
        inner = torch.eye(update.up.shape[1]) if update.down is None else update.down.contiguous()
        down = torch.kron(torch.eye(update.outer.shape[1]), inner)
        up = torch.kron(update.outer.contiguous(), update.up.contiguous())
    elif isinstance(update, LoHaWeights):
        down = (update.down[:, None] * update.other_down[None]).flatten(0, 1)
        up = (update.up[:, :, None] * update.other_up[:, None]).flatten(1)
    else:
        return update
    return LoRAWeights(down, up, update.scale * len(down))


def _of_dense(change: Tensor) -> Update:
    """A matrix becomes a LoRA of its full rank, which every loader takes."""
    if change.ndim != 2:
        return Difference(change)
    rows, columns = change.shape
    if rows < columns:
        return LoRAWeights(change, torch.eye(rows), rows)
    return LoRAWeights(torch.eye(columns), change, columns)


def _blended(path: str, terms: Sequence[tuple[Update, float]], weight_of: Callable[[str], Tensor] | None) -> Update:
    shapes = sorted({update.shape for update, _ in terms})
    require(len(shapes) == 1, f"They are for different models: {path} has the shapes {shapes[0]} and {shapes[-1]}.")
    low_rank = [times(update, strength) for update, strength in terms if isinstance(update, LowRank)]
    if len(low_rank) == len(terms) and sum(map(_lora_rank, low_rank)) <= min(shapes[0]):
        return summed(list(map(_as_lora, low_rank)))
    if all(isinstance(update, LowRank | Difference) for update, _ in terms):
        before = torch.zeros(shapes[0])
    elif weight_of:
        before = weight_of(path).float()
    else:
        raise AnimaError("What a DoRA or a replaced weight changes depends on the model. Give the base model too.")
    after = before
    for update, strength in terms:
        after = updated(after, update, strength)
    return _of_dense(after - before)


def blended_layers(parts: Sequence[Part], weight_of: Callable[[str], Tensor] | None) -> Iterator[tuple[str, Update]]:
    """Yield each layer's exact blend. `weight_of` reads the base model, which only a DoRA needs."""
    terms = defaultdict[str, list[tuple[Update, float]]](list)
    for adapter, strength_of in parts:
        for path, update in adapter.items():
            if strength := strength_of(path):
                terms[path].append((update, strength))
    for path, own in terms.items():
        yield path, _blended(path, own, weight_of)

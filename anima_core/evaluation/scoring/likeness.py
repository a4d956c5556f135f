"""How much images resemble a dataset, in what sets it apart from the base model's images of the same captions.

Whatever the captions explain, such as a background or a style's subjects, is in both sets, and so cancels.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ...base.subjects import CHARACTER, CONCEPT, STYLE
from .embedding import Features

_WEIGHTS = {
    CHARACTER: {"content": 1.0, "texture": 1.4, "colours": 1.0},
    STYLE: {"content": 0.5, "texture": 0.7, "palette": 1.0},
    CONCEPT: {"content": 1.0, "texture": 1.0, "arrangement": 1.0},
}
_LEAST_AGREEMENT = 0.25
_LEAST_SPREAD = 0.01


def likeness_of(kind: str, dataset: Features, base: Features, candidates: Features) -> Tensor:
    """Score each candidate. The base's images get about 0, and a further image of the dataset's about 1."""
    parts = []
    for name, weight in _WEIGHTS[kind].items():
        known = torch.cat([getattr(dataset, name), getattr(base, name)])
        spread = known.var(0, correction=0).sum().sqrt().clamp(min=_LEAST_SPREAD)
        parts.append(torch.cat([known, getattr(candidates, name)]) * weight / spread)
    own, usual, scored = torch.cat(parts, dim=1).split([len(one.content) for one in (dataset, base, candidates)])
    origin = usual.sum(0) / max(len(usual), 1)
    own = own - origin
    direction = own.sum(0, keepdim=True)
    agreement = functional.cosine_similarity(own, direction - own).mean() if len(own) > 1 else torch.ones(())
    return functional.cosine_similarity(scored - origin, direction) / agreement.clamp(min=_LEAST_AGREEMENT)

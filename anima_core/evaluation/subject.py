"""A dataset's subject, as what its images have in common by DINOv2's patch tokens."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from ..base.subjects import CHARACTER, STYLE
from .scoring.embedding import LARGE, Embedder, colour_histogram, subject_weights

EXAMPLES = 8
_REFERENCES = 24
MIN_IMAGES = 4
_FAR = 2.35
"""An outlier is this many times as far from its neighbours as the usual image is."""
_LEAST_DISTANCE = 0.03
_OTHER_SUBJECT = 0.2
_OUTSIDE = 0.02
_MARGIN = 0.08


class Subject:
    def __init__(self, embedder: Embedder, examples: Sequence[Image.Image]) -> None:
        self.embedder = embedder
        self._examples = torch.stack([functional.normalize(embedder.patches(one)[1], dim=-1) for one in examples])

    def _weights(self, patches: Tensor) -> Tensor:
        """Weigh each patch by how well most other images match it, and by how unlike the image's edges it is."""
        tokens = functional.normalize(patches, dim=-1).flatten(0, 1)
        matches = (self._examples.flatten(1, 2) @ tokens.T).amax(1)
        is_other = matches.mean(1) < 0.999
        common = (matches[is_other] if is_other.any() else matches).median(0).values
        common = (common - common.min() + 1e-6) / (common.max() - common.min() + 1e-6)
        weights = common.view(patches.shape[:2]).square() * subject_weights(patches)
        return weights / weights.sum()

    def describe(self, image: Image.Image, kind: str) -> Tensor:
        """A vector of what should be the same in all images of this kind."""
        if kind == STYLE:
            features = self.embedder.embed(image, LARGE)
            return torch.cat([features.texture[0], features.palette[0] / 4])
        pixels, patches = self.embedder.patches(image)
        weights = self._weights(patches)
        content = functional.normalize((weights[..., None] * functional.normalize(patches, dim=-1)).sum((0, 1)), dim=0)
        return torch.cat([content, colour_histogram(pixels, weights)[0]]) if kind == CHARACTER else content

    def box_in(self, image: Image.Image) -> tuple[float, float, float, float]:
        """Suggest a crop with a margin around the subject: left, top, right and bottom, in shares of the image."""
        weights = self._weights(self.embedder.patches(image)[1])

        def span(along: Tensor) -> tuple[float, float]:
            start, end = torch.searchsorted(along.cumsum(0), torch.tensor([_OUTSIDE, 1 - _OUTSIDE])).tolist()
            return max(start / len(along) - _MARGIN, 0), min((end + 1) / len(along) + _MARGIN, 1)

        left, right = span(weights.sum(0))
        top, bottom = span(weights.sum(1))
        return left, top, right, bottom


def outlying(vectors: Tensor) -> list[int]:
    """List the rows that are far from their neighbours, the farthest first. Only the first rows are neighbours."""
    references = vectors[:_REFERENCES]
    distances = torch.cdist(vectors, references).square() / 2
    distances[: len(references)].fill_diagonal_(torch.inf)
    near = distances.topk(max((len(references) - 1) // 3, 2), largest=False).values.mean(1)
    limit = _FAR * max(float(near.median()), _LEAST_DISTANCE)
    return [row for row in near.argsort(descending=True).tolist() if near[row] > limit]


def are_apart(one: Tensor, other: Tensor) -> bool:
    """Whether two sets of unit vectors plainly show different subjects."""
    within = [float((1 - own @ own.T).sum()) / (len(own) * (len(own) - 1)) for own in (one, other)]
    between = float((1 - one @ other.T).mean())
    return between > max(_FAR * sum(within) / 2, _OTHER_SUBJECT)

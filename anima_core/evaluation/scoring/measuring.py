"""Turning the features of a checkpoint's images into its scores.

Each distance is taken as a share of one that the base model or the dataset gives, so no threshold depends on the
encoder. The share is squared, or multiplied by another: any LoRA moves every image a little, and only a large move
spoils one.
"""

from __future__ import annotations

from statistics import fmean

import torch
from torch import Tensor

from .embedding import Features
from .probes import CAPTION, SETTING, UNRELATED, Suite
from .report import Scores, gain

_PALETTE_WEIGHT = 1 / 3
_COPYING_PENALTY = 0.5
_LEAST_VARIETY, _LEAST_COLOUR_DISTANCE, _TINY = 0.1, 0.25, 1e-6
"""Floors for the distances that others are divided by, as with prompts that all draw much the same."""


def _rows(suite: Suite, kind: str, trigger: str | None = None) -> list[int]:
    return [row for row, probe in enumerate(suite.probes) if probe.kind == kind and trigger in (None, probe.trigger)]


def _between(distances: Tensor) -> float:
    """The mean distance between two different images."""
    return float(distances.sum()) / max(len(distances) * (len(distances) - 1), 1)


def _share(distances: Tensor, whole: float) -> Tensor:
    return (distances / whole).clamp(0, 1)


def _moved(distances: Tensor, whole: float) -> float:
    return float(_share(distances, whole).square().mean())


def _rms(one: Tensor, other: Tensor) -> Tensor:
    """The root mean square of the difference, for each pair of rows."""
    one = one.flatten(1)
    other = other.flatten(1)
    return torch.cdist(one, other, compute_mode="donot_use_mm_for_euclid_dist") / one.shape[1] ** 0.5


def _likeness(in_settings: Features, captioned: Features, references: Features) -> float:
    """Colours count only for the captions, or a checkpoint would gain from ignoring a new setting."""
    content = torch.cat([in_settings.content, captioned.content]) @ references.content.T
    return float(torch.lerp(content.mean(), (captioned.palette @ references.palette.T).mean(), _PALETTE_WEIGHT))


def _surroundings(features: Features) -> Tensor:
    """The mean colour of the top and the sides. A character often fills the bottom."""
    layout = features.layout
    return torch.cat([layout[..., 0, :], layout[..., 0], layout[..., -1]], dim=-1).mean(-1)


def _drift(drawn: Features, base: Features) -> float:
    """An image has drifted fully once its content and its look are both as far off as another prompt's image is."""

    def content(one: Features) -> Tensor:
        return 1 - one.content @ base.content.T

    def look(one: Features) -> Tensor:
        return _rms(*(images.layout - _surroundings(images)[..., None, None] for images in (one, base)))

    first, second = (
        _share(kind(drawn).diagonal(), max(_between(kind(base)), _LEAST_VARIETY)) for kind in (content, look)
    )
    return float((first * second).mean())


def _obedience(drawn: Features, base: Features) -> float:
    """The base model does not know the trigger, but it shows what each setting looks like."""
    own = _surroundings(drawn)
    wanted = _surroundings(base)
    return 1 - _moved(_rms(own, wanted).diagonal(), max(_between(_rms(wanted, wanted)), _LEAST_COLOUR_DISTANCE))


def _copying(drawn: Features, base: Features, references: Features) -> float:
    """A copy is nearer to a training image than those are to each other, and than the base model's image is."""
    apart = _rms(references.layout, references.layout)
    usual = apart.masked_fill(apart < _TINY, torch.inf).amin(1).median()
    own, innocent = (_rms(one.layout, references.layout).amin(1) for one in (drawn, base))
    return _moved(1 - own / innocent.minimum(usual).clamp(min=_TINY), 1)


def measure(suite: Suite, references: Features, base: Features, drawn: Features) -> Scores:
    def likeness(images: Features, trigger: str) -> float:
        own = references.at([row for row, one in enumerate(suite.references) if one.trigger == trigger])
        return _likeness(images.at(_rows(suite, SETTING, trigger)), images.at(_rows(suite, CAPTION, trigger)), own)

    def both(kind: str) -> tuple[Features, Features]:
        return drawn.at(_rows(suite, kind)), base.at(_rows(suite, kind))

    by_trigger = {trigger: likeness(drawn, trigger) for trigger in suite.triggers}
    gained = fmean(gain(value, likeness(base, trigger)) for trigger, value in by_trigger.items())
    drift = _drift(*both(UNRELATED))
    obedience = _obedience(*both(SETTING))
    copying = _copying(*both(CAPTION), references)
    kept = obedience * (1 - _COPYING_PENALTY * copying) * (1 - drift * any(suite.triggers))
    likeness_of_all = fmean(by_trigger.values())
    overall = gained * kept if gained > 0 else gained
    return Scores(likeness_of_all, round(drift, 9), copying, obedience, overall, by_trigger)

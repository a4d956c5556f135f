"""Turning the features of a checkpoint's images into its scores.

Each distance is taken as a share of one that the base model or the dataset gives, so no threshold depends on the
encoder. The share is squared, or multiplied by another: any LoRA moves every image a little, and only a large move
spoils one.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional

from ...base.subjects import STYLE
from .embedding import Features
from .likeness import likeness_of
from .probes import CAPTION, SETTING, UNRELATED, Suite
from .scores import Round, Scores, overall_of

_LEAST_VARIETY, _LEAST_COLOUR_DISTANCE, _TINY = 0.1, 0.25, 1e-6
"""Floors for the distances that others are divided by, as with prompts that all draw much the same."""
_SEEN = 0.35
"""The probability from which the tagger has seen a tag."""
_MAX_BASE_LIKENESS = 0.7


def _mean(values: Tensor) -> float:
    """NaN marks the probes that a score does not look at. Rounding leaves equal images with a drift of 0."""
    return round(float(values.nanmean()), 9)


def _between(distances: Tensor) -> float:
    """The mean distance between two different images."""
    return float(distances.sum()) / max(len(distances) * (len(distances) - 1), 1)


def _share(distances: Tensor, whole: float) -> Tensor:
    return (distances / whole).clamp(0, 1)


def _rms(one: Tensor, other: Tensor) -> Tensor:
    """The root mean square of the difference, for each pair of rows."""
    one = one.flatten(1)
    other = other.flatten(1)
    return torch.cdist(one, other, compute_mode="donot_use_mm_for_euclid_dist") / one.shape[1] ** 0.5


def _surroundings(features: Features) -> Tensor:
    """The mean colour of the top and the sides. A character often fills the bottom."""
    layout = features.layout
    return torch.cat([layout[..., 0, :], layout[..., 0], layout[..., -1]], dim=-1).mean(-1)


def _drift(drawn: Features, base: Features) -> Tensor:
    """An image has drifted fully once its content and its look are both as far off as another prompt's image is."""

    def content(one: Features) -> Tensor:
        return 1 - one.content @ base.content.T

    def look(one: Features) -> Tensor:
        return _rms(*(images.layout - _surroundings(images)[..., None, None] for images in (one, base)))

    first, second = (
        _share(kind(drawn).diagonal(), max(_between(kind(base)), _LEAST_VARIETY)) for kind in (content, look)
    )
    return first * second


def _place_kept(drawn: Features, base: Features) -> Tensor:
    """The base model does not know the trigger, but it shows what each place looks like."""
    wanted = _surroundings(base)
    whole = max(_between(_rms(wanted, wanted)), _LEAST_COLOUR_DISTANCE)
    return 1 - _share(_rms(_surroundings(drawn), wanted).diagonal(), whole).square()


def _subject_kept(drawn: Features, base: Features) -> Tensor:
    """A style may change every colour. Its image should still be nearest to the base model's of the same prompt."""
    alike = sum(
        getattr(drawn, name) @ functional.normalize(getattr(base, name) - getattr(base, name).mean(0), dim=1).T
        for name in ("content", "arrangement")
    )
    assert isinstance(alike, Tensor)
    beaten_by = (alike > alike.diagonal()[:, None] + _TINY).sum(1) / max(len(base.content) - 1, 1)
    return (1 - 2 * beaten_by).clamp(min=0)


def _tags_kept(drawn: Features, base: Features) -> Tensor:
    """The share that is still seen, of what was asked for and is seen in the base model's image."""
    wanted = base.tags[: len(drawn.tags)] >= _SEEN
    lost = (1 - drawn.tags / _SEEN).clamp(min=0) * wanted
    return 1 - lost.sum(1) / wanted.sum(1).clamp(min=1)


def _obedience(kind: str, drawn: Features, base: Features) -> Tensor:
    if kind != STYLE:
        return _place_kept(drawn, base) * _tags_kept(drawn, base)
    usual = _subject_kept(base, base)[: len(drawn.content)]
    return (1 - usual + _subject_kept(drawn, base)).clamp(max=1) * _tags_kept(drawn, base)


def _copying(drawn: Features, base: Features, references: Features) -> Tensor:
    """A copy is nearer to a training image than those are to each other, and than the base model's image is."""
    apart = _rms(references.layout, references.layout)
    usual = apart.masked_fill(apart < _TINY, torch.inf).amin(1).median()
    own, innocent = (_rms(one.layout, references.layout).amin(1) for one in (drawn, base))
    return _share(1 - own / innocent[: len(own)].minimum(usual).clamp(min=_TINY), 1).square()


def _likeness(suite: Suite, trigger: str, references: Features, base: Features, drawn: Features) -> Tensor:
    """Score a trigger's images. None is measured from the base model's image of its own seed."""
    own = references.at([row for row, one in enumerate(suite.references) if one.trigger == trigger])
    rows = suite.rows(SETTING, trigger) + suite.rows(CAPTION, trigger)
    scores = torch.full([len(drawn.content)], torch.nan)
    for row in (row for row in rows if row < len(scores)):
        usual = base.at([other for other in suite.rows(CAPTION, trigger) if other != row])
        scores[row] = likeness_of(suite.kind, own, usual, drawn.at([row]))[0]
    return scores.clamp(max=1)


def measure(suite: Suite, references: Features, base: Features, drawn: Features) -> Scores:
    """`base` has an image for every probe, and `drawn` for those of the first rounds."""
    count = len(drawn.content)
    gains = torch.full([count], torch.nan)
    by_trigger = {}
    for trigger in suite.triggers:
        before = _likeness(suite, trigger, references, base, base)
        change = _likeness(suite, trigger, references, base, drawn) - before[:count]
        level = min(float(before.nanmean()), _MAX_BASE_LIKENESS)
        by_trigger[trigger] = level + float(change.nanmean())
        gains = torch.where(change.isnan(), gains, change / (1 - level))

    def per_probe(kind: str, score: Callable[[Features, Features], Tensor]) -> Tensor:
        values = torch.full([count], torch.nan)
        for trigger in [""] if kind == UNRELATED else suite.triggers:
            rows = suite.rows(kind, trigger)
            own = [row for row in rows if row < count]
            values[own] = score(drawn.at(own), base.at(rows)).float()
        return values

    obedience = per_probe(SETTING, partial(_obedience, suite.kind))
    drift = per_probe(UNRELATED, _drift)
    copying = per_probe(CAPTION, partial(_copying, references=references))
    counted_drift = drift if any(suite.triggers) else torch.zeros(count)
    turns = torch.tensor([probe.turn for probe in suite.probes[:count]])
    rounds = tuple(
        Round(*(_mean(one[turns == turn]) for one in (gains, obedience, counted_drift, copying)))
        for turn in turns.unique()
    )
    return Scores(
        likeness=fmean(by_trigger.values()),
        drift=_mean(drift),
        copying=_mean(copying),
        obedience=_mean(obedience),
        overall=overall_of(rounds),
        likeness_by_trigger=by_trigger,
        rounds=rounds,
    )

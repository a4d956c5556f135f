"""Finding near-duplicates by their signatures: cheap candidates first, and then an alignment of each pair."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...base.callbacks import QUIET, Observer, stop_if_asked
from ...base.messages import say
from .signatures import SIDE, planes

Array = NDArray[Any]

_FREQUENCIES = 6
_COLOUR_WEIGHT = 0.5
_TREES = 8
_LEAF = 1024
_NEIGHBOURS = 6
_MIN_COSINE = 0.6
_MAX_SHIFT = 0.15
_MAX_ZOOM = 1.4
_MIN_CONTRAST, _MIN_COARSE, _MIN_DETAIL, _MAX_COLOUR_ERROR = 2.0, 0.93, 0.95, 9.0
"""Contrast and the colour error are in 8-bit levels. The other two are correlations after alignment."""
_MOST_ALIKE = 8
_CHUNK = 2048
_EPS = 1e-6


def _unit(rows: Array) -> Array:
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + _EPS)


def _descriptors(signatures: Array) -> Array:
    """The lowest DCT frequencies of brightness and colour, which a slight crop changes little."""

    def low(images: Array, count: int) -> Array:
        side = images.shape[-1]
        basis = (np.cos(np.outer(np.arange(count), np.arange(side) + 0.5) * np.pi / side) / side).astype(np.float32)
        return (basis @ images @ basis.T).reshape(len(images), -1)

    luma, chroma = planes(signatures)
    colour = low(chroma - 128, _FREQUENCIES // 2)
    return _unit(np.hstack([low(luma, _FREQUENCIES)[:, 1:], colour * _COLOUR_WEIGHT]))


def _leaves(vectors: Array, members: Array, rng: np.random.Generator) -> Iterator[Array]:
    """Halve a set along random directions until its parts are small: a random projection tree."""
    if len(members) <= _LEAF:
        yield members
        return
    first, second = vectors[rng.choice(members, 2, replace=False)]
    for half in np.array_split(members[np.argsort(vectors[members] @ (first - second), kind="stable")], 2):
        yield from _leaves(vectors, half, rng)


def _neighbours_in(leaf: Array, vectors: Array) -> Array:
    """List `[own, other]` for the nearest others of each member."""
    cosines = vectors[leaf] @ vectors[leaf].T
    count = min(_NEIGHBOURS, len(leaf) - 1)
    np.fill_diagonal(cosines, -1)
    others = leaf[np.argpartition(cosines, -count, axis=1)[:, -count:]]
    return np.stack([leaf.repeat(count), others.ravel()], axis=1)


def _candidates(vectors: Array, observer: Observer) -> Array:
    """Pair each vector with its nearest neighbours, in `n log n` time."""
    pairs = np.zeros((0, 2), int)
    rng = np.random.default_rng(0)
    for _ in range(_TREES if len(vectors) > _LEAF else 1):
        stop_if_asked(observer)
        found = (_neighbours_in(leaf, vectors) for leaf in _leaves(vectors, np.arange(len(vectors)), rng))
        pairs = np.unique(np.concatenate([pairs, *found]), axis=0)
        parts = np.array_split(pairs, 1 + len(pairs) // _CHUNK)
        cosines = np.concatenate([(vectors[part[:, 0]] * vectors[part[:, 1]]).sum(1) for part in parts])
        order = np.lexsort((-cosines, pairs[:, 0]))
        ranks = np.arange(len(pairs)) - np.searchsorted(pairs[:, 0], pairs[:, 0])
        pairs = pairs[order][(ranks < _NEIGHBOURS) & (cosines[order] > _MIN_COSINE)]
    return np.unique(np.sort(pairs, axis=1), axis=0)


def _sampler(places: Array, side: int, blur: float | Array) -> tuple[Array, Array]:
    """Matrices that sample rows at `places` in -0.5..0.5 through a Gaussian, and their derivatives by the place."""
    distances = ((np.arange(side, dtype=np.float32) + 0.5) / side - 0.5 - places[..., None]) / blur
    weights = np.exp(np.maximum(-(distances**2) / 2, -60))
    weights /= weights.sum(-1, keepdims=True)
    return weights, weights * (distances - (weights * distances).sum(-1, keepdims=True)) / blur


class _Overlap:
    """A grid of points in each of two images. `warps` has the second one's zoom and shift, for y and then for x."""

    def __init__(self, warps: Array, points: int, blur: float) -> None:
        zoom = warps[:, 0::2, None]
        shift = warps[:, 1::2, None]
        start, end = np.maximum(-0.5, (-0.5 - shift) / zoom), np.minimum(0.5, (0.5 - shift) / zoom)
        self.places = start + (end - start) * np.linspace(0.06, 0.94, points, dtype=np.float32)
        self.zoom = zoom
        self.shift = shift
        self.blur = blur

    def first(self, images: Array) -> Array:
        weights, _ = _sampler(self.places, images.shape[-1], self.blur)
        return weights[:, 0] @ images @ weights[:, 1].swapaxes(1, 2)

    def second(self, images: Array) -> tuple[Array, Array, Array]:
        """The samples, and their derivatives by y and by x."""
        weights, slopes = _sampler(
            self.places * self.zoom + self.shift, images.shape[-1], self.blur * self.zoom[..., None]
        )
        rows, columns = weights[:, 0] @ images, weights[:, 1].swapaxes(1, 2)
        return rows @ columns, slopes[:, 0] @ images @ columns, rows @ slopes[:, 1].swapaxes(1, 2)


def _centred(images: Array) -> Array:
    return (images - images.mean((1, 2), keepdims=True)).reshape(len(images), -1)


def _correlation(first: Array, second: Array) -> Array:
    return (_unit(_centred(first)) * _unit(_centred(second))).sum(1)


def _aligned(first: Array, second: Array, warps: Array, points: int, blur: float, steps: int) -> Array:
    """Improve the warps by Gauss-Newton steps, as in Lucas-Kanade."""
    for _ in range(steps):
        overlap = _Overlap(warps, points, blur)
        seen, by_y, by_x = overlap.second(second)
        ys = overlap.places[:, 0, :, None]
        xs = overlap.places[:, 1, None, :]
        jacobian = np.stack([_centred(one) for one in (by_y * ys, by_y, by_x * xs, by_x)], axis=1)
        normal = (jacobian @ jacobian.swapaxes(1, 2)).astype(float)
        normal += np.eye(4) * (1e-3 * np.trace(normal, axis1=1, axis2=2)[:, None, None] + _EPS)
        warps = warps + np.linalg.solve(normal, jacobian @ _centred(overlap.first(first) - seen)[..., None])[..., 0]
        warps = warps.clip([1 / _MAX_ZOOM, -_MAX_SHIFT] * 2, [_MAX_ZOOM, _MAX_SHIFT] * 2).astype(np.float32)
    return warps


def _detail(images: Array) -> Array:
    """Gradients, compressed so that the outline against a plain background does not drown all else."""
    slopes = np.concatenate([np.diff(images, axis=1), np.diff(images, axis=2).swapaxes(1, 2)], axis=1)
    return slopes / np.sqrt(np.abs(slopes) + 4)


def _verified(signatures: Array, pairs: Array) -> Array:
    first, first_colour = planes(signatures[pairs[:, 0]])
    second, second_colour = planes(signatures[pairs[:, 1]])
    warps = _aligned(first, second, np.tile(np.array([1, 0, 1, 0], np.float32), (len(pairs), 1)), 8, 0.07, 4)
    overlap = _Overlap(warps, 8, 0.07)
    close = _correlation(overlap.first(first), overlap.second(second)[0]) > _MIN_COARSE
    if not close.any():
        return pairs[close]
    first = first[close]
    second = second[close]
    warps = _aligned(first, second, _aligned(first, second, warps[close], 12, 0.04, 3), 20, 0.7 / SIDE, 3)
    fine = _Overlap(warps, 24, 0.7 / SIDE)
    coarse = _Overlap(warps, 6, 0.09)
    detail = _correlation(_detail(fine.first(first)), _detail(fine.second(second)[0]))
    errors = [coarse.first(first_colour[close, n]) - coarse.second(second_colour[close, n])[0] for n in (0, 1)]
    colour_error = np.sqrt(np.square(errors).sum(0).mean((1, 2)))
    return pairs[close][(detail > _MIN_DETAIL) & (colour_error < _MAX_COLOUR_ERROR)]


def matching_pairs(signatures: Array, observer: Observer = QUIET) -> list[tuple[int, int]]:
    """List the pairs of rows that show the same image. An image of one flat colour matches none."""
    starts = range(0, len(signatures), _CHUNK)
    contrast = [planes(signatures[start : start + _CHUNK])[0].std((1, 2)) for start in starts]
    usable = np.flatnonzero(np.concatenate([np.zeros(0), *contrast]) > _MIN_CONTRAST)
    if len(usable) < 2:
        return []
    vectors = [_descriptors(signatures[usable[start : start + _CHUNK]]) for start in range(0, len(usable), _CHUNK)]
    pairs = usable[_candidates(np.concatenate(vectors), observer)]
    found = []
    for start in range(0, len(pairs), _CHUNK):
        stop_if_asked(observer)
        found += [(int(first), int(second)) for first, second in _verified(signatures, pairs[start : start + _CHUNK])]
        observer.progress(say("Comparing images"), min(start + _CHUNK, len(pairs)), len(pairs))
    return found


def matches_any(signature: Array, others: Sequence[Array]) -> bool:
    """Whether one image shows the same as any of the others."""
    signatures = np.array([signature, *others])
    nearest = np.argsort(np.abs(signatures[1:].astype(np.int16) - signature).sum(1))[:_MOST_ALIKE]
    return any(0 in pair for pair in matching_pairs(signatures[[0, *(nearest + 1)]]))

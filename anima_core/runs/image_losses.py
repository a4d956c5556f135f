"""Each image's loss in a run, relative to what other images have at the same noise levels and steps."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..data.batches import IMAGE_ID_LENGTH
from .folder import RunFolder
from .log import LOG_SUFFIX, read_log, samples_in

_MIN_SAMPLES = 50
_MAX_RUNS = 20
_PRIOR_SAMPLES = 2
_ROUNDS = 5
_KNOTS = 8


class RunLosses(NamedTuple):
    run: str
    by_digest: dict[str, float]
    """1 is usual, and 1.5 is half as much again."""


def _hats(values: Any) -> Any:
    """A basis of piecewise linear functions, with knots at the quantiles."""
    knots = np.unique(np.quantile(values, np.linspace(0, 1, _KNOTS)))
    return np.stack([np.interp(values, knots, row) for row in np.eye(len(knots))], axis=1)


def relative_losses(entries: Iterable[dict[str, Any]]) -> dict[str, float]:
    """Fit `log loss = f(sigma) + g(step) + h(image)`, and return `exp(h)`. A seldom drawn image stays nearer to 1."""
    samples = [(s.image, entry["step"], s.sigma, s.loss) for entry in entries for s in samples_in(entry) if s.loss]
    if len(samples) < _MIN_SAMPLES:
        return {}
    images, steps, sigmas, losses = map(np.array, zip(*samples, strict=True))
    names, owners = np.unique(images, return_inverse=True)
    basis = np.hstack([_hats(sigmas), _hats(steps)])
    logs = np.log(losses)
    effects = np.zeros(len(names))
    inverse = np.linalg.pinv(basis.T @ basis, hermitian=True)
    for _ in range(_ROUNDS):
        expected = basis @ (inverse @ (basis.T @ (logs - effects[owners])))
        effects = np.bincount(owners, logs - expected) / (np.bincount(owners) + _PRIOR_SAMPLES)
    return dict(zip(names.tolist(), np.exp(effects - np.median(effects)).tolist(), strict=True))


def latest_losses(folders: Iterable[Path], digests: Collection[str]) -> RunLosses | None:
    """Find the latest run in some output folders that has trained mostly these images, or most of them."""
    logs = [run.log for folder in folders for run in RunFolder.all_in(folder)]
    for log in sorted(logs, key=lambda log: -log.stat().st_mtime_ns)[:_MAX_RUNS]:
        losses = relative_losses(read_log(log))
        own = {digest: losses[digest[:IMAGE_ID_LENGTH]] for digest in digests if digest[:IMAGE_ID_LENGTH] in losses}
        if 2 * len(own) > min(len(losses), len(digests)):
            return RunLosses(log.name.removesuffix(LOG_SUFFIX), own)
    return None

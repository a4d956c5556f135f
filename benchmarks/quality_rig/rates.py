"""Plain runs at five learning rates, which every method is compared with."""

from __future__ import annotations

from collections.abc import Mapping
from statistics import mean
from typing import NamedTuple

from .judge import Scores
from .runs import Bench
from .tasks import Task

_LOWEST_RATES = {(4, 1): 1e-3, (16, 16): 2.5e-4, (64, 8): 4e-4}
_STEPS = {1: 400, 4: 300}


class Setup(NamedTuple):
    rank: int = 16
    alpha: int = 16
    batch_size: int = 4

    def values(self, rate: object) -> dict[str, object]:
        return {
            "network_dim": self.rank,
            "network_alpha": self.alpha,
            "train_batch_size": self.batch_size,
            "max_train_steps": _STEPS[self.batch_size],
            "learning_rate": rate,
        }

    @property
    def rates(self) -> list[float]:
        """Each is twice the one before."""
        return [_LOWEST_RATES[self.rank, self.alpha] * 2**n for n in range(5)]


USUAL = Setup()
SETUPS = [Setup(rank, alpha, batch_size) for rank, alpha in _LOWEST_RATES for batch_size in _STEPS]


def by_rate(bench: Bench, task: Task, setup: Setup = USUAL) -> dict[float, list[Scores]]:
    return {rate: bench.scores(task, setup.values(rate)) for rate in setup.rates}


def best_of(runs: Mapping[float, list[Scores]]) -> float:
    """The rate with the highest mean overall score."""
    return max(runs, key=lambda rate: mean(scores.overall for scores in runs[rate]))

"""Choosing the prompts that the preservation objective holds still."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...data.sources.dataset import Dataset


def preserved_prompts(dataset: Dataset, given: Sequence[str], note: Callable[[str], None]) -> list[str]:
    return [*given, ""]

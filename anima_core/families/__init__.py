"""The model families, and finding the one that a file belongs to."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..formats.scaled import unpacked
from ..formats.tensor_file import open_weights
from ..formats.weights import Weights
from .anima.family import ANIMA
from .contract import Family

FAMILIES: list[Family[Any]] = [ANIMA]


def open_model(path: Path, extra: Path | None = None) -> tuple[Family[Any], Weights]:
    """Find a diffusion model's family, and give its weights the module's names. Only headers are read."""
    stored = unpacked(open_weights(path))
    for family in FAMILIES:
        if family.recognises(stored):
            return family, family.own_weights(stored, unpacked(open_weights(extra)) if extra else None)
    stored.refuse(f"a diffusion model of a known family ({', '.join(family.name for family in FAMILIES)})")

"""The model families, and finding the one that a file belongs to."""

from __future__ import annotations

import logging
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from ..base.errors import AnimaError, first_line, require
from ..weights.all_in_one import DIFFUSION_MODELS, component_of
from ..weights.lazy import Weights
from ..weights.pretrained import open_sharded
from ..weights.scaled import unpacked
from ..weights.tensor_file import open_weights
from .anima.family import ANIMA
from .contract import Family
from .latent_space import LatentSpace
from .wan.family import WAN, WAN_5B

ENTRY_POINTS = "anima_core.families"
FAMILIES: list[Family[Any]] = [ANIMA, WAN, WAN_5B]
DEFAULT_FAMILY: Family[Any] = ANIMA


def register(family: Family[Any]) -> None:
    """Add a family. It is asked before the known ones, so it can claim a variant of one of them."""
    require(isinstance(family, Family), f"{family!r} is not an instance of a Family.")
    if family not in FAMILIES:
        require(
            all(family.name != other.name for other in FAMILIES), f"There is a family called {family.name} already."
        )
        FAMILIES.insert(0, family)


def _alias_library() -> None:
    """Alias this library as `anima_core`. ComfyUI imports it under another name, and plug-ins must find this copy."""
    root = __name__.rpartition(".")[0]
    for name, module in list(sys.modules.items()) if "anima_core" not in sys.modules else ():
        if f"{name}.".startswith(f"{root}."):
            sys.modules["anima_core" + name.removeprefix(root)] = module


@cache
def _load_entry_points() -> str:
    """Register installed packages' families, and return a message about those that failed."""
    failures = ""
    for point in entry_points(group=ENTRY_POINTS):
        try:
            _alias_library()
            register(point.load())
        except Exception as error:  # another package's fault must not stop the other families
            failures += f"; {point.name} failed to load: {first_line(error)}"
            logging.getLogger("anima_core").warning("The model family %s failed to load.", point.name, exc_info=True)
    return failures


def known_families() -> list[Family[Any]]:
    """List all families, including those of installed packages."""
    _load_entry_points()
    return list(FAMILIES)


def family_of(stored: Weights) -> Family[Any]:
    families = known_families()
    for family in families:
        if family.recognises(stored):
            return family
    names = ", ".join(family.name for family in families)
    stored.refuse(f"a diffusion model of a known family ({names}{_load_entry_points()})")


def _diffusion_model(stored: Weights) -> Weights:
    return unpacked(component_of(stored, *DIFFUSION_MODELS))


def open_model(path: Path, extra: Path | None = None) -> tuple[Family[Any], Weights]:
    """Find a diffusion model's family, and give its weights the module's names. Only headers are read."""
    stored = _diffusion_model(open_sharded(path))
    family = family_of(stored)
    return family, family.own_weights(stored, _diffusion_model(open_weights(extra)) if extra else None)


def likely_family(model: Path | None, name: str = "") -> Family[Any]:
    """Find the family for work that needs no model: by the file if it is readable, else by name, else the default."""
    with suppress(AnimaError):
        if model:
            return family_of(open_sharded(model))
    return next((family for family in known_families() if family.name == name), DEFAULT_FAMILY)


def family_of_encoders(text_family: Family[Any], space: LatentSpace) -> Family[Any]:
    """Find the family that goes with a text encoder and a VAE. Families can share either one."""
    for family in (text_family, *known_families()):
        if family.reads_texts_of(text_family) and family.latent_space == space:
            return family
    raise AnimaError("The text encoder and the VAE belong to different model families.")


def family_of_run(model: Path | None, values: Mapping[str, Any]) -> Family[Any]:
    """Find a run file's family by its model. Without that file, `task` tells, then `network_module`, then any key."""
    families = known_families()
    module = str(values.get("network_module")).removeprefix("musubi_tuner.")
    by_keys = [family for family in families if family.recognises_run(values)]
    by_module = [family for family in families[::-1] if family.adapter_metadata.get("ss_network_module") == module]
    by_module.sort(key=lambda family: family not in by_keys)  # several families may share a module
    named = by_keys + by_module if values.get("task") else by_module + by_keys
    return likely_family(model, named[0].name if named else "")

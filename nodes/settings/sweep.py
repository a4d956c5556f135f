"""The optional node that makes a training node try several settings."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ...anima_core import Run
from ...anima_core.base.errors import AnimaError, require
from ...anima_core.base.values import listed_lines
from ...anima_core.interop.tries import Try, parse_tries
from ...anima_core.jobs.sweeps.overriding import is_overridable, with_keys
from ...anima_core.jobs.sweeps.planning import Choices
from ...anima_core.training.optim.kinds import KINDS
from .. import sockets
from ..host import paths
from ..host.queueing import SettingsNode
from ..routes.uploads import require_uploaded
from ..widgets import NONE, settings_schema, text_input
from .base import Group
from .optimizer import RECIPE, as_kind

_TRIES = (
    "One setting on each line, with its values: learning_rate = auto, 1e-4. Name it as its widget or as in a run file. "
    "Put a value that has commas in brackets or quotes. Every combination is trained."
)


def _located(key: str, path: Path) -> Path:
    """Workflows get shared, so a tried path is held to the rule of the widget that it stands for."""
    if key == "network_weights":
        listed = {name.replace("\\", "/"): name for name in paths.model_names("loras")}
        require(path.as_posix() in listed, f"{path} is not among the LoRAs that the loaders list.")
        return paths.model_path("loras", listed[path.as_posix()])
    require_uploaded(found := paths.approved(path))
    require(os.path.exists(found), f"There is nothing at {found}.")
    return found


def _as_widgets(inputs: Mapping[str, Any], choices: Choices) -> dict[str, Any]:
    """Set the widgets that others follow, as alpha follows the rank. A value that is wrong is reported later."""
    changed = dict(inputs)
    meanings = {choice.key: choice.meaning for choice in choices}
    if type(rank := meanings.get("network_dim")) is int and "rank" in inputs:
        changed["rank"] = rank
    if isinstance(rate := meanings.get("learning_rate"), float):
        changed |= {"learning_rate": rate, "auto_learning_rate": False}
    if isinstance(kind := meanings.get("optimizer_type"), str) and kind in KINDS:
        fields = inputs["optimizer"].fields if "optimizer" in inputs else {"optimizer": RECIPE}
        changed["optimizer"] = Group({**fields, "optimizer": as_kind(fields["optimizer"], kind)})
    return changed


@dataclass(frozen=True)
class SweepOptions:
    tries: tuple[Try, ...]
    text_encoder: Any
    vae: Any

    @staticmethod
    def run_of(
        trainer: Any, inputs: Mapping[str, Any], base: Run, choices: Choices, note: Callable[[str], None]
    ) -> Run:
        """Make the run that the `trainer` node would train with these values. `base` has its models and its dataset."""
        flags = {c.key: "" if (c.key, c.text) == ("network_weights", NONE) else c.value for c in choices}
        if "network_weights" in flags:
            flags.setdefault("dim_from_weights", bool(flags["network_weights"]))
        return with_keys(
            replace(base, settings=trainer.settings(**_as_widgets(inputs, choices))), flags, _located, note
        )


class AnimaSweepSettings(SettingsNode):
    HANDED_ON = ("text_encoder", "vae")

    @classmethod
    def define_schema(cls) -> io.Schema:
        tries = text_input("tries", _TRIES, "learning_rate = 2e-5, 1e-4\nrank = 8, 32", multiline=True)
        inputs = [sockets.text_encoder_input(or_wan=True), sockets.vae_input(), tries]
        description = "Makes a training node train every combination of some settings, and shows which run is best."
        aliases = "hyperparameter search, grid search, xy plot, try settings, compare learning rates, experiment"
        return settings_schema("Sweep", description, inputs, aliases=aliases)

    @classmethod
    def execute(cls, text_encoder: Any, vae: Any, tries: str) -> io.NodeOutput:
        parsed = parse_tries(listed_lines(tries))
        for choice in (values[0] for values in parsed if not is_overridable(values[0].key)):
            raise AnimaError(
                f"{choice.label} cannot be tried on the canvas, where other nodes decide it. Train a run with each "
                "value, and use Compare Anima Runs."
            )
        return io.NodeOutput(SweepOptions(tuple(parsed), text_encoder, vae))

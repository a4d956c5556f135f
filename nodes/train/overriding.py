"""Laying settings nodes over a recipe. Only the widgets that the user has changed count."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from ...anima_core import TrainSettings
from ..host.schemas import default_output
from ..settings.registry import GROUP_NODES

GROUPS = ("optimizer", "noise", "preservation", "memory", "saving", "evaluation")
_OF_THE_DATASET = {"captions": "AnimaCaptionSettings", "pictures": "AnimaPictureSettings"}


def _changed(recipe: Any, default: Any, given: Any) -> Any:
    if given == default:
        return recipe
    if type(recipe) is not type(given) or not is_dataclass(given):
        return given
    names = (field.name for field in fields(given))
    return replace(
        recipe, **{name: _changed(*(getattr(one, name) for one in (recipe, default, given))) for name in names}
    )


def changed_keys(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The run-file keys from the dataset's settings nodes."""
    keys: dict[str, Any] = {}
    for name in _OF_THE_DATASET.keys() & inputs.keys():
        default = dict(default_output(_OF_THE_DATASET[name]))
        keys |= {key: value for key, value in inputs[name] if value != default[key]}
    return keys


def overridden(settings: TrainSettings, inputs: Mapping[str, Any]) -> TrainSettings:
    values: dict[str, Any] = {}
    output = settings.output
    for name in (name for name in GROUPS if name in inputs):
        default = default_output(GROUP_NODES[name].__name__).fields
        for field, given in inputs[name].fields.items():
            if field == "about":
                output = replace(output, about=given)
            else:
                values[field] = _changed(getattr(settings, field), default[field], given)
    if (adapter := inputs.get("adapter")) and (lora := settings.lora):
        usual = default_output("AnimaAdapterSettings")
        values["lora"] = _changed(lora, usual.at_rank(lora.rank), adapter.at_rank(lora.rank))
        precision = _changed(output.precision, usual.save_precision, adapter.save_precision)
        output = replace(output, key_style=adapter.key_style, precision=precision)
    return replace(settings, output=output, **values)

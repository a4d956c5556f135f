"""The inputs that the training nodes share, and the settings and models that follow from them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from ...anima_core.base.errors import require
from ...anima_core.base.settings import groups_of
from ...anima_core.training.checks import MIN_PRODIGY_RATE
from ...anima_core.training.optim.kinds import KINDS
from ...anima_core.training.settings import OutputSettings, TrainSettings
from .. import sockets
from ..data.caching import CacheHandle
from ..host.models import HostModels
from ..host.progress import NodeObserver
from ..settings.base import Group
from ..settings.optimizer import RECIPE
from ..settings.registry import ADDED_NODES, GROUP_NODES, ON_THE_TRAINER, group_inputs
from ..widgets import added, declared_inputs, field_values, int_input, text_input


def first_inputs(name: str, folder: str) -> list[Any]:
    return [
        sockets.model_input(),
        sockets.Cache.Input("cache", tooltip="From Cache Anima Dataset."),
        text_input(
            "name", f"The file's name in output/{folder}. A different run under a used name gets a number.", name
        ),
        int_input("steps", 1500, 1, 10_000_000, "The number of optimizer steps. Raising it later extends the run."),
    ]


def batch_inputs() -> list[Any]:
    return [
        int_input("batch_size", 1, 1, 1024, "Images or clips that are trained at once."),
        sockets.seed_input("Fixes the whole run. Changing it trains again.", io.ControlAfterGenerate.fixed),
    ]


def last_inputs(*later: Any) -> list[Any]:
    """`later` has a node's own further inputs. Saved workflows depend on their order."""
    return added(
        *group_inputs("optimizer noise memory saving previews validation tracking"),
        sockets.settings("Export").Input("export", tooltip="From Export Anima Run, to train on another machine."),
        int_input("epochs", 0, 0, 1_000_000, "Above 0, train for so many epochs in place of the steps."),
        *group_inputs("evaluation"),
        *later,
        sweep_input(),
        *group_inputs("fast_previews"),
        *declared_inputs(TrainSettings),
    )


def sweep_input() -> Any:
    tooltip = "Trains every combination of some settings, and compares them."
    return sockets.settings("Sweep").Input("sweep", optional=True, tooltip=tooltip)


def added_group_inputs() -> list[Any]:
    return [node.socket_input() for node in ADDED_NODES]


def train_settings(output: OutputSettings, method: Mapping[str, Any], inputs: Mapping[str, Any]) -> TrainSettings:
    """`method` has the fields that say what is trained."""
    fields = {
        name: value for group in inputs.values() if isinstance(group, Group) for name, value in group.fields.items()
    }
    optimizer = fields.get("optimizer", RECIPE)
    rate = inputs["learning_rate"]
    is_automatic = inputs.get("auto_learning_rate", False)
    title = KINDS[optimizer.kind].title
    require(
        not (is_automatic and (optimizer.estimates_rate or optimizer.sets_own_rate)),
        f"{title} finds its own learning rate. Turn auto_learning_rate off, or choose AdamW.",
    )
    require(
        not optimizer.estimates_rate or rate >= MIN_PRODIGY_RATE,
        f"{title} finds its own learning rate, and multiplies it by this node's. Set that to 1, not {rate:g}.",
    )
    fields["optimizer"] = replace(optimizer, learning_rate=rate, auto_rate=is_automatic)
    fields["output"] = replace(output, about=fields.pop("about", output.about))
    fields["epochs"] = inputs.get("epochs") or None
    for group in groups_of(TrainSettings):
        if group.name in ON_THE_TRAINER:
            fields[group.name] = group.type(**field_values(group.type, inputs))
    fields |= {name: inputs[name] for name in ("steps", "batch_size", "seed")}
    return TrainSettings(**field_values(TrainSettings, inputs), **fields, **method)


def models_of(model: Any, cache: CacheHandle, inputs: Mapping[str, Any], observer: NodeObserver) -> HostModels:
    """Gather the models from the cache node, and from whichever settings nodes hand on an encoder."""
    given = cache.sockets._replace(model=model, high_noise_model=inputs.get("high_noise_model"))
    titles = {name: node.TITLE for name, node in GROUP_NODES.items()} | {"sweep": "Sweep"}
    for name, title in titles.items():
        if group := inputs.get(name):
            given = given._replace(preview_vae=group.vae or given.preview_vae)
            if group.text_encoder is not None:
                cache.require_same_encoder(group.text_encoder, f"Anima {title} Settings")
                given = given._replace(text_encoder=group.text_encoder)
    models = HostModels(given, observer, cache.vae_options, cache.encoders)
    if previews := inputs.get("previews"):
        message = "The previews' text encoder does not belong to this model. Use the cache's."
        require(models.family.reads_texts_of(previews.family), message)
        models.preview_texts = previews.texts
        for note in previews.notes:
            observer.note(note)
    return models

"""The training node and its settings nodes.

Widgets are filled from the declared settings. The nodes' own code then reads them back, and whatever comes out
differently is noted, so a setting cannot be lost in silence.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from ...anima_core import AnimaError, Targets, TrainSettings
from ...anima_core.base.errors import require
from ...anima_core.base.settings import settings_of, walk
from ...anima_core.base.values import AUTO
from ...anima_core.interop.arguments import spelled_literals
from ...anima_core.interop.comfyui.graph import Group as CanvasGroup
from ...anima_core.interop.comfyui.graph import Link
from ...anima_core.sampling.euler import Sampler
from ...anima_core.training.callbacks.trackers import require_trackers
from ...anima_core.training.checks import require_libraries
from ...anima_core.training.optim.kinds import KINDS
from ...anima_core.training.settings import TrackerSettings
from ..host.schemas import node_class
from ..settings.base import Group
from ..settings.registry import GROUP_NODES
from ..train.base import TrainingNode
from ..train.lllite import INPAINTING
from ..widgets import NONE, widget_values
from . import previews
from .draft import Draft
from .models import Models, model_name

Widgets = dict[str, Any]
_ADAPTER, _LAYERS, _EVALUATE = "AnimaAdapterSettings", "AnimaLayerSettings", "AnimaEvaluateCheckpoints"
_NODES = {"layers": _LAYERS, "adapter": _ADAPTER} | {name: node.__name__ for name, node in GROUP_NODES.items()}
"""By the input that each is connected to."""
_BESIDE_THE_CACHE = ("previews", "fast_previews", "saving", "validation", "evaluation", "tracking")
_NO_EFFECT = {
    one.key for _, cls, _ in walk("train", TrainSettings) for one in settings_of(cls) if not one.affects_result
}


def _optimizer_arguments(draft: Draft, settings: TrainSettings, values: Widgets) -> str:
    """Spell whatever the other widgets do not give."""
    given = GROUP_NODES["optimizer"].fields(**draft.widgets(_NODES["optimizer"], values))["optimizer"].given_arguments
    wanted = settings.optimizer.given_arguments
    return " ".join(spelled_literals({name: value for name, value in wanted.items() if given.get(name, ...) != value}))


def _settings_widgets(draft: Draft, settings: TrainSettings, sampler: Sampler) -> dict[str, Widgets]:
    """List the widgets of the settings nodes that the run needs."""
    values: dict[str, Widgets] = {}
    if lora := settings.lora:
        if lora.targets != Targets():
            values["layers"] = widget_values(lora.targets)
        values["adapter"] = widget_values(lora, settings.output) | {"start_from": NONE}
    values |= {name: node.widgets_for(settings) for name, node in GROUP_NODES.items() if node.is_needed(settings)}
    values["optimizer"]["arguments"] = _optimizer_arguments(draft, settings, values["optimizer"])
    if "previews" in values:
        values["previews"] |= previews.prompt_widgets(draft, settings.previews.prompts, sampler)
    return {name: draft.widgets(_NODES[name], own) for name, own in values.items()}


def _trainer_values(settings: TrainSettings) -> Widgets:
    tuning = settings.fine_tune
    weights = "bf16" if tuning.bf16_weights else "fp32"
    if tuning.stochastic_rounding:
        weights = "bf16_stochastic"
    values = widget_values(settings.optimizer, settings.output, settings.lora or settings.lllite or tuning, settings)
    values |= widget_values(settings.experts, settings.start_frame)
    if lllite := settings.lllite:
        values["inpainting"] = {pair: name for name, pair in INPAINTING.items()}[lllite.channels, lllite.masked_input]
    if settings.optimizer.auto_rate:  # the widget keeps its default, for when the switch is turned off
        del values["learning_rate"]
    return values | {"weights": weights}


def _read_back(draft: Draft, kind: str, trainer: Widgets, nodes: dict[str, Widgets], wanted: TrainSettings) -> Any:
    """Find the settings that the nodes give. It leaves out what needs a model or a package."""
    outputs: dict[str, Any] = {
        name: Group(GROUP_NODES[name].fields(**nodes[name])) for name in nodes.keys() & GROUP_NODES
    }
    if "adapter" in nodes:
        layers = draft.output(_LAYERS, nodes["layers"]) if "layers" in nodes else None
        outputs["adapter"] = draft.output(_ADAPTER, nodes["adapter"] | {"layers": layers})
    got = node_class(kind).settings(**trainer, **outputs)
    got = replace(got, previews=replace(got.previews, prompts=wanted.previews.prompts))
    got = replace(got, evaluation=replace(got.evaluation, max_checkpoints=wanted.evaluation.max_checkpoints))
    got = replace(got, fast_sampling=replace(got.fast_sampling, lora=wanted.fast_sampling.lora))
    if wanted.lora and wanted.lora.start:
        return replace(got, lora=replace(got.lora, start=wanted.lora.start, shape_from_start=True))
    return got


def keyed(settings: TrainSettings, with_widgets: bool = True) -> dict[str, Any]:
    """List the declared settings by their keys, but for the output folder, which is always the host's."""
    values = {
        declared.key: getattr(group, declared.name)
        for _, group, _ in walk("train", settings)
        for declared in settings_of(type(group))
        if not declared.custom_key and declared.key != "output_dir" and (with_widgets or not declared.widget)
    }
    optimizer = settings.optimizer
    own: dict[str, Any] = {
        "optimizer_type": KINDS[optimizer.kind].title,
        "optimizer_args": spelled_literals(optimizer.given_arguments),
    }
    own |= {"learning_rate": AUTO} if optimizer.auto_rate else {}
    return values | (own if with_widgets else {})


def _refusal(check: Any, settings: Any) -> str:
    try:
        check(settings)
    except AnimaError as error:
        return str(error)
    return ""


class Groups(NamedTuple):
    settings: CanvasGroup
    cache: CanvasGroup
    training: CanvasGroup


def trainer_for(settings: TrainSettings) -> str:
    nodes = [node.__name__ for node in TrainingNode.__subclasses__() if isinstance(settings.method, node.METHOD)]
    require(bool(nodes), f"No node trains {settings.method.title}. Use `anima train`.")
    return nodes[0]


def add_training(
    draft: Draft, groups: Groups, settings: TrainSettings, sampler: Sampler, models: Models, cache: Link
) -> None:
    kind = trainer_for(settings)
    notes = draft.notes
    trainer = draft.widgets(kind, _trainer_values(settings))
    nodes = _settings_widgets(draft, settings, sampler)
    plain = keyed(TrainSettings())
    try:
        got = _read_back(draft, kind, trainer, nodes, settings)
        notes.compare("Training", keyed(settings), keyed(got), plain, _NO_EFFECT)
    except AnimaError as error:
        notes.to_do.append(f"Correct the settings: {error}")
        notes.compare("Training", keyed(settings, with_widgets=False), plain, plain, _NO_EFFECT)
    if missing := _refusal(require_libraries, replace(settings, tracking=TrackerSettings())):
        notes.to_do.append(f"Choose another optimizer, or install this one. {missing}")
    if settings.lora and settings.lora.start:
        nodes["adapter"]["start_from"] = model_name(draft, "loras", settings.lora.start)
    if settings.fast_sampling.lora:
        nodes["fast_previews"]["lora_name"] = model_name(draft, "loras", settings.fast_sampling.lora)

    links = {"high_noise_model": models.high_noise} if models.high_noise else {}
    for name, widgets in nodes.items():
        inputs = {socket: models.encoders[socket] for socket in node_class(_NODES[name]).HANDED_ON}
        inputs |= {"layers": links.pop("layers")} if "layers" in links else {}
        node = (groups.cache if name in _BESIDE_THE_CACHE else groups.settings).add(_NODES[name], **widgets, **inputs)
        links[name] = node[0]
    if missing := _refusal(require_trackers, settings.tracking):
        links["tracking"].node.is_muted = True
        notes.differs.append(f"Anima Tracker Settings is muted, and Ctrl+M turns it on. {missing}")
    if "previews" in nodes and not settings.previews.prompts:
        links["previews"].node.is_muted = True
        notes.differs.append(
            "Anima Preview Settings is muted, since there are no prompts. Type some, and press Ctrl+M."
        )
    trained = groups.training.add(kind, model=models.model, cache=cache, **trainer, **links)
    if "evaluation" in links:
        file_name = trained[draft.schemas[kind]["output_name"].index("file_name")]
        inputs = {"run": file_name, "dataset": cache.node.inputs["dataset"], "evaluation": links["evaluation"]}
        inputs |= {name: links[name] for name in ("fast_previews", "high_noise_model") if name in links}
        widgets = draft.widgets(_EVALUATE, widget_values(settings.evaluation))
        base = {"model": models.model, **models.encoders}
        best = draft.graph.group("Evaluate", 860).add(_EVALUATE, **base, **widgets | inputs)
        if draft.is_own_run:
            draft.graph.group("Publish", 460).add("AnimaPublishLoRA", **base, lora_name=best[1])

"""The training node and its settings nodes.

Widgets are filled from the declared settings. The nodes' own code then reads them back, and whatever comes out
differently is noted, so a setting cannot be lost in silence.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from ...anima_core import AnimaError, LoraSettings, OptimizerSettings, Targets, TrainSettings
from ...anima_core.base.settings import settings_of, walk
from ...anima_core.base.values import AUTO
from ...anima_core.evaluation.settings import EvaluationSettings
from ...anima_core.interop.arguments import spelled_literals
from ...anima_core.interop.comfyui.graph import Group, Link
from ...anima_core.sampling.euler import Sampler
from ...anima_core.training.callbacks.trackers import require_trackers
from ...anima_core.training.checks import require_libraries
from ...anima_core.training.objectives.preservation import Preservation
from ...anima_core.training.optim.kinds import KINDS, LISTED
from ...anima_core.training.settings import Every, PreviewSettings, TrackerSettings
from ..host.schemas import node_class
from ..host.scoring import encoder_choice
from ..settings.run import PreviewOptions
from ..train.lllite import INPAINTING
from ..widgets import NONE, every_of, field_values, widget_values
from . import previews
from .draft import Draft
from .models import Models, model_name

Widgets = dict[str, Any]
_NODES = {
    "adapter": "AnimaAdapterSettings",
    "layers": "AnimaLayerSettings",
    "optimizer": "AnimaOptimizerSettings",
    "noise": "AnimaNoiseSettings",
    "preservation": "AnimaPreservationSettings",
    "text_training": "AnimaTextEncoderSettings",
    "slider": "AnimaSliderSettings",
    "memory": "AnimaMemorySettings",
    "previews": previews.KIND,
    "fast_previews": "AnimaFastPreviewSettings",
    "saving": "AnimaSaveSettings",
    "validation": "AnimaValidationSettings",
    "evaluation": "AnimaEvaluationSettings",
    "tracking": "AnimaTrackerSettings",
}
"""By the input that each is connected to."""
_EVALUATE = "AnimaEvaluateCheckpoints"
_ENCODERS = {
    "previews": ("text_encoder", "vae"),
    "evaluation": ("text_encoder", "vae"),
    "preservation": ("text_encoder",),
    "text_training": ("text_encoder",),
    "slider": ("text_encoder",),
}
"""What each takes from the loader."""
_BESIDE_THE_CACHE = ("previews", "fast_previews", "saving", "validation", "evaluation", "tracking")
_INCIDENTAL = {
    one.key for _, cls, _ in walk("train", TrainSettings) for one in settings_of(cls) if not one.affects_result
}


def _values(group: Any) -> Widgets:
    """A node has one interval. Of two, it takes the epochs."""
    if not isinstance(group, Every):
        return widget_values(group)
    unit = "epochs" if group.every_epochs else "steps"
    return widget_values(group) | {"every": group.every_epochs or group.every_steps or 0, "unit": unit}


def _optional_values(settings: TrainSettings) -> dict[str, Widgets]:
    values = {name: _values(getattr(settings, name)) for name in ("noise", "memory", "saving", "validation")}
    values["saving"] |= widget_values(settings.output.about)
    values["memory"] |= {"compile": bool(settings.memory.compile), "auto_compile": settings.memory.compile is None}
    return values


def _optimizer_values(draft: Draft, settings: TrainSettings) -> Widgets:
    """Whatever the widgets do not give goes into `arguments`."""
    wanted, kind = settings.optimizer, _NODES["optimizer"]
    values = widget_values(settings, wanted) | {"arguments": ""}
    values |= {"warmup_steps": 0, "warmup_ratio": wanted.warmup} if wanted.warmup < 1 else {}
    if wanted.kind in LISTED:
        values |= dict(zip(("beta1", "beta2"), wanted.betas, strict=False))
    else:
        values["optimizer_class"] = KINDS[wanted.kind].title
        del values["weight_decay"]
    given: OptimizerSettings = draft.output(kind, draft.widgets(kind, values)).settings
    own = {
        name: value for name, value in wanted.given_arguments.items() if given.given_arguments.get(name, ...) != value
    }
    return values | {"arguments": " ".join(spelled_literals(own))}


def _adapter_values(settings: TrainSettings, lora: LoraSettings) -> Widgets:
    return widget_values(lora, settings.output) | {"start_from": NONE}


def _settings_widgets(draft: Draft, settings: TrainSettings, sampler: Sampler) -> dict[str, Widgets]:
    """List the widgets of the settings nodes that the run needs."""
    values: dict[str, Widgets] = {}
    if lora := settings.lora:
        values |= {"layers": widget_values(lora.targets)} if lora.targets != Targets() else {}
        values["adapter"] = _adapter_values(settings, lora)
    values["optimizer"] = _optimizer_values(draft, settings)
    if (preservation := settings.preservation) != Preservation():
        values["preservation"] = widget_values(preservation) | {"prompts": "\n".join(preservation.prompts)}
    if settings.text_encoder.is_in_use:
        values["text_training"] = widget_values(settings.text_encoder)
    if (slider := settings.slider).is_in_use:
        values["slider"] = widget_values(slider) | {"prompts": "\n".join(slider.prompts)}
    if settings.fast_sampling.lora:
        values["fast_previews"] = widget_values(settings.fast_sampling) | {"lora_name": NONE}
    if (sampling := settings.previews) != PreviewSettings():
        values["previews"] = _values(sampling) | previews.prompt_widgets(draft, sampling.prompts, sampler)
    plain = _optional_values(TrainSettings())
    values |= {name: own for name, own in _optional_values(settings).items() if own != plain[name]}
    if (scoring := settings.evaluation) != EvaluationSettings() and not settings.subjectless_kind:
        texts = {"prompts": "\n".join(scoring.prompts), "encoder": encoder_choice(scoring.encoder)}
        values["evaluation"] = widget_values(scoring) | texts
    if settings.tracking.trackers != "none":
        values["tracking"] = widget_values(settings.tracking)
    return {name: draft.widgets(_NODES[name], own) for name, own in values.items()}


def _trainer_values(settings: TrainSettings) -> Widgets:
    tuning = settings.fine_tune
    weights = "bf16_stochastic" if tuning.stochastic_rounding else "bf16" if tuning.bf16_weights else "fp32"
    values = widget_values(settings.optimizer, settings.output, settings.lora or settings.lllite or tuning, settings)
    values |= widget_values(settings.experts, settings.start_frame)
    if lllite := settings.lllite:
        values["inpainting"] = {pair: name for name, pair in INPAINTING.items()}[lllite.channels, lllite.masked_input]
    if settings.optimizer.auto_rate:  # the widget keeps its default, for when the switch is turned off
        del values["learning_rate"]
    return values | {"weights": weights}


def _read_back(draft: Draft, kind: str, trainer: Widgets, nodes: dict[str, Widgets], wanted: TrainSettings) -> Any:
    """Find the settings that the nodes give. It leaves out what needs a model or a package."""
    outputs: dict[str, Any] = {}
    for name, widgets in nodes.items():
        if name == "previews":
            fields = every_of(widgets["every"], widgets["unit"]) | field_values(PreviewSettings, widgets)
            outputs[name] = PreviewOptions(PreviewSettings(**fields, prompts=wanted.previews.prompts))
        elif name in _ENCODERS:
            outputs[name] = draft.output(_NODES[name], widgets | dict.fromkeys(_ENCODERS[name]))
        elif name == "tracking":
            outputs[name] = TrackerSettings(**field_values(TrackerSettings, widgets))
        else:
            layers = {"layers": outputs.pop("layers")} if "layers" in outputs else {}
            outputs[name] = draft.output(_NODES[name], widgets | layers)
    got = node_class(kind).settings(**trainer, **outputs)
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
    settings: Group
    cache: Group
    training: Group


def trainer_for(settings: TrainSettings) -> str:
    return "AnimaTrainLoRA" if settings.lora else "AnimaTrainLLLite" if settings.lllite else "AnimaFineTune"


def add_training(
    draft: Draft, groups: Groups, settings: TrainSettings, sampler: Sampler, models: Models, cache: Link
) -> None:
    kind, notes = trainer_for(settings), draft.notes
    trainer, nodes = draft.widgets(kind, _trainer_values(settings)), _settings_widgets(draft, settings, sampler)
    plain = keyed(TrainSettings())
    try:
        got = _read_back(draft, kind, trainer, nodes, settings)
        notes.compare("Training", keyed(settings), keyed(got), plain, _INCIDENTAL)
    except AnimaError as error:
        notes.to_do.append(f"Correct the settings: {error}")
        notes.compare("Training", keyed(settings, with_widgets=False), plain, plain, _INCIDENTAL)
    if missing := _refusal(require_libraries, replace(settings, tracking=TrackerSettings())):
        notes.to_do.append(f"Choose another optimizer, or install this one. {missing}")
    if settings.lora and settings.lora.start:
        nodes["adapter"]["start_from"] = model_name(draft, "loras", settings.lora.start)
    if settings.fast_sampling.lora:
        nodes["fast_previews"]["lora_name"] = model_name(draft, "loras", settings.fast_sampling.lora)

    links = {"high_noise_model": models.high_noise} if models.high_noise else {}
    for name, widgets in nodes.items():
        inputs = {socket: models.encoders[socket] for socket in _ENCODERS.get(name, ())}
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
    if "evaluation" in links and not models.high_noise:
        file_name = trained[draft.schemas[kind]["output_name"].index("file_name")]
        inputs = {"run": file_name, "dataset": cache.node.inputs["dataset"], "evaluation": links["evaluation"]}
        inputs |= {"fast_previews": links["fast_previews"]} if "fast_previews" in links else {}
        widgets = draft.widgets(_EVALUATE, widget_values(settings.evaluation))
        draft.graph.group("Evaluate", 860).add(_EVALUATE, model=models.model, **models.encoders, **widgets | inputs)

"""The nodes that train a LoRA or fine-tune a model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from ...anima_core import Family, ModelFiles
from ...anima_core.base.errors import amount_of, require
from ...anima_core.base.files import require_file_name
from ...anima_core.demo import miniature
from ...anima_core.jobs.export.exporting import export_run
from ...anima_core.jobs.lora import open_any_adapter
from ...anima_core.jobs.training import Trained, train
from ...anima_core.methods.finetune.settings import FineTuneSettings
from ...anima_core.methods.lora.strengths import Strengths
from ...anima_core.runtime.precision import DTYPES
from ...anima_core.runtime.quantizing import OFF
from ...anima_core.training.callbacks.evaluation import require_patience_counts
from ...anima_core.training.checks import require_device, require_libraries
from ...anima_core.training.objectives.experts import ExpertSettings
from ...anima_core.training.objectives.start_frame import StartFrame
from ...anima_core.training.settings import OutputSettings, TrainSettings
from ...anima_core.weights.lazy import Weights
from ...anima_core.weights.tensor_file import SUFFIX, open_weights
from .. import sockets
from ..data.caching import CacheHandle
from ..host import paths
from ..host.device import host_device, training_device
from ..host.loras import text_encoder_with_adapter
from ..host.origins import note_request, origin_of
from ..host.panel import PanelObserver, shown_in_panel
from ..host.progress import NodeObserver, nothing_further, refused_output
from ..host.queueing import Queued, refusal, validate_or_raise
from ..host.results import EXPORTS, TRAINED, name_for_loaders
from ..host.weights import copied_bytes, load_checkpoint, opened_model, source_files, with_lora
from ..routes.returns import remember_origin
from ..settings.adapter import AdapterOptions
from ..settings.evaluation import EvaluationOptions
from ..settings.run import ExportOptions, PreviewOptions
from ..settings.text_training import TextTrainingOptions
from ..widgets import added, bool_input, combo_input, declared_inputs, field_values, int_input, rate_input
from .sweeping import check_sweep, run_sweep
from .training_inputs import batch_inputs, first_inputs, last_inputs, train_settings

_LARGE_COPY = 8e9
_AUTO_RATE = (
    "Measure a learning rate for this model, adapter, batch size and number of steps, and ignore learning_rate. The "
    "panel says which it chose."
)
_HIGH_NOISE = "Wan 2.2's high-noise expert, to train one LoRA for both. model is then the low-noise one."
_TRAINED_TEXT_ENCODER = (
    "The text encoder of Anima Text Encoder Settings, with the LoRA's Qwen3 part. Encode the prompts for model with it."
)
_GROUP_RATES = {
    "self_attn": "self-attention",
    "cross_attn": "cross-attention",
    "mlp": "the MLPs",
    "modulation": "the modulation layers",
    "llm_adapter": "the LLM adapter, which Anima's author advises to leave frozen",
}
_WEIGHTS = {"bf16": (True, False), "bf16_stochastic": (True, True), "fp32": (False, False)}


def _files(model: Any, cache: CacheHandle, high_noise: Any = None) -> ModelFiles:
    file, adapter = [*source_files(model), None, None][:2]
    remark = "The graph had applied LoRAs or merges to this model. Save it as a checkpoint to repeat the run."
    other, is_patched = (
        high_noise and next(iter(source_files(high_noise)), None),
        model.patches or (high_noise and high_noise.patches),
    )
    return replace(
        cache.encoders, model=file, llm_adapter=adapter, high_noise_model=other, remark=remark if is_patched else ""
    )


def _export(
    model: Any,
    cache: CacheHandle,
    settings: TrainSettings,
    how: ExportOptions,
    observer: PanelObserver,
    origin: dict[str, Any],
) -> str:
    arguments = *opened_model(model), cache.data, settings, host_device(), _files(model, cache), observer
    exported = export_run(paths.output_folder(EXPORTS), *arguments, with_data=how.with_dataset, toys=miniature.WEIGHTS)
    remember_origin(exported.record, origin)
    observer.exports.append(exported.archive)
    TRAINED.record([exported.archive, *exported.folder.glob("*.toml")], settings.output.name)
    return f"The run is exported to output/{EXPORTS}/{exported.archive.name}.\n{exported.advice}"


def _cached_for(
    model: Any, cache: CacheHandle, settings: TrainSettings, inputs: Mapping[str, Any], observer: NodeObserver
) -> CacheHandle:
    """Check the cache against the model, and complete it. No weights outlive the call."""
    (family, weights), options = opened_model(model), inputs.get("slider") or inputs.get("preservation")
    return cache.for_run(family, family.skeleton(weights), settings, options and options.text_encoder, observer)


def _note_copies(
    family: Family[Any], model: Any, base: Weights, settings: TrainSettings, observer: NodeObserver
) -> None:
    size = copied_bytes(model, base, settings.memory.quantize != OFF)
    if settings.lora and family.keeps_stored_weights and size > _LARGE_COPY:
        observer.note(
            f"`quantize`, and adapters on the model other than plain LoRAs, copy its weights: "
            f"{amount_of(size)} in RAM beside ComfyUI's. To share them, load an fp8 file or a merged one."
        )


def _trained_text_encoder(options: TextTrainingOptions | None, trained: Trained) -> Any:
    if options is None:
        return refused_output("This run has no text_training, so it trains no text encoder. Use the loader's own.")
    return text_encoder_with_adapter(options.text_encoder, open_any_adapter(trained.path)[0], Strengths())


class TrainingNode(io.ComfyNode):
    KIND: str
    """The folder in `output` that it saves to."""
    WHAT: str

    @classmethod
    def settings(cls, *args: Any, **inputs: Any) -> TrainSettings:
        """From all inputs but the model, the cache and the export."""
        raise NotImplementedError

    @classmethod
    def outputs(cls, model: Any, trained: Trained, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        raise NotImplementedError

    @classmethod
    def fingerprint_inputs(cls, name: str | None = None, **_: Any) -> int:
        return TRAINED.fingerprint(name and name.removesuffix(SUFFIX))

    @classmethod
    def _check(cls, node: Queued) -> None:
        export = node.value("export")
        inputs = node.values(but=("model", "cache", "previews", "export", "sweep", "high_noise_model"))
        if sweep := node.value("sweep"):
            return check_sweep(cls, sweep, inputs, bool(export))
        settings = cls.settings(**inputs)
        require_patience_counts(settings)
        if not export or export.train_here_too:
            require_libraries(settings)
            require_device(settings, host_device(), 1)

    @classmethod
    def validate_inputs(cls, name: str | None = None) -> bool | str:
        fault = refusal(lambda node: require_file_name("The name", node.value("name").removesuffix(SUFFIX)))
        refusal(lambda node: note_request(node, paths.output_folder(cls.KIND), node.value("name").removesuffix(SUFFIX)))
        return validate_or_raise(cls._check) if fault is True else fault

    @classmethod
    def train_here(
        cls, model: Any, cache: CacheHandle, settings: TrainSettings, inputs: Mapping[str, Any], observer: PanelObserver
    ) -> Trained:
        live, previews = observer.live, inputs.get("previews") or PreviewOptions()
        for note in previews.notes:
            observer.note(note)
        cache, origin = (
            _cached_for(model, cache, settings, inputs, observer),
            origin_of(cls.hidden.prompt, cls.hidden.extra_pnginfo),
        )
        family, text, high_noise = opened_model(model)[0], inputs.get("text_training"), inputs.get("high_noise_model")
        kit = previews.kit_for(family, cache.data.dataset, cache.control, observer.note)
        scoring = (inputs.get("evaluation") or EvaluationOptions()).kit_for(model, cache, settings, observer)
        with training_device(observer.note) as device:
            base, files = opened_model(model)[1], _files(model, cache, high_noise)
            _note_copies(family, model, base, settings, observer)
            hooks: dict[str, Any] = {"kit": kit, "origin": origin, "evaluation": scoring}
            if settings.text_encoder.is_in_use:
                encoder = cache.own_encoder(text and text.text_encoder, "Anima Text Encoder Settings")
                hooks["text_encoder"] = encoder.trainable()
            hooks["high_noise"] = high_noise and opened_model(high_noise)[1]
            try:
                trained = train(family, base, cache.data, settings, device, observer, files, **hooks)
            except BaseException:
                TRAINED.expire(settings.output.name)  # the host may have cached an export without this progress
                raise
        if trained.reused:
            live.recall(trained.path)
        name_for_loaders(cls.KIND, trained.path, observer.note)
        TRAINED.record([trained.path], settings.output.name)
        return trained

    @classmethod
    def execute(
        cls, model: Any, cache: CacheHandle, export: ExportOptions | None = None, sweep: Any = None, **inputs: Any
    ) -> io.NodeOutput:
        if sweep:
            return run_sweep(cls, sweep, model, cache, inputs, bool(export))
        settings = cls.settings(**inputs)
        output, is_pair = settings.output, inputs.get("high_noise_model") is not None
        require(not (export and is_pair), "A run of both experts cannot be exported. Export one run for each.")
        with shown_in_panel(output, cls.hidden.extra_pnginfo) as observer:
            origin = origin_of(cls.hidden.prompt, cls.hidden.extra_pnginfo)
            lines = []
            if export:
                complete = _cached_for(model, cache, settings, inputs, observer)
                lines.append(_export(model, complete, settings, export, observer, origin))
            if export and not export.train_here_too:
                return io.NodeOutput(*nothing_further(len(cls.RETURN_TYPES)), ui=observer.ending(*lines))
            trained = cls.train_here(model, cache, settings, inputs, observer)
            result = f"The {cls.WHAT} is output/{output.folder.name}/{trained.path.name}"
            return io.NodeOutput(*cls.outputs(model, trained, inputs), ui=observer.ending(result, *lines))
        TRAINED.expire(output.name)
        return io.NodeOutput(*nothing_further(len(cls.RETURN_TYPES)), ui=observer.ending())


class AnimaTrainLoRA(TrainingNode):
    KIND, WHAT = "loras", "LoRA"

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaTrainLoRA",
            display_name="Train Anima LoRA",
            category="Anima/training",
            search_aliases=[
                "lora trainer",
                "kohya",
                "sd-scripts",
                "dreambooth",
                "lokr",
                "loha",
                "dora",
                "wan video",
                "musubi",
            ],
            description="Trains an Anima or Wan LoRA into output/loras. After Cancel or a crash, Run resumes it.",
            inputs=[
                *first_inputs("my_lora", cls.KIND),
                rate_input("learning_rate", 2e-5, 1e-8, "Anima's author advises 0.00002 at rank 32."),
                int_input("rank", 32, 1, 1024, "More can learn more, in a larger file."),
                *batch_inputs(),
                sockets.AdapterOptions.Input("adapter", optional=True, tooltip="Its kind, layers, alpha and file."),
                *last_inputs(
                    sockets.PreservationOptions.Input("preservation", tooltip="Keeps other prompts as they were."),
                    bool_input("auto_learning_rate", False, _AUTO_RATE),
                ),
                *added(
                    sockets.TextTraining.Input("text_training", tooltip="Trains Qwen3 too, or alone."),
                    sockets.SliderOptions.Input("slider", tooltip="Makes the LoRA a concept slider."),
                    io.Model.Input("high_noise_model", tooltip=_HIGH_NOISE),
                    *declared_inputs(ExpertSettings),
                    *declared_inputs(StartFrame),
                ),
            ],
            outputs=[
                io.Model.Output(display_name="model", tooltip="The model with the new LoRA. The input is unchanged."),
                io.LoraModel.Output(display_name="lora", tooltip="For the stock nodes that apply or save a LoRA."),
                io.LossMap.Output(display_name="loss", tooltip="For the stock Plot Loss Graph."),
                io.String.Output(display_name="file_name", tooltip="The name that LoRA loaders list."),
                sockets.EitherTextEncoder.Output(display_name="text_encoder", tooltip=_TRAINED_TEXT_ENCODER),
            ],
            is_output_node=True,
        )

    @classmethod
    def settings(cls, name: str, rank: int, adapter: AdapterOptions | None = None, **inputs: Any) -> TrainSettings:
        adapter, folder = adapter or AdapterOptions(), paths.output_folder(cls.KIND)
        output = OutputSettings(folder, name.removesuffix(SUFFIX), adapter.key_style, adapter.save_precision)
        return train_settings(output, {"lora": adapter.at_rank(rank)}, **inputs)

    @classmethod
    def outputs(cls, model: Any, trained: Trained, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        lora = open_weights(trained.path)
        tensors = lora.tensors()
        name = name_for_loaders(cls.KIND, trained.path, lambda note: None)
        text_encoder = _trained_text_encoder(inputs.get("text_training"), trained)
        return with_lora(model, lora, tensors), tensors, {"loss": trained.losses}, name, text_encoder


class AnimaFineTune(TrainingNode):
    KIND, WHAT = "diffusion_models", "model"

    @classmethod
    def define_schema(cls) -> io.Schema:
        rates = (
            rate_input(
                f"{name}_lr", -1 if name != "llm_adapter" else 0, -1, f"For {what}. -1 is learning_rate, and 0 freezes."
            )
            for name, what in _GROUP_RATES.items()
        )
        return io.Schema(
            node_id="AnimaFineTune",
            display_name="Fine-tune Anima",
            category="Anima/training",
            search_aliases=["finetune", "full training", "train checkpoint"],
            description="Trains the model's own weights, and saves a checkpoint in output/diffusion_models. After "
            "Cancel or a crash, Run resumes it. On a GPU of 24 GB or less, choose Adafactor as the optimizer.",
            inputs=[
                *first_inputs("my_model", cls.KIND),
                rate_input(
                    "learning_rate", 5e-6, 0, "For all layers that have no rate of their own below. 0 freezes them."
                ),
                *batch_inputs(),
                *rates,
                combo_input(
                    "weights",
                    _WEIGHTS,
                    "bf16 keeps the bits that it lacks aside, so it loses no update. bf16_stochastic saves that "
                    "memory, and rounds at random. fp32 takes the most.",
                ),
                combo_input("save_precision", DTYPES, "The published models are bf16.", "bf16"),
                *last_inputs(),
                *declared_inputs(FineTuneSettings),
            ],
            outputs=[
                io.Model.Output(display_name="model", tooltip="The new checkpoint. The input is unchanged."),
                io.LossMap.Output(display_name="loss", tooltip="For the stock Plot Loss Graph."),
                io.String.Output(display_name="file_name", tooltip="The name that the loaders list."),
            ],
            is_output_node=True,
        )

    @classmethod
    def settings(cls, name: str, weights: str, save_precision: str, **inputs: Any) -> TrainSettings:
        rates = {group: value for group in _GROUP_RATES if (value := inputs.pop(f"{group}_lr")) >= 0}
        narrow, stochastic = _WEIGHTS[weights]
        tuning = FineTuneSettings(
            **rates, **field_values(FineTuneSettings, inputs), bf16_weights=narrow, stochastic_rounding=stochastic
        )
        folder = paths.output_folder(cls.KIND)
        output = OutputSettings(folder, name.removesuffix(SUFFIX), precision=save_precision)
        return train_settings(output, {"lora": None, "fine_tune": tuning}, **inputs)

    @classmethod
    def outputs(cls, model: Any, trained: Trained, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        return (
            load_checkpoint(opened_model(model)[0], trained.path, NodeObserver()),
            {"loss": trained.losses},
            name_for_loaders(cls.KIND, trained.path, lambda note: None),
        )

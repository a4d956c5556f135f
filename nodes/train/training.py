"""The nodes that train a LoRA or fine-tune a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from comfy_api.latest import io

from ...anima_core.jobs.fitting import Trained
from ...anima_core.methods.finetune.settings import FineTuneSettings
from ...anima_core.methods.lora.files import open_any_adapter
from ...anima_core.methods.lora.settings import LoraSettings
from ...anima_core.methods.lora.strengths import Strengths
from ...anima_core.runs.lora_file import LoraFile
from ...anima_core.runtime.precision import DTYPES
from ...anima_core.training.objectives.experts import ExpertSettings
from ...anima_core.training.objectives.start_frame import StartFrame
from ...anima_core.training.settings import TrainSettings
from ...anima_core.weights.tensor_file import open_weights
from .. import sockets
from ..host.loras import text_encoder_with_adapter
from ..host.progress import NodeObserver, refused_output
from ..host.results import name_for_loaders
from ..host.weights import load_checkpoint, opened_model, with_lora
from ..settings.adapter import AdapterOptions
from ..settings.registry import group_inputs
from ..widgets import added, bool_input, combo_input, declared_inputs, field_values, int_input, rate_input
from .base import TrainingNode
from .training_inputs import added_group_inputs, batch_inputs, first_inputs, last_inputs, train_settings

_AUTO_RATE = (
    "Measure a learning rate for this model, adapter, batch size and number of steps, and ignore learning_rate. The "
    "panel says which it chose."
)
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


def _trained_text_encoder(options: Any, trained: Trained) -> Any:
    if options is None:
        return refused_output("This run has no text_training, so it trains no text encoder. Use the loader's own.")
    return text_encoder_with_adapter(options.text_encoder, open_any_adapter(trained.path)[0], Strengths())


class AnimaTrainLoRA(TrainingNode):
    METHOD = LoraSettings

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaTrainLoRA",
            display_name="Train Anima LoRA",
            category="Anima/training",
            search_aliases="lora trainer, kohya, sd-scripts, dreambooth, lokr, loha, dora, wan video, musubi".split(
                ", "
            ),
            description="Trains an Anima or Wan LoRA into output/loras. After Cancel or a crash, Run resumes it.",
            inputs=[
                *first_inputs("my_lora", cls.METHOD.folder),
                rate_input("learning_rate", 2e-5, 1e-8, "Anima's author advises 0.00002 at rank 32."),
                int_input("rank", 32, 1, 1024, "More can learn more, in a larger file."),
                *batch_inputs(),
                sockets.settings("Adapter").Input(
                    "adapter", optional=True, tooltip="Its kind, layers, alpha and file."
                ),
                *last_inputs(
                    *group_inputs("preservation"),
                    bool_input("auto_learning_rate", False, _AUTO_RATE),
                ),
                *added(
                    *group_inputs("text_training slider"),
                    sockets.high_noise_input("Wan 2.2's high-noise expert, to train one LoRA for both."),
                    *declared_inputs(ExpertSettings),
                    *declared_inputs(StartFrame),
                    *added_group_inputs(),
                ),
            ],
            outputs=[
                io.Model.Output(display_name="model", tooltip="The model with the new LoRA. The input is unchanged."),
                io.LoraModel.Output(display_name="lora", tooltip="For the stock nodes that apply or save a LoRA."),
                io.LossMap.Output(display_name="loss", tooltip="For the stock Plot Loss Graph."),
                sockets.file_name_output(),
                sockets.EitherTextEncoder.Output(display_name="text_encoder", tooltip=_TRAINED_TEXT_ENCODER),
            ],
            is_output_node=True,
        )

    @classmethod
    def settings(cls, name: str, rank: int, adapter: AdapterOptions | None = None, **inputs: Any) -> TrainSettings:
        adapter = adapter or AdapterOptions()
        output = cls.output_settings(name, key_style=adapter.key_style, precision=adapter.save_precision)
        return train_settings(output, {"lora": adapter.at_rank(rank)}, inputs)

    @classmethod
    def outputs(cls, model: Any, trained: Trained, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        lora = open_weights(trained.path)
        tensors = lora.tensors()
        name = name_for_loaders(LoraFile(trained.path))
        text_encoder = _trained_text_encoder(inputs.get("text_training"), trained)
        return with_lora(model, lora, tensors), tensors, {"loss": trained.losses}, name, text_encoder


class AnimaFineTune(TrainingNode):
    METHOD = FineTuneSettings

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
                *first_inputs("my_model", cls.METHOD.folder),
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
                *added_group_inputs(),
            ],
            outputs=[
                io.Model.Output(display_name="model", tooltip="The new checkpoint. The input is unchanged."),
                io.LossMap.Output(display_name="loss", tooltip="For the stock Plot Loss Graph."),
                sockets.file_name_output(),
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
        output = cls.output_settings(name, precision=save_precision)
        return train_settings(output, {"lora": None, "fine_tune": tuning}, inputs)

    @classmethod
    def outputs(cls, model: Any, trained: Trained, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        return (
            load_checkpoint(opened_model(model)[0], trained.path, NodeObserver()),
            {"loss": trained.losses},
            name_for_loaders(LoraFile(trained.path)),
        )

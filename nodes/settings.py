"""Optional nodes for the training settings that few people change. The defaults are the model author's recipe."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from comfy_api.latest import io

from ..anima_core.flow import TIMESTEP_SAMPLINGS, WEIGHTING_SCHEMES, NoiseSettings
from ..anima_core.formats.lora_keys import KEY_STYLES
from ..anima_core.runtime.precision import DTYPES, PRECISIONS
from ..anima_core.training.optimizer import OptimizerSettings
from ..anima_core.training.settings import MemorySettings
from . import sockets

DEFAULT_MEMORY = MemorySettings(gradient_checkpointing=True)
_RECIPE = OptimizerSettings(betas=(0.9, 0.99))


@dataclass(frozen=True)
class AdapterOptions:
    alpha: float = 0.0
    """0 stands for the rank."""
    key_style: str = "comfyui"
    save_precision: str = "bf16"


@dataclass(frozen=True)
class OptimizerOptions:
    settings: OptimizerSettings = field(default=_RECIPE)
    accumulation: int = 1


def _schema(name: str, description: str, socket: Any, inputs: list[Any]) -> io.Schema:
    return io.Schema(
        node_id=f"Anima{name}Settings",
        display_name=f"Anima {name} Settings",
        category="Anima/training/settings",
        description=description,
        inputs=inputs,
        outputs=[socket.Output(display_name=name.lower(), tooltip="For the training node's input of the same name.")],
    )


def _number(name: str, default: float, least: float, most: float, tooltip: str, step: float = 0.01) -> Any:
    return io.Float.Input(name, default=default, min=least, max=most, step=step, tooltip=tooltip)


class AnimaAdapterSettings(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            _number("alpha", AdapterOptions.alpha, 0, 1024, "The update is scaled by alpha / rank. 0 means the rank."),
            io.Combo.Input(
                "key_style", list(KEY_STYLES), tooltip="ComfyUI loads both. Some other programs need kohya."
            ),
            io.Combo.Input(
                "save_precision", list(DTYPES), default=AdapterOptions.save_precision, tooltip="fp32 doubles the file."
            ),
        ]
        return _schema("Adapter", "The LoRA's scale, and the form of its file.", sockets.AdapterOptions, inputs)

    @classmethod
    def execute(cls, **options: Any) -> io.NodeOutput:
        return io.NodeOutput(AdapterOptions(**options))


class AnimaOptimizerSettings(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            io.Combo.Input("schedule", ["constant", "linear", "cosine"], tooltip="linear and cosine fall towards 0."),
            io.Int.Input("warmup_steps", default=0, min=0, max=100_000, tooltip="The rate rises over these steps."),
            io.Int.Input(
                "accumulation",
                default=1,
                min=1,
                max=1024,
                tooltip="Batches per step: a larger batch in no more memory.",
            ),
            _number("max_grad_norm", _RECIPE.max_grad_norm, 0, 1000, "Larger gradients are scaled down. 0 is off."),
            _number("weight_decay", _RECIPE.weight_decay, 0, 10, "Pulls the trained weights towards 0.", 0.001),
            _number("beta1", _RECIPE.betas[0], 0, 0.9999, "How long AdamW remembers a gradient's direction.", 0.0001),
            _number("beta2", _RECIPE.betas[1], 0, 0.9999, "How long AdamW remembers a gradient's size.", 0.0001),
        ]
        return _schema("Optimizer", "AdamW and its learning-rate schedule.", sockets.OptimizerOptions, inputs)

    @classmethod
    def execute(cls, warmup_steps: int, accumulation: int, beta1: float, beta2: float, **rest: Any) -> io.NodeOutput:
        settings = OptimizerSettings(betas=(beta1, beta2), warmup=warmup_steps, **rest)
        return io.NodeOutput(OptimizerOptions(settings, accumulation))


class AnimaNoiseSettings(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            io.Combo.Input(
                "timestep_sampling",
                list(TIMESTEP_SAMPLINGS),
                tooltip="sigmoid favours middling noise. shift leans that towards high noise, and flux_shift does so "
                "by picture size. uniform favours none. sigma follows the weighting scheme's density.",
            ),
            _number("sigmoid_scale", 1.0, 0.01, 10, "Above 1 spreads sigmoid, shift and flux_shift towards the ends."),
            _number("discrete_flow_shift", 1.0, 0.01, 100, "For shift and sigma. Above 1 favours high noise."),
            io.Combo.Input(
                "weighting_scheme",
                [scheme for scheme in WEIGHTING_SCHEMES if scheme != "none"],
                tooltip="sigma_sqrt and cosmap weigh the loss. logit_normal and mode shape the sampling called sigma.",
            ),
            _number("logit_mean", 0.0, -10, 10, "For logit_normal. Above 0 favours low noise."),
            _number("logit_std", 1.0, 0.01, 10, "For logit_normal: its spread."),
            _number("mode_scale", NoiseSettings.mode_scale, -1, 1.75, "For mode: how strongly it favours the middle."),
        ]
        return _schema(
            "Noise", "Which noise levels are trained, and how much each counts.", sockets.NoiseOptions, inputs
        )

    @classmethod
    def execute(cls, **settings: Any) -> io.NodeOutput:
        return io.NodeOutput(NoiseSettings(**settings))


class AnimaMemorySettings(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            io.Combo.Input(
                "precision",
                list(PRECISIONS),
                tooltip="For training. auto is bf16 on cards that have it, fp16 on older ones and fp32 on a CPU.",
            ),
            io.Combo.Input(
                "gradient_checkpointing", ["on", "off"], tooltip="off is faster, and needs several times the memory."
            ),
        ]
        return _schema("Memory", "Trades speed for memory.", sockets.MemoryOptions, inputs)

    @classmethod
    def execute(cls, precision: str, gradient_checkpointing: str) -> io.NodeOutput:
        return io.NodeOutput(MemorySettings(precision, gradient_checkpointing == "on"))

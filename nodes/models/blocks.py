"""The nodes that show what each part of a LoRA does."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io
from PIL import Image

from ...anima_core import EvaluationSettings, Pipeline, Prompt
from ...anima_core.data.sources.dataset import Dataset
from ...anima_core.jobs.profiling import (
    BLOCK_GROUPS,
    LAYER_GROUPS,
    block_groups,
    draw_with,
    profile,
    side_by_side,
    usual_prompts,
)
from ...anima_core.methods.lora.strengths import Strengths
from ...anima_core.pipeline.shaping import shaped
from .. import prompting, sockets
from ..host.loras import model_with_adapter
from ..host.models import HostModels, Sockets
from ..host.progress import NodeObserver
from ..host.queueing import validate_or_raise
from ..host.results import lora_file
from ..host.sheets import shown_image
from ..settings.groups import AnimaEvaluationSettings
from ..widgets import float_input
from .loras import CATEGORY, lora_fingerprint, lora_input, opened

_QUARTERS = [f"blocks_{number}" for number in range(1, BLOCK_GROUPS + 1)]
_originals: dict[object, list[Image.Image]] = {}
"""The latest, so that a slider draws only its own images."""


def _slider(name: str, tooltip: str) -> Any:
    slider = float_input(name, 1, 0, 2, tooltip, 0.05)
    slider.display_mode = io.NumberDisplay.slider
    return slider


class _ReadsLora(io.ComfyNode):
    @classmethod
    def fingerprint_inputs(cls, lora_name: str | None = None, **_: Any) -> str:
        return lora_fingerprint(lora_name)


class AnimaTuneLoRA(_ReadsLora):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaTuneLoRA",
            display_name="Tune Anima LoRA",
            category=CATEGORY,
            search_aliases=["block weights", "repair lora", "block sliders"],
            description="Draws a few images with a strength for each part of a LoRA, beside the original's.",
            inputs=[
                *sockets.base_model_inputs("The base model, without the LoRA."),
                lora_input(),
                _slider("strength", "For the whole LoRA."),
                *(_slider(name, f"For quarter {name[-1]} of the model's blocks.") for name in _QUARTERS),
                *(_slider(name, f"For the {name} layers of every block.") for name in LAYER_GROUPS),
                *prompting.text_inputs(),
                *prompting.picture_inputs(512, "For prompts without --w and --h."),
            ],
            outputs=[
                io.Model.Output(display_name="model", tooltip="The model with the LoRA at these strengths."),
                io.String.Output(display_name="block_strengths", tooltip="For Blend Anima LoRA, which saves it so."),
                io.Image.Output(display_name="grid", tooltip="The original's images, and these."),
            ],
            is_output_node=True,
        )

    @classmethod
    def validate_inputs(cls, prompts: str | None = None) -> bool | str:
        return validate_or_raise(prompting.check) if prompts and prompts.strip() else True

    @classmethod
    def execute(cls, lora_name: str, strength: float, **inputs: Any) -> io.NodeOutput:
        observer = NodeObserver()
        models = HostModels(Sockets.among(inputs), observer)
        lora = lora_file(lora_name)
        sliders = {group: inputs.pop(name) for group, name in zip(block_groups(models), _QUARTERS, strict=False)}
        sliders |= {name: inputs.pop(name) for name in LAYER_GROUPS}
        strengths = Strengths(strength, ", ".join(f"{key}={value:g}" for key, value in sliders.items() if value != 1))
        inputs["prompts"] = inputs["prompts"].strip() or usual_prompts(models)
        inputs["trigger_word"] = next(iter(lora.usage.triggers), "")
        prompts: list[Prompt] = shaped(
            prompting.prompts_of(models.family, inputs, observer.note), models.family, None, observer.note, 1
        )
        pipeline = Pipeline(models)
        key = lora_fingerprint(lora_name), repr(prompts), inputs["model"].patches_uuid, models.files
        if key not in _originals:
            _originals.clear()
            _originals[key] = draw_with(lora.path, Strengths(), pipeline, prompts, observer)
        tuned = (
            _originals[key]
            if strengths == Strengths()
            else draw_with(lora.path, strengths, pipeline, prompts, observer)
        )
        grid, shown = shown_image(side_by_side(lora.path.stem, strengths, prompts, _originals[key], tuned))
        model = model_with_adapter(inputs["model"], opened(lora_name)[0], strengths, observer.note)
        return io.NodeOutput(model, strengths.rules, grid, ui=observer.report().as_dict() | {"images": [shown]})


class AnimaProfileLoRA(_ReadsLora):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaProfileLoRA",
            display_name="Profile Anima LoRA",
            category=CATEGORY,
            search_aliases=["block analysis", "score any lora", "repair lora"],
            description="Scores any LoRA, and says what switching each part off does to likeness, drift and obedience.",
            inputs=[
                *sockets.base_model_inputs("The base model, without the LoRA."),
                lora_input(),
                sockets.Dataset.Input("dataset", tooltip="A few images of its subject, with its trigger word."),
                AnimaEvaluationSettings.socket_input("The prompts, the number of images and the image encoder."),
            ],
            outputs=[io.String.Output(display_name="report", tooltip="A row of scores for each part.")],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, lora_name: str, dataset: Dataset, evaluation: Any = None, **inputs: Any) -> io.NodeOutput:
        observer = NodeObserver()
        settings = evaluation.fields["evaluation"] if evaluation else EvaluationSettings()
        pipeline = Pipeline(HostModels(Sockets.among(inputs), observer))
        text = profile(lora_file(lora_name).path, pipeline, dataset, settings, observer).as_text()
        return io.NodeOutput(text, ui=observer.report(text))

"""The nodes that train a ControlNet-LLLite, and move one to a model of another depth."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from comfy_api.latest import io

from ...anima_core import TrainSettings
from ...anima_core.families import DEFAULT_FAMILY
from ...anima_core.jobs.fitting import Trained
from ...anima_core.jobs.lora import remap_lllite
from ...anima_core.methods.lllite.settings import LLLiteSettings
from ...anima_core.runs.lora_file import LoraFile
from ...anima_core.weights.tensor_file import open_weights
from .. import sockets
from ..host import fingerprints, paths
from ..host.progress import NodeObserver
from ..host.results import ResultName, name_for_loaders
from ..models.loras import CATEGORY, made_for_input
from ..widgets import combo_input, declared_inputs, field_values, int_input, rate_input, text_input
from .base import TrainingNode
from .training_inputs import added_group_inputs, batch_inputs, first_inputs, last_inputs, sweep_input, train_settings

INPAINTING = {"off": (3, False), "masked_input": (4, True), "whole_input": (4, False)}
_remapped = fingerprints.Ledger()


class AnimaTrainLLLite(TrainingNode):
    METHOD = LLLiteSettings

    @classmethod
    def define_schema(cls) -> io.Schema:
        inpainting = (
            "The control also gets a mask of what to repaint. masked_input blanks the control image there, and "
            "whole_input leaves it."
        )
        required = [
            *first_inputs("my_control", cls.METHOD.folder),
            rate_input("learning_rate", 5e-5, 1e-8, "sd-scripts' guide uses 0.00005."),
            *batch_inputs(),
            "control",
            combo_input("inpainting", INPAINTING, inpainting),
        ]
        shared = [one for one in last_inputs() if one.id not in ("evaluation", "sweep")]
        return io.Schema(
            node_id="AnimaTrainLLLite",
            display_name="Train Anima LLLite",
            category="Anima/training",
            search_aliases=["controlnet", "control net lllite", "canny", "inpainting model", "train control"],
            description="Trains a ControlNet-LLLite into output/model_patches. After a stop, Run resumes it.",
            inputs=[
                *declared_inputs(LLLiteSettings, required=required, optional=shared),
                sweep_input(),
                *added_group_inputs(),
            ],
            outputs=[
                io.LossMap.Output(display_name="loss", tooltip="For the stock Plot Loss Graph."),
                sockets.file_name_output(),
            ],
            is_output_node=True,
        )

    @classmethod
    def settings(cls, name: str, inpainting: str, **inputs: Any) -> TrainSettings:
        channels, masked_input = INPAINTING[inpainting]
        lllite = LLLiteSettings(**field_values(LLLiteSettings, inputs), channels=channels, masked_input=masked_input)
        output = cls.output_settings(name, precision="bf16")
        return train_settings(output, {"lora": None, "lllite": lllite}, inputs)

    @classmethod
    def outputs(cls, model: Any, trained: Trained, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        return {"loss": trained.losses}, name_for_loaders(LoraFile(trained.path))


class AnimaRemapLLLite(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaRemapLLLite",
            display_name="Remap Anima LLLite",
            category=CATEGORY,
            search_aliases=["40 blocks", "52 blocks", "controlnet lllite", "deeper model"],
            description="Moves a ControlNet-LLLite between the models of 28, 40 and 52 blocks.",
            inputs=[
                combo_input("patch_name", paths.model_names(paths.MODEL_PATCHES), "A file in models/model_patches."),
                int_input("to_blocks", 40, 1, 999, "The other model's number of blocks."),
                made_for_input(),
                text_input(
                    "name", "The file name in output/model_patches. Empty picks one. A taken name gets a number."
                ),
            ],
            outputs=[sockets.file_name_output()],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> int:
        return _remapped.fingerprint()

    @classmethod
    def execute(cls, patch_name: str, to_blocks: int, made_for: int, name: str) -> io.NodeOutput:
        source = paths.model_path(paths.MODEL_PATCHES, patch_name)
        result = ResultName(paths.MODEL_PATCHES, name, f"{source.stem}_{to_blocks}_blocks")
        report = remap_lllite(open_weights(source), DEFAULT_FAMILY, result.path, to_blocks, made_for, result.choose)
        _remapped.record([result.path])
        return io.NodeOutput(result.path.name, ui=NodeObserver().report(report))

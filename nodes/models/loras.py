"""Inspecting and applying adapter files."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ...anima_core import Family
from ...anima_core.methods.lora.files import open_any_adapter
from ...anima_core.methods.lora.keys import AdapterFile
from ...anima_core.methods.lora.peft_config import config_places
from ...anima_core.methods.lora.report import adapter_report
from ...anima_core.methods.lora.strengths import Strengths
from .. import sockets
from ..host import fingerprints, paths
from ..host.loras import model_with_adapter, text_encoder_with_adapter
from ..host.progress import NodeObserver
from ..host.queueing import Queued, refusal
from ..host.results import lora_file
from ..widgets import combo_input, float_input, int_input, text_input

CATEGORY = "Anima/LoRA"


def lora_input() -> Any:
    return combo_input("lora_name", paths.model_names("loras"), "A LoRA, LoKr, LoHa or DoRA, with keys of any style.")


def made_for_input() -> Any:
    return int_input("made_for", 0, 0, 999, "The number of blocks in the model that it was trained on. 0 detects it.")


def strength_inputs() -> list[Any]:
    rules = "Multipliers for blocks and groups of layers, such as 0-13=0.5, 20=0, mlp=0.8, text_encoder=0"
    return [
        float_input("strength", 1, -100, 100, "For the whole LoRA."),
        text_input("block_strengths", rules),
        made_for_input(),
    ]


def check_strengths(node: Queued) -> None:
    Strengths(rules=node.value("block_strengths") or "")


def opened(lora_name: str) -> tuple[AdapterFile, Family[Any]]:
    return open_any_adapter(lora_file(lora_name).path)


def lora_fingerprint(lora_name: str | None) -> str:
    path = paths.model_path("loras", lora_name) if lora_name else None
    return fingerprints.of_files([path, *config_places(path)] if path else [])


class AnimaInspectLoRA(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaInspectLoRA",
            display_name="Inspect Anima LoRA",
            category=CATEGORY,
            search_aliases=["lora metadata", "lora info", "trigger words"],
            description="Shows a LoRA's contents, what it was trained on, and whether the stock loader applies it.",
            inputs=[lora_input()],
            outputs=[io.String.Output(display_name="report", tooltip="Its kind, layers, ranks, blocks and tags.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, lora_name: str | None = None, **_: Any) -> str:
        return lora_fingerprint(lora_name)

    @classmethod
    def execute(cls, lora_name: str) -> io.NodeOutput:
        report = adapter_report(*opened(lora_name))
        return io.NodeOutput(report, ui=NodeObserver().report(report))


class AnimaApplyLoRA(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        either = io.MatchType.Template("text_encoder", [sockets.TextEncoder, io.Clip])
        return io.Schema(
            node_id="AnimaApplyLoRA",
            display_name="Apply Anima LoRA",
            category=CATEGORY,
            search_aliases=["load lora", "lora loader", "block weights"],
            description="Applies a LoRA of any key style, with a strength for each block. One for a shallower "
            "model is remapped, and one that does not fit is refused.",
            inputs=[
                sockets.model_input(),
                lora_input(),
                *strength_inputs(),
                io.MatchType.Input("text_encoder", either, optional=True, tooltip="For a LoRA with Qwen3 layers."),
            ],
            outputs=[
                io.Model.Output(display_name="model", tooltip="The model with the LoRA. The input is unchanged."),
                io.MatchType.Output(either, display_name="text_encoder", tooltip="With the LoRA's Qwen3 layers."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, lora_name: str | None = None, **_: Any) -> str:
        return lora_fingerprint(lora_name)

    @classmethod
    def validate_inputs(cls, block_strengths: str | None = None) -> bool | str:
        return refusal(check_strengths)

    @classmethod
    def execute(
        cls, model: Any, lora_name: str, strength: float, block_strengths: str, made_for: int, text_encoder: Any = None
    ) -> io.NodeOutput:
        observer = NodeObserver()
        file = opened(lora_name)[0]
        strengths = Strengths(strength, block_strengths)
        patched = model_with_adapter(model, file, strengths, observer.note, made_for)
        if text_encoder is not None:
            text_encoder = text_encoder_with_adapter(text_encoder, file, strengths)
        elif file.text_layers and strengths.for_text:
            observer.note(f"{len(file.text_layers)} Qwen3 layers are not applied. Connect the text encoder for them.")
        return io.NodeOutput(patched, text_encoder, ui=observer.report())

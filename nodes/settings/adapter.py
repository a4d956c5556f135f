"""Optional nodes for what kind of adapter is trained, and on which layers."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from comfy_api.latest import io

from ...anima_core import LoraSettings, OutputSettings, Targets
from .. import sockets
from ..host import paths
from ..host.queueing import SettingsNode
from ..models.loras import lora_fingerprint
from ..widgets import NONE, combo_input, declared_input, declared_inputs, field_values, settings_schema


@dataclass(frozen=True)
class AdapterOptions:
    alpha: float = 0.0
    """0 stands for the rank."""
    key_style: str = "comfyui"
    save_precision: str = "bf16"
    rest: LoraSettings = field(default_factory=LoraSettings)

    def at_rank(self, rank: int) -> LoraSettings:
        follows = self.rest.alpha_follows_rank or (not self.alpha and bool(self.rest.targets.ranks))
        return replace(self.rest, rank=rank, alpha=self.alpha or rank, alpha_follows_rank=follows)


class AnimaAdapterSettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        start = "Continue training from this file. Its layers, kind, rank and alpha replace the ones that are set here."
        file_format = (declared_input(OutputSettings, name) for name in ("key_style", "precision"))
        inputs = declared_inputs(
            LoraSettings,
            required=["alpha", *file_format],
            optional=[
                "kind dora lokr_factor lora_plus dropout rank_dropout module_dropout max_norm",
                combo_input("start_from", [NONE, *paths.model_names("loras")], start),
                sockets.settings("Layer").Input(
                    "layers", tooltip="Which layers to train, and at what ranks and rates."
                ),
            ],
        )
        description = "The kind of adapter, and its file format."
        aliases = "network alpha, lycoris, lokr, loha, dora, lora plus"
        return settings_schema("Adapter", description, inputs, aliases=aliases)

    @classmethod
    def fingerprint_inputs(cls, start_from: str | None = None, **_: Any) -> str:
        return lora_fingerprint(None if start_from == NONE else start_from)

    @classmethod
    def execute(cls, start_from: str = NONE, layers: Targets | None = None, **inputs: Any) -> io.NodeOutput:
        start = None if start_from == NONE else paths.model_path("loras", start_from)
        values = field_values(LoraSettings, inputs)
        alpha = values.pop("alpha")
        settings = LoraSettings(**values, targets=layers or Targets(), start=start, shape_from_start=bool(start))
        return io.NodeOutput(AdapterOptions(alpha, inputs["key_style"], inputs["save_precision"], settings))


class AnimaLayerSettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        names = "preset blocks modulation llm_adapter exclude include ranks learning_rates"
        inputs = declared_inputs(Targets, required=[names])
        description = "Which layers an adapter trains."
        aliases = "target modules, train blocks, layer ranks"
        return settings_schema("Layer", description, inputs, "layers", aliases=aliases)

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        return io.NodeOutput(Targets(**field_values(Targets, inputs)))

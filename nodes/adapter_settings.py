"""Optional nodes for what kind of adapter is trained, and on which layers."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from comfy_api.latest import io

from ..anima_core.adapters.keys import KEY_STYLES
from ..anima_core.adapters.network_args import pattern_rules
from ..anima_core.adapters.settings import KINDS, PRESETS, LoraSettings, Targets
from ..anima_core.base.values import integer, parsed
from ..anima_core.base.values import number as any_number
from ..anima_core.runtime.precision import DTYPES
from . import sockets
from .host import fingerprints, paths
from .host.queueing import SettingsNode
from .widgets import NONE, added, choice, number, settings_schema, switch, whole, words


@dataclass(frozen=True)
class AdapterOptions:
    alpha: float = 0.0
    """0 stands for the rank."""
    key_style: str = "comfyui"
    save_precision: str = "bf16"
    rest: LoraSettings = field(default_factory=LoraSettings)

    def at_rank(self, rank: int) -> LoraSettings:
        follows = not self.alpha and bool(self.rest.targets.ranks)
        return replace(self.rest, rank=rank, alpha=self.alpha or rank, alpha_follows_rank=follows)


class AnimaAdapterSettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            number("alpha", AdapterOptions.alpha, 0, 1024, "The update is scaled by alpha / rank. 0 means the rank."),
            choice("key_style", KEY_STYLES, "ComfyUI loads both. Some other programs need kohya."),
            choice("save_precision", DTYPES, "fp32 doubles the file.", AdapterOptions.save_precision),
            *added(
                choice("kind", KINDS, "lokr makes a far smaller file. loha holds more than a lora of its rank."),
                switch("dora", False, "DoRA: also learn the length of each of a layer's columns."),
                whole("lokr_factor", -1, -1, 1024, "Lower holds more, in a larger file. -1 gives the smallest."),
                number("lora_plus", 1, 0.01, 128, "LoRA+: the matrix that starts at zero learns this much faster."),
                number("dropout", 0, 0, 0.99, "The chance that each of the adapter's activations is dropped."),
                number("rank_dropout", 0, 0, 0.99, "The chance that an image is trained without each rank."),
                number("module_dropout", 0, 0, 0.99, "The chance that an image is trained without each layer."),
                number("max_norm", 0, 0, 1000, "Scale a layer's change down when it passes this size. 0 is off."),
                choice(
                    "start_from",
                    [NONE, *paths.model_names("loras")],
                    "Go on training this file. Its layers, kind, rank and alpha replace the ones that are set here.",
                ),
                sockets.LayerOptions.Input("layers", tooltip="Which layers to train, and at what ranks and rates."),
            ),
        ]
        return settings_schema(
            "Adapter",
            "The kind of adapter, and the form of its file.",
            sockets.AdapterOptions,
            inputs,
            aliases="network alpha, lycoris, lokr, loha, dora, lora plus",
        )

    @classmethod
    def fingerprint_inputs(cls, start_from: str | None = None, **_: Any) -> str:
        return fingerprints.of_files([] if start_from in (None, NONE) else [paths.model_path("loras", start_from)])

    @classmethod
    def execute(
        cls,
        alpha: float,
        key_style: str,
        save_precision: str,
        lokr_factor: int = -1,
        lora_plus: float = 1.0,
        start_from: str = NONE,
        layers: Targets | None = None,
        **rest: Any,
    ) -> io.NodeOutput:
        start = None if start_from == NONE else paths.model_path("loras", start_from)
        settings = LoraSettings(
            factor=lokr_factor or -1,
            plus_ratio=lora_plus,
            targets=layers or Targets(),
            start=start,
            shape_from_start=bool(start),
            **rest,
        )
        return io.NodeOutput(AdapterOptions(alpha, key_style, save_precision, settings))


class AnimaLayerSettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            choice("preset", PRESETS, "The layers of each block. none leaves the choice to include."),
            words("blocks", "Such as 0-13, 20. Empty means all."),
            switch("modulation", False, "Also train the layers that react to the noise level."),
            switch("llm_adapter", False, "Also train the LLM adapter. Anima's author advises against it."),
            words("exclude", "Regular expressions for whole layer paths, apart by spaces, such as .*k_proj"),
            words("include", "The same. These layers are trained whatever the rest says, such as final_layer.linear"),
            words("ranks", "Such as .*mlp.*=8, .*cross_attn.*=4. The first match counts, and 0 leaves a layer out."),
            words("learning_rates", "Such as .*cross_attn.*=1e-5. The first match counts, and 0 leaves a layer out."),
        ]
        return settings_schema(
            "Layer",
            "Which layers an adapter trains.",
            sockets.LayerOptions,
            inputs,
            "layers",
            aliases="target modules, train blocks, layer ranks",
        )

    @classmethod
    def execute(cls, exclude: str, include: str, ranks: str, learning_rates: str, **rest: Any) -> io.NodeOutput:
        return io.NodeOutput(
            Targets(
                exclude=tuple(pattern.rstrip(",") for pattern in exclude.split()),
                include=tuple(pattern.rstrip(",") for pattern in include.split()),
                ranks=parsed("ranks", ranks, pattern_rules(integer)),
                rates=parsed("learning_rates", learning_rates, pattern_rules(any_number)),
                **rest,
            )
        )

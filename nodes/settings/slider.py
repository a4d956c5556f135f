"""The nodes for concept sliders: their settings, and the dataset of a slider that has no images."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from comfy_api.latest import io

from ...anima_core.base.errors import require
from ...anima_core.base.values import listed_lines
from ...anima_core.data.intake.given import BLANK_REPEATS, blank_folder
from ...anima_core.data.media.buckets import SIZE_MULTIPLE
from ...anima_core.evaluation.prompts import LONGEST_SIDE
from ...anima_core.interop.dataset_file import read_dataset
from ...anima_core.jobs.datasets import add_sources
from ...anima_core.training.objectives.slider import Slider
from .. import sockets
from ..host import fingerprints, paths
from ..host.progress import NodeObserver
from ..host.queueing import SettingsNode
from ..widgets import declared_inputs, field_values, settings_schema, text_input

_PROMPTS = "Subjects to train on, one on each line. The words of each end are added to them."
_blank = fingerprints.Ledger()


@dataclass(frozen=True)
class SliderOptions:
    settings: Slider = field(default_factory=Slider)
    text_encoder: Any = None


class AnimaSliderSettings(SettingsNode):
    HANDED_ON = ("text_encoder",)

    @classmethod
    def define_schema(cls) -> io.Schema:
        prompts, encoder = text_input("prompts", _PROMPTS, multiline=True), sockets.text_encoder_input(or_wan=True)
        inputs = declared_inputs(
            Slider, required=[encoder, "positive negative", prompts, "guidance sampling_steps pairs"]
        )
        description = "Trains the LoRA as a slider between two ends, from a pair of prompts or from pairs of images."
        aliases = "concept slider, leco, expression slider, detail slider, image pairs"
        return settings_schema("Slider", description, sockets.SliderOptions, inputs, aliases=aliases)

    @classmethod
    def execute(cls, text_encoder: Any, prompts: str, **inputs: Any) -> io.NodeOutput:
        settings = Slider(prompts=listed_lines(prompts), **field_values(Slider, inputs))
        require(settings.is_in_use, "The slider has no ends. Type words for positive and negative, or turn pairs on.")
        return io.NodeOutput(SliderOptions(settings, text_encoder))


class AnimaBlankDataset(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "The side of the square images that the slider draws for itself."
        return io.Schema(
            node_id="AnimaBlankDataset",
            display_name="Anima Blank Dataset",
            category="Anima/training",
            search_aliases=["no images", "slider dataset", "empty dataset"],
            description="Stands in for the dataset of a slider that learns from prompts. It only sets the size.",
            inputs=[
                io.Int.Input("resolution", default=512, min=64, max=LONGEST_SIDE, step=SIZE_MULTIPLE, tooltip=tooltip)
            ],
            outputs=[sockets.Dataset.Output(display_name="dataset", tooltip="For the cache node.")],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> int:
        return _blank.fingerprint()

    @classmethod
    def execute(cls, resolution: int) -> io.NodeOutput:
        observer, folder = NodeObserver(), blank_folder(paths.cache_folder())
        _blank.record(folder.iterdir())
        sources = read_dataset(folder, observer.note, {"resolution": resolution, "num_repeats": BLANK_REPEATS})
        return io.NodeOutput(add_sources(None, sources, observer, paths.cache_folder(), paths.approved))

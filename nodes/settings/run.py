"""Optional nodes for saving, previews, validation, logging and export. None of them changes the result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from comfy_api.latest import io

from ...anima_core import Family
from ...anima_core.base.encoders import ControlEncoder
from ...anima_core.base.errors import require
from ...anima_core.data.intake.given import store_images
from ...anima_core.data.media.clips import MAX_FRAMES
from ...anima_core.data.sources.dataset import Dataset
from ...anima_core.evaluation.preview_prompts import encode_controls, shaped
from ...anima_core.evaluation.prompts import located, sampler_defaults
from ...anima_core.training.callbacks.previews import PreviewKit, encode_prompts
from ...anima_core.training.callbacks.trackers import require_trackers
from ...anima_core.training.settings import PreviewSettings, SaveSettings, TrackerSettings, ValidationSettings
from ...anima_core.weights.metadata import About
from .. import prompting, sockets
from ..host import fingerprints, paths
from ..host.encoders import text_encoder_of
from ..host.previews import preview_kit
from ..host.progress import NodeObserver
from ..host.queueing import SettingsNode, refusal
from ..widgets import bool_input, declared_inputs, every_of, field_values, int_input, interval, settings_schema

_start_images = fingerprints.Ledger()
_PROMPT_INPUTS = ("prompts", "width", "height", "steps", "cfg", "seed", "trigger_word")


@dataclass(frozen=True)
class SaveOptions:
    settings: SaveSettings = field(default_factory=SaveSettings)
    about: About = field(default_factory=About)


@dataclass(frozen=True)
class PreviewOptions:
    settings: PreviewSettings = field(default_factory=PreviewSettings)
    kit: PreviewKit | None = None
    notes: tuple[str, ...] = ()
    family: Family[Any] | None = None
    """The text encoder's family."""

    def kit_for(
        self, family: Family[Any], dataset: Dataset, control: ControlEncoder | None, note: Callable[[str], None]
    ) -> PreviewKit | None:
        if self.kit is None:
            return None
        require(
            family.reads_texts_of(self.family or family),
            "The previews' text encoder does not belong to this model. Use the cache's.",
        )
        prompts = shaped(self.settings.prompts, family, dataset, lambda message: None)
        return replace(self.kit, controls=encode_controls(prompts, dataset, control, note))


@dataclass(frozen=True)
class ExportOptions:
    with_dataset: bool
    train_here_too: bool


class AnimaSaveSettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        every = interval(0, "steps", "Save a checkpoint beside the result this often, such as 250. 0 saves none.")
        names = "keep_last state_minutes keep_state caption_words title author description license"
        inputs = declared_inputs(SaveSettings, About, required=[*every, names])
        description = "Checkpoints, the state for resuming, and the files' metadata."
        aliases = "save every n steps, checkpoints, metadata"
        return settings_schema("Save", description, sockets.SaveOptions, inputs, "saving", aliases=aliases)

    @classmethod
    def execute(cls, every: int, unit: str, **inputs: Any) -> io.NodeOutput:
        settings = SaveSettings(**every_of(every, unit), **field_values(SaveSettings, inputs))
        return io.NodeOutput(SaveOptions(settings, About(**field_values(About, inputs))))


class AnimaPreviewSettings(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        required = [
            sockets.text_encoder_input(or_wan=True),
            sockets.vae_input(),
            *prompting.text_inputs(for_video=True),
            *interval(250, "steps", "Generate previews this often, and at the end. 0 is only at the start and end."),
            "at_start",
            *prompting.picture_inputs(0, "0 is the dataset's."),
        ]
        optional = [
            prompting.trigger_input(),
            int_input("frames", 0, 0, MAX_FRAMES, "For a video model's lines without --f. 0 is the dataset's."),
            io.Image.Input("start_image", tooltip="For image-to-video lines without --i. The default is from a clip."),
        ]
        inputs = declared_inputs(PreviewSettings, required=required, optional=optional)
        description = "Sample images or videos during the training, saved in the folder sample beside the result."
        aliases = "sample prompts, sample images, training samples"
        return settings_schema("Preview", description, sockets.PreviewOptions, inputs, "previews", aliases=aliases)

    @classmethod
    def validate_inputs(cls, prompts: str | None = None) -> bool | str:
        return refusal(prompting.check)

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> int:
        return _start_images.fingerprint()

    @classmethod
    def execute(cls, text_encoder: Any, vae: Any, every: int, unit: str, **inputs: Any) -> io.NodeOutput:
        notes, encoder, stored = list[str](), text_encoder_of(text_encoder), ""
        if (start_image := inputs.get("start_image")) is not None:
            (file,) = store_images(paths.cache_folder(), [start_image[0]], []).glob("*.png")
            _start_images.record([file])
            stored = str(file)
        defaults = sampler_defaults(encoder.family.sampler)
        sampling = {name: inputs[name] for name in _PROMPT_INPUTS if name in inputs}
        sampling |= {
            "negative": inputs["negative"] or defaults["negative_prompt"],
            "flow_shift": defaults["flow_shift"],
        }
        prompts = prompting.prompts_of(notes.append, **sampling, frame_count=inputs.get("frames", 0))
        named = located(prompts, paths.approved)
        parsed = tuple(replace(prompt, image_path=prompt.image_path or stored) for prompt in named)
        with NodeObserver().one_step("Encoding"):
            kit = preview_kit(encode_prompts(parsed, encoder), vae)
        settings = PreviewSettings(**every_of(every, unit), **field_values(PreviewSettings, inputs), prompts=parsed)
        return io.NodeOutput(PreviewOptions(settings, kit, tuple(notes), encoder.family))


class AnimaValidationSettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        every = interval(0, "epochs", "How often, besides the start, each checkpoint and the end. 0 is each epoch.")
        inputs = declared_inputs(ValidationSettings, required=[*every, "max_batches"])
        description = "When to compute the loss on the images that a dataset's validation_split holds out."
        aliases = "validation loss, overfitting"
        return settings_schema("Validation", description, sockets.ValidationOptions, inputs, aliases=aliases)

    @classmethod
    def execute(cls, every: int, unit: str, **inputs: Any) -> io.NodeOutput:
        return io.NodeOutput(ValidationSettings(**every_of(every, unit), **field_values(ValidationSettings, inputs)))


class AnimaTrackerSettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = declared_inputs(TrackerSettings, required=["log_with project offline"])
        description = "Sends the loss, the learning rate and the previews to TensorBoard or Weights & Biases."
        aliases = "tensorboard, wandb, logging"
        return settings_schema("Tracker", description, sockets.TrackerOptions, inputs, "tracking", aliases=aliases)

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        settings = TrackerSettings(**field_values(TrackerSettings, inputs))
        require_trackers(settings)
        return io.NodeOutput(settings)


class AnimaExportRun(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaExportRun",
            display_name="Export Anima Run",
            category="Anima/training",
            search_aliases=["cloud", "rented gpu", "run file", "toml", "zip"],
            description="Makes a training node export its run and its progress as one zip, with a script that trains "
            "it on another machine. Drop the zip that comes back on the canvas.",
            inputs=[
                bool_input("with_dataset", True, "Copy the images, captions and masks into the zip."),
                bool_input("train_here_too", False, "Off only exports, and the nodes after the training do not run."),
            ],
            outputs=[sockets.ExportOptions.Output(display_name="export", tooltip="For the input of the same name.")],
        )

    @classmethod
    def execute(cls, with_dataset: bool, train_here_too: bool) -> io.NodeOutput:
        return io.NodeOutput(ExportOptions(with_dataset, train_here_too))

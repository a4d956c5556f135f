"""Optional nodes for what happens around the training. None of them changes the weights, or starts a new run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..anima_core.base.encoders import ControlEncoder
from ..anima_core.base.errors import require
from ..anima_core.data.intake.given import store_images
from ..anima_core.data.media.clips import MAX_FRAMES
from ..anima_core.data.sources.dataset import Dataset
from ..anima_core.evaluation.preview_prompts import encode_controls, shaped
from ..anima_core.evaluation.prompts import located, sampler_defaults
from ..anima_core.families.contract import Family
from ..anima_core.training.callbacks.previews import PreviewKit, encode_prompts
from ..anima_core.training.callbacks.trackers import require_trackers
from ..anima_core.training.settings import TRACKERS, PreviewSettings, SaveSettings, TrackerSettings, ValidationSettings
from ..anima_core.weights.metadata import About
from . import prompting, sockets
from .host import fingerprints, paths
from .host.encoders import text_encoder_of
from .host.previews import preview_kit
from .host.progress import NodeObserver
from .host.queueing import SettingsNode, refusal
from .widgets import added, choice, every_of, interval, number, settings_schema, switch, whole, words

_start_images = fingerprints.Ledger()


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
    """That of the text encoder."""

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
        inputs = [
            *interval(250, "steps", "Save a checkpoint beside the result this often. 0 saves none."),
            whole("keep_last", 0, 0, 10_000, "Delete all but so many of this run's checkpoints. 0 keeps them all."),
            number(
                "state_minutes", 0, 0, 1440, "Save what resuming needs this often. 0 is about every 5 minutes.", 0.1
            ),
            switch("keep_state", True, "Keep the .state file of a finished run, so that more steps can extend it."),
            switch("caption_words", True, "Off leaves your tags, folder names and trigger word out of the file."),
            words("title", "For LoRA managers. Empty is the file's name."),
            words("author", "For LoRA managers."),
            words("description", "For LoRA managers."),
            words("license", "For LoRA managers."),
        ]
        description = "Checkpoints, the state for resuming, and what the files say about themselves."
        return settings_schema(
            "Save",
            description,
            sockets.SaveOptions,
            inputs,
            "saving",
            aliases="save every n steps, checkpoints, metadata",
        )

    @classmethod
    def execute(
        cls, every: int, unit: str, keep_last: int, state_minutes: float, keep_state: bool, **about: Any
    ) -> io.NodeOutput:
        settings = SaveSettings(
            **every_of(every, unit),
            keep_last=keep_last or None,
            state_minutes=state_minutes or None,
            keep_state=keep_state,
        )
        return io.NodeOutput(SaveOptions(settings, About(**about)))


class AnimaPreviewSettings(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            sockets.text_encoder_input(or_wan=True),
            sockets.vae_input(),
            *prompting.text_inputs(for_video=True),
            *interval(250, "steps", "Draw them this often, and at the end. 0 is only at the start and the end."),
            switch("at_start", True, "Also draw them before the first step."),
            *prompting.picture_inputs(0, "0 is the dataset's."),
            *added(
                prompting.trigger_input(),
                whole("frames", 0, 0, MAX_FRAMES, "For a video model's lines without --f. 0 is the dataset's."),
                io.Image.Input("start_image", tooltip="For image-to-video lines without --i. Else they get a clip's."),
            ),
        ]
        description = "Images or videos of how the training is going, saved in the folder sample beside the result."
        return settings_schema(
            "Preview",
            description,
            sockets.PreviewOptions,
            inputs,
            "previews",
            aliases="sample prompts, sample images, training samples",
        )

    @classmethod
    def validate_inputs(cls, prompts: str | None = None) -> bool | str:
        return refusal(prompting.check)

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> int:
        return _start_images.fingerprint()

    @classmethod
    def execute(
        cls,
        text_encoder: Any,
        vae: Any,
        every: int,
        unit: str,
        at_start: bool,
        frames: int = 0,
        start_image: Tensor | None = None,
        **inputs: Any,
    ) -> io.NodeOutput:
        notes, encoder, stored = list[str](), text_encoder_of(text_encoder), ""
        if start_image is not None:
            (file,) = store_images(paths.cache_folder(), [start_image[0]], []).glob("*.png")
            _start_images.record([file])
            stored = str(file)
        usual = sampler_defaults(encoder.family.sampler)
        inputs |= {"negative": inputs["negative"] or usual["negative_prompt"], "flow_shift": usual["flow_shift"]}
        named = located(prompting.prompts_of(notes.append, **inputs, frame_count=frames), paths.approved)
        parsed = tuple(replace(prompt, image_path=prompt.image_path or stored) for prompt in named)
        with NodeObserver().one_step("Encoding"):
            kit = preview_kit(encode_prompts(parsed, encoder), vae)
        settings = PreviewSettings(**every_of(every, unit), prompts=parsed, at_start=at_start)
        return io.NodeOutput(PreviewOptions(settings, kit, tuple(notes), encoder.family))


class AnimaValidationSettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            *interval(1, "epochs", "Take it this often, as well as at the start, each checkpoint and the end."),
            whole("max_batches", 0, 0, 100_000, "Use no more of the held-out images than these hold. 0 uses all."),
        ]
        description = "When to take the loss on the images that a dataset's validation_split holds out."
        return settings_schema(
            "Validation", description, sockets.ValidationOptions, inputs, aliases="validation loss, overfitting"
        )

    @classmethod
    def execute(cls, every: int, unit: str, max_batches: int) -> io.NodeOutput:
        return io.NodeOutput(ValidationSettings(**every_of(every, unit), most_batches=max_batches or None))


class AnimaTrackerSettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            choice("log_with", TRACKERS, "Each needs its package. Their files go into the folder logs.", "tensorboard"),
            words("project", "For Weights & Biases.", TrackerSettings.project),
            switch("offline", True, "Off uploads the numbers and previews to your Weights & Biases account."),
        ]
        description = "Sends the loss, the learning rate and the previews to TensorBoard or Weights & Biases."
        return settings_schema(
            "Tracker", description, sockets.TrackerOptions, inputs, "tracking", aliases="tensorboard, wandb, logging"
        )

    @classmethod
    def execute(cls, log_with: str, project: str, offline: bool) -> io.NodeOutput:
        settings = TrackerSettings(log_with, project=project or TrackerSettings.project, offline=offline)
        require_trackers(settings)
        return io.NodeOutput(settings)


class AnimaExportRun(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaExportRun",
            display_name="Export Anima Run",
            category="Anima/training",
            search_aliases=["cloud", "rented gpu", "run file", "toml"],
            description="Has a training node write its run into output/anima_runs, as a folder that `anima train` "
            "runs on another machine.",
            inputs=[
                switch("with_dataset", True, "Copy the images, captions and masks into the folder."),
                switch("train_here_too", False, "Off only exports, and the nodes after the training do not run."),
            ],
            outputs=[sockets.ExportOptions.Output(display_name="export", tooltip="For the input of the same name.")],
        )

    @classmethod
    def execute(cls, with_dataset: bool, train_here_too: bool) -> io.NodeOutput:
        return io.NodeOutput(ExportOptions(with_dataset, train_here_too))

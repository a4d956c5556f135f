"""The node for sample images during training."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from comfy_api.latest import io

from ...anima_core.base.encoders import EncodedText
from ...anima_core.data.intake.given import store_images
from ...anima_core.data.media.clips import MAX_FRAMES
from ...anima_core.families.contract import Family
from ...anima_core.pipeline.prompts import texts_of
from ...anima_core.training.settings import TrainSettings
from .. import prompting
from ..host import fingerprints, paths
from ..host.encoders import text_encoder_of
from ..host.progress import NodeObserver
from ..host.queueing import Queued, refusal
from ..widgets import declared_inputs, int_input, interval
from .base import Group, GroupNode

_start_images = fingerprints.Ledger()


@dataclass(frozen=True)
class Previews(Group):
    """It holds the encoded prompts, and not their text encoder, which can then leave the RAM."""

    texts: Mapping[str, EncodedText] = field(default_factory=dict)
    family: Family[Any] | None = None
    """The text encoder's."""
    notes: Sequence[str] = ()


class AnimaPreviewSettings(GroupNode):
    FIELD = "previews"
    TITLE = "Preview"
    TOOLTIP = "Images during the run."
    DESCRIPTION = "Sample images or videos during the training, saved in the folder sample beside the result."
    ALIASES = "sample prompts, sample images, training samples"
    HANDED_ON = ("text_encoder", "vae")

    @classmethod
    def widget_inputs(cls) -> list[Any]:
        required = [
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
        return declared_inputs(cls.group(), required=required, optional=optional)

    @classmethod
    def is_needed(cls, settings: TrainSettings) -> bool:
        return settings.previews != TrainSettings().previews

    @classmethod
    def tried(cls, node: Queued) -> Any:
        """Its prompts need the text encoder, and no check of a run needs them."""
        return Group({})

    @classmethod
    def validate_inputs(cls, prompts: str | None = None) -> bool | str:
        return refusal(prompting.check)

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> int:
        return _start_images.fingerprint()

    @classmethod
    def execute(cls, text_encoder: Any = None, vae: Any = None, **widgets: Any) -> io.NodeOutput:
        encoder = text_encoder_of(text_encoder)
        notes: list[str] = []
        prompts = prompting.prompts_of(encoder.family, widgets, notes.append)
        if (start_image := widgets.get("start_image")) is not None:
            (file,) = store_images(paths.cache_folder(), [start_image[0]], []).glob("*.png")
            _start_images.record([file])
            prompts = tuple(replace(prompt, image_path=prompt.image_path or str(file)) for prompt in prompts)
        with NodeObserver().one_step("Encoding"):
            texts = {text: encoder.encode([text], literal=False)[0] for text in texts_of(prompts)}
        settings = replace(cls.fields(**widgets)[cls.FIELD], prompts=prompts)
        return io.NodeOutput(Previews({cls.FIELD: settings}, None, vae, texts, encoder.family, notes))

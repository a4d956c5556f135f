"""Optional settings for the dataset nodes. They are passed as dataset-file keys, so that a file's own values win."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ...anima_core.base.errors import AnimaError, require
from ...anima_core.base.keys import spell
from ...anima_core.base.values import clean_path, integers, parsed
from ...anima_core.data.media.buckets import LONGEST_SIDE, SIZE_MULTIPLE
from ...anima_core.data.media.clips import EXTRACTIONS, MAX_FRAMES, MAX_RATE, USUAL_FRAMES, USUAL_RATE, ClipSettings
from ...anima_core.data.media.views import PictureSettings
from ...anima_core.data.sources.captions import CaptionSettings
from ...anima_core.data.sources.dataset_keys import DATASET_KEYS
from ...anima_core.data.sources.folders import walk
from ..host import fingerprints, paths
from ..host.queueing import SettingsNode
from ..widgets import (
    added,
    bool_input,
    combo_input,
    declared_inputs,
    float_input,
    int_input,
    key_values,
    settings_schema,
    text_input,
)


def _side(name: str, tooltip: str) -> Any:
    return io.Int.Input(name, default=0, min=0, max=LONGEST_SIDE, step=SIZE_MULTIPLE, tooltip=tooltip)


class AnimaCaptionSettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        required = [
            "shuffle tag_dropout keep_tags wildcards variants prefix suffix clean_underscores",
            "separator keep_separator group_separator",
            text_input("extension", "Such as .txt, _nl.txt or .json. The common ones are found anyway.", ".txt"),
            text_input("encoding", "For captions that are not Unicode, such as cp932 or cp949. Empty detects it."),
        ]
        inputs = declared_inputs(CaptionSettings, required=required)
        description = "Shuffles, drops and adds tags. It all works with cached text, because variants are cached."
        aliases = "shuffle tags, keep tokens, tag dropout, wildcards"
        return settings_schema("Caption", description, inputs, "captions", aliases=aliases)

    @classmethod
    def execute(cls, extension: str, encoding: str, **inputs: Any) -> io.NodeOutput:
        values = key_values(CaptionSettings, inputs) | {"caption_extension": extension, "caption_encoding": encoding}
        return io.NodeOutput(tuple(values.items()))


class AnimaPictureSettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        required = [
            text_input("extra_resolutions", "Such as 512, 768. Each image is also trained at these resolutions."),
            "flip random_crop crop_variants",
            combo_input(
                "masks",
                ["off", "alpha", "masklabel"],
                "Masked loss: only a mask's white areas are trained. alpha is the image's alpha channel, and "
                "masklabel is OneTrainer's name-masklabel.png beside the image.",
            ),
            "mask_folder",
            bool_input("subfolders", True, "Also train the images in subfolders."),
            "interpolation",
            _side("bucket_step", "Buckets' sides are multiples of this. 0 is 16, or 64 in sd-scripts' files."),
            _side("min_side", "No bucket has a shorter side. 0 is no limit, or 256 in sd-scripts' files."),
            _side("max_side", "No bucket has a longer side. 0 is no limit, or 1024 in sd-scripts' files."),
        ]
        inputs = declared_inputs(PictureSettings, required=required)
        description = "Further resolutions, flips, crops, loss masks and bucket limits."
        aliases = "flip augmentation, random crop, masked loss, multi resolution"
        return settings_schema("Picture", description, inputs, "pictures", aliases=aliases)

    @classmethod
    def fingerprint_inputs(cls, mask_folder: str | None = None, **_: Any) -> str | float:
        """Watch the mask folder. A dataset node's own fingerprint cannot, but that node runs again when this does."""
        if mask_folder is not None and not mask_folder.strip():
            return ""
        try:
            folders = walk(paths.approved(clean_path(mask_folder or "")))
            return fingerprints.of_files(folder / name for folder, names in folders for name in names)
        except AnimaError:
            return float("nan")

    @classmethod
    def execute(cls, masks: str, **inputs: Any) -> io.NodeOutput:
        values = key_values(PictureSettings, inputs) | {
            "extra_resolutions": inputs["extra_resolutions"],
            "alpha_mask": masks == "alpha",
            "masked_loss": masks == "masklabel" or "",  # false would turn the mask folder off
            "subfolders": inputs["subfolders"],
            "bucket_reso_steps": inputs["bucket_step"] or "",
            "min_bucket_reso": inputs["min_side"] or "",
            "max_bucket_reso": inputs["max_side"] or "",
        }
        return io.NodeOutput(tuple(values.items()))


class AnimaVideoSettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            text_input(
                "frames", "Clip lengths, each 4n + 1, such as 17, 33. Longer clips need more VRAM.", str(USUAL_FRAMES)
            ),
            combo_input(
                "extraction",
                EXTRACTIONS,
                "head takes each video's start. chunk cuts it into clips, slide starts one every stride frames, and "
                "uniform spreads clips evenly over it. full takes all of it, up to max_frames.",
            ),
            int_input(
                "stride", ClipSettings.stride, 1, 100_000, "For slide: the frames from one clip's start to the next."
            ),
            int_input("samples", ClipSettings.samples, 1, 10_000, "For uniform: the number of clips from each video."),
            int_input(
                "max_frames", ClipSettings.most_frames, 1, MAX_FRAMES, "For full: the length of the longest clip."
            ),
            float_input(
                "fps", USUAL_RATE, 0, MAX_RATE, "Videos are resampled to this. Wan's is 16. 0 keeps every frame.", 1
            ),
            bool_input("still_images", True, "Also train the folder's images, as clips of one frame."),
            *added(
                float_input("source_fps", 0, 0, MAX_RATE, "The videos' true frame rate. 0 is what each one states.")
            ),
        ]
        description = "How a dataset's videos are cut into clips, for a video model such as Wan."
        aliases = "wan, clips, target frames, frame extraction, frame rate"
        return settings_schema("Video", description, inputs, "videos", aliases=aliases)

    @classmethod
    def execute(
        cls,
        frames: str,
        extraction: str,
        stride: int,
        samples: int,
        max_frames: int,
        fps: float,
        still_images: bool,
        source_fps: float = 0.0,
    ) -> io.NodeOutput:
        lengths = parsed("frames", frames, integers)
        require(bool(lengths) or extraction == "full", "frames is empty. Give the clips' length, such as 33.")
        settings = ClipSettings(lengths, extraction, stride, samples, max_frames, fps, source_fps, stills=still_images)
        values = spell(DATASET_KEYS, {"clips": settings}) | {"target_frames": list(lengths)}
        return io.NodeOutput(tuple(values.items()))

"""Optional settings for the dataset nodes. They travel as a dataset file's keys, so a file's own values win."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..anima_core.base.errors import AnimaError, require
from ..anima_core.base.keys import spell
from ..anima_core.base.values import clean_path, integers, parsed
from ..anima_core.data.media.buckets import LONGEST_SIDE, SIZE_MULTIPLE
from ..anima_core.data.media.clips import EXTRACTIONS, MAX_FRAMES, MAX_RATE, USUAL_FRAMES, USUAL_RATE, ClipSettings
from ..anima_core.data.media.views import FILTERS, MAX_CROPS, PictureSettings
from ..anima_core.data.sources.captions import MAX_VARIANTS, CaptionSettings
from ..anima_core.data.sources.dataset_keys import DATASET_KEYS
from ..anima_core.data.sources.folders import walk
from . import sockets
from .host import fingerprints, paths
from .host.queueing import SettingsNode
from .widgets import choice, number, settings_schema, switch, whole, words

_CATEGORY = "Anima/training/settings"


def _side(name: str, tooltip: str) -> Any:
    return io.Int.Input(name, default=0, min=0, max=LONGEST_SIDE, step=SIZE_MULTIPLE, tooltip=tooltip)


class AnimaCaptionSettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaCaptionSettings",
            display_name="Anima Caption Settings",
            category=_CATEGORY,
            search_aliases=["shuffle tags", "keep tokens", "tag dropout", "wildcards"],
            description="Shuffles, drops and adds to captions. It all works with cached text, through stored variants.",
            inputs=[
                io.Boolean.Input("shuffle", default=False, tooltip="Put the tags in a random order."),
                io.Float.Input(
                    "tag_dropout", default=0.0, min=0, max=1, step=0.01, tooltip="The share of tags that is left out."
                ),
                io.Int.Input(
                    "keep_tags",
                    default=0,
                    min=0,
                    max=1000,
                    tooltip="So many leading tags, the prefix's included, are neither shuffled nor dropped.",
                ),
                io.Boolean.Input(
                    "wildcards", default=False, tooltip="Each line is a caption of its own, and {a|b} is a choice."
                ),
                io.Int.Input(
                    "variants",
                    default=CaptionSettings.variants,
                    min=1,
                    max=MAX_VARIANTS,
                    tooltip="How many versions of each caption are cached for the settings above. Each takes about "
                    "2 KB a token.",
                ),
                io.String.Input("prefix", default="", tooltip="Goes before each caption, after which comes a space."),
                io.String.Input("suffix", default="", tooltip="Goes after each caption and a space."),
                io.Boolean.Input(
                    "clean_underscores",
                    default=False,
                    tooltip="long_hair becomes long hair. Score tags, emoticons and the trigger word stay as they are.",
                ),
                io.String.Input("separator", default=",", tooltip="What stands between tags."),
                io.String.Input(
                    "keep_separator",
                    default="",
                    tooltip="Such as |||. Tags before it stay first, and tags after a second one stay last.",
                ),
                io.String.Input(
                    "group_separator", default="", tooltip="Such as ;;;. It joins tags that move and drop as one."
                ),
                io.String.Input(
                    "extension", default=".txt", tooltip="Of the caption files. The common ones are found anyway."
                ),
                io.String.Input(
                    "encoding",
                    default="",
                    tooltip="For captions that are not Unicode, such as cp932 or cp949. Empty guesses, and says so.",
                ),
            ],
            outputs=[sockets.CaptionOptions.Output(display_name="captions", tooltip="For a dataset node.")],
        )

    @classmethod
    def execute(cls, **widgets: Any) -> io.NodeOutput:
        keys = {
            "shuffle": "shuffle_caption",
            "tag_dropout": "caption_tag_dropout_rate",
            "keep_tags": "keep_tokens",
            "wildcards": "enable_wildcard",
            "clean_underscores": "clean_underscores",
            "keep_separator": "keep_tokens_separator",
            "group_separator": "secondary_separator",
        }
        return io.NodeOutput(tuple((keys.get(name, f"caption_{name}"), value) for name, value in widgets.items()))


class AnimaPictureSettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaPictureSettings",
            display_name="Anima Picture Settings",
            category=_CATEGORY,
            search_aliases=["flip augmentation", "random crop", "masked loss", "multi resolution"],
            description="Further resolutions, flips, crops, loss masks and bucket limits.",
            inputs=[
                io.String.Input(
                    "extra_resolutions", default="", tooltip="Such as 512, 768. Each image is trained at these too."
                ),
                io.Boolean.Input("flip", default=False, tooltip="Also show each image mirrored."),
                io.Boolean.Input("random_crop", default=False, tooltip="Crop at several places, not in the middle."),
                io.Int.Input(
                    "crop_variants",
                    default=PictureSettings.crop_variants,
                    min=1,
                    max=MAX_CROPS,
                    tooltip="How many random crops of each image are cached.",
                ),
                io.Combo.Input(
                    "masks",
                    ["off", "alpha", "masklabel"],
                    tooltip="Only what a mask shows in white is trained. alpha is the image's own opacity, and "
                    "masklabel is OneTrainer's name-masklabel.png beside it.",
                ),
                io.String.Input(
                    "mask_folder", default="", tooltip="A folder of masks that are named like their images."
                ),
                io.Boolean.Input("subfolders", default=True, tooltip="Also take the images in folders inside."),
                io.Combo.Input("interpolation", list(FILTERS), tooltip="How images are scaled."),
                _side("bucket_step", "Buckets' sides are multiples of this. 0 is 16, or 64 in sd-scripts' files."),
                _side("min_side", "No bucket has a shorter side. 0 is no limit, or 256 in sd-scripts' files."),
                _side("max_side", "No bucket has a longer side. 0 is no limit, or 1024 in sd-scripts' files."),
            ],
            outputs=[sockets.PictureOptions.Output(display_name="pictures", tooltip="For a dataset node.")],
        )

    @classmethod
    def fingerprint_inputs(cls, mask_folder: str | None = None, **_: Any) -> str | float:
        """A dataset node cannot see the mask folder from its own fingerprint, but runs again when this node does."""
        if mask_folder is not None and not mask_folder.strip():
            return ""
        try:
            folders = walk(paths.approved(clean_path(mask_folder or "")))
            return fingerprints.of_files(folder / name for folder, names in folders for name in names)
        except AnimaError:
            return float("nan")

    @classmethod
    def execute(
        cls,
        extra_resolutions: str,
        flip: bool,
        random_crop: bool,
        crop_variants: int,
        masks: str,
        mask_folder: str,
        subfolders: bool,
        interpolation: str,
        bucket_step: int,
        min_side: int,
        max_side: int,
    ) -> io.NodeOutput:
        """An empty value leaves its key unset."""
        values = {
            "extra_resolutions": extra_resolutions,
            "flip_aug": flip,
            "random_crop": random_crop,
            "crop_variants": crop_variants,
            "alpha_mask": masks == "alpha",
            "masked_loss": masks == "masklabel",
            "conditioning_data_dir": mask_folder.strip() and str(paths.approved(clean_path(mask_folder))),
            "subfolders": subfolders,
            "resize_interpolation": interpolation,
            "bucket_reso_steps": bucket_step or "",
            "min_bucket_reso": min_side or "",
            "max_bucket_reso": max_side or "",
        }
        return io.NodeOutput(tuple(values.items()))


class AnimaVideoSettings(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            words(
                "frames", "The clips' lengths, each 4n + 1, such as 17, 33. Memory grows with them.", str(USUAL_FRAMES)
            ),
            choice(
                "extraction",
                EXTRACTIONS,
                "head is each video's start. chunk cuts it into clips, slide starts one every stride frames, and "
                "uniform spreads samples clips over it. full is all of it, up to max_frames.",
            ),
            whole("stride", ClipSettings.stride, 1, 100_000, "For slide."),
            whole("samples", ClipSettings.samples, 1, 10_000, "For uniform."),
            whole("max_frames", ClipSettings.most_frames, 1, MAX_FRAMES, "For full."),
            number(
                "fps", USUAL_RATE, 0, MAX_RATE, "Videos are resampled to this. Wan's is 16. 0 keeps every frame.", 1
            ),
            switch("still_images", True, "Also train the folder's images, as clips of one frame."),
        ]
        description = "How a dataset's videos are cut into clips, for a video model such as Wan 2.1."
        aliases = "wan, clips, target frames, frame extraction, frame rate"
        return settings_schema("Video", description, sockets.VideoOptions, inputs, "videos", aliases=aliases)

    @classmethod
    def execute(
        cls, frames: str, extraction: str, stride: int, samples: int, max_frames: int, fps: float, still_images: bool
    ) -> io.NodeOutput:
        lengths = parsed("frames", frames, integers)
        require(bool(lengths) or extraction == "full", "frames is empty. Give the clips' length, such as 33.")
        settings = ClipSettings(lengths, extraction, stride, samples, max_frames, fps, stills=still_images)
        values = spell(DATASET_KEYS, {"clips": settings}) | {"target_frames": list(lengths)}
        return io.NodeOutput(tuple(values.items()))

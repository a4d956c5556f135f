"""Every key that a dataset file may have, at any of its levels, in the order in which they are written."""

from __future__ import annotations

from ...base.keys import Field, Keys, declared_keys, joined
from ...base.values import flag, integer, integers, number, one_of, path, size, sizes, text
from ..media.clips import EXTRACTIONS
from ..media.views import PictureSettings
from .captions import CaptionSettings

_DECLARED = joined(declared_keys("captions", CaptionSettings), declared_keys("pictures", PictureSettings))


def _declared(keys: str) -> dict[str, Field]:
    return {key: _DECLARED[key] for key in keys.split()}


_OURS = {
    "extra_resolutions": Field("sizes", "extra", sizes),
    "subfolders": Field("source", "subfolders", flag),
    "caption_encoding": Field("source", "caption_encoding", text),
    **_declared("trigger_word caption_variants clean_underscores crop_variants"),
    "target_frames": Field("clips", "lengths", integers),
    "frame_extraction": Field(
        "clips", "extraction", one_of({name: name for name in EXTRACTIONS} | {"sliding": "slide"})
    ),
    "frame_stride": Field("clips", "stride", integer),
    "frame_sample": Field("clips", "samples", integer),
    "max_frames": Field("clips", "most_frames", integer),
    "target_fps": Field("clips", "rate", number),
    "source_fps": Field("clips", "stated_rate", number),
    "still_images": Field("clips", "stills", flag),
    "control_directory": Field("source", "control_folder", path),
    "validation_group_duplicates": Field("source", "group_duplicates", flag),
    # sd-scripts has these two in its run file only.
    **_declared("masked_loss"),
    "prior_loss_weight": Field("source", "prior_loss_weight", number),
}
_SD_SCRIPTS = {
    "resolution": Field("buckets", "resolution", size),
    "enable_bucket": Field("buckets", "enabled", flag),
    "bucket_reso_steps": Field("buckets", "step", integer),
    "min_bucket_reso": Field("buckets", "min_side", integer),
    "max_bucket_reso": Field("buckets", "max_side", integer),
    "bucket_no_upscale": Field("buckets", "no_upscale", flag),
    "caption_extension": Field("source", "caption_extension", text),
    "caption_dropout_rate": Field("source", "caption_dropout", number),
    "caption_dropout_every_n_epochs": Field("source", "dropout_every_n_epochs", integer),
    **_declared("caption_prefix caption_suffix caption_separator keep_tokens keep_tokens_separator"),
    **_declared("secondary_separator shuffle_caption caption_tag_dropout_rate enable_wildcard"),
    **_declared("flip_aug random_crop resize_interpolation alpha_mask conditioning_data_dir"),
    "validation_split": Field("source", "validation_split", number),
    "validation_seed": Field("source", "validation_seed", integer),
}
SOURCE_FIELDS = _SD_SCRIPTS | _OURS | _DECLARED
"""The keys that a run file can set as well. A newly declared setting comes last."""
OUR_KEYS = frozenset(SOURCE_FIELDS.keys() - _SD_SCRIPTS.keys())

SOURCE_REASONS = {
    "color_aug": "it needs the VAE at every step, and we train from cached latents",
    "face_crop_aug_range": "it needs the VAE at every step; random_crop works with the cache",
    "token_warmup_step": "each caption is cached, so it cannot change with the step",
}
SOURCE_UNSUPPORTED: dict[str, object] = dict.fromkeys(SOURCE_REASONS)

_OTHER_MODELS = ("multiple_target", "no_resize_control", "control_resolution")

DATASET_KEYS = Keys(
    fields={
        **SOURCE_FIELDS,
        "image_dir": Field("source", "folder", path),
        "metadata_file": Field("source", "metadata_file", path),
        "num_repeats": Field("source", "repeats", integer),
        "class_tokens": Field("source", "default_caption", text),
        "is_reg": Field("source", "is_reg", flag),
        "batch_size": Field("source", "batch_size", integer),
    },
    idle={
        "token_warmup_min": "it tunes a feature that is not used",
        "cache_info": "image sizes and hashes are always cached, and always checked",
        "max_token_length": "it is for CLIP",
        "cache_directory": "the cache is in the run's cache_dir, and musubi-tuner's own is not read",
        "fp_latent_window_size fp_1f_clean_indices fp_1f_target_index fp_1f_no_post": "it belongs to FramePack",
        "custom_attributes": "Anima's trainer reads none, in sd-scripts either",
    },
    unsupported={**SOURCE_UNSUPPORTED, "network_multiplier": 1, "dataset_class": None, **dict.fromkeys(_OTHER_MODELS)},
    reasons={
        **SOURCE_REASONS,
        "network_multiplier": "every dataset trains at full strength; for a slider, write slider_pairs = true",
        "dataset_class": "a file may not name Python code to run; write image_dir or metadata_file",
        **dict.fromkeys(_OTHER_MODELS, "an item is one image or clip, and its control image gets the same crop"),
    },
    hints={
        **dict.fromkeys(("train_data_dir", "path", "folder", "directory"), "Write image_dir."),
        **dict.fromkeys(("dataset_repeats", "repeats"), "Write num_repeats."),
        "train_batch_size": "Write batch_size.",
    },
)

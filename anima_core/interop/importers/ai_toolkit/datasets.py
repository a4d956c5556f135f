"""ai-toolkit's datasets and sample prompts."""

from __future__ import annotations

import re
from typing import Any

from ....base.sizes import FRAME_STEP, whole_clip
from ....base.values import (
    each,
    fraction,
    integer,
    loose_flag,
    loose_text,
    lower_text,
    natural,
    non_negative,
    path,
    positive_integer,
)
from ....data.sources.captions import TRIGGER_MARK
from ..subsets import Subset
from ..table import Table
from ..translation import NO_FOLDER, Translation
from .wan import scheduler_shift

_PROMPT_OPTIONS = {
    "n": "neg",
    "w": "width",
    "h": "height",
    "d": "seed",
    "l": "guidance_scale",
    "cfg": "guidance_scale",
    "s": "sample_steps",
    "steps": "sample_steps",
    "frames": "num_frames",
    "m": "network_multiplier",
}
_CAPTION_KEYS = "default_caption trigger_word caption_dropout_rate shuffle_tokens token_dropout_rate keep_tokens"


def _clips(t: Translation, dataset: Table) -> dict[str, Any]:
    frames = dataset.get("num_frames", positive_integer, 1)
    rate = dataset.get("fps", non_negative, 24)
    is_whole = dataset.get("auto_frame_count", loose_flag)
    shrinks = dataset.get("shrink_video_to_frames", loose_flag, True)
    if frames == 1 and not is_whole:
        return {}
    if not t.is_wan:
        t.refuse(dataset.label("num_frames"), "training Anima on videos")
    if is_whole:
        return {"frame_extraction": "full", "target_fps": rate}
    if shrinks:
        t.differs.append(
            "shrink_video_to_frames picks frames from all of a video, which speeds it up. Here a clip is the video's "
            'start at its own speed, and frame_extraction = "chunk" trains all of it.'
        )
    else:
        t.differs.append("A clip starts where its video does, and not at a random frame.")
    return {"target_frames": [frames], "target_fps": None if shrinks else rate}


def _caches_text(dataset: Table, train: Table) -> bool:
    for_all = train.get("cache_text_embeddings", loose_flag)
    return bool(dataset.get("cache_text_embeddings", loose_flag) or for_all)


def _without_captions(t: Translation, dataset: Table, trigger: str) -> dict[str, Any]:
    """Dropping every tag leaves the trigger word, or the empty text."""
    text = f"the trigger word {trigger}" if trigger else "the empty text"
    t.differs.append(
        f"With unload_text_encoder and no cache_text_embeddings, ai-toolkit ignores the captions and trains {text} "
        "alone. So does the run. To train the captions, set caption_tag_dropout_rate to 0."
    )
    dataset.ignore(_CAPTION_KEYS.split(), "unload_text_encoder leaves no captions")
    return {"trigger_word": trigger or None, "caption_tag_dropout_rate": 1}


def _caption_extension(t: Translation, dataset: Table) -> str:
    extension = dataset.get("caption_type", loose_text) or dataset.get("caption_ext", loose_text) or "txt"
    dataset.get("caption_ext", loose_text)
    if not extension.lower().endswith("json"):
        return f".{extension.lstrip('.')}"
    t.to_do.append(f"{dataset.name} has a JSON file for each caption. Put each caption into a .txt file.")
    return ".txt"


def _captions(t: Translation, dataset: Table, train: Table, trigger: str) -> dict[str, Any]:
    is_cached = _caches_text(dataset, train)
    if train.get("unload_text_encoder", loose_flag) and not is_cached:
        return _without_captions(t, dataset, trigger)
    values = {
        "class_tokens": dataset.get("default_caption", loose_text) or None,
        "trigger_word": dataset.get("trigger_word", loose_text) or trigger or None,
        "caption_dropout_rate": dataset.get("caption_dropout_rate", fraction) or None,
        "shuffle_caption": dataset.get("shuffle_tokens", loose_flag) or None,
        "caption_tag_dropout_rate": dataset.get("token_dropout_rate", fraction) or None,
        "keep_tokens": dataset.get("keep_tokens", natural) or None,
    }
    if is_cached and values["caption_tag_dropout_rate"]:
        values["caption_tag_dropout_rate"] = None
        dataset.ignore(["token_dropout_rate"], "ai-toolkit drops no tags when it caches text embeddings")
    if is_cached and values["shuffle_caption"]:
        values["caption_variants"] = 1
        t.differs.append("With cache_text_embeddings, each caption is shuffled once. More caption_variants vary it.")
    if values["shuffle_caption"] and (values["keep_tokens"] or values["trigger_word"]):
        t.differs.append("shuffle_tokens moves every tag. Here keep_tokens and an added trigger word stay in front.")
    if values["caption_dropout_rate"] and values["trigger_word"]:
        t.differs.append("A dropped caption keeps its trigger word in ai-toolkit. Here it is the empty text.")
    return values


def _masks(dataset: Table) -> dict[str, Any]:
    values = {
        "conditioning_data_dir": dataset.get("mask_path", path),
        "alpha_mask": dataset.get("alpha_mask", loose_flag) or None,
    }
    if any(values.values()) and dataset.get("mask_min_value", fraction):
        dataset.lacks("mask_min_value", "a mask's black areas are not trained at all")
    return values


def _set_start_frames(t: Translation, datasets: list[Table]) -> None:
    given = [dataset for dataset in datasets if dataset.get("do_i2v", loose_flag)]
    if given:
        t.set(given[0], "do_i2v", image_to_video=True)
    if 0 < len(given) < len(datasets):
        t.differs.append("do_i2v is on for some datasets only. Here every clip is trained from its first frame.")


def add_datasets(t: Translation, process: Table, train: Table, trigger: str) -> None:
    reg_weight = train.get("reg_weight", non_negative, 1.0)
    datasets = process.tables("datasets")
    if t.family.may_take_start_image:
        _set_start_frames(t, datasets)
    for dataset in datasets:
        if (kind := dataset.get("type", lower_text, "image")) != "image":
            t.refuse(dataset.label("type"), f"a dataset of the kind {kind}")
        folder = dataset.get("folder_path", path)
        place = dataset.get("dataset_path", path) or folder or dataset.need("folder_path", path, NO_FOLDER)
        flips = dataset.get("flip_x", loose_flag)
        is_reg = dataset.get("is_reg", loose_flag)
        values = {
            "metadata_file" if place.suffix.lower() == ".json" else "image_dir": place,
            "is_reg": is_reg or None,
            "prior_loss_weight": reg_weight if is_reg else None,
            "batch_size": dataset.get("batch_size", positive_integer),
            "flip_aug": flips or None,
            "random_crop": dataset.get("random_crop", loose_flag) or None,
        }
        if dataset.get("buckets", loose_flag, True):
            values |= {"bucket_reso_steps": t.family.size_multiple if t.is_wan else 32, "bucket_no_upscale": True}
        else:
            values |= {"enable_bucket": False}
        values |= {"caption_extension": _caption_extension(t, dataset)} | _captions(t, dataset, train, trigger)
        sizes = [(side, side) for side in dataset.get("resolution", each(positive_integer)) or [512]]
        repeats = max(dataset.get("num_repeats", natural, 1), 1) * (2 if flips else 1)
        t.differs += (
            ["flip_x adds a mirrored copy of each image, so its folder's repeats are doubled."] if flips else []
        )
        t.subsets.append(Subset(dataset.name, values | _masks(dataset) | _clips(t, dataset), sizes, repeats))


def _with_options(t: Translation, item: Table) -> tuple[str, Table]:
    """Split a prompt such as `a cat --w 768` into its text and a table of its options, which inherits from `item`."""
    text, *parts = re.split(r"--([A-Za-z_0-9]+)\s", item.get("prompt", loose_text, "") + " ")
    options = {
        _PROMPT_OPTIONS.get(name, name): value.strip() for name, value in zip(parts[::2], parts[1::2], strict=True)
    }
    return text.strip(), Table(options, f"{item.name}.prompt", t, item)


def _negative(value: Any) -> str:
    return "" if value is False else loose_text(value)


def add_samples(t: Translation, sample: Table, trigger: str) -> None:
    lines = sample.get("prompts", each(loose_text), [])
    items = sample.tables("samples", inherit=True)
    if not sample.has("samples"):
        items = [Table({"prompt": line}, f"sample.prompts[{n}]", t, sample) for n, line in enumerate(lines, 1)]
    elif lines:
        sample.ignore(["prompts"], "sample.samples replaces it")
    walks = sample.get("walk_seed", loose_flag)
    takes_image = t.values.get("task", "").startswith("i2v") or "image_to_video" in t.values
    for index, item in enumerate(items):
        text, options = _with_options(t, item)
        has_own_seed = any(table.values.get("seed") is not None for table in (item, options))
        frames = options.get("num_frames", positive_integer, 1)
        image = options.get("ctrl_img", path) or options.get("ctrl_img_1", path)
        prompt = {
            "prompt": text.replace(TRIGGER_MARK, trigger).strip(),
            "negative_prompt": options.get("neg", _negative, ""),
            "width": options.get("width", positive_integer, 512),
            "height": options.get("height", positive_integer, 512),
            "seed": max(options.get("seed", integer, 0), 0) + (index if walks and not has_own_seed else 0),
            "sample_steps": options.get("sample_steps", positive_integer, 20),
            "scale": options.get("guidance_scale", non_negative, 7),
            "flow_shift": scheduler_shift(t),
        }
        prompt |= {"frame_count": whole_clip(frames, FRAME_STEP)} if t.is_wan else {}
        t.prompts.append(prompt | ({"image_path": image.as_posix()} if image and takes_image else {}))
    if not items:
        sample.ignore(sample.rest(), "there is nothing to sample")

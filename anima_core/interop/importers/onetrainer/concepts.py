"""OneTrainer's concepts and samples. They are inside the config, or in files of their own."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from ....base.text_file import read_text
from ....base.values import (
    choice,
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
from ....data.media.buckets import Size
from ..documents import lower_keys
from ..subsets import Subset
from ..table import Table, tables_of
from ..translation import NO_FOLDER, Translation

_BUCKET_STEP = 64


def _entries(t: Translation, config: Table, key: str, file_key: str, usual: str) -> list[Table]:
    if config.has(key):
        config.ignore([file_key], f"the config has its {key} inside it")
        entries = config.tables(key)
    else:
        config.tables(key)
        entries = tables_of(t.read_file(config.get(file_key, path, Path(usual)), file_key), key, t)
    enabled = []
    for entry in entries:
        if entry.get("enabled", loose_flag, True):
            enabled.append(entry)
        else:
            entry.leave_out("it is not enabled")
    return enabled


def _resolutions(value: Any) -> tuple[list[Size], bool]:
    """Return the sizes, and whether they are exact. `768x512` is, and `512,768` is a list of areas."""
    try:
        if "x" in lower_text(value):
            width, height = (
                max(round(positive_integer(side) / _BUCKET_STEP), 1) * _BUCKET_STEP
                for side in lower_text(value).split("x")
            )
            return [(width, height)], True
        return list(
            dict.fromkeys((positive_integer(side), positive_integer(side)) for side in lower_text(value).split(","))
        ), False
    except ValueError:
        raise ValueError('a size such as "1024", "512,768" or "768x512"') from None


def _shared_caption(t: Translation, text: Table) -> str | None:
    source = text.get("prompt_source", choice("sample concept filename"), "sample")
    file = text.get("prompt_path", path)
    if source == "sample":
        return None
    if source == "concept" and file and (found := t.find_file(file)):
        t.differs.append(
            f"The lines of {file.name} became class_tokens, which a caption file beside an image replaces."
        )
        with t.problems.collecting():
            return read_text(found).text.strip()
    wanted = "its file name" if source == "filename" else "a line of a file that was not found"
    t.to_do.append(f"{text.label('prompt_source')} captions each image with {wanted}. Give each a .txt file instead.")
    return None


def _captions(t: Translation, text: Table, variations: int | None) -> dict[str, Any]:
    shuffle = text.get("enable_tag_shuffling", loose_flag)
    drops = text.get("tag_dropout_enable", loose_flag)
    kept = text.get("keep_tags_count", natural, 1)
    separator = text.get("tag_delimiter", loose_text, ",")
    dropout = text.get("tag_dropout_probability", fraction, 0) * bool(drops)
    for key, default, plain in (
        ("tag_dropout_mode", "full", "random"),
        ("tag_dropout_special_tags_mode", "none", "none"),
    ):
        if (mode := text.get(key, lower_text, default)) != plain and dropout:
            t.differs.append(
                f"{text.label(key)} is {mode.upper()}, but each tag after keep_tokens is dropped on its own."
            )
    values = {"class_tokens": _shared_caption(t, text), "enable_wildcard": True}
    if not (shuffle or dropout):
        return values
    tags = {"shuffle_caption": shuffle or None, "caption_tag_dropout_rate": dropout or None, "keep_tokens": kept}
    return values | tags | {"caption_separator": separator.strip() or " ", "caption_variants": variations}


def _repeats(t: Translation, concept: Table) -> float:
    balancing = float(concept.get("balancing" if concept.has("balancing") else "repeats", non_negative, 1))
    if concept.get("balancing_strategy", choice("repeats samples"), "repeats") == "repeats":
        return balancing
    images = lower_keys(concept.values.get("concept_stats")).get("image_count")
    if isinstance(images, int) and 0 < images < math.inf:
        t.differs.append(
            f"{concept.name}: {balancing:g} samples an epoch became repeats of its {images} counted images."
        )
        return balancing / images
    t.to_do.append(f"{concept.name} has {balancing:g} samples an epoch. Set its num_repeats to that over its images.")
    return min(math.ceil(balancing), 1)


def add_concepts(t: Translation, config: Table) -> None:
    usual = config.get("resolution", _resolutions, ([(512, 512)], False))
    has_buckets, is_cached = (config.get(key, loose_flag, True) for key in ("aspect_ratio_bucketing", "latent_caching"))
    validates = config.get("validation", loose_flag)

    def buckets(is_exact: bool) -> dict[str, Any]:
        return {"bucket_reso_steps": _BUCKET_STEP} if has_buckets and not is_exact else {"enable_bucket": False}

    for concept in _entries(t, config, "concepts", "concept_file_name", "training_concepts/concepts.json"):
        old_kind = "validation" if concept.get("validation_concept", loose_flag) else "standard"
        kind = concept.get("type", choice("standard validation prior_prediction"), old_kind)
        repeats = _repeats(t, concept)
        if kind == "prior_prediction":
            t.refuse(concept.label("type"), "prior prediction")
        if not repeats or (kind == "validation" and not validates):
            concept.leave_out("validation is off" if repeats else "its balancing is 0")
            continue
        image = concept.table("image")
        own = image.get("resolution_override", _resolutions, usual)
        sizes, is_exact = own if image.get("enable_resolution_override", loose_flag) else usual
        crops, texts = (concept.get(key, positive_integer, 1) for key in ("image_variations", "text_variations"))
        jitters = image.get("enable_crop_jitter", loose_flag, True)
        values = {
            "image_dir": concept.need("path", path, NO_FOLDER),
            "subfolders": concept.get("include_subdirectories", loose_flag, False),
            "flip_aug": image.get("enable_random_flip", loose_flag) or None,
            "random_crop": jitters or None,
            "crop_variants": min(crops, 100) if jitters and is_cached else None,
            "validation_split": 1 if kind == "validation" else None,
        }
        values |= buckets(is_exact) | _captions(t, concept.table("text"), min(texts, 1000) if is_cached else None)
        t.subsets.append(Subset(concept.name, values, sizes, repeats / len(sizes)))
    if t.subsets:
        t.differs.append("Each line of a caption file is a caption, as in OneTrainer. That also makes {a|b} a choice.")
    if not any(subset.is_trained for subset in t.subsets):
        t.add_stand_in(usual[0], buckets(usual[1]), 1 / len(usual[0]))


def add_samples(t: Translation, config: Table) -> None:
    for sample in _entries(t, config, "samples", "sample_definition_file_name", "training_samples/samples.json"):
        t.prompts.append(
            {
                "prompt": sample.get("prompt", loose_text, ""),
                "negative_prompt": sample.get("negative_prompt", loose_text, ""),
                "width": sample.get("width", positive_integer, 512),
                "height": sample.get("height", positive_integer, 512),
                "seed": sample.get("seed", integer, 42) % 2**64,
                "sample_steps": sample.get("diffusion_steps", positive_integer, 30),
                "scale": sample.get("cfg_scale", non_negative, 7.0),
            }
        )

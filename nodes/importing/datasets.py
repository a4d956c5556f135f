"""A chain of dataset nodes for a run's sources."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from ...anima_core import AnimaError
from ...anima_core.base.keys import gather
from ...anima_core.data.media.buckets import Size
from ...anima_core.data.media.clips import ClipSettings
from ...anima_core.data.sources.dataset import Source
from ...anima_core.data.sources.dataset_keys import DATASET_KEYS
from ...anima_core.data.sources.dataset_toml import source_values
from ...anima_core.data.sources.outputs import GIVEN_FOLDER
from ...anima_core.interop.comfyui.graph import Link
from ...anima_core.interop.dataset_file import at_each_resolution
from ..data.datasets import dataset_options
from ..widgets import widget_values
from .draft import Draft

_DATASET, _BLANK = "AnimaDataset", "AnimaBlankDataset"
_SETTINGS = {"captions": "AnimaCaptionSettings", "pictures": "AnimaPictureSettings", "videos": "AnimaVideoSettings"}
_WIDTH = 400
_MOST_COLUMNS = 4


def _without_size(source: Source) -> dict[str, Any]:
    return source_values(source) | {"resolution": None}


def _resolutions(sources: Sequence[Source]) -> list[tuple[Source, list[Size]]]:
    """Join neighbours that differ only in their resolutions, unless one of those comes twice."""
    joined = list[tuple[Source, list[Size]]]()
    for _, group in groupby(sources, _without_size):
        alike = list(group)
        sizes = [source.buckets.resolution for source in alike]
        joined += [(alike[0], sizes[1:])] if len(set(sizes)) == len(sizes) else [(source, []) for source in alike]
    return joined


def _dataset_values(source: Source) -> dict[str, Any]:
    """A widget that is named as a dataset file's key needs no entry."""
    width, height = source.buckets.resolution
    values = {key: 0 if value is None else value for key, value in source_values(source).items()}
    return {
        **values,
        "resolution": width,
        "height": 0 if height == width else height,
        "repeats": source.repeats,
        "caption_dropout": source.caption_dropout,
        "buckets": source.buckets.enabled,
        "upscale": not source.buckets.no_upscale,
        "regularisation": source.is_reg,
        "control_directory": "",
    }


def _masks(source: Source) -> str:
    if source.pictures.alpha_mask:
        return "alpha"
    return "masklabel" if source.pictures.masks_beside else "off"


def _settings_values(source: Source, extra: Sequence[Size]) -> dict[str, dict[str, Any]]:
    buckets = source.buckets
    pictures = source.pictures
    clips = source.clips
    return {
        "captions": {
            **widget_values(source.captions),
            "extension": source.caption_extension,
            "encoding": source.caption_encoding,
        },
        "pictures": {
            **widget_values(replace(pictures, mask_folder=None)),
            "extra_resolutions": ", ".join(str(w) if w == h else f"{w}x{h}" for w, h in extra),
            "masks": _masks(source),
            "subfolders": source.subfolders,
            "bucket_step": 0 if "step" in buckets.left_out else buckets.step,
            "min_side": buckets.min_side or 0,
            "max_side": buckets.max_side or 0,
        },
        "videos": {
            "frames": ", ".join(map(str, clips.lengths)),
            "extraction": clips.extraction,
            "stride": clips.stride,
            "samples": clips.samples,
            "max_frames": clips.most_frames,
            "fps": clips.rate,
            "source_fps": clips.stated_rate,
            "still_images": clips.stills,
        }
        if clips.takes_videos
        else {},
    }


def _needed_settings(draft: Draft, source: Source, extra: Sequence[Size]) -> dict[str, dict[str, Any]]:
    """List the widgets of the settings nodes that change something, by the dataset node's input."""
    plain = _settings_values(Source(Path()), [])
    needed = {}
    for name, values in _settings_values(source, extra).items():
        widgets = draft.widgets(_SETTINGS[name], values)
        is_set = name == "videos" or widgets != draft.widgets(_SETTINGS[name], plain[name])
        if values and (is_set or (name == "pictures" and source.pictures.mask_folder)):
            needed[name] = widgets
    return needed


def _compare(draft: Draft, source: Source, widgets: dict[str, Any], settings: dict[str, Any], title: str) -> None:
    """Note where the nodes give another source than the file. Paths are left to `path_text`."""
    try:
        options = {name: draft.output(_SETTINGS[name], inputs) for name, inputs in settings.items()}
        groups = gather(dataset_options(**widgets, **options), DATASET_KEYS, lambda message: None)
        listing = source.metadata_file
        is_beside = not listing or draft.files.as_written(listing).parent == draft.files.as_written(source.folder)
        groups["source"] |= {"folder": source.folder if is_beside else Path(), "metadata_file": listing}
        groups["source"]["control_folder"] = source.control_folder
        groups["pictures"]["mask_folder"] = source.pictures.mask_folder
        got = source_values(at_each_resolution(groups)[0])
    except AnimaError as error:
        draft.notes.to_do.append(f"Correct {title}: {error}")
        return
    wanted = source_values(source if source.clips.takes_videos else replace(source, clips=ClipSettings()))
    draft.notes.compare(title, wanted, got, source_values(Source(Path())) | {"resolution": None})


def _widgets(
    draft: Draft, source: Source, extra: Sequence[Size], title: str
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """List the widgets of a dataset node, and those of its settings nodes."""
    widgets = draft.widgets(_DATASET, _dataset_values(source))
    settings = _needed_settings(draft, source, extra)
    del widgets["path"]
    _compare(draft, source, widgets, settings, title)
    place = source.metadata_file or source.folder
    widgets["path"] = draft.path_text(place, f"the path of {title}", "Drop the folder on that node.")
    if folder := source.pictures.mask_folder:
        advice = "Copy the masks into ComfyUI's input folder, and name their folder on Anima Picture Settings."
        settings["pictures"]["mask_folder"] = draft.path_text(folder, f"the mask_folder of {title}", advice)
    if folder := source.control_folder:
        advice = "Copy those images into ComfyUI's input folder, and name their folder on that node."
        widgets["control_directory"] = draft.path_text(folder, f"the control_directory of {title}", advice)
    return widgets, settings


def add_datasets(draft: Draft, sources: Sequence[Source], needs_images: bool) -> Link:
    """Add columns of dataset nodes, with their settings below. Datasets with the same settings share those nodes."""
    folder = sources[0].folder
    if not needs_images and (folder.parent.name == GIVEN_FOLDER or not draft.files.is_on_host(folder)):
        widgets = draft.widgets(_BLANK, {"resolution": max(sources[0].buckets.resolution)})
        return draft.graph.group("Dataset", _WIDTH).add(_BLANK, **widgets)[0]
    joined = _resolutions(sources)
    shared = dict[str, Link]()
    chain = dict[str, Link]()
    in_a_column = math.ceil(len(joined) / _MOST_COLUMNS)
    for index, (source, extra) in enumerate(joined):
        if index % in_a_column == 0:
            column = draft.graph.group("Dataset", _WIDTH)
            below = draft.graph.group("Dataset settings", _WIDTH, below=True)
        title = f"Anima Dataset {index + 1}" if joined[1:] else "Anima Dataset"
        widgets, settings = _widgets(draft, source, extra, title)
        for name, inputs in settings.items():
            if repr(inputs) not in shared:
                shared[repr(inputs)] = below.add(_SETTINGS[name], **inputs)[0]
            widgets[name] = shared[repr(inputs)]
        chain["dataset"] = column.add(_DATASET, title, **widgets, **chain)[0]
    return chain["dataset"]

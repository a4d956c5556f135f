"""Naming a dataset, and caching it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from comfy_api.latest import io

from ..anima_core.data.buckets import LONGEST_SIDE, SIZE_MULTIPLE
from ..anima_core.data.cache import CachedDataset, build_cache
from ..anima_core.data.dataset import Dataset, Source
from ..anima_core.data.scan import scan, walk
from ..anima_core.errors import AnimaError, require
from ..anima_core.formats.dataset_file import read_dataset
from ..anima_core.formats.run_file import ModelFiles
from ..anima_core.formats.toml_file import clean_path
from . import sockets
from .host import fingerprints, paths
from .host.encoders import codec_of, text_encoder_of
from .host.progress import NodeObserver

_cached = fingerprints.Ledger()


@dataclass(frozen=True)
class CacheHandle:
    data: CachedDataset
    encoders: ModelFiles


def _sources(path: str, note: Callable[[str], None], options: dict[str, Any]) -> list[Source]:
    require(bool(path.strip()), "Name a dataset: a folder inside ComfyUI's input folder, or a full path.")
    return read_dataset(paths.approved(clean_path(path)), note, options, paths.approved)


class AnimaDataset(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaDataset",
            display_name="Anima Dataset",
            category="Anima/training",
            description="Finds pictures and their captions, and reports what will be trained. It needs no model.",
            inputs=[
                io.String.Input(
                    "path",
                    tooltip="A folder of pictures with .txt captions, or an sd-scripts dataset TOML, whose settings "
                    "win over the ones below. It must be inside ComfyUI's input folder, or inside a folder that you "
                    "approved under Settings > Anima Nodes.",
                ),
                io.Int.Input(
                    "resolution",
                    default=1024,
                    min=SIZE_MULTIPLE,
                    max=LONGEST_SIDE,
                    step=SIZE_MULTIPLE,
                    tooltip="Pictures are scaled to about this many pixels squared, and keep their shape.",
                ),
                io.Int.Input("repeats", default=1, min=1, max=1000, tooltip="How often an epoch shows each picture."),
                io.Float.Input(
                    "caption_dropout",
                    default=0.0,
                    min=0,
                    max=1,
                    step=0.01,
                    tooltip="The share of showings that get the empty text in place of their caption.",
                ),
                io.Boolean.Input("buckets", default=True, tooltip="Off crops every picture to a square."),
                io.Boolean.Input("upscale", default=True, tooltip="Off trains small pictures at their own size."),
                sockets.Dataset.Input("dataset", optional=True, tooltip="Another dataset to add this one to."),
            ],
            outputs=[
                sockets.Dataset.Output(display_name="dataset", tooltip="For the cache node, or another dataset node."),
                io.String.Output(display_name="report", tooltip="What was found, and what was skipped and why."),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, path: str | None = None, **_: Any) -> str | float:
        """NaN never equals itself, so a path that comes over a link, or that fails, is looked at on every run."""
        try:
            sources = _sources(path or "", lambda note: None, {})
        except AnimaError:
            return float("nan")
        files = (folder / name for source in sources for folder, names in walk(source.folder) for name in names)
        return fingerprints.of_files([paths.approved(clean_path(path or "")), *files])

    @classmethod
    def execute(
        cls,
        path: str,
        resolution: int,
        repeats: int,
        caption_dropout: float,
        buckets: bool,
        upscale: bool,
        dataset: Dataset | None = None,
    ) -> io.NodeOutput:
        observer = NodeObserver()
        options = {
            "resolution": resolution,
            "num_repeats": repeats,
            "caption_dropout_rate": caption_dropout,
            "enable_bucket": buckets,
            "bucket_no_upscale": not upscale,
        }
        found = scan(_sources(path, observer.note, options), observer)
        found.require_items()
        whole = dataset + found if dataset else found
        return io.NodeOutput(whole, whole.report(), ui=observer.report(whole.report()))


class AnimaCacheDataset(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaCacheDataset",
            display_name="Cache Anima Dataset",
            category="Anima/training",
            description="Encodes pictures and captions into ComfyUI's user folder. Only what has changed is redone.",
            inputs=[
                sockets.Dataset.Input("dataset", tooltip="From Anima Dataset."),
                sockets.text_encoder_input(),
                sockets.vae_input(),
                sockets.chunk_size_input(),
            ],
            outputs=[sockets.Cache.Output(display_name="cache", tooltip="For the training node.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> int:
        return _cached.fingerprint()

    @classmethod
    def execute(cls, dataset: Dataset, text_encoder: Any, vae: Any, chunk_size: int) -> io.NodeOutput:
        observer = NodeObserver()
        encoder, codec = text_encoder_of(text_encoder), codec_of(vae, chunk_size, observer)
        data = build_cache(dataset, encoder, codec, paths.cache_folder(), observer)
        _cached.record(data.files())
        handle = CacheHandle(data, ModelFiles(text_encoder=encoder.path, vae=codec.vae.path))
        return io.NodeOutput(handle, ui=observer.report(data.report()))

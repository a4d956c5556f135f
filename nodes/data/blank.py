"""The dataset of a slider that has no images."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ...anima_core.data.intake.given import BLANK_REPEATS, blank_folder
from ...anima_core.data.media.buckets import SIZE_MULTIPLE
from ...anima_core.interop.dataset_file import read_dataset
from ...anima_core.jobs.datasets import add_sources
from ...anima_core.pipeline.prompts import LONGEST_SIDE
from .. import sockets
from ..host import fingerprints, paths
from ..host.progress import NodeObserver

_blank = fingerprints.Ledger()


class AnimaBlankDataset(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "The side of the square images that the slider draws for itself."
        return io.Schema(
            node_id="AnimaBlankDataset",
            display_name="Anima Blank Dataset",
            category="Anima/training",
            search_aliases=["no images", "slider dataset", "empty dataset"],
            description="Stands in for the dataset of a slider that learns from prompts. It only sets the size.",
            inputs=[
                io.Int.Input("resolution", default=512, min=64, max=LONGEST_SIDE, step=SIZE_MULTIPLE, tooltip=tooltip)
            ],
            outputs=[sockets.Dataset.Output(display_name="dataset", tooltip="For the cache node.")],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> int:
        return _blank.fingerprint()

    @classmethod
    def execute(cls, resolution: int) -> io.NodeOutput:
        observer = NodeObserver()
        folder = blank_folder(paths.cache_folder())
        _blank.record(folder.iterdir())
        sources = read_dataset(folder, observer.note, {"resolution": resolution, "num_repeats": BLANK_REPEATS})
        return io.NodeOutput(add_sources(None, sources, observer, paths.cache_folder(), paths.approved))

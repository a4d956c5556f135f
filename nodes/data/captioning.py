"""The node that writes a dataset's missing captions."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from comfy_api.latest import io

from ...anima_core.base.messages import say
from ...anima_core.data.captioning.settings import Captioner, CaptionerSettings
from ...anima_core.data.editing.history import History
from ...anima_core.data.sources.dataset import Dataset
from ...anima_core.data.sources.scan import scan
from ...anima_core.jobs.captioners import load_captioner, model_folder, note_idle
from ...anima_core.jobs.captioning import plan_captions, write_captions
from ...anima_core.runtime.memory import claimed
from .. import sockets
from ..host import captioners, fingerprints, paths
from ..host.device import empty_gpu, host_device
from ..host.progress import NodeObserver, nothing_further
from ..routes.uploads import require_uploaded
from ..widgets import bool_input, combo_input, declared_inputs, field_values

_MODEL = (
    "A tagger writes Danbooru tags, which suit anime and illustrations. A vision-language model writes sentences, "
    "which suit photographs. Listed ones are downloaded on first use. Your own are folders in models/captioners."
)
_CLIP = "Captions in place of the model: Qwen3-VL, Qwen3.5, Gemma 3 with vision or Gemma 4, from the stock Load CLIP."
_REVIEW = "Stop the workflow after writing captions, so that you can check them. The next Run goes on."
_STOPPED = say("Check them with Review captions, and then press Run again.")
_written = fingerprints.Ledger()


@contextmanager
def _whole_gpu() -> Iterator[None]:
    empty_gpu()
    with claimed(host_device()):
        yield


class AnimaCaptionDataset(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        first = [
            sockets.Dataset.Input("dataset", tooltip="From Anima Dataset."),
            combo_input("captioner", captioners.choices(), _MODEL),
            bool_input("review", True, _REVIEW),
            "general_threshold character_threshold leave_out rating instruction max_tokens batch_size",
        ]
        return io.Schema(
            node_id="AnimaCaptionDataset",
            display_name="Caption Anima Dataset",
            category="Anima/training",
            description="Writes a .txt caption beside each image that has none. It never changes one that is there.",
            search_aliases=["tagger", "wd14", "auto caption", "tag images", "vlm", "describe", "interrogate"],
            inputs=declared_inputs(CaptionerSettings, required=first, optional=[io.Clip.Input("clip", tooltip=_CLIP)]),
            outputs=[
                sockets.Dataset.Output(display_name="dataset", tooltip="With its captions, for the cache node."),
                io.String.Output(display_name="report", tooltip="What was written."),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> int:
        return _written.fingerprint()

    @classmethod
    def execute(cls, dataset: Dataset, captioner: str, review: bool, clip: Any = None, **inputs: Any) -> io.NodeOutput:
        observer = NodeObserver()
        cache = paths.cache_folder()
        settings = CaptionerSettings(**field_values(CaptionerSettings, inputs))
        history = History([source.folder for source in dataset.sources], paths.editing_check())
        plan = plan_captions(dataset, history, observer, cache=cache, permit=paths.approved)

        def load() -> Captioner:
            if clip is not None:
                note_idle(settings, False, observer)
                return captioners.HostCaptioner(clip, settings)
            folder = model_folder(captioners.model_of(captioner), observer, captioners.roots())
            return load_captioner(folder, settings, host_device(), observer)

        with _whole_gpu() if plan.tasks and clip is None else nullcontext():
            write_captions(plan, load, observer)
        _written.record(write.path for write in plan.written)
        if plan.written and review:
            return io.NodeOutput(
                *nothing_further(2), ui=observer.report(_STOPPED, plan.report()).as_dict() | {"paused": [True]}
            )
        if plan.written:
            for source in dataset.sources:  # an upload may have begun meanwhile
                require_uploaded(source.folder)
            dataset = scan(dataset.sources, observer, cache, paths.approved)
        return io.NodeOutput(dataset, plan.report(), ui=observer.report(plan.report()))

"""The dataset nodes: from a path, or from other nodes' images."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ...anima_core.base.errors import AnimaError, require, some_of
from ...anima_core.base.messages import say
from ...anima_core.base.subjects import SUBJECT_KINDS
from ...anima_core.base.values import clean_path
from ...anima_core.data.intake.given import match_captions, store_images
from ...anima_core.data.media.buckets import LONGEST_SIDE, SIZE_MULTIPLE
from ...anima_core.data.sources.captions import TRIGGER_PLACEHOLDER, require_typed
from ...anima_core.data.sources.dataset import Dataset, Source
from ...anima_core.interop.dataset_file import read_dataset
from ...anima_core.jobs.curating import review
from ...anima_core.jobs.datasets import add_sources, has_images, watched_files
from .. import sockets
from ..host import fingerprints, paths
from ..host.progress import NodeObserver
from ..host.queueing import Queued, refusal, validate_or_raise
from ..host.sheets import sheet_of
from ..routes.uploads import require_uploaded
from ..widgets import added, bool_input, combo_input, float_input, int_input, text_input

Options = tuple[tuple[str, Any], ...]
"""A settings node's output: pairs of a dataset file's key and its value."""

_HOW = say("Drop images and their captions on the dataset node, or set its path to a folder in ComfyUI's input folder.")
_ANY_SUBJECT = "not checked"
_SUBJECT = "What the images show. The report then names those that do not, by DINOv2, which is downloaded once (88 MB)."
_stored = fingerprints.Ledger()


def _shared_inputs() -> list[Any]:
    trigger = "Goes first in every caption that lacks it, and replaces [trigger]. Empty is always on."
    regularisation = (
        "These images show the general class, to keep the model from forgetting it. An epoch trains them as often as "
        "all other connected images together."
    )
    return [
        io.Int.Input(
            "resolution",
            default=1024,
            min=SIZE_MULTIPLE,
            max=LONGEST_SIDE,
            step=SIZE_MULTIPLE,
            tooltip="Images are scaled to about the area of this square, and keep their aspect ratio.",
        ),
        int_input("repeats", 1, 1, 1000, "How often each image is trained in an epoch."),
        float_input("caption_dropout", 0.0, 0, 1, "The share of samples that are trained with an empty caption."),
        bool_input("buckets", True, "Off crops every image to a square."),
        bool_input("upscale", True, "Off trains small images at their own size."),
        sockets.Dataset.Input("dataset", optional=True, tooltip="Another dataset to add this one to."),
        sockets.settings("Caption").Input(
            "captions", optional=True, tooltip="Shuffling, tag dropout, wildcards and more."
        ),
        sockets.settings("Picture").Input(
            "pictures", optional=True, tooltip="Resolutions, flips, crops and loss masks."
        ),
        *added(
            io.String.Input("trigger_word", default="", tooltip=trigger),
            bool_input("regularisation", False, regularisation),
            float_input("prior_loss_weight", 1.0, 0, 100, "How much the loss of regularisation images counts."),
        ),
    ]


def _validation_inputs() -> list[Any]:
    split = "The share of these images that is never trained, and gives a validation loss. 1 holds out all of them."
    return added(
        float_input("validation_split", 0, 0, 1, split),
        int_input("validation_seed", 0, 0, 2**31 - 1, "Another number holds out other images."),
    )


def _subset_inputs() -> list[Any]:
    height = "Above 0, the resolution is the width, and this is the height. Buckets have their area."
    return added(
        io.Int.Input("height", default=0, min=0, max=LONGEST_SIDE, step=SIZE_MULTIPLE, tooltip=height),
        text_input("class_tokens", "The caption of images that have none."),
        int_input("batch_size", 0, 0, 1024, "For these images, in place of the training node's. 0 is that one."),
        int_input(
            "caption_dropout_every_n_epochs", 0, 0, 10_000, "Train every such epoch without captions. 0 is never."
        ),
        bool_input(
            "validation_group_duplicates", True, "Never hold out an image while a near-duplicate of it is trained."
        ),
        text_input(
            "control_directory", "A folder with an image of each name: an LLLite's controls, or a slider's other end."
        ),
    )


def _outputs() -> list[Any]:
    return [
        sockets.Dataset.Output(display_name="dataset", tooltip="For the cache node, or another dataset node."),
        io.String.Output(display_name="report", tooltip="What was found, and what was skipped and why."),
        io.Image.Output(display_name="sheet", tooltip="Images as they will be cropped, with their captions."),
    ]


def dataset_options(
    resolution: int,
    repeats: int,
    caption_dropout: float,
    buckets: bool,
    upscale: bool,
    captions: Options = (),
    pictures: Options = (),
    trigger_word: str = "",
    regularisation: bool = False,
    prior_loss_weight: float = 1.0,
    videos: Options = (),
    height: int = 0,
    batch_size: int = 0,
    control_directory: str = "",
    subject: str = "",
    **named_as_keys: Any,
) -> dict[str, Any]:
    """`subject` is for the report alone."""
    require_typed(trigger_word)
    return {
        "resolution": [resolution, height or resolution],
        "batch_size": batch_size or "",
        "num_repeats": repeats,
        "caption_dropout_rate": caption_dropout,
        "enable_bucket": buckets,
        "bucket_no_upscale": not upscale,
        "trigger_word": trigger_word,
        "is_reg": regularisation,
        "prior_loss_weight": prior_loss_weight,
        "control_directory": control_directory.strip() and str(paths.approved(clean_path(control_directory))),
        **named_as_keys,
        **dict(captions + pictures + videos),
    }


def _sources(path: str, note: Callable[[str], None], options: dict[str, Any]) -> list[Source]:
    require(bool(path.strip()), say("The dataset has no path. {how}", how=_HOW))
    found = paths.approved(clean_path(path))
    require_uploaded(found)
    require(os.path.lexists(found), say("There is no dataset at {found}. {how}", found=found, how=_HOW))
    sources = read_dataset(found, note, options, paths.approved)
    for source in sources:
        require_uploaded(source.folder)
    return sources


def check_path(node: Queued) -> None:
    sources = _sources(node.value("path"), lambda note: None, {})
    require(
        any(has_images(source, paths.approved) for source in sources),
        say(
            "There is no image to train on in {names}. {how}",
            names=some_of(source.folder for source in sources),
            how=_HOW,
        ),
    )


def _check_options(node: Queued) -> None:
    _sources(node.value("path"), lambda note: None, dataset_options(**node.values(but=("path", "dataset"))))


def sources_to_edit(node: Queued) -> list[Source]:
    """Read a dataset node's sources without running the workflow. A setting that is not known then has its default."""
    usual = {one.id: one.default for one in _shared_inputs() if not one.optional}
    known = node.known_values()
    if "kind" in known:  # Make Anima LoRA, whose other inputs are not a dataset's
        known = {name: known[name] for name in ("path", "trigger_word", "captions", "pictures") if name in known}
        usual["upscale"] = False  # as in its recipes
    values = usual | known
    require(
        "path" in values, say("The path comes from another node, so it is not known yet. Type it to edit the dataset.")
    )
    values["trigger_word"] = values.get("trigger_word", "").replace(TRIGGER_PLACEHOLDER, "")
    return _sources(values.pop("path"), lambda note: None, dataset_options(**values))


def _result(sources: list[Source], earlier: Dataset | None, observer: NodeObserver, kind: str = "") -> io.NodeOutput:
    chain = add_sources(earlier, sources, observer, paths.cache_folder(), paths.approved)
    sheet, file = sheet_of(chain, observer)
    report = review(chain, kind, paths.cache_folder(), observer).report()
    return io.NodeOutput(chain, report, sheet, ui=observer.report(report).as_dict() | {"images": [file]})


class AnimaDataset(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaDataset",
            display_name="Anima Dataset",
            category="Anima/training",
            search_aliases=["training images", "captions", "folder", "upload", "dataset toml", "buckets", "videos"],
            description="Finds images, videos and captions, and reports what will be trained. It needs no model.",
            inputs=[
                io.String.Input(
                    "path",
                    tooltip="A folder of images or videos with .txt captions, a metadata JSON or JSONL, or a dataset "
                    "TOML of sd-scripts or musubi-tuner, whose settings win over the ones here. It must be inside "
                    "ComfyUI's input folder, or inside a folder that you approved under Settings > Anima Nodes.",
                ),
                *_shared_inputs(),
                *_validation_inputs(),
                sockets.settings("Video").Input("videos", optional=True, tooltip="Makes clips of the folder's videos."),
                *_subset_inputs(),
                *added(combo_input("subject", [_ANY_SUBJECT, *SUBJECT_KINDS], _SUBJECT)),
            ],
            outputs=_outputs(),
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, path: str | None = None, control_directory: str | None = "", **_: Any) -> str | float:
        """Hash the dataset's files. A linked or failing path gives NaN, so the node then runs every time."""
        try:
            controls = control_directory and str(paths.approved(clean_path(control_directory)))
            sources = _sources(path or "", lambda note: None, {"control_directory": controls} if controls else {})
            files = (file for source in sources for file in watched_files(source, paths.approved))
            return fingerprints.of_files([paths.approved(clean_path(path or "")), *files])
        except AnimaError:
            return float("nan")

    @classmethod
    def validate_inputs(cls, path: str | None = None) -> bool | str:
        fault = refusal(check_path)
        return validate_or_raise(_check_options) if fault is True else fault

    @classmethod
    def execute(cls, path: str, dataset: Dataset | None = None, subject: str = "", **widgets: Any) -> io.NodeOutput:
        observer = NodeObserver()
        sources = _sources(path, observer.note, dataset_options(**widgets))
        return _result(sources, dataset, observer, "" if subject == _ANY_SUBJECT else subject)


class AnimaImageDataset(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaImageDataset",
            display_name="Anima Dataset from Images",
            category="Anima/training",
            search_aliases=["training images", "images to dataset", "captions"],
            description="Makes a dataset of images and captions from other nodes.",
            is_input_list=True,
            inputs=[
                io.Image.Input("images", tooltip="A batch, or a list of batches in any sizes."),
                io.String.Input(
                    "texts",
                    multiline=True,
                    tooltip="The captions: one line for each image, or one line for all. A list of texts works too.",
                ),
                *_shared_inputs(),
                io.Mask.Input("masks", optional=True, tooltip="One for each image, or one for all. 1 is trained."),
                *_validation_inputs(),
            ],
            outputs=_outputs(),
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> int:
        return _stored.fingerprint()

    @classmethod
    def execute(
        cls, images: list[Tensor], texts: list[Any], masks: list[Tensor] | None = None, **lists: list[Any]
    ) -> io.NodeOutput:
        """ComfyUI passes every input as a list."""
        observer = NodeObserver()
        widgets = {name: values[0] for name, values in lists.items()}
        captions = [str(line) for text in texts for line in (text if isinstance(text, list) else [text])]
        folder = store_images(
            paths.cache_folder(),
            [image for batch in images for image in batch],
            match_captions(captions, [len(batch) for batch in images]),
            [mask for batch in masks or () for mask in batch.reshape(-1, *batch.shape[-2:])],
            observer,
        )
        _stored.record(folder.iterdir())
        earlier = widgets.pop("dataset", None)
        options = dataset_options(**widgets) | ({"masked_loss": True} if masks else {})
        return _result(read_dataset(folder, observer.note, options), earlier, observer)

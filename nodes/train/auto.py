"""The one node from a folder of images to a LoRA."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from comfy_api.latest import io

from ...anima_core import OutputSettings, Places, Request, auto_lora
from ...anima_core.base.errors import Cancelled, require
from ...anima_core.base.messages import say
from ...anima_core.base.subjects import SUBJECT_KINDS
from ...anima_core.base.values import clean_path
from ...anima_core.data.media.buckets import LONGEST_SIDE, SIZE_MULTIPLE
from ...anima_core.jobs.auto.batch import for_each_subfolder
from ...anima_core.jobs.auto.job import AutoResult, prepare
from ...anima_core.jobs.caching import cache
from ...anima_core.weights.tensor_file import SUFFIX, open_weights
from .. import sockets
from ..data.datasets import AnimaDataset, check_path
from ..host import captioners, paths
from ..host.models import HostModels, Sockets
from ..host.origins import origin_of, resumed_run
from ..host.panel import PanelObserver, shown_in_panel
from ..host.progress import nothing_further
from ..host.queueing import Queued, refusal, validate_or_raise
from ..host.results import PUBLISHED, TRAINED, name_for_loaders
from ..host.weights import with_lora
from ..routes.uploads import require_uploaded
from ..settings.export import ExportOptions
from ..settings.registry import GROUP_NODES
from ..widgets import added, bool_input, combo_input, int_input, rate_input, text_input
from .exporting import export_here
from .overriding import GROUPS, changed_keys, overridden

_BATCH = "each subfolder"
_SUITABLE = "one that suits the images"
_OVERRIDES = "Overrides the recipe, with the widgets that you have changed."
_KIND = (
    "What the images have in common. A character is one person, creature or thing, a style is how they are drawn, and "
    "a concept is a pose, a layout or something else that any subject can have."
)
_TRIGGER = "Calls it up in prompts. Choose a word that means nothing else. A style without one is always on."


def _request(inputs: Mapping[str, Any]) -> Request:
    folder = paths.approved(clean_path(inputs["path"]))
    require_uploaded(folder)
    require(folder.is_dir(), say("{folder} is no folder. Drop a folder of images on this node.", folder=folder))
    keys = {name: inputs[name] for name in ("resolution", "learning_rate") if inputs.get(name)}
    captioner = inputs.get("captioner", _SUITABLE)
    return Request(
        folder,
        inputs["kind"],
        inputs["trigger_word"],
        name=inputs.get("name", "").removesuffix(SUFFIX),
        steps=inputs["steps"],
        captioner="" if captioner == _SUITABLE else captioners.model_of(captioner),
        review=inputs.get("review", False),
        force=inputs.get("force", False),
        each=inputs.get("each", False),
        one_subject=inputs.get("one_subject", False),
        keys=keys | changed_keys(inputs),
        adjust=partial(overridden, inputs=inputs),
    )


def _advanced(*inputs: Any) -> list[Any]:
    for one in inputs:
        one.advanced = True
    return added(*inputs)


def _check(node: Queued) -> None:
    _request(node.values(but=Sockets._fields))


@dataclass(frozen=True)
class _Job:
    models: HostModels
    places: Places
    export: ExportOptions | None
    hidden: Any

    def _export(self, request: Request, export: ExportOptions, observer: PanelObserver) -> None:
        if prepared := prepare(request, self.models, self.places, observer):
            run, dataset = prepared
            data = cache(run, self.models, dataset, observer)
            observer.note(export_here(run, self.models, data, export, self.hidden, observer))

    def make(self, request: Request, observer: PanelObserver) -> AutoResult | None:
        if self.export:
            self._export(request, self.export, observer)
            if not self.export.train_here_too:
                return None
        origin = origin_of(self.hidden.prompt, self.hidden.extra_pnginfo)
        result = auto_lora(
            request, self.models, self.places, observer, origin=origin, resume=resumed_run(self.hidden.prompt)
        )
        if result:
            observer.live.recall(result.run)
        else:
            observer.note(say("The captions are written. Check them with Edit dataset, and then press Run again."))
        return result

    def make_each(self, request: Request, observer: PanelObserver) -> None:
        def make(own: Request) -> AutoResult | None:
            with shown_in_panel(OutputSettings(self.places.runs, own.name), self.hidden) as shown:
                result = self.make(own, shown)
                if self.export:
                    observer.note(shown.live.snapshot()["notes"][-1])
                return result
            raise Cancelled

        outcomes = for_each_subfolder(request, self.models, self.places, observer, make)
        made = sum(isinstance(outcome, AutoResult) for outcome in outcomes.values())
        observer.note(
            say(
                "{made} of {count} LoRAs are trained. Runs has each one's verdict and files.",
                made=made,
                count=len(outcomes),
            )
        )


def _outputs(result: AutoResult, inputs: Mapping[str, Any], observer: PanelObserver) -> io.NodeOutput:
    assert result.zip
    name = name_for_loaders(result.lora, observer.note)
    TRAINED.record([result.lora.path, result.zip], inputs["path"])
    lora = open_weights(result.lora.path)
    archive = {"file": paths.view_of(result.zip), "bytes": result.zip.stat().st_size}
    shown = observer.ending(say("The LoRA is output/loras/{name}.", name=name)) | {"zip": [archive]}
    return io.NodeOutput(with_lora(inputs["model"], lora, lora.tensors()), name, ui=shown)


class AnimaAutoLoRA(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        size = "Train at this one resolution. 0 is the recipe's: 512, 768 and 1024."
        return io.Schema(
            node_id="AnimaAutoLoRA",
            display_name="Make Anima LoRA",
            category="Anima",
            search_aliases=["train lora", "automatic", "easy", "one click", "character", "style", "concept"],
            description="Captions a folder of images, trains a LoRA, chooses its best checkpoint and packs that.",
            inputs=[
                io.Model.Input("model", tooltip="The base model, from either loader."),
                sockets.text_encoder_input(),
                sockets.vae_input(),
                text_input("path", "The folder of images. A drop fills it in. A character's subfolders are outfits."),
                combo_input("kind", SUBJECT_KINDS, _KIND),
                text_input("trigger_word", _TRIGGER),
                int_input("steps", 0, 0, 10_000_000, "0 is the recipe's, for this many images."),
                *_advanced(
                    text_input("name", "The file's name in output/loras. Empty is the trigger word."),
                    io.Int.Input("resolution", default=0, min=0, max=LONGEST_SIDE, step=SIZE_MULTIPLE, tooltip=size),
                    rate_input("learning_rate", 0, 0, "The first rate that it tries. 0 measures one."),
                    combo_input("captioner", [_SUITABLE, *captioners.choices()], "It writes the missing captions."),
                    bool_input("review", False, "Stop after writing captions, so that you can check them."),
                    bool_input("force", False, "Pack it even if its scores say that it has learned nothing."),
                    bool_input("each", False, "One LoRA for each subfolder, whose name is its trigger word."),
                    bool_input("one_subject", False, "Train the subfolders together, even if they look different."),
                ),
                *added(
                    sockets.settings("Adapter").Input("adapter", tooltip=_OVERRIDES),
                    *(GROUP_NODES[name].socket_input(_OVERRIDES) for name in GROUPS),
                    sockets.settings("Caption").Input("captions", tooltip=_OVERRIDES),
                    sockets.settings("Picture").Input("pictures", tooltip=_OVERRIDES),
                    sockets.settings("Export").Input("export", tooltip="From Export Anima Run, to train elsewhere."),
                ),
            ],
            outputs=[
                io.Model.Output(display_name="model", tooltip="The model with the chosen LoRA."),
                sockets.file_name_output("The chosen file's name, as text. It also connects to a loader."),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, path: str | None = None, **_: Any) -> str | float:
        files = AnimaDataset.fingerprint_inputs(path)
        return f"{files} {TRAINED.fingerprint(path)}" if isinstance(files, str) else files

    @classmethod
    def validate_inputs(cls, path: str | None = None) -> bool | str:
        fault = refusal(check_path)
        return validate_or_raise(_check) if fault is True else fault

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        request = _request(inputs)
        runs = paths.output_folder("loras")
        places = Places(
            runs, paths.cache_folder(), paths.output_folder(PUBLISHED), paths.approved, paths.editing_check()
        )
        with shown_in_panel(OutputSettings(runs, request.name or _BATCH), cls.hidden) as observer:
            job = _Job(HostModels(Sockets.among(inputs), observer), places, inputs.get("export"), cls.hidden)
            if request.each:
                job.make_each(request, observer)
            elif (result := job.make(request, observer)) and result.zip:
                return _outputs(result, inputs, observer)
        TRAINED.expire(inputs["path"])
        return io.NodeOutput(*nothing_further(2), ui=observer.ending())

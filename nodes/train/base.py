"""What all training nodes do."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from comfy_api.latest import io

from ...anima_core.base.errors import amount_of
from ...anima_core.base.files import require_file_name
from ...anima_core.data.cache.building import CachedDataset
from ...anima_core.jobs.fitting import Trained
from ...anima_core.jobs.training import train
from ...anima_core.methods.contract import Method
from ...anima_core.runs.folder import RunFolder
from ...anima_core.runs.lora_file import LoraFile
from ...anima_core.runtime.quantizing import OFF
from ...anima_core.training.checks import require_patience_counts, require_runnable
from ...anima_core.training.run import Run
from ...anima_core.training.settings import OutputSettings, TrainSettings
from ...anima_core.weights.tensor_file import SUFFIX
from ..data.caching import CacheHandle
from ..host import paths
from ..host.device import host_device
from ..host.models import HostModels
from ..host.origins import note_request, origin_of, resumed_run
from ..host.panel import PanelObserver, shown_in_panel
from ..host.progress import NodeObserver, nothing_further
from ..host.queueing import Queued, refusal, validate_or_raise
from ..host.results import TRAINED, name_for_loaders
from ..host.weights import copied_bytes
from .exporting import export_here
from .sweeping import check_sweep, run_sweep
from .training_inputs import models_of

_LARGE_COPY = 8e9


def _note_copies(models: HostModels, settings: TrainSettings, observer: NodeObserver) -> None:
    if not (settings.method.freezes_model and models.family.keeps_stored_weights):
        return
    size = copied_bytes(models.sockets.model, models.denoisers()[0], settings.memory.quantize != OFF)
    if size > _LARGE_COPY:
        observer.note(
            f"`quantize`, and adapters on the model other than plain LoRAs, copy its weights: "
            f"{amount_of(size)} in RAM beside ComfyUI's. To share them, load an fp8 file or a merged one."
        )


class TrainingNode(io.ComfyNode):
    METHOD: type[Method]

    @classmethod
    def settings(cls, *args: Any, **inputs: Any) -> TrainSettings:
        """From all inputs but the model and the cache."""
        raise NotImplementedError

    @classmethod
    def outputs(cls, model: Any, trained: Trained, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        raise NotImplementedError

    @classmethod
    def output_settings(cls, name: str, **options: Any) -> OutputSettings:
        return OutputSettings(paths.output_folder(cls.METHOD.folder), name.removesuffix(SUFFIX), **options)

    @classmethod
    def fingerprint_inputs(cls, name: str | None = None, **_: Any) -> int:
        return TRAINED.fingerprint(name and name.removesuffix(SUFFIX))

    @classmethod
    def _check(cls, node: Queued) -> None:
        inputs = node.values(but=("model", "cache", "high_noise_model"))
        if "sweep" in inputs:
            return check_sweep(cls, inputs)
        settings = cls.settings(**inputs)
        require_patience_counts(settings)
        if "export" not in inputs or inputs["export"].train_here_too:
            require_runnable(settings, host_device())

    @classmethod
    def validate_inputs(cls, name: str | None = None) -> bool | str:
        fault = refusal(lambda node: require_file_name("The name", node.value("name").removesuffix(SUFFIX)))
        refusal(lambda node: note_request(node, cls.output_settings(node.value("name"))))
        return validate_or_raise(cls._check) if fault is True else fault

    @classmethod
    def train_here(cls, run: Run, models: HostModels, data: CachedDataset, observer: PanelObserver) -> Trained:
        name = run.settings.output.name
        _note_copies(models, run.settings, observer)
        origin = origin_of(cls.hidden.prompt, cls.hidden.extra_pnginfo)
        try:
            trained = train(run, models, observer, data=data, origin=origin, resume=resumed_run(cls.hidden.prompt))
        except BaseException:
            TRAINED.expire(name)  # the host may have cached an export without this progress
            raise
        if trained.reused:
            observer.live.recall(RunFolder(trained.path))
        name_for_loaders(LoraFile(trained.path), observer.note)
        TRAINED.record([trained.path], name)
        return trained

    @classmethod
    def execute(cls, model: Any, cache: CacheHandle, **inputs: Any) -> io.NodeOutput:
        if "sweep" in inputs:
            return run_sweep(cls, model, cache, inputs)
        settings = cls.settings(**inputs)
        output = settings.output
        export = inputs.get("export")
        with shown_in_panel(output, cls.hidden) as observer:
            models = models_of(model, cache, inputs, observer)
            run = Run.on_cache(cache.data, models.files, settings)
            lines = [export_here(run, models, cache.data, export, cls.hidden, observer)] if export else []
            if export and not export.train_here_too:
                return io.NodeOutput(*nothing_further(len(cls.RETURN_TYPES)), ui=observer.ending(*lines))
            trained = cls.train_here(run, models, cache.data, observer)
            result = f"The result is output/{output.folder.name}/{trained.path.name}"
            return io.NodeOutput(*cls.outputs(model, trained, inputs), ui=observer.ending(result, *lines))
        TRAINED.expire(output.name)
        return io.NodeOutput(*nothing_further(len(cls.RETURN_TYPES)), ui=observer.ending())

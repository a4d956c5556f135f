"""What a training node does when Anima Sweep Settings is connected to it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ...anima_core import Cancelled, ModelFiles, Run, TrainSettings
from ...anima_core.base.errors import require
from ...anima_core.data.cache.building import CachedDataset
from ...anima_core.evaluation.table import Table
from ...anima_core.interop.tries import combinations
from ...anima_core.jobs.caching import cache_dataset
from ...anima_core.jobs.datasets import add_sources
from ...anima_core.jobs.runs import require_fit, require_runnable
from ...anima_core.jobs.sweeps.comparing import ComparedRun, NotingOnce, RunComparison
from ...anima_core.jobs.sweeps.planning import Choices, Sweep, Trial, for_each, plan_sweep
from ...anima_core.jobs.sweeps.running import train_sweep
from ...anima_core.jobs.training import Trained
from ...anima_core.training.checkpoints.log import LOG_SUFFIX, read_losses
from ..data.caching import CacheHandle
from ..evaluate.studio import HostStudio
from ..host import paths
from ..host.device import host_device
from ..host.encoders import codec_of, vae_of
from ..host.panel import PanelObserver, shown_in_panel
from ..host.progress import nothing_further
from ..host.results import TRAINED
from ..host.weights import opened_model
from ..settings.evaluation import EvaluationOptions
from ..settings.sweep import SweepOptions

_NODE = "Anima Sweep Settings"


def check_sweep(trainer: Any, options: SweepOptions, inputs: Mapping[str, Any], is_exported: bool) -> None:
    """Read every combination when the workflow is queued. The dataset is not known by then."""
    require(not is_exported, f"A sweep cannot be exported. Disconnect {_NODE} or Export Anima Run.")
    base = Run(ModelFiles(), (), TrainSettings(), Path())

    def check(choices: Choices) -> None:
        require_runnable(options.run_of(trainer, inputs, base, choices, lambda note: None).settings, host_device(), 1)

    for_each(combinations(options.tries), check)


@dataclass
class _Trainers:
    node: Any
    options: SweepOptions
    model: Any
    cache: CacheHandle
    inputs: Mapping[str, Any]
    observer: PanelObserver
    _cached: dict[object, CachedDataset] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._preparing = NotingOnce(self.observer)
        self._cached[self.cache.data.dataset.sources, self.cache.data.settings] = self.cache.data

    def _cache(self, run: Run) -> CachedDataset:
        observer, folder, vae = self._preparing, paths.cache_folder(), self.options.vae
        encoder = self.cache.own_encoder(self.options.text_encoder, _NODE)
        is_same = vae_of(vae).path == self.cache.encoders.vae
        require(is_same, f"{_NODE} has another vae than Cache Anima Dataset. Connect the same one to both.")
        dataset, family = add_sources(None, run.sources, observer, folder, paths.approved), opened_model(self.model)[0]
        codec = codec_of(vae, 0, observer, run.caching.no_half_vae, space=family.latent_space)
        return cache_dataset(family, dataset, encoder, codec, folder, run.caching, observer, control=self.cache.control)

    def prepare(self, trial: Trial) -> CachedDataset:
        run, (family, weights) = trial.run, opened_model(self.model)
        require_fit(run.settings, family, skeleton := family.skeleton(weights))
        if (key := (run.sources, run.caching)) not in self._cached:
            self._cached[key] = self._cache(run)
        self._cached[key].dataset.require_items()
        cache, encoder = replace(self.cache, data=self._cached[key]), self.options.text_encoder
        return cache.for_run(family, skeleton, run.settings, encoder, self._preparing).data

    def train(self, trial: Trial, data: CachedDataset, title: str) -> Path:
        settings, options = trial.run.settings, self.options
        inputs = {
            **self.inputs,
            "evaluation": EvaluationOptions(settings.evaluation, options.text_encoder, options.vae),
        }
        with shown_in_panel(settings.output, self.node.hidden.extra_pnginfo) as observer:
            observer.note(title)
            path: Path = self.node.train_here(
                self.model, replace(self.cache, data=data), settings, inputs, observer
            ).path
            return path
        self.observer.note(f"{title} is paused.")
        raise Cancelled


def _compared(trainers: _Trainers, sweep: Sweep, compared_runs: list[ComparedRun], observer: PanelObserver) -> Table:
    (family, weights), options, settings = opened_model(trainers.model), trainers.options, sweep.trials[0].run.settings
    control = trainers.cache.control if family.takes_control(family.skeleton(weights)) else None
    del weights
    kinds = {compared.row.name: trainers.node.KIND for compared in compared_runs}
    models = trainers.model, options.text_encoder, options.vae
    studio = HostStudio(family, *models, control, kinds, observer, settings.fast_sampling)
    prompts = settings.previews.prompts
    return RunComparison(sweep.name, compared_runs, family, settings.evaluation, prompts, studio, observer).run(
        sweep.stem
    )


def _outputs(node: Any, model: Any, inputs: Mapping[str, Any], table: Table, observer: PanelObserver) -> io.NodeOutput:
    """Hand on the best run's recommended checkpoint."""
    files = [path for row in table.runs for path in (row.path, row.recommended)] + [table.grid, table.text_file]
    TRAINED.record(filter(None, files), table.name)
    if not (table.best and table.grid and table.is_sound):
        TRAINED.expire(table.name)  # Run should try again
    for line in (*table.errors(), *table.notes, f"{table.verdict} The table and the grid are in {_NODE}."):
        observer.live.note(line)
    shown: dict[str, Any] = {"text": [table.as_text()], "anima_sweep": [table.name]}
    if table.grid:
        shown |= {"images": [paths.view_of(table.grid)], "animated": (table.grid.suffix != ".png",)}
    if not (table.best and table.best.path and table.best.recommended):
        observer.live.note("Without a best run, the nodes after this one do not run.")
        return io.NodeOutput(*nothing_further(len(node.RETURN_TYPES)), ui=shown)
    observer.live.recall(table.best.path)
    best = Trained(table.best.recommended, read_losses(table.best.path.with_suffix(LOG_SUFFIX)), reused=True)
    return io.NodeOutput(*node.outputs(model, best, inputs), ui=shown)


def run_sweep(
    node: Any, options: SweepOptions, model: Any, cache: CacheHandle, inputs: Mapping[str, Any], is_exported: bool
) -> io.NodeOutput:
    """`node` is the training node's class, and `inputs` are its further inputs."""
    check_sweep(node, options, inputs, is_exported)
    require(inputs.get("high_noise_model") is None, "A sweep compares its runs on one model. Sweep one expert alone.")
    settings, compared_runs = node.settings(**inputs), list[ComparedRun]()
    base = Run(ModelFiles(), cache.data.dataset.sources, settings, cache.data.folder, caching=cache.data.settings)
    shown = partial(shown_in_panel, settings.output, node.hidden.extra_pnginfo)
    try:
        with shown() as observer:
            trainers = _Trainers(node, options, model, cache, inputs, observer)
            sweep = plan_sweep(options.tries, partial(options.run_of, node, inputs, base), observer.note)
            compared_runs = train_sweep(sweep, trainers, observer)
        if compared_runs:
            with shown() as observer:  # anew, since the panel remembers only so many runs
                return _outputs(node, model, inputs, _compared(trainers, sweep, compared_runs, observer), observer)
    except BaseException:
        TRAINED.expire(settings.output.name)
        raise
    TRAINED.expire(settings.output.name)
    return io.NodeOutput(*nothing_further(len(node.RETURN_TYPES)), ui=observer.ending())

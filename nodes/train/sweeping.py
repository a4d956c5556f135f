"""What a training node does when Anima Sweep Settings is connected to it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ...anima_core.base.callbacks import ignore
from ...anima_core.base.errors import Cancelled
from ...anima_core.evaluation.table import Table
from ...anima_core.interop.tries import combinations
from ...anima_core.jobs.fitting import Trained
from ...anima_core.jobs.sweeps.planning import Choices, for_each, plan_sweep
from ...anima_core.jobs.sweeps.running import Prepared, prepare_sweep, sweep
from ...anima_core.pipeline.model_files import ModelFiles
from ...anima_core.runs.folder import RunFolder
from ...anima_core.runs.log import read_losses
from ...anima_core.training.checks import require_runnable
from ...anima_core.training.run import Run
from ...anima_core.training.settings import TrainSettings
from ..data.caching import CacheHandle
from ..host import paths
from ..host.device import host_device
from ..host.models import HostModels
from ..host.panel import PanelObserver, shown_in_panel
from ..host.progress import nothing_further
from ..host.results import TRAINED
from .exporting import export_here
from .training_inputs import models_of

_NODE = "Anima Sweep Settings"


def check_sweep(node: Any, inputs: Mapping[str, Any]) -> None:
    """Read every combination when the workflow is queued. The dataset is not known by then."""
    options = inputs["sweep"]
    base = Run(ModelFiles(), (), TrainSettings(), Path())

    def check(choices: Choices) -> None:
        settings = options.run_of(node, inputs, base, choices, ignore).settings
        if "export" not in inputs or inputs["export"].train_here_too:
            require_runnable(settings, host_device())

    for_each(combinations(options.tries), check)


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
    run = RunFolder(table.best.path)
    observer.live.recall(run)
    best = Trained(table.best.recommended, read_losses(run.log), reused=True)
    return io.NodeOutput(*node.outputs(model, best, inputs), ui=shown)


def run_sweep(node: Any, model: Any, cache: CacheHandle, inputs: Mapping[str, Any]) -> io.NodeOutput:
    """`node` is the training node's class, and `inputs` are its further inputs."""
    check_sweep(node, inputs)
    options = inputs["sweep"]
    settings = node.settings(**inputs)
    try:
        with shown_in_panel(settings.output, node.hidden) as observer:

            def models_for(run: Run) -> HostModels:
                vae_options = cache.vae_options._replace(no_half=run.caching.no_half_vae)
                return models_of(model, replace(cache, vae_options=vae_options), inputs, observer)

            def train_one(one: Prepared, title: str) -> Trained:
                with shown_in_panel(one.trial.run.settings.output, node.hidden) as own:
                    own.note(title)
                    return node.train_here(one.trial.run, one.models, one.data, own)
                observer.note(f"{title} is paused.")
                raise Cancelled

            base = Run.on_cache(cache.data, cache.encoders, settings)
            plan = plan_sweep(options.tries, partial(options.run_of, node, inputs, base), observer.note)
            if export := inputs.get("export"):
                for one in prepare_sweep(plan, models_for, observer, paths.approved, export.train_here_too):
                    observer.note(export_here(one.trial.run, one.models, one.data, export, node.hidden, observer))
                if not export.train_here_too:
                    TRAINED.expire(settings.output.name)
                    return io.NodeOutput(*nothing_further(len(node.RETURN_TYPES)), ui=observer.ending())
            return _outputs(node, model, inputs, sweep(plan, models_for, train_one, observer, paths.approved), observer)
    except BaseException:
        TRAINED.expire(settings.output.name)
        raise
    TRAINED.expire(settings.output.name)
    return io.NodeOutput(*nothing_further(len(node.RETURN_TYPES)), ui=observer.ending())

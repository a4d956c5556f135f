"""What a training node does when Export Anima Run is connected to it."""

from __future__ import annotations

from typing import Any

from ...anima_core import Models, Run
from ...anima_core.base.callbacks import Observer
from ...anima_core.data.cache.building import CachedDataset
from ...anima_core.demo import miniature
from ...anima_core.jobs.export.exporting import export_run
from ..host import paths
from ..host.origins import origin_of
from ..host.results import EXPORTS, TRAINED
from ..routes.returns import remember_export
from ..settings.export import ExportOptions


def export_here(
    run: Run, models: Models, data: CachedDataset, options: ExportOptions, hidden: Any, observer: Observer
) -> str:
    """`hidden` has the node's hidden inputs. Returns what to tell the user."""
    folder = paths.output_folder(EXPORTS)
    with_data = options.with_dataset
    exported = export_run(run.settings, models, data, folder, observer, with_data=with_data, toys=miniature.WEIGHTS)
    remember_export(exported, origin_of(hidden.prompt, hidden.extra_pnginfo))
    TRAINED.record([exported.archive, *exported.folder.glob("*.toml")], run.settings.output.name)
    return f"The run is exported to output/{EXPORTS}/{exported.archive.name}.\n{exported.advice}"

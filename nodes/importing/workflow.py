"""The workflow that trains a run."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from ...anima_core import ModelFiles, Run
from ...anima_core.base.errors import require
from ...anima_core.base.keys import spell
from ...anima_core.data.cache.settings import CacheSettings
from ...anima_core.families import DEFAULT_FAMILY, likely_family
from ...anima_core.families.wan.family import WAN, WAN_5B
from ...anima_core.interop.comfyui.graph import Group, Link
from ...anima_core.interop.comfyui.layout import for_canvas
from ...anima_core.interop.run_keys import RUN_KEYS
from ...anima_core.jobs.model_offers import DOWNLOADS, WAN_22_DOWNLOADS, WAN_DOWNLOADS
from ...anima_core.training.settings import OutputSettings
from ..widgets import widget_values
from .datasets import add_datasets
from .draft import Draft
from .models import Models, add_models, fields_without_widgets
from .notes import Notes
from .settings import Groups, add_training

_CACHE = "AnimaCacheDataset"
_ADAFACTOR = {"relative_step": True, "scale_parameter": True}
"""Its own defaults. The node has others."""


def _respelled(run: Run, notes: Notes) -> Run:
    """Replace the settings that the nodes do not support with equivalent ones. What is learned stays the same."""
    settings = run.settings
    sources = run.sources
    optimizer = settings.optimizer
    noise = settings.noise
    lora = settings.lora
    same = []
    if optimizer.schedule == "constant_with_warmup":
        optimizer = replace(optimizer, schedule="constant")
        same.append("lr_scheduler = constant_with_warmup is constant, which has a warm-up too")
    if optimizer.kind == "adafactor":
        optimizer = replace(optimizer, arguments=tuple((_ADAFACTOR | dict(optimizer.arguments)).items()))
    if optimizer.max_grad_norm == math.inf:
        optimizer = replace(optimizer, max_grad_norm=0)
        same.append("max_grad_norm = inf is 0, which is off")
    if lora and lora.max_norm == math.inf:
        lora = replace(lora, max_norm=0)
        same.append("scale_weight_norms = inf is 0, which is off")
    if noise.weighting_scheme == "none":
        noise = replace(noise, weighting_scheme="uniform")
        same.append("weighting_scheme = none is uniform")
    sizes = {source.batch_size or settings.batch_size for source in sources}
    if len(sizes) == 1 and any(source.batch_size for source in sources):
        settings = replace(settings, batch_size=min(sizes))
        sources = tuple(replace(s, batch_size=None) for s in sources)
        moved = f"the datasets' batch_size = {settings.batch_size} is on the training node"
        same += [moved] if settings.batch_size != run.settings.batch_size else []
    if same:
        notes.differs.append(f"Only in spelling: {'; '.join(same)}.")
    return replace(run, settings=replace(settings, optimizer=optimizer, noise=noise, lora=lora), sources=sources)


def _add_cache(draft: Draft, group: Group, run: Run, dataset: Link, models: Models) -> Link:
    wanted = widget_values(run.caching) | {"chunk_size": run.vae_chunk_size}
    widgets = draft.widgets(_CACHE, wanted)
    draft.notes.compare("Cache", wanted, widgets, widget_values(CacheSettings()) | {"chunk_size": 0})
    return group.add(_CACHE, dataset=dataset, **models.encoders, **models.vision, **widgets)[0]


def _note_the_rest(run: Run, notes: Notes) -> None:
    """Note the keys that the host decides by itself."""
    folder = run.settings.output.folder
    plain = Run(ModelFiles(), (), run.settings, folder / "cache", run.vae_chunk_size)
    got = spell(RUN_KEYS, {"run": plain, "files": replace(run.files, **fields_without_widgets(run))})
    wanted = spell(RUN_KEYS, {"run": run, "files": run.files})
    notes.compare("Models and devices", wanted, got, got, harmless=wanted)
    instead = f", and not in {folder.as_posix()}" if folder != OutputSettings.folder else ""
    kind = run.settings.method.folder
    notes.differs.append(f"The result is saved in ComfyUI's output/{kind}{instead}.")


def workflow_of(run: Run, draft: Draft, title: str) -> dict[str, Any]:
    """`title` heads the notes."""
    family = likely_family(None, run.family)
    has_nodes = family in (DEFAULT_FAMILY, WAN, WAN_5B)
    require(has_nodes, f"There is no workflow for the {family.name} family. Use `anima train`.")
    graph = draft.graph
    run = _respelled(run, draft.notes)
    start = graph.group(title, 420)
    models = add_models(draft, graph.group("Models", 380), run)
    settings = graph.group("Training settings", 380, below=True)
    dataset = add_datasets(draft, run.sources, not run.settings.slider.uses_prompts)
    groups = Groups(settings, graph.group("Cache, previews and checkpoints"), graph.group("Train", 640))
    cache = _add_cache(draft, groups.cache, run, dataset, models)
    add_training(draft, groups, run.settings, family.sampler, models, cache)
    if not draft.is_own_run:
        _note_the_rest(run, draft.notes)
    draft.notes.add_to(start, draft.files.clean)
    return for_canvas(graph, draft.schemas, DOWNLOADS | WAN_DOWNLOADS | WAN_22_DOWNLOADS)

"""From the contents of a run file to a `Run`. Everything that is wrong with it is raised as one error."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from ..base.errors import AnimaError, Problems, require
from ..base.keys import gather, note_merged
from ..base.notes import Kind, Note, as_note, no_effect
from ..base.paths import user_cache_folder
from ..base.toml_file import blaming
from ..data.cache.settings import CacheSettings
from ..data.intake.given import BLANK_REPEATS, blank_folder
from ..data.media.clips import USUAL_RATE
from ..data.sources.dataset import Source
from ..data.sources.dataset_keys import SOURCE_FIELDS
from ..data.sources.dataset_toml import source_values
from ..families import DEFAULT_FAMILY, family_of_run
from ..families.contract import Family
from ..methods.lllite.settings import LLLiteSettings
from ..pipeline.model_files import ModelFiles
from ..pipeline.prompts import with_trigger
from ..runs.record import records_named
from ..training.run import Run
from ..training.settings import OutputSettings, TrainSettings
from . import musubi
from .dataset_file import (
    UNMARKED_MASKS,
    Locate,
    beside_or_here,
    dataset_sources,
    folder_sources,
    has_unmarked_masks,
    make_source,
    read_dataset_file,
    without_unused_masks,
)
from .flags import overridden
from .guis.layouts import Context, flat_values
from .guis.schedules import with_own_schedule
from .guis.tools import Values, tools_of
from .guis.translation import refuse_other_training, shared_tools, translated, usual_name
from .run_keys import FORMAT_VERSION, RUN_KEYS
from .run_settings import Groups, read_settings

_FOLDER_KEYS = ("train_data_dir", "reg_data_dir", "in_json")


def _values(document: Mapping[str, Any], flags: Mapping[str, Any], context: Context) -> tuple[Values, Values]:
    """Return the run's flat values under our keys, and the tables of the datasets that the file has itself."""
    is_dataset_file = bool(document) and document.keys() <= {"general", "datasets", "subsets"}
    require(not is_dataset_file, "this is a dataset file. Name it as dataset_config in a run file.")
    flags = {usual_name(key, RUN_KEYS): value for key, value in flags.items()}
    values = overridden(flat_values(document, context), flags)
    tools = tools_of({**document, **flags})
    version = values.get("run_file_version", FORMAT_VERSION)
    require(version == FORMAT_VERSION, f"run_file_version is {version!r}, which needs a newer Anima Nodes.")
    sections = {f"[{key}]": value for key, value in document.items() if isinstance(value, dict)}
    refuse_other_training(values | sections, [*tools, *shared_tools()])
    tables: Values = {key: values.pop(key) for key in ("general", "datasets", "subsets") if key in values}
    return translated(with_own_schedule(values), RUN_KEYS, context.note, context.problems, tools), tables


def _family(values: Values, context: Context) -> Family[Any]:
    model = None
    with suppress(AnimaError):  # the model's path is checked with the others
        model = _grouped(values, lambda message: None, Problems())["files"].get("model")
        model = model and context.locate(model)
    return family_of_run(model, values)


def _grouped(values: Values, note: Callable[[str], None], problems: Problems) -> Groups:
    """Parse the values into their groups, with musubi-tuner's keys under sd-scripts' names."""
    groups = gather(values, RUN_KEYS, note, problems)
    for key, value in groups["renamed"].items():
        group, name, _ = RUN_KEYS.fields[usual := musubi.RENAMED[key]]
        problems.require(groups[group].setdefault(name, value) == value, f"{key} and {usual} differ. Keep one.")
    for usual, value in (musubi.SWITCHES[key] for key, is_on in groups["switches"].items() if is_on):
        group, name, _ = RUN_KEYS.fields[usual]
        groups[group].setdefault(name, value)
    if values.get("optimizer_type") and "optimizer" not in groups["special"]:
        groups["special"].pop("optimizer_args", None)  # they cannot be checked for an optimizer that is refused
    return groups


def _files(groups: Groups, values: Values, family: Family[Any], context: Context) -> ModelFiles:
    problems = context.problems
    located = dict(groups["files"])
    for name, value in groups["files"].items():
        with problems.collecting():
            if isinstance(value, Path):
                located[name] = context.locate(value)
            elif name == "task":
                located[name] = family.parse_task(value)
    loras, multipliers = (groups["special"].get(name, ()) for name in ("base_weights", "multipliers"))
    problems.require(
        not loras or len(multipliers) <= len(loras), "base_weights_multiplier has more entries than base_weights."
    )
    with problems.collecting():
        located["merged"] = tuple(zip(map(context.locate, loras), chain(multipliers, repeat(1.0)), strict=False))
    has_encoder = any(values.get(key) for key in ("qwen3", "t5", "text_encoder"))
    problems.require(has_encoder, _missing("qwen3", ", or t5 for Wan: the text encoder's file"))
    problems.require(values.get("vae"), _missing("vae", ", the VAE's file"))
    return ModelFiles(**located)


def _missing(key: str, more: str) -> Note:
    return Note(f"it needs {key}{more}.", Kind.MISSING_KEY, [key])


def _sources(
    groups: Groups, values: Values, tables: Values, locate: Locate, context: Context, is_from_prompts: bool
) -> list[Source]:
    path = context.file
    note = context.note
    dataset_file, reg_folder = (groups["special"].get(name) for name in ("dataset_file", "reg_folder"))
    if not (dataset_file or tables):
        if is_from_prompts and not any(map(values.get, _FOLDER_KEYS)):
            blank = {"folder": blank_folder(user_cache_folder()), "repeats": BLANK_REPEATS}
            return [make_source(groups | {"source": groups["source"] | blank})]
        is_named = any(values.get(key) for key in ("train_data_dir", "in_json", "dataset_config"))
        context.problems.require(is_named, _missing("train_data_dir", " or dataset_config"))
        if not groups["source"].keys() & {"folder", "metadata_file"}:
            make_source(groups | {"source": groups["source"] | {"folder": Path()}})  # for its other problems
            return []
        return folder_sources(groups, path, locate, note, reg_folder and locate(reg_folder, path))
    if ignored := [key for key in _FOLDER_KEYS if values.get(key)] + (
        ["[[datasets]]"] if dataset_file and tables else []
    ):
        winner = "dataset_config" if dataset_file else "each subset"
        note(no_effect(ignored, f"{winner} names the folders"))
    defaults = {key: values[key] for key, field in SOURCE_FIELDS.items() if field.name in groups[field.group]}
    defaults["num_repeats"] = groups["source"].get("repeats", 1)
    if dataset_file:
        return read_dataset_file(locate(dataset_file, path), note, defaults, locate)
    return dataset_sources(tables, path, note, defaults, locate)


def _as_control_training(
    settings: TrainSettings, sources: list[Source], note: Callable[[str], None]
) -> tuple[TrainSettings, list[Source]]:
    """Without `masked_loss` and a LoRA, sd-scripts' `conditioning_data_dir` holds a ControlNet-LLLite's images."""
    if not settings.lllite:
        note(
            "With conditioning_data_dir and no network_module, this run trains a ControlNet-LLLite. If "
            "those images are loss masks, write masked_loss = true."
        )
    controlled = [
        replace(one, control_folder=one.pictures.mask_folder, pictures=replace(one.pictures, mask_folder=None))
        if has_unmarked_masks([one])
        else one
        for one in sources
    ]
    return replace(settings, lllite=settings.lllite or LLLiteSettings()), controlled


def _with_triggers(settings: TrainSettings, sources: list[Source]) -> TrainSettings:
    """Give the previews the dataset's first trigger word."""
    word = next((source.wording.trigger for source in sources if source.wording.trigger), "")
    prompts = tuple(replace(one, prompt=with_trigger(one.prompt, word)) for one in settings.previews.prompts)
    return replace(settings, previews=replace(settings.previews, prompts=prompts))


def _own_frame_rate(values: Values, family: Family[Any], output: OutputSettings) -> int | None:
    """The default of `target_fps` for a model whose rate is not the usual one, unless the run has begun without it."""
    is_stated = "target_fps" in values or "run_file_version" in values  # our own files leave out the usual rate
    if is_stated or family.frame_rate in (0, USUAL_RATE):
        return None
    has_begun = any(run.revision == 1 for run in records_named(output.folder, output.name))
    return None if has_begun else family.frame_rate


def _note_overruled(flags: Mapping[str, Any], groups: Groups, sources: list[Source], context: Context) -> None:
    """A dataset file wins over flags, as in sd-scripts. Say so for each flag that it overrules."""
    names = {key: key for key in SOURCE_FIELDS} | {"train_batch_size": "batch_size", "dataset_repeats": "num_repeats"}
    for key in filter(names.__contains__, flags):
        group, name, _ = RUN_KEYS.fields[key]
        taken = [source_values(source).get(names[key]) for source in sources]
        if not isinstance(asked := groups[group].get(name), Path) and None not in taken and asked not in taken:
            context.note(no_effect([f"--{key}"], f"the dataset's own {names[key]} wins"))


def _run(document: Mapping[str, Any], flags: Mapping[str, Any], locate: Locate, context: Context) -> Run:
    note = context.note
    problems = context.problems
    values, tables = _values(document, flags, context)
    family = _family(values, context)
    with_defaults = family.with_run_defaults({"dataset_config": bool(tables)} | values)
    values = {key: value for key, value in with_defaults.items() if key != "dataset_config" or key in values}
    if any(value and RUN_KEYS.fields[key].group == "lllite" for key, value in values.items() if key in RUN_KEYS.fields):
        values = {key: value for key, value in values.items() if key != "masked_loss" or value}
    if not (tables or values.get("dataset_config")):
        values = without_unused_masks(values, note)
    musubi.note_timestep_range(values, note)
    groups = _grouped(values, note, problems)
    settings = read_settings(groups, context.locate, note, family.sampler, problems)
    files = _files(groups, values, family, context)
    caching = problems.build(CacheSettings, groups["cache"])
    if rate := _own_frame_rate(values, family, settings.output):
        values["target_fps"] = groups["clips"]["rate"] = float(rate)
    sources: list[Source] = []
    with problems.collecting():
        sources = _sources(groups, values, tables, locate, context, settings.slider.uses_prompts)
    if has_unmarked_masks(sources) and "run_file_version" not in values:  # our own files mean masks
        if settings.lora:
            note(UNMARKED_MASKS)
        else:
            settings, sources = _as_control_training(settings, sources, note)
    problems.raise_any()
    settings = _with_triggers(settings, sources)
    _note_overruled(flags, groups, sources, context)
    places = {"cache_folder": settings.output.folder / "cache", **groups["run"]}
    name = "" if family is DEFAULT_FAMILY else family.name
    return Run(files, tuple(sources), settings, **places, caching=caching or CacheSettings(), family=name)


def run_from_document(
    document: Mapping[str, Any],
    path: Path,
    note: Callable[[str], None],
    locate: Locate = beside_or_here,
    flags: Mapping[str, Any] | None = None,
) -> Run:
    """Make a run from the contents of the file at `path`, which may have a dataset file's tables too.

    `flags` are keys and values that override the file's. A file that is refused gives no notes.
    """
    notes: list[str] = []
    with blaming(path):
        run = _run(document, flags or {}, locate, Context(path, lambda to: locate(to, path), notes.append, Problems()))
    if run.settings.method.freezes_model:  # control images have made it an LLLite
        notes = [one for one in notes if as_note(one).kind is not Kind.FULL_FINE_TUNE]
    note_merged(notes, note)
    return run

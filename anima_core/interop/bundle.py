"""Exporting a run to one folder, with relative paths, to take to another machine."""

from __future__ import annotations

import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..base.callbacks import QUIET, Observer, stop_if_asked
from ..base.errors import AnimaError, require
from ..base.paths import readable
from ..base.threads import in_threads
from ..data.media.clips import Clip
from ..data.media.image_files import image_suffixes, strict_decoding
from ..data.media.stripping import Unstrippable, copy_stripped
from ..data.media.video_files import VIDEO_SUFFIXES
from ..data.sources.dataset import Dataset, Source
from ..data.sources.scan import files_read, scan
from ..evaluation.scoring.embedding import CONFIG, WEIGHTS
from ..families import DEFAULT_FAMILY
from ..families.contract import Family
from ..methods.lora.files import adapter_paths
from ..training.run import Run
from ..training.settings import METHODS
from ..weights.tensor_file import SUFFIX
from .run_file import read_run_file, write_run

MODEL_FOLDERS = {
    "model": "diffusion_models",
    "high_noise_model": "diffusion_models",
    "llm_adapter": "diffusion_models",
    "text_encoder": "text_encoders",
    "vae": "vae",
    "image_encoder": "clip_vision",
}
_TOKENIZER_FILES = ("*token*.json", "vocab.json", "merges.txt", "spiece.model")


def _folders(source: Source) -> list[Path]:
    listing = source.metadata_file and source.metadata_file.parent
    return [Path(os.path.abspath(p)) for p in (source.folder, *source.side_folders, listing) if p]


def _roots(sources: Iterable[Source]) -> list[Path]:
    """List the outermost folders. Nested ones are copied with them, as nesting decides which source has an image."""
    places = dict.fromkeys(place for source in sources for place in _folders(source))
    return [place for place in places if not any(parent in places for parent in place.parents)]


def _places(sources: Iterable[Source]) -> dict[Path, Path]:
    return {root: Path("data", str(number), root.name) for number, root in enumerate(_roots(sources), 1)}


def left_out_folders(sources: Iterable[Source]) -> list[str]:
    """Where the dataset's folders belong in a run that was exported without them."""
    return [place.as_posix() for place in _places(sources).values()]


def _trained_files(dataset: Dataset) -> dict[Path, list[Clip]]:
    """List the images, videos, masks and controls that are trained, each with its clips."""
    trained: dict[Path, list[Clip]] = defaultdict(list)
    for item in dataset.items:
        clips = trained[Path(os.path.abspath(item.path))]
        if item.clip:
            clips.append(item.clip)
        for companion in filter(None, (item.mask, item.control)):
            trained.setdefault(Path(os.path.abspath(companion.path)), [])
    return trained


def _copy(files: Mapping[Path, Path], needed: Mapping[Path, Sequence[Clip]], observer: Observer) -> None:
    """Images and videos lose their metadata. One that cannot is left out, unless it is `needed`."""
    media = image_suffixes() | VIDEO_SUFFIXES

    def copy(source: Path) -> None:
        target = files[source]
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            if source in needed or source.suffix.lower() in media:
                copy_stripped(source, target, needed.get(source, ()), observer)
            else:
                shutil.copyfile(source, target)
        except Unstrippable as error:
            require(source not in needed, f"{error} Convert it, or export without the dataset.")
        except OSError as error:
            raise AnimaError(f"Cannot copy {source} to {target.parent}: {error.strerror}.") from error

    with strict_decoding(), closing(in_threads(copy, files)) as copied:
        for done, _ in enumerate(copied, 1):
            stop_if_asked(observer)
            observer.progress("Copying", done, len(files))


def _contents(dataset: Dataset) -> list[object]:
    return [
        (
            [(file.digest, file.corrections) for file in (item, item.mask, item.control) if file],
            item.clip and item.clip.made_by(),
            item.caption,
            item.bucket,
            item.repeats,
        )
        for item in dataset.items
    ]


def _write(folder: Path, run: Run, dataset: Dataset, with_data: bool, observer: Observer, family: Family[Any]) -> None:
    moved = {root: folder / place for root, place in _places(run.sources).items()}

    def inside(path: Path) -> Path:
        path = Path(os.path.abspath(path))
        return next(place / path.relative_to(root) for root, place in moved.items() if path.is_relative_to(root))

    def source_inside(source: Source) -> Source:
        places = source.pictures.mask_folder, source.metadata_file, source.control_folder
        masks, listing, controls = (path and inside(path) for path in places)
        pictures = replace(source.pictures, mask_folder=masks)
        return replace(
            source, folder=inside(source.folder), pictures=pictures, metadata_file=listing, control_folder=controls
        )

    read = (Path(os.path.abspath(path)) for path in files_read(run.sources, run.cache_folder)) if with_data else ()
    files = {path: inside(path) for path in read if path.is_file() and any(map(path.is_relative_to, moved))}
    settings = run.settings
    models = run.files
    prompts = list(run.settings.previews.prompts)
    needed = _trained_files(dataset)
    for index, image in ((index, Path(p.image_path)) for index, p in enumerate(prompts) if p.image_path):
        place = files.setdefault(image, folder / "previews" / f"{index + 1}{image.suffix}")
        needed.setdefault(image, [])
        prompts[index] = replace(prompts[index], image_path=str(place))
    settings = replace(settings, previews=replace(settings.previews, prompts=tuple(prompts)))
    for name in METHODS:
        if start := getattr(method := getattr(settings, name), "start", None):
            files |= {path: folder / path.name for path in adapter_paths(start)}
            settings = replace(settings, **{name: replace(method, start=files[start])})
    if fast := settings.fast_sampling.lora:
        files |= {path: folder / "preview_lora" / path.name for path in adapter_paths(fast)}
        settings = replace(settings, fast_sampling=replace(settings.fast_sampling, lora=files[fast]))
    if encoder := settings.evaluation.encoder:
        files |= {encoder / name: folder / "evaluation_encoder" / name for name in (CONFIG, WEIGHTS)}
        settings = replace(settings, evaluation=replace(settings.evaluation, encoder=folder / "evaluation_encoder"))
    output = replace(settings.output, folder=folder / "output")
    tracking = replace(settings.tracking, folder=None)
    for name, kind in MODEL_FOLDERS.items():
        if path := getattr(models, name):
            models = replace(models, **{name: folder / "models" / kind / path.name})
    for number, (path, _) in enumerate(models.merged, 1):
        files = {one: folder / "merged" / str(number) / one.name for one in adapter_paths(path)} | files
    models = replace(models, merged=tuple((files[path], strength) for path, strength in models.merged))
    for name in ("qwen3_tokenizer", "t5_tokenizer"):
        if path := getattr(models, name):
            files |= {file: folder / name / file.name for pattern in _TOKENIZER_FILES for file in path.glob(pattern)}
            moved_to: dict[str, Any] = {name: folder / name}
            models = replace(models, **moved_to)
    sources = tuple(map(source_inside, run.sources))
    portable = Run(models, sources, replace(settings, output=output, tracking=tracking), folder / "cache")
    _copy(files, needed, observer)
    portable = replace(portable, caching=run.caching if not with_data else replace(run.caching, sd_scripts="off"))
    file = write_run(
        folder / f"{output.name}{SUFFIX}", portable, lambda p: readable(p.relative_to(folder).as_posix()), family
    )
    if with_data:
        for place in (place for source in sources for place in _folders(source)):
            place.mkdir(parents=True, exist_ok=True)  # it may hold nothing that is read
        copied = scan(read_run_file(file, lambda note: None).sources, observer)
        require(
            _contents(copied) == _contents(dataset) and all(i.path.is_relative_to(folder) for i in copied.items),
            "The dataset's copy would train other images than the dataset does, as when a metadata file has full "
            "paths. Export without the dataset, and bring it over yourself.",
        )
    else:
        for root, place in moved.items():
            observer.note(f"Put the folder {root.name} at {place.relative_to(folder).as_posix()}.")


def write_bundle(
    folder: Path,
    run: Run,
    dataset: Dataset,
    with_data: bool = True,
    observer: Observer = QUIET,
    family: Family[Any] = DEFAULT_FAMILY,
) -> None:
    """Export a run into a new folder, without the models."""
    folder = Path(os.path.abspath(folder))
    require(not folder.exists(), f"{folder} exists already.")
    require(not run.files.remark, run.files.remark)
    named = {"diffusion model": run.files.model, "text encoder": run.files.text_encoder, "VAE": run.files.vae}
    for what, path in named.items():
        require(path is not None, f"The {what} did not come straight from a file, so a run file cannot name it.")
    try:
        _write(folder, run, dataset, with_data, observer, family)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise

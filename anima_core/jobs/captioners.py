"""Finding and loading the model that captions."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import torch

from ..base.callbacks import Observer
from ..base.errors import AnimaError, require
from ..base.messages import say
from ..base.toml_file import read_json
from ..base.values import clean_path
from ..data.captioning import tagger
from ..data.captioning.sentences import load_vision_language_model
from ..data.captioning.settings import SENTENCES_ONLY, TAGGER_ONLY, Captioner, CaptionerSettings
from ..data.captioning.tags import read_tags
from ..pipeline.models import Models
from ..weights.tensor_file import SUFFIX, open_weights
from .hub import CONFIG, download_repository

LISTED = {
    "SmilingWolf/wd-vit-tagger-v3": "tags, 0.4 GB",
    "SmilingWolf/wd-vit-large-tagger-v3": "tags, 1.3 GB",
    "SmilingWolf/wd-eva02-large-tagger-v3": "tags, 1.3 GB",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "sentences, 0.5 GB",
    "Qwen/Qwen3-VL-2B-Instruct": "sentences, 4.3 GB",
    "Qwen/Qwen3-VL-4B-Instruct": "sentences, 8.9 GB",
}
"""The only models that a workflow can have downloaded."""
DEFAULT_MODEL = next(iter(LISTED))
SENTENCES_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_DATA = (".json", ".txt", ".jinja", ".model", SUFFIX)
_INDEX = f"model{SUFFIX}.index.json"
_TOKENIZERS = (["tokenizer.json"], ["tokenizer.model"], ["vocab.json", "merges.txt"])


def needed_files(names: list[str]) -> Sequence[str]:
    """Choose a repository's data files. Code and pickles are never fetched."""
    require(
        CONFIG in names and any(name.endswith(SUFFIX) for name in names),
        f"That repository has no {CONFIG} with {SUFFIX} weights.",
    )
    require(
        tagger.TAGS in names or any(name.endswith("processor_config.json") for name in names),
        f"That repository has neither a tagger's {tagger.TAGS} nor a vision-language model's processor.",
    )
    return tagger.FILES if tagger.TAGS in names else [name for name in names if name.endswith(_DATA)]


def _weights_in(folder: Path) -> set[str]:
    """The files that a model's weights should be in."""
    with suppress(AnimaError, AttributeError, KeyError, TypeError):
        return set(map(str, read_json(folder / _INDEX, lambda note: None)["weight_map"].values()))
    return {f"model{SUFFIX}"}


def _is_whole(weights: Path) -> bool:
    try:
        open_weights(weights)
    except AnimaError:
        return False
    return True


def _has_chat_template(folder: Path) -> bool:
    in_configs = (b'"chat_template"' in file.read_bytes() for file in folder.glob("*_config.json") if file.is_file())
    return any(file.is_file() for file in folder.glob("chat_template.*")) or any(in_configs)


def is_complete(folder: Path) -> bool:
    """Whether a folder has all that loading needs. Another program's download may have stopped at any file."""
    names = {path.name for path in folder.glob("*") if path.is_file()}
    if CONFIG not in names or not all(_is_whole(folder / name) for name in _weights_in(folder)):
        return False
    has_processor = any(name.endswith("processor_config.json") for name in names)
    has_tokenizer = "tokenizer_config.json" in names and any(map(names.issuperset, _TOKENIZERS))
    return tagger.TAGS in names or (has_processor and has_tokenizer and _has_chat_template(folder))


def tagger_for(models: Models, observer: Observer) -> tagger.Tagger | None:
    """Load the tagger that knows what these models draw, on the CPU. Without a copy or a network there is none."""
    if not models.profile.tagger:
        return None
    try:
        folder = model_folder(models.profile.tagger, observer, models.captioner_folders)
    except AnimaError as error:
        observer.note(say("Without the tagger, the scores cannot see an ignored pose or outfit. {error}", error=error))
        return None
    return tagger.load_tagger(folder, CaptionerSettings(), torch.device("cpu"), observer)


def known_tags(folders: Sequence[Path]) -> list[str]:
    """List the tags of a tagger that is on this machine, the commonest first. Nothing is downloaded."""
    from huggingface_hub import cached_assets_path, try_to_load_from_cache

    tables = [table for folder in folders for table in folder.glob(f"*/{tagger.TAGS}")]
    for name in LISTED:
        if isinstance(cached := try_to_load_from_cache(name, tagger.TAGS), str):
            tables.append(Path(cached))
    with suppress(AnimaError, OSError):
        tables += cached_assets_path("anima_nodes").parent.glob(f"*/*/{tagger.TAGS}")
        return [tag.name for table in tables[:1] for tag in read_tags(table)]
    return []


def model_folder(model: str, observer: Observer, folders: Sequence[Path] = ()) -> Path:
    """`model` is a folder, a name on the hub, or a listed model's name without its owner.

    One of `folders` may have it already under its name. Whatever that lacks is fetched.
    """
    if os.path.isdir(folder := clean_path(model)):
        return folder
    name = next((name for name in LISTED if name.lower().endswith(f"/{model.lower()}")), model)
    require(
        bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)) and not os.path.lexists(folder),
        f"{model} is neither a model's folder nor a name on the Hugging Face hub, such as {DEFAULT_MODEL}.",
    )
    places = [folder / name.rpartition("/")[2] for folder in folders]
    other = DEFAULT_MODEL if name == SENTENCES_MODEL else SENTENCES_MODEL
    advice = say(
        "Check the connection, or put its files into {folder}. You can also choose another captioner, such as {other}.",
        folder=places[0] if places else "a folder, and name that instead",
        other=other.partition("/")[2],
    )
    try:
        return download_repository(name, needed_files, is_complete, observer, list(filter(Path.is_dir, places)))
    except (AnimaError, OSError, ValueError) as error:
        raise AnimaError(
            say("This machine has no complete copy of {name}. {error} {advice}", name=name, error=error, advice=advice)
        ) from error


def note_idle(settings: CaptionerSettings, is_tagger: bool, observer: Observer) -> None:
    others = SENTENCES_ONLY if is_tagger else TAGGER_ONLY
    if idle := [f.name for f in fields(settings) if f.name in others and getattr(settings, f.name) != f.default]:
        observer.note(f"No effect from {' and '.join(idle)}: this model writes {'tags' if is_tagger else 'sentences'}.")


def load_captioner(folder: Path, settings: CaptionerSettings, device: torch.device, observer: Observer) -> Captioner:
    is_tagger = (folder / tagger.TAGS).exists()
    note_idle(settings, is_tagger, observer)
    return (tagger.load_tagger if is_tagger else load_vision_language_model)(folder, settings, device, observer)

"""Finding and loading the model that captions."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

import torch

from ..base.callbacks import Observer
from ..base.errors import AnimaError, require
from ..base.values import clean_path
from ..captioning import tagger
from ..captioning.sentences import load_vision_language_model
from ..captioning.settings import SENTENCES_ONLY, TAGGER_ONLY, Captioner, CaptionerSettings
from ..weights.tensor_file import SUFFIX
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
_DATA = (".json", ".txt", ".jinja", ".model", SUFFIX)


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


def model_folder(model: str, observer: Observer) -> Path:
    """`model` is a folder, a name on the hub, or a listed model's name without its owner."""
    if os.path.isdir(folder := clean_path(model)):
        return folder
    name = next((name for name in LISTED if name.lower().endswith(f"/{model.lower()}")), model)
    require(
        bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)) and not os.path.lexists(folder),
        f"{model} is neither a model's folder nor a name on the Hugging Face hub, such as {DEFAULT_MODEL}.",
    )
    return downloaded(name, observer, "Or download its files into a folder, and name that as --model.")


def downloaded(repository: str, observer: Observer, advice: str) -> Path:
    try:
        return download_repository(repository, needed_files, observer)
    except (AnimaError, OSError, ValueError) as error:
        raise AnimaError(f"This machine has no copy of {repository}. {error} {advice}") from error


def note_idle(settings: CaptionerSettings, is_tagger: bool, observer: Observer) -> None:
    others = SENTENCES_ONLY if is_tagger else TAGGER_ONLY
    if idle := [f.name for f in fields(settings) if f.name in others and getattr(settings, f.name) != f.default]:
        observer.note(f"No effect from {' and '.join(idle)}: this model writes {'tags' if is_tagger else 'sentences'}.")


def load_captioner(folder: Path, settings: CaptionerSettings, device: torch.device, observer: Observer) -> Captioner:
    is_tagger = (folder / tagger.TAGS).exists()
    note_idle(settings, is_tagger, observer)
    return (tagger.load_tagger if is_tagger else load_vision_language_model)(folder, settings, device, observer)

"""Recognising a run on another machine.

A run's identity hashes the loaded weights, so it changes with the dtypes that a device chooses and with the loader.
Its portable identity hashes the model files in their place, and leaves out the precision and the order of the images.
Only runs that have been exported have one.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch

from ...base.callbacks import QUIET, Observer
from ...base.checksums import sha256_of
from ...base.errors import AnimaError
from ...base.hashing import key_of
from ...data.cache.building import CachedDataset
from ...data.cache.plan import CachePlan
from ...data.cache.settings import CacheSettings
from ...data.sources.dataset import Dataset
from ...pipeline.model_files import ModelFiles
from ..identity import Identity, identify
from ..settings import TrainSettings

Portable = Mapping[str, str]
"""A recipe, with two more entries: the hash of the whole, and that of the validation set."""
KEY, HELD_OUT = "key", "held out"

_hashes: dict[tuple[Path, int, int, int], str] = {}


def file_hash(path: Path, observer: Observer = QUIET) -> str:
    """The SHA-256 of a file, which is remembered while the file stays the same."""
    try:
        stat = path.stat()
        if (stamp := (path.absolute(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)) not in _hashes:
            _hashes[stamp] = sha256_of(path, observer)
    except OSError as error:
        raise AnimaError(f"Cannot read {path}: {error.strerror}.") from error
    return _hashes[stamp]


def _hash_of(path: Path | None, observer: Observer) -> list[str]:
    files = sorted(path.glob("*.safetensors")) if path and path.is_dir() else filter(None, [path])
    return [file_hash(file, observer) for file in files]


def portable_identity(
    files: ModelFiles,
    dataset: Dataset,
    caching: CacheSettings,
    settings: TrainSettings,
    processes: int = 1,
    observer: Observer = QUIET,
) -> Portable:
    """It is empty if the models are more than their files."""
    if files.remark or not (files.model and files.text_encoder and files.vae):
        return {}
    merged = [(_hash_of(path, observer), float(strength)) for path, strength in files.merged]
    base = key_of(_hash_of(files.model, observer), _hash_of(files.llm_adapter, observer), merged)
    base = key_of(base, _hash_of(files.high_noise_model, observer)) if files.high_noise_model else base
    controls = sorted((item.digest, item.control.digest) for item in dataset.items if item.control)
    codec = key_of(_hash_of(files.vae, observer), _hash_of(files.image_encoder, observer), controls)
    plan = CachePlan(Path(), key_of(_hash_of(files.text_encoder, observer), caching.token_counts), codec)
    items = sorted(map(plan.add, dataset.items), key=lambda c: (c.latents.stem, c.text.stem, c.item.repeats))
    data = CachedDataset(dataset, Path(), tuple(items), plan.add_text(""), (0, 0))
    identity = identify(base, data, settings, torch.float32, processes)
    held = [[path.stem for path in (c.latents, c.text, *c.masks)] for c in items if c.item.held_out]
    return {**identity.recipe, KEY: identity.key, HELD_OUT: key_of(held, settings.validation.most_batches)}


def is_same_run(one: Portable, other: Portable) -> bool:
    return KEY in one and one[KEY] == other.get(KEY)


def differences(now: Portable, earlier: Portable) -> str:
    new, old = ({name: text for name, text in one.items() if name not in (KEY, HELD_OUT)} for one in (now, earlier))
    return Identity("", new).differences(old)

"""Weights as models are published: one file, numbered shards, a Hugging Face folder, or a PyTorch `.pth`."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..base.errors import AnimaError, first_line, require
from ..base.text_file import read_text
from .lazy import Weights
from .tensor_file import SUFFIX, open_weights

_SHARD = re.compile(r"(.+)-[0-9]{5}-of-([0-9]{5})\.safetensors")


def open_sharded(path: Path) -> Weights:
    """Open a safetensors file. If it is a numbered shard, open all the shards."""
    if not (match := _SHARD.fullmatch(path.name)):
        return open_weights(path)
    names = (f"{match[1]}-{number:05}-of-{match[2]}{SUFFIX}" for number in range(1, max(int(match[2]), 1) + 1))
    return replace(reduce(Weights.joined, (open_weights(path.with_name(name)) for name in names)), name=path.name)


def open_pickled(path: Path) -> Weights:
    """Open a `.pth` without running its code. It is memory-mapped while the result lives, and reads are copies."""
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except OSError as error:
        raise AnimaError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # the unpickler raises many kinds
        raise AnimaError(
            f"{path} is cut off, or holds more than tensors ({first_line(error)[:80]}). Use a {SUFFIX} file."
        ) from error
    stored = stored.get("state_dict", stored) if isinstance(stored, dict) else stored
    is_flat = isinstance(stored, dict) and all(isinstance(k, str) and isinstance(t, Tensor) for k, t in stored.items())
    require(is_flat, f"{path} is not a model's weights: it holds more than named tensors.")
    return replace(Weights.of(stored, path.name), read=lambda key: stored[key].detach().clone())


def open_file(path: Path) -> Weights:
    """Open an encoder's or a VAE's file: PyTorch's or safetensors, by its suffix."""
    return open_pickled(path) if path.suffix.lower() in (".pth", ".pt") else open_sharded(path)


def open_pretrained(path: Path) -> tuple[Weights, dict[str, Any]]:
    """Open a file or a Hugging Face folder. Returns the weights, and a folder's `config.json`."""
    if not path.is_dir():
        return open_file(path), {}
    shards = sorted(path.glob(f"model*{SUFFIX}"))
    require(bool(shards), f"{path} is not a Hugging Face model folder: it has no model{SUFFIX}.")
    weights = replace(reduce(Weights.joined, map(open_weights, shards)), name=path.name)
    file = path / "config.json"
    try:
        return weights, {**json.loads(read_text(file).text)} if file.exists() else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise AnimaError(f"{file} is not a model's JSON configuration: {error}") from error

"""Safetensors files, streamed a tensor at a time in both directions.

Nothing is memory-mapped: a mapped file cannot be replaced or deleted on Windows, and a file that is
overwritten while mapped changes a loaded model under its user.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from ..base.callbacks import QUIET, Observer, stop_if_asked
from ..base.errors import AnimaError, require
from ..base.files import Overwrite, atomic
from .kinds import seems_from_bytes
from .lazy import Entry, Weights, raw_bytes

SUFFIX = ".safetensors"
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LONGEST_HEADER, _MAX_DIMENSIONS = 100_000_000, 16


def _size(entry: Entry) -> int:
    return math.prod(entry.shape) * entry.dtype.itemsize


def _sizes(written: object) -> tuple[int, ...]:
    """A shape or offsets that PyTorch takes. An empty tensor's other sides must fit 64 bits too."""
    if not isinstance(written, list) or len(written) > _MAX_DIMENSIONS:
        raise ValueError(written)
    if not all(type(size) is int and 0 <= size < 2**60 for size in written):
        raise ValueError(written)
    if 0 in written and math.prod(filter(None, written)) >= 2**60:
        raise ValueError(written)
    return tuple(written)


def _stamp(file: BinaryIO) -> tuple[int, int]:
    stat = os.fstat(file.fileno())
    return stat.st_size, stat.st_mtime_ns


def _open(path: Path) -> BinaryIO:
    require(not path.is_dir(), f"{path} is a folder, but a {SUFFIX} file is needed.")
    try:
        return path.open("rb")
    except OSError as error:
        raise AnimaError(f"Cannot read {path}: {error.strerror}.") from error


def _require_length(path: Path, have: int, need: int) -> None:
    require(have >= need, f"{path} is cut off, at {have:,} of {need:,} bytes. Download or copy it again.")


def open_weights(path: Path) -> Weights:
    """Read and check the header. Tensors are read when they are asked for."""
    with _open(path) as file:
        stamp, start = _stamp(file), file.read(64)
        length = int.from_bytes(start[:8], "little")
        if start[8:9] != b"{" or length > _LONGEST_HEADER:
            raise AnimaError(f"{path} is not a safetensors file: it seems to be {seems_from_bytes(start)}.")
        _require_length(path, stamp[0], 8 + length)
        file.seek(8)
        text = file.read(length)
    entries, offsets = {}, {}
    try:
        header = json.loads(text)
        metadata = {key: str(value) for key, value in (header.pop("__metadata__", None) or {}).items()}
        for key, spec in header.items():
            require(spec["dtype"] in _DTYPES, f"{path} stores {key} as {spec['dtype']}, which is not supported.")
            entries[key] = Entry(_sizes(spec["shape"]), _DTYPES[spec["dtype"]])
            first, last = _sizes(spec["data_offsets"])
            if last - first != _size(entries[key]):
                raise ValueError(key)
            offsets[key] = 8 + length + first
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise AnimaError(f"{path} has a damaged header. Download or copy it again.") from error
    _require_length(path, stamp[0], max((offsets[key] + _size(entry) for key, entry in entries.items()), default=0))

    def read(key: str) -> Tensor:
        tensor = torch.empty(entries[key].shape, dtype=entries[key].dtype, device="cpu")
        with _open(path) as file:
            require(_stamp(file) == stamp, f"{path} changed while it was being read.")
            file.seek(offsets[key])
            file.readinto(raw_bytes(tensor))  # type: ignore[attr-defined]
        return tensor

    return Weights(path.name, entries, read, metadata)


def _stored_order(weights: Weights) -> list[str]:
    """Widest type first, which keeps every tensor aligned."""
    return sorted(weights.entries, key=lambda key: (-weights.entries[key].dtype.itemsize, key))


def payload_hash(weights: Weights) -> str:
    """The SHA-256 of the bytes that `write_weights` puts after the header."""
    digest = hashlib.sha256()
    for key in _stored_order(weights):
        digest.update(raw_bytes(weights.read(key)))
    return digest.hexdigest()


def stored_bytes(weights: Weights) -> int:
    """Without the header."""
    return sum(map(_size, weights.entries.values()))


def write_weights(
    path: Path, weights: Weights, metadata: dict[str, str], observer: Observer = QUIET, overwrite: Overwrite = True
) -> None:
    keys = _stored_order(weights)
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    offset = 0
    for key in keys:
        entry = weights.entries[key]
        end = offset + _size(entry)
        header[key] = {"dtype": _CODES[entry.dtype], "shape": entry.shape, "data_offsets": (offset, end)}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with atomic(path, overwrite=overwrite) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for done, key in enumerate(keys, 1):
            stop_if_asked(observer)
            file.write(raw_bytes(weights.read(key)))
            observer.progress("Saving", done, len(keys), path.name)

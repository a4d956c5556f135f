"""Reads and writes safetensors files one tensor at a time.

The `safetensors` package validates every header. The tensors' bytes are copied here, because of what it cannot do:

- Write in little RAM. `save_file` takes all tensors at once, so a 28 GB checkpoint needs 28 GB, and it has no progress
  or cancelling. It also orders the metadata at random, so equal results would not be equal files.
- Read a file that is larger than the RAM. For PyTorch it maps the whole file writable, which the system then refuses.
  `backend="pread"` does not, but it is new in 0.8, and ComfyUI accepts 0.4.2.
- Let go of the file. It stays mapped while any tensor from it lives, and Windows cannot replace or delete it meanwhile.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..base.callbacks import QUIET, Observer, stop_if_asked
from ..base.errors import AnimaError, first_line, require
from ..base.files import Overwrite, atomic
from ..base.messages import say
from ..base.paths import readable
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
_METADATA = "__metadata__"
_MAX_HEADER_BYTES = 100_000_000


def _size(entry: Entry) -> int:
    return math.prod(entry.shape) * entry.dtype.itemsize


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


def _read_header(path: Path, file: BinaryIO) -> dict[str, Any]:
    """Return the validated header, and leave `file` at the first tensor.

    The package says "header too large" of a web page and "incomplete metadata" of a partial download, so those causes
    are named first.
    """
    size = _stamp(file)[0]
    start = file.read(64)
    length = int.from_bytes(start[:8], "little")
    if start[8:9] != b"{" or length > _MAX_HEADER_BYTES:
        raise AnimaError(f"{path} is not a safetensors file: it seems to be {seems_from_bytes(start)}.")
    _require_length(path, size, 8 + length)
    file.seek(8)
    try:
        header = json.loads(file.read(length))
        for key, spec in header.items():
            if key != _METADATA:
                require(spec["dtype"] in _DTYPES, f"{path} stores {key} as {spec['dtype']}, which is not supported.")
                _require_length(path, size, 8 + length + spec["data_offsets"][1])
        with safe_open(path, "numpy"):  # maps the file read-only, and only for this line
            return header
    except OSError as error:
        raise AnimaError(f"Cannot read {path}: {first_line(error)}.") from error
    except (SafetensorError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise AnimaError(f"{path} has a damaged header. Download or copy it again.") from error


def open_weights(path: Path) -> Weights:
    """Read and check the header. Tensors are read when they are asked for."""
    with _open(path) as file:
        stamp = _stamp(file)
        header = _read_header(path, file)
        data_start = file.tell()
    metadata = header.pop(_METADATA, None) or {}
    entries = {key: Entry(tuple(spec["shape"]), _DTYPES[spec["dtype"]]) for key, spec in header.items()}
    offsets = {key: data_start + spec["data_offsets"][0] for key, spec in header.items()}

    def read(key: str) -> Tensor:
        tensor = torch.empty(entries[key].shape, dtype=entries[key].dtype, device="cpu")
        with _open(path) as file:
            require(_stamp(file) == stamp, f"{path} changed while it was being read.")
            file.seek(offsets[key])
            file.readinto(raw_bytes(tensor))  # type: ignore[attr-defined]
        return tensor

    return Weights(path.name, entries, read, metadata)


def _stored_order(weights: Weights) -> list[str]:
    """Largest dtype first, which keeps every tensor aligned."""
    return sorted(weights.entries, key=lambda key: (-weights.entries[key].dtype.itemsize, key))


def payload_hash(weights: Weights) -> str:
    """The SHA-256 of the bytes that `write_weights` puts after the header."""
    digest = hashlib.sha256()
    for key in _stored_order(weights):
        digest.update(raw_bytes(weights.read(key)))
    return digest.hexdigest()


def stored_bytes(weights: Weights) -> int:
    """The file's size without its header."""
    return sum(map(_size, weights.entries.values()))


def write_weights(
    path: Path, weights: Weights, metadata: dict[str, str], observer: Observer = QUIET, overwrite: Overwrite = True
) -> None:
    keys = _stored_order(weights)
    header: dict[str, Any] = {_METADATA: {"format": "pt"} | {key: readable(text) for key, text in metadata.items()}}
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
            observer.progress(say("Saving"), done, len(keys), path.name)

"""Dequantizes checkpoints with 8-bit weights, as ComfyUI, musubi-tuner and transformers store them."""

from __future__ import annotations

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..base.errors import AnimaError, require
from .lazy import Entry, Parts, Weights, raw_bytes

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_SCALES = ("scale_weight", "weight_scale", "weight_scale_inv")
_DESCRIPTION, _DESCRIPTIONS = "comfy_quant", "_quantization_metadata"
_UNUSED = ("scale_input", "input_scale", "scaled_fp8", _DESCRIPTION)
"""These keys serve only 8-bit matmuls, and are not needed to dequantize the weights."""
_PLAIN_FORMATS = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise")


def _require_plain_formats(stored: Weights) -> None:
    """Refuse formats that pack or rotate their weights, which would be read as noise."""
    try:
        layers: list[Any] = list(json.loads(stored.metadata.get(_DESCRIPTIONS, "{}")).get("layers", {}).values())
        layers += [json.loads(bytes(raw_bytes(stored.read(k)))) for k in stored.entries if k.endswith(_DESCRIPTION)]
        rotated = (layer.get("convrot") or layer.get("params", {}).get("convrot") for layer in layers)
        formats = {layer.get("format", _PLAIN_FORMATS[0]) for layer in layers} | {"convrot" for one in rotated if one}
    except (ValueError, TypeError, AttributeError) as error:
        raise AnimaError(f"{stored.name} has a damaged description of its quantization. Download it again.") from error
    others = ", ".join(sorted(map(str, formats - set(_PLAIN_FORMATS))))
    require(not others, f"{stored.name} is quantised as {others}. Use a bf16, fp16, fp32 or fp8 file.")


def restricted(stored: Weights, keys: Collection[str]) -> Weights:
    """Keep only these keys, and forget how the other layers are quantized, since that may be an unsupported format."""
    part = stored.renamed(lambda key: key if key in keys else None)

    def is_dropped(layer: str) -> bool:
        return part.prefix_of(f"{layer}.weight") is None and stored.prefix_of(f"{layer}.weight") is not None

    if len(keys) < len(stored.entries) and _DESCRIPTIONS in stored.metadata:
        with suppress(ValueError, LookupError, TypeError, AttributeError):  # `unpacked` names the damage
            layers = json.loads(stored.metadata[_DESCRIPTIONS])["layers"]
            kept = {layer: how for layer, how in layers.items() if not is_dropped(layer)}
            return replace(part, metadata={**stored.metadata, _DESCRIPTIONS: json.dumps({"layers": kept})})
    return part


def _grid(stored: Weights, key: str, scale_key: str) -> tuple[int, int]:
    """How many scales there are down and across a weight: one in all, one for each row, or one for each tile."""
    shape = stored.entries[key].shape
    scale = stored.entries[scale_key]
    rows, columns, *rest = (*scale.shape, 1, 1)
    fits = len(shape) == 2 and rows and columns and shape[0] % rows == shape[1] % columns == 0 and set(rest) <= {1}
    require(
        bool(fits) and scale.dtype.is_floating_point,
        f"{stored.name} has scales of shape {list(scale.shape)} that do not fit {key}, which is {list(shape)}.",
    )
    return rows, columns


def row_scales(scale: Tensor, rows: int) -> Tensor:
    """Expand a per-tensor or per-group scale to one for each row."""
    return scale.float().reshape(-1, 1).repeat_interleave(rows // scale.numel(), dim=0)


def unpacked(stored: Weights) -> Weights:
    """Dequantize 8-bit weights to bf16 as they are read. Other files are returned unchanged."""
    _require_plain_formats(stored)
    pairs = ((key, key.removesuffix("weight") + name) for key in stored.entries for name in _SCALES)
    scales = {key: scale for key, scale in pairs if key.endswith(".weight") and scale in stored.entries}
    grids = {key: _grid(stored, key, scale) for key, scale in scales.items()}
    quantized = {key for key, entry in stored.entries.items() if entry.dtype in _FP8}
    quantized |= {key for key in scales if stored.entries[key].dtype == torch.int8}
    if not quantized:
        return stored
    dropped = {scales[key] for key in quantized & scales.keys()}

    def read(key: str) -> Tensor:
        tensor = stored.read(key)
        if key in quantized and key in scales:
            rows, columns = grids[key]
            tiles = tensor.float().view(rows, len(tensor) // rows, columns, -1)
            tensor = tiles.mul_(stored.read(scales[key]).float().view(rows, 1, columns, 1)).view(tensor.shape)
        return tensor.to(torch.bfloat16) if key in quantized else tensor

    def as_stored(key: str) -> Parts:
        values = stored.read(key)
        return Parts(values, row_scales(stored.read(scales[key]), len(values)) if key in scales else None)

    by_rows = (key for key in quantized if len(stored.entries[key].shape) == 2 and grids.get(key, (1, 1))[1] == 1)
    packed = {key: partial(as_stored, key) for key in by_rows}
    entries = {
        key: Entry(entry.shape, torch.bfloat16) if key in quantized else entry
        for key, entry in stored.entries.items()
        if key not in dropped and key.rpartition(".")[2] not in _UNUSED
    }
    metadata = {key: value for key, value in stored.metadata.items() if key != _DESCRIPTIONS}
    return replace(stored, entries=entries, read=read, metadata=metadata, packed=packed)

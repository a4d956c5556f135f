"""LoRA files in the two key styles that ComfyUI loads."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ..adapters.lora import Factors, Lora
from ..errors import require, some_of
from ..families.contract import Family
from .weights import Weights

KEY_STYLES = ("comfyui", "kohya")
_COMFYUI, _KOHYA = "diffusion_model.", "lora_unet_"
_PARTS = {
    "lora_A.weight": "down",
    "lora_down.weight": "down",
    "lora_B.weight": "up",
    "lora_up.weight": "up",
    "alpha": "alpha",
}


def _kohya_name(path: str) -> str:
    return _KOHYA + path.replace(".", "_")


def lora_tensors(lora: Lora, style: str, dtype: torch.dtype) -> dict[str, Tensor]:
    """The `comfyui` style has no alpha, so the scale is folded into its up matrices."""
    tensors = {}
    for path, factors in lora.items():
        if style == "comfyui":
            tensors[f"{_COMFYUI}{path}.lora_A.weight"] = factors.down.to(dtype)
            tensors[f"{_COMFYUI}{path}.lora_B.weight"] = (factors.up * factors.scale).to(dtype)
        else:
            tensors[f"{_kohya_name(path)}.lora_down.weight"] = factors.down.to(dtype)
            tensors[f"{_kohya_name(path)}.lora_up.weight"] = factors.up.to(dtype)
            tensors[f"{_kohya_name(path)}.alpha"] = torch.tensor(float(factors.alpha))
    return tensors


def read_lora(stored: Weights, family: Family[Any], model: nn.Module) -> Lora:
    """Match every key to one of the model's layers, or refuse the whole file."""
    if not any(re.search("lora_|lokr_|hada_", key) for key in stored.entries):
        stored.refuse("a LoRA")
    layers = {path: layer for path, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    # An underscore may have been a dot or an underscore, so kohya's names can only be looked up.
    paths = {name: path for path in layers for name in (_COMFYUI + path, _kohya_name(path))}
    keys: dict[str, dict[str, str]] = defaultdict(dict)
    unmatched = []
    for key in stored.entries:
        suffix = next((suffix for suffix in _PARTS if key.endswith(f".{suffix}")), "")
        if suffix and (path := paths.get(key.removesuffix(f".{suffix}"))):
            keys[path][_PARTS[suffix]] = key
        else:
            unmatched.append(key)
    require(
        not unmatched,
        f"{stored.name} has keys that match no layer of this model: {some_of(unmatched, 2)}. It may be for another "
        "model or a deeper one, hold text encoder layers, or be another kind of adapter than a plain LoRA.",
    )
    family.require_adapter_depth(list(keys), stored.metadata, len(family.blocks(model)), stored.name)

    lora = {}
    for path, parts in keys.items():
        require("down" in parts and "up" in parts, f"{stored.name} lacks one of the two matrices for {path}.")
        (rank, inputs), (outputs, up_rank) = stored.shape(parts["down"]), stored.shape(parts["up"])
        require(
            rank == up_rank and (outputs, inputs) == layers[path].weight.shape,
            f"{stored.name} is for a model of another size: its {path} is {outputs}x{inputs}, "
            f"and this model's is {layers[path].out_features}x{layers[path].in_features}.",
        )
        alpha = float(stored.read(parts["alpha"])) if "alpha" in parts else rank
        lora[path] = Factors(stored.read(parts["down"]).float(), stored.read(parts["up"]).float(), alpha)
    return lora

"""Maps adapters to and from state dict keys. Every key style is read, and the two that ComfyUI loads are written."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..base.errors import require, some_of
from ..families.contract import Family
from ..weights.lazy import Weights
from .lora import Lora, can_attach
from .parts import PARTS, assemble
from .updates import Adapter, Difference, DoRAWeights, LoHaWeights, LoKrWeights, LoRAWeights, Update, parameter_name

KEY_STYLES = ("comfyui", "kohya")
_COMFYUI, _KOHYA, _KOHYA_TEXT = "diffusion_model.", "lora_unet_", "lora_te_"
_DOTTED = ("", "net.", "model.diffusion_model.", "base_model.model.", "transformer.", "transformer.base_model.model.")
_UNDERSCORED = (_KOHYA, "lycoris_", "lora_transformer_")
_DOTTED_TEXT = ("text_encoder.", "text_encoder.model.")
_UNDERSCORED_TEXT = (_KOHYA_TEXT, "lora_te_model_", "lora_te1_")
_ENDING = re.compile(rf"(.+?)\.({'|'.join(map(re.escape, PARTS))})")


@dataclass(frozen=True)
class AdapterFile:
    name: str
    layers: Adapter
    text_layers: Adapter = field(default_factory=dict)
    """The text encoder's layers."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    styles: tuple[str, ...] = ()
    """How its keys were named: one of `KEY_STYLES`, or a description of a style that ComfyUI ignores."""


def _parts(update: Update, fold: bool) -> tuple[dict[str, Tensor], float | None]:
    """Return the tensors by key suffix, and alpha. Without alpha, a loader applies no scale."""
    if isinstance(update, Difference):
        return {"diff": update.values}, None
    if isinstance(update, DoRAWeights):
        parts, alpha = _parts(update.inner, fold)
        return parts | {"dora_scale": update.magnitude}, alpha
    if isinstance(update, LoKrWeights):
        if update.down is None:  # ComfyUI ignores this form's alpha
            return {"lokr_w1": update.outer * update.scale, "lokr_w2": update.up}, None if fold else 1.0
        parts = {"lokr_w1": update.outer * (update.scale if fold else 1), "lokr_w2_a": update.up}
        return parts | {"lokr_w2_b": update.down}, None if fold else update.scale * update.rank
    up, alpha = (update.up * update.scale, None) if fold else (update.up, update.alpha)
    if isinstance(update, LoHaWeights):
        second = {"hada_w2_a": update.other_up, "hada_w2_b": update.other_down}
        return {"hada_w1_a": up, "hada_w1_b": update.down, **second}, alpha
    assert isinstance(update, LoRAWeights)
    names = ("lora_A.weight", "lora_B.weight") if fold else ("lora_down.weight", "lora_up.weight")
    return dict(zip(names, (update.down, up), strict=True)), alpha


def _tensors(adapter: Adapter, style: str, dtype: torch.dtype, dotted: str, underscored: str) -> dict[str, Tensor]:
    tensors = {}
    for path, update in adapter.items():
        layer = path.removesuffix(".bias")
        is_dotted = style == "comfyui" or len(update.shape) > 2  # ComfyUI has no kohya name for a bare parameter
        name = dotted + layer if is_dotted else underscored + layer.replace(".", "_")
        parts, alpha = _parts(update, fold=style == "comfyui")
        for part, tensor in parts.items():
            # A magnitude is a full weight norm, not a change, so rounding it would undo most of what it has learned.
            stored = tensor.to(torch.float32 if part == "dora_scale" else dtype).contiguous()
            tensors[f"{name}.{part if layer == path else 'diff_b'}"] = stored
        if alpha is not None:
            tensors[f"{name}.alpha"] = torch.tensor(float(alpha))
    return tensors


def lora_tensors(lora: Adapter, style: str, dtype: torch.dtype) -> dict[str, Tensor]:
    """Build an adapter's state dict. The `comfyui` style has no alpha, so the scale is folded into one matrix."""
    return _tensors(lora, style, dtype, _COMFYUI, _KOHYA)


def text_lora_tensors(lora: Adapter, family: Family[Any], style: str, dtype: torch.dtype) -> dict[str, Tensor]:
    return _tensors(lora, style, dtype, family.text_prefix, _KOHYA_TEXT)


def _spellings(names: Iterable[str], dotted: Iterable[str], underscored: Iterable[str]) -> dict[str, str]:
    """Map each possible key name to its prefix. An underscore may have been a dot, so names cannot be parsed."""
    names = list(names)
    return {
        **{prefix + name: prefix for prefix in dotted for name in names},
        **{prefix + name.replace(".", "_"): prefix for prefix in underscored for name in names},
    }


def _known_names(stored: Weights, family: Family[Any], model: nn.Module | None) -> dict[str, tuple[bool, str, str]]:
    """Map a layer's name in a file to (is it in the text encoder, its module path, its key style)."""
    numbers = (int(n) for key in stored.entries for n in re.findall(r"(?:blocks|layers)[._](\d{1,3})[._]", key))
    depth = 1 + max(numbers, default=0)
    own = [name.removesuffix(".weight") for name, _ in model.named_parameters()] if model else []
    ours = {_COMFYUI: "comfyui", _KOHYA: "kohya", family.text_prefix: "comfyui", _KOHYA_TEXT: "kohya"}
    known = {}
    for path in (*own, *family.layer_paths(depth)):
        for name in _spellings(family.other_names(path), (_COMFYUI, *_DOTTED), _UNDERSCORED):
            known[name] = False, path, "diffusers names"
        for name, prefix in _spellings([path], (_COMFYUI, *_DOTTED), _UNDERSCORED).items():
            known[name] = False, path, ours.get(prefix, f"the prefix {prefix}" if prefix else "no prefix")
    for path in family.text_paths(depth):
        for name, prefix in _spellings([path], (family.text_prefix, *_DOTTED_TEXT), _UNDERSCORED_TEXT).items():
            known[name] = True, path, ours.get(prefix, f"the prefix {prefix}")
    return known


def unmatched_keys(stored: Weights, family: Family[Any]) -> list[str]:
    known = _known_names(stored, family, None)
    return [key for key in stored.entries if not (match := _ENDING.fullmatch(key)) or match[1] not in known]


def read_adapter(stored: Weights, family: Family[Any], model: nn.Module | None = None) -> AdapterFile:
    """Match every key to a layer that a model of this family can have, or refuse the whole file."""
    if not any(re.search(r"lora[_.]|lokr_|hada_|\.diff(_b)?$", key) for key in stored.entries):
        stored.refuse("a LoRA")
    known = _known_names(stored, family, model)
    keys: dict[tuple[bool, str], dict[str, str]] = defaultdict(dict)
    unmatched, styles = [], dict[str, None]()
    for key in stored.entries:
        match = _ENDING.fullmatch(key)
        if not match or match[1] not in known:
            unmatched.append(key)
            continue
        (is_text, path, style), part = known[match[1]], PARTS[match[2]]
        parts = keys[is_text, f"{path}.bias" if match[2] == "diff_b" else path]
        require(part not in parts, f"{stored.name} holds the same tensor twice, as {parts.get(part)} and as {key}.")
        parts[part], styles["PEFT's magnitudes" if "magnitude" in match[2] else style] = key, None
    require(
        not unmatched,
        f"{stored.name} has keys that match no layer of this model: {some_of(unmatched, 2)}. It may be for another "
        "model, or be another kind of adapter than LoRA, LoKr, LoHa and DoRA.",
    )
    updates = {place: assemble(stored, place[1], parts) for place, parts in keys.items()}
    layers, text = ({path: u for (is_text, path), u in updates.items() if is_text == side} for side in (False, True))
    return AdapterFile(stored.name, layers, text, stored.metadata, tuple(styles))


def require_shapes(adapter: Adapter, shapes: Mapping[str, tuple[int, ...]], name: str) -> None:
    """Raise unless the adapter fits a model with these parameter shapes."""
    absent = [path for path in adapter if parameter_name(path, shapes) not in shapes]
    require(not absent, f"{name} has keys that match no layer of this model: {some_of(absent, 2)}.")
    for path, update in adapter.items():
        theirs, ours = ("x".join(map(str, shape)) for shape in (update.shape, shapes[parameter_name(path, shapes)]))
        require(
            theirs == ours,
            f"{name} is for a model of another size: its {path} is {theirs}, and this model's is {ours}.",
        )


def read_lora(stored: Weights, family: Family[Any], model: nn.Module) -> Lora:
    """Read an adapter that must be attachable to this model without remapping or merging."""
    file = read_adapter(stored, family, model)
    require_shapes(file.layers, {key: tuple(p.shape) for key, p in model.named_parameters()}, file.name)
    family.require_adapter_depth(list(file.layers), file.metadata, len(family.blocks(model)), file.name)
    others = [
        path
        for path, update in file.layers.items()
        if not (can_attach(update) and isinstance(model.get_submodule(path), nn.Linear))
    ]
    others += file.text_layers
    require(not others, f"{file.name} can only be merged into a model, because of its {some_of(others, 2)}.")
    return cast(Lora, file.layers)

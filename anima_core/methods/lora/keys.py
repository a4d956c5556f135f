"""Maps adapters to and from state dict keys. Every key style is read, and the two that ComfyUI loads are written."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ...base.errors import AnimaError, require, some_of
from ...families.contract import Family
from ...weights.lazy import Weights
from .layers import Lora, can_attach
from .parts import BIASES, PARTS, SCALED_BIASES, assemble, stored_rank
from .peft_config import COMPONENTS, WRAPPER, Layer, peft_scales
from .updates import (
    Adapter,
    Difference,
    DoRAWeights,
    LoHaWeights,
    LoKrWeights,
    LoRAWeights,
    LowRank,
    Replacement,
    Update,
    parameter_name,
)

KEY_STYLES = ("comfyui", "kohya")
_COMFYUI, _KOHYA, _KOHYA_TEXT = "diffusion_model.", "lora_unet_", "lora_te_"
_VIDEOX_FUN = "lora_unet__"
_VIDEOX_FUN_MARK = f"{_VIDEOX_FUN}blocks_0_cross_attn_k.lora_down.weight"
"""ComfyUI takes the VideoX-Fun trainer's prefix only in a file that has this key."""
_DOTTED = ("", "net.", "model.diffusion_model.", WRAPPER, "transformer.", f"transformer.{WRAPPER}")
_UNDERSCORED = (_KOHYA, _VIDEOX_FUN, "lycoris_", "lora_transformer_")
_DOTTED_TEXT = tuple(outer + inner for outer in ("text_encoder.", WRAPPER) for inner in ("", "model."))
_UNDERSCORED_TEXT = (_KOHYA_TEXT, "lora_te_model_", "lora_te1_")
_ADAPTER_KEY = re.compile(r"lora[_.]|lokr_|hada_|\.(diff(_[bm])?|[wb]_norm|set_weight)$")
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
    scaled_by: str = ""
    """Where its scale came from, if that is PEFT's settings, which ComfyUI does not read."""
    notes: tuple[str, ...] = ()
    """Doubts about those settings, for whoever uses the file."""
    source: Weights | None = field(default=None, compare=False)
    """The file that it was read from."""


def _parts(update: Update, fold: bool) -> tuple[dict[str, Tensor], float | None]:
    """Return the tensors by key suffix, and alpha. Without alpha, a loader applies no scale."""
    if isinstance(update, Difference):
        return {"diff": update.values}, None
    if isinstance(update, Replacement):
        return {"set_weight": update.values}, None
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
        layer = path if isinstance(update, Replacement) else path.removesuffix(".bias")
        is_bare = len(update.shape) > 2 or layer.endswith(".bias")  # ComfyUI has no kohya name for a bare parameter
        is_dotted = style == "comfyui" or is_bare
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


class _Place(NamedTuple):
    is_text: bool
    path: str


class _Spelling(NamedTuple):
    place: _Place
    style: str
    module: str
    """The layer's dotted name in the model that was trained."""


def _known_names(stored: Weights, family: Family[Any], model: nn.Module | None) -> dict[str, _Spelling]:
    """Map each name that a file may have for a layer to that layer."""
    numbers = (int(n) for key in stored.entries for n in re.findall(r"(?:blocks|layers)[._](\d{1,3})[._]", key))
    depth = 1 + max(numbers, default=0)
    own = [name.removesuffix(".weight") for name, _ in model.named_parameters()] if model else []
    unwrapped = re.sub(
        r"\.\w+(?=\.transformer\.)", "", family.text_prefix
    )  # ComfyUI also takes it without the encoder's name
    ours = dict.fromkeys((_COMFYUI, family.text_prefix, unwrapped), "comfyui") | {_KOHYA: "kohya", _KOHYA_TEXT: "kohya"}
    ours |= {_VIDEOX_FUN: "kohya"} if _VIDEOX_FUN_MARK in stored.entries else {}
    known = {}
    for path in dict.fromkeys((*own, *family.layer_paths(depth))):
        for module in family.other_names(path):
            for name in _spellings([module], (_COMFYUI, *_DOTTED), _UNDERSCORED):
                known[name] = _Spelling(_Place(False, path), "diffusers names", module)
        for name, prefix in _spellings([path], (_COMFYUI, *_DOTTED), _UNDERSCORED).items():
            style = ours.get(prefix, f"the prefix {prefix}" if prefix else "no prefix")
            known[name] = _Spelling(_Place(False, path), style, path)
    for path in family.text_paths(depth):
        for name, prefix in _spellings(
            [path], (family.text_prefix, unwrapped, *_DOTTED_TEXT), _UNDERSCORED_TEXT
        ).items():
            module = f"model.{path}" if prefix.removeprefix(WRAPPER).endswith("model.") else path
            known[name] = _Spelling(_Place(True, path), ours.get(prefix, f"the prefix {prefix}"), module)
    return known


class _Key(NamedTuple):
    name: str
    """The layer's name in the file."""
    suffix: str
    is_bias: bool = False


def _parsed(key: str) -> _Key:
    match = _ENDING.fullmatch(re.sub(r"_(lora\.(up|down)\.weight)$", r".\1", key))
    if not match:
        return _Key("", "")
    name, suffix = match.groups()
    if suffix == "diff_m":
        name += "_modulation" if name.startswith(_UNDERSCORED) else ".modulation"
    return _Key(name.removesuffix(".bias"), suffix, suffix in BIASES or name.endswith(".bias"))


def unmatched_keys(stored: Weights, family: Family[Any]) -> list[str]:
    known = _known_names(stored, family, None)
    return [key for key in stored.entries if _parsed(key).name not in known]


def _in_pipeline(name: str, spelling: _Spelling, family: Family[Any]) -> str:
    """Name a layer as diffusers does after converting the file, since its settings' patterns are matched to that."""
    if name.startswith(COMPONENTS):
        return name.replace(WRAPPER, "", 1)
    if spelling.place.is_text:
        return f"text_encoder.{spelling.module}"
    other = (*family.other_names(spelling.place.path), spelling.place.path)[0]
    return other if other.startswith(COMPONENTS) else f"transformer.{other}"


def _updates(
    stored: Weights, keys: Mapping[_Place, Mapping[str, str]], scales: Mapping[_Place, float]
) -> dict[_Place, Update]:
    updates = {place: assemble(stored, place.path, parts, scales.get(place)) for place, parts in keys.items()}
    for place, bias in updates.items():
        if isinstance(bias, Difference) and keys[place]["diff"].endswith(SCALED_BIASES):
            layer = updates.get(place._replace(path=place.path.removesuffix(".bias")))
            if not isinstance(layer, LoRAWeights):
                raise AnimaError(f"{stored.name} has {keys[place]['diff']} without the LoRA that it belongs to.")
            updates[place] = Difference(bias.values * layer.scale)
    return updates


def read_adapter(
    stored: Weights, family: Family[Any], model: nn.Module | None = None, path: Path | None = None
) -> AdapterFile:
    """Match every key to a layer that a model of this family can have, or refuse the whole file.

    `path` is the file that `stored` is from, beside which PEFT keeps its settings.
    """
    if not any(map(_ADAPTER_KEY.search, stored.entries)):
        stored.refuse("a LoRA")
    known = _known_names(stored, family, model)
    parsed = {key: _parsed(key) for key in stored.entries}
    unmatched = [key for key in stored.entries if parsed[key].name not in known]
    require(
        not unmatched,
        f"{stored.name} has keys that match no layer of this model: {some_of(unmatched, 2)}. It may be for another "
        "model, or be another kind of adapter than LoRA, LoKr, LoHa and DoRA.",
    )
    keys: dict[_Place, dict[str, str]] = defaultdict(dict)
    styles = dict[str, None]()
    names = dict[_Place, str]()
    for key, (name, suffix, is_bias) in parsed.items():
        place, style, _ = known[name]
        part = PARTS[suffix]
        place = place._replace(path=f"{place.path}.bias") if is_bias else place
        parts = keys[place]
        names[place] = name
        require(part not in parts, f"{stored.name} holds the same tensor twice, as {parts.get(part)} and as {key}.")
        if "magnitude" in suffix:
            style = "PEFT's magnitudes"
        elif suffix in SCALED_BIASES:
            style = "PEFT's biases"
        parts[part] = key
        styles[style] = None

    unscaled = {
        place: Layer(known[name].module, _in_pipeline(name, known[name], family), stored_rank(stored, keys[place]))
        for place, name in names.items()
        if not keys[place].keys() & {"alpha", "diff", "set_weight"}
    }
    scales, scaled_by, notes = peft_scales(stored, path, unscaled.values())
    updates = _updates(stored, keys, {place: scales[layer] for place, layer in unscaled.items() if layer in scales})
    layers, text = ({place.path: u for place, u in updates.items() if place.is_text == side} for side in (False, True))
    return AdapterFile(stored.name, layers, text, stored.metadata, tuple(styles), scaled_by, notes, stored)


def require_shapes(adapter: Adapter, shapes: Mapping[str, tuple[int, ...]], name: str) -> None:
    """Raise unless the adapter fits a model with these parameter shapes."""
    absent = [path for path in adapter if parameter_name(path, shapes) not in shapes]
    require(not absent, f"{name} has keys that match no layer of this model: {some_of(absent, 2)}.")
    for path, update in adapter.items():
        wanted = shapes[parameter_name(path, shapes)]
        if isinstance(update, LowRank) and len(wanted) > 2:  # a convolution's matrices are flattened
            wanted = wanted[0], math.prod(wanted[1:])
        theirs, ours = ("x".join(map(str, shape)) for shape in (update.shape, wanted))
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

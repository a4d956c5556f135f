"""Builds one layer's update from its tensors in a file."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from ...base.errors import AnimaError, require
from ...weights.lazy import Weights
from .updates import (
    Difference,
    DoRAWeights,
    LoHaWeights,
    LoKrWeights,
    LoRAWeights,
    LowRank,
    Replacement,
    Update,
    with_scale,
)

_LOKR = ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b")
_LOHA = ("hada_w1_b", "hada_w1_a", "hada_w2_b", "hada_w2_a")
_MAGNITUDES = (
    "dora_scale",
    "magnitude",
    *(f"lora_magnitude_vector{end}" for end in ("", ".weight", ".default.weight")),
)
_PAIRS = (
    "lora_{1}.weight",
    "lora_{1}.default.weight",
    "lora_{1}",
    "lora_{0}.weight",
    "lora.{0}.weight",
    "lora_linear_layer.{0}.weight",
)
SCALED_BIASES = ("lora_B.bias", "lora_B.default.bias")
"""PEFT's `lora_bias`, which has the scale of its layer."""
BIASES = ("diff_b", "b_norm", *SCALED_BIASES)
"""The suffixes that change a layer's bias, and not its weight."""
_CONVOLUTION_AXES = 5

PARTS = {
    **{name.format(part, letter): part for name in _PAIRS for part, letter in (("down", "A"), ("up", "B"))},
    **dict.fromkeys(_MAGNITUDES, "magnitude"),
    **dict.fromkeys(("diff", "diff_m", "w_norm", *BIASES), "diff"),
    **{name: name for name in ("alpha", "set_weight", "reshape_weight", *_LOKR, *_LOHA)},
}
"""Maps a key's suffix to the part that it holds."""


def _low_rank(tensors: dict[str, Tensor], alpha: float | None, what: str) -> LowRank:
    """Build a LoRA, LoKr or LoHa, removing the tensors that it uses from `tensors`."""

    def pair(down: str, up: str) -> tuple[Tensor, Tensor]:
        require(down in tensors and up in tensors, f"{what} lacks one of the two matrices.")
        a = tensors.pop(down)
        b = tensors.pop(up)
        require(len(a) == b.shape[1], f"{what} has matrices of different ranks, {len(a)} and {b.shape[1]}.")
        return a, b

    if tensors.keys() & set(_LOKR):
        outer = tensors.pop("lokr_w1", None)
        inner = tensors.pop("lokr_w2", None)
        down = None
        rank = 0
        if outer is None:
            a, b = pair("lokr_w1_b", "lokr_w1_a")
            outer = b @ a
            rank = len(a)
        if inner is None:
            down, inner = pair("lokr_w2_b", "lokr_w2_a")
            rank = len(down)
        return LoKrWeights(outer, inner, down, alpha / rank if rank and alpha is not None else 1.0)
    if tensors.keys() & set(_LOHA):
        down, up = pair(*_LOHA[:2])
        other_down, other_up = pair(*_LOHA[2:])
        alike = (len(up), down.shape[1]) == (len(other_up), other_down.shape[1])
        require(alike, f"{what} has LoHa matrices of different sizes.")
        return LoHaWeights(down, up, other_down, other_up, len(down) if alpha is None else alpha)
    down, up = pair("down", "up")
    return LoRAWeights(down, up, len(down) if alpha is None else alpha)


def stored_rank(stored: Weights, keys: Mapping[str, str]) -> int | None:
    """Read a layer's rank from its shapes. A LoKr of full matrices has none."""
    shapes = (
        stored.entries[keys[part]].shape for part in ("down", "hada_w1_b", "lokr_w2_b", "lokr_w1_b") if part in keys
    )
    return next((shape[0] for shape in shapes if shape), None)


def assemble(stored: Weights, path: str, keys: Mapping[str, str], scale: float | None = None) -> Update:
    """Read and check one layer's update. `keys` maps each part to its key in the file. `scale` replaces its alpha."""
    what = f"{stored.name}, for {path},"
    tensors = {part: stored.read(key).float() for part, key in keys.items()}
    for part, tensor in tensors.items():
        require(bool(tensor.isfinite().all()), f"{stored.name} is damaged: {keys[part]} holds NaN or infinity.")
        if part not in ("alpha", "magnitude", "diff", "set_weight", "reshape_weight"):
            stored.shape(keys[part], _CONVOLUTION_AXES if tensor.ndim == _CONVOLUTION_AXES else 2)
            tensors[part] = tensor.flatten(1)
    tensors.pop("reshape_weight", None)  # it repeats the update's shape, which is checked against the model's
    alpha = tensors.pop("alpha", None)
    magnitude = tensors.pop("magnitude", None)
    require(alpha is None or alpha.numel() == 1, f"{what} has an alpha that is not one number.")
    if tensors.keys() == {"diff"} and magnitude is None:
        return Difference(tensors["diff"])
    if tensors.keys() == {"set_weight"} and magnitude is None:
        return Replacement(tensors["set_weight"])
    inner = _low_rank(tensors, None if alpha is None else float(alpha), what)
    inner = inner if scale is None else with_scale(inner, scale)
    require(not tensors, f"{what} mixes kinds of adapter: it also has {', '.join(tensors)}.")
    if magnitude is None:
        return inner
    outputs, inputs = inner.shape
    if magnitude.shape in ((outputs,), (outputs, 1)):
        return DoRAWeights(inner, magnitude.view(outputs, 1))
    if magnitude.shape == (1, inputs):
        return DoRAWeights(inner, magnitude)
    raise AnimaError(f"{what} has a dora_scale of the shape {list(magnitude.shape)}, for a {outputs}x{inputs} layer.")

"""Getting weights out of any MODEL or CLIP, with its LoRAs applied and without changing it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import comfy
import torch
from torch import Tensor

from ...anima_core import Family
from ...anima_core.base.callbacks import Observer
from ...anima_core.base.errors import AnimaError, require, some_of
from ...anima_core.families import known_families, open_model
from ...anima_core.families.anima.family import ANIMA
from ...anima_core.runs.files import metadata_of
from ...anima_core.weights.lazy import PLAIN_DTYPES, Entry, Weights
from ...anima_core.weights.tensor_file import SUFFIX, open_weights
from . import age
from .model import PREFIX, HostedDiT, load_model, require_fitting_loras
from .sharing import parts_of, shared

_PARAMETER = re.compile(r".*\.(weight|bias|gamma)")
ANY_PARAMETER = re.compile(r"(?!.*\.(weight_scale\w*|input_scale|comfy_quant)$).*")


def source_files(patcher: Any) -> list[Path]:
    """List the files that a loader read this from, as far as ComfyUI records them."""
    arguments = (getattr(patcher, "cached_patcher_init", None) or (None, ()))[1][:2]
    named = (path for argument in arguments for path in (argument if isinstance(argument, list) else [argument]))
    return [Path(path) for path in named if isinstance(path, str | Path)]


def _require_whole(model: Any) -> None:
    """Refuse a model that the stock loader silently cut to fewer blocks, or left with uninitialised weights."""
    try:
        stored = open_weights(source_files(model)[0])
    except (IndexError, AnimaError):
        return
    prefix = stored.prefix_of("x_embedder.proj.1.weight") or ""
    in_file = {key.removeprefix(prefix) for key in stored.entries if key.startswith(prefix)}
    dit = model.model.diffusion_model
    depth = stored.depth(f"{prefix}blocks.")
    require(
        depth == len(dit.blocks),
        f"{stored.name} has {depth} blocks, but the stock loader built {len(dit.blocks)}. Use the Anima loader.",
    )
    missing = [key for key in dit.state_dict() if _PARAMETER.fullmatch(key) and key not in in_file]
    require(not missing, f"{stored.name} lacks {some_of(missing)}.")


def require_anima(model: Any) -> None:
    age.WEIGHTS.require()
    kind = type(model.model).__name__
    require(isinstance(model.model, comfy.model_base.Anima), f"This node needs an Anima model, but was given {kind}.")
    if not isinstance(model.model.diffusion_model, HostedDiT):
        _require_whole(model)
    require_fitting_loras(model)


class _ParametersOnly:
    """A patcher without the scales of fp8 layers, on which its own `get_key_patches` fails."""

    def __init__(self, patcher: Any, names: re.Pattern[str]) -> None:
        self._patcher = patcher
        self._names = names

    def __getattr__(self, name: str) -> Any:
        return getattr(self._patcher, name)

    def model_state_dict(self, *args: Any) -> dict[str, Any]:
        return {
            key: value for key, value in self._patcher.model_state_dict(*args).items() if self._names.fullmatch(key)
        }


def patched_weights(
    patcher: Any, prefix: str, name: str, dtype: torch.dtype | None = None, names: re.Pattern[str] = _PARAMETER
) -> Weights:
    """Give lazy weights with the patches applied. Unpatched ones share ComfyUI's memory, so never write to them.

    `model_state_dict` is no use here: after sampling it holds whichever LoRA was applied last.
    """
    age.WEIGHTS.require()
    require(
        not patcher.injections and not patcher.hook_patches,
        f"{name} carries a bypass LoRA or a hook, which is not part of its weights. Use the plain LoRA loader.",
    )
    layers = type(patcher).get_key_patches(_ParametersOnly(patcher, names), prefix)
    entries = {}
    for key, ((weight, _), *_) in layers.items():
        entries[key] = Entry(
            tuple(weight.shape), dtype or (weight.dtype if weight.dtype in PLAIN_DTYPES else torch.bfloat16)
        )

    @torch.no_grad()
    def read(key: str) -> Tensor:
        (weight, convert), *patches = layers[key]
        plain = type(weight) in (Tensor, torch.nn.Parameter) and weight.dtype == entries[key].dtype
        if plain and not patches and weight.device.type == "cpu":
            return shared(weight)
        copy = convert(weight.to("cpu", torch.float32, copy=True), inplace=True)
        return comfy.lora.calculate_weight(patches, copy, key, original_weights=layers).to(entries[key].dtype)

    packed = {key: form for key, ((weight, _), *patches) in layers.items() if (form := parts_of(weight, patches))}
    return Weights(name, entries, read, packed=packed).renamed(lambda key: key.removeprefix(prefix))


def opened_model(model: Any, dtype: torch.dtype | None = None) -> tuple[Family[Any], Weights]:
    """Find a MODEL's family and weights, as `open_model` does for a file."""
    age.WEIGHTS.require()
    name = next((path.name for path in source_files(model)), "The model")
    files = source_files(model)[:1]
    if isinstance(model.model, comfy.model_base.Anima):
        require_anima(model)
        return ANIMA, patched_weights(model, PREFIX, name, dtype)
    weights = patched_weights(model, PREFIX, name, dtype, ANY_PARAMETER)
    families = known_families()
    family = next((family for family in families if family is not ANIMA and family.recognises(weights)), None)
    if family is None:
        kind = type(model.model).__name__
        raise AnimaError(f"This node needs an Anima model or a Wan model, but was given {kind}.")
    for file in (file for file in files if file.suffix == SUFFIX and file.is_file()):
        family.skeleton(open_model(file)[1])  # the stock loader leaves missing weights uninitialised
    weights = family.own_weights(weights)
    family.skeleton(weights)
    return family, weights


def copied_bytes(model: Any, weights: Weights, is_quantized: bool) -> int:
    """Estimate the RAM that training's frozen weights take in addition to ComfyUI's own."""
    patched = {str(key).removeprefix(PREFIX) for key in model.patches}
    counts = {key: math.prod(entry.shape) for key, entry in weights.entries.items()}
    if is_quantized:
        return sum(counts.values()) if not weights.packed or patched else 0
    return sum(
        counts[key] * weights.entries[key].dtype.itemsize for key in (patched & counts.keys()) - weights.packed.keys()
    )


def load_checkpoint(family: Family[Any], path: Path, observer: Observer) -> Any:
    if family is ANIMA:
        return load_model(path, None, "auto", observer)
    age.STOCK_MODEL.require()
    return comfy.sd.load_diffusion_model(str(path))


def with_lora(model: Any, lora: Weights, tensors: dict[str, Tensor]) -> Any:
    """Return a new MODEL with the LoRA, as the stock LoRA loader would."""
    age.LORAS.require()
    patched = comfy.sd.load_lora_for_models(model, None, tensors, 1.0, 0.0)[0]
    patched.set_attachments("lora_metadata", dict(lora.metadata))
    return patched


def metadata_of_model(model: Any) -> Mapping[str, str]:
    """That of the LoRA that was applied last, or else of the model's file."""
    age.WEIGHTS.require()
    files = source_files(model)
    return model.get_attachment("lora_metadata") or (metadata_of(files[0]) if files else {})

"""Applying an adapter file of any key style to a MODEL or a text encoder, as ComfyUI patches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import comfy
import torch

from ...anima_core.base.errors import require
from ...anima_core.jobs.lora import passed_over_by_comfyui
from ...anima_core.methods.lora.applying import text_with_adapter
from ...anima_core.methods.lora.files import fitted
from ...anima_core.methods.lora.keys import AdapterFile, lora_tensors, require_shapes, text_lora_tensors
from ...anima_core.methods.lora.strengths import Strengths
from ...anima_core.methods.lora.updates import Adapter, DoRAWeights, Update, parameter_name
from ...anima_core.weights.lazy import Weights
from . import age
from .encoders import OwnTextEncoder, StockTextEncoder
from .model import PREFIX
from .weights import opened_model, patched_weights


def _for_comfyui(adapter: Adapter, weights: Weights) -> Adapter:
    """Rescale row-wise DoRA magnitudes, since ComfyUI divides by the norms of the weight before the update."""

    def corrected(path: str, update: Update) -> Update:
        if not (isinstance(update, DoRAWeights) and update.by_rows):
            return update
        weight = weights.read(parameter_name(path)).float()
        ratio = update.lengths(weight) / update.lengths(weight + update.inner.delta())
        return update._replace(magnitude=update.magnitude * ratio)

    return {path: corrected(path, update) for path, update in adapter.items()}


def model_with_adapter(
    model: Any, file: AdapterFile, strengths: Strengths, note: Callable[[str], None], made_for: int = 0
) -> Any:
    age.LORAS.require()
    family, weights = opened_model(model)
    skeleton = family.skeleton(weights)
    file = fitted(file, family, skeleton, note, made_for)
    if warning := passed_over_by_comfyui(file.layers, weights):
        note(warning)
    strength = strengths.for_layers(family, len(family.blocks(skeleton)))
    tensors = lora_tensors(_for_comfyui(file.layers, weights), "comfyui", torch.float32)
    layers = {*file.layers, *(path.removesuffix(".bias") for path in file.layers)}
    names = {PREFIX + path: PREFIX + parameter_name(path, weights.entries) for path in layers}
    by_strength: dict[float, dict[str, Any]] = defaultdict(dict)
    for key, patch in comfy.lora.load_lora(tensors, names).items():
        by_strength[strength(key.removeprefix(PREFIX))][key] = patch
    patched = model.clone()
    for value in filter(None, by_strength):
        patched.add_patches(by_strength[value], value)
        patched.set_attachments("lora_metadata", dict(file.metadata))
    return patched


def text_encoder_with_adapter(handle: Any, file: AdapterFile, strengths: Strengths) -> Any:
    if not (file.text_layers and strengths.for_text):
        return handle
    if isinstance(handle, OwnTextEncoder):
        return handle.changed(lambda weights: text_with_adapter(weights, file, strengths, torch.float32))
    age.LORAS.require()
    clip = handle
    family = StockTextEncoder(handle).family
    weights = patched_weights(clip.patcher, family.text_prefix.removeprefix("text_encoders."), "The text encoder")
    require_shapes(file.text_layers, {key: entry.shape for key, entry in weights.entries.items()}, file.name)
    tensors = text_lora_tensors(_for_comfyui(file.text_layers, weights), family, "comfyui", torch.float32)
    patched = comfy.sd.load_lora_for_models(None, clip, tensors, 0, strengths.for_text)[1]
    before, after = (sum(map(len, one.patcher.patches.values())) for one in (clip, patched))
    require(after > before, "This ComfyUI cannot patch this text encoder. Update it, or use Load Anima.")
    return patched

"""Sampling from files on disk, with one model in memory at a time."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from ..adapters.editing import merged
from ..adapters.files import fitted, open_adapter
from ..adapters.keys import AdapterFile
from ..adapters.lora import Lora, attached
from ..adapters.strengths import Strengths
from ..adapters.updates import Adapter, LoRAWeights, times
from ..base.callbacks import QUIET, Observer
from ..base.errors import require
from ..evaluation.preview_prompts import encode_control, read_image
from ..families import open_model
from ..families.generate import empty_latents, generate, sampling_memory
from ..runtime.attention import choose_kernel, use_kernel
from ..runtime.devices import pick_device
from ..runtime.fitting import fitted_to
from ..runtime.precision import compute_dtype
from ..runtime.quantizing import OFF, require_quantization
from ..sampling.euler import SampleSettings
from ..training.run import ModelFiles
from .encoders import load_codec, load_control_encoder, load_text_encoder, needed, release


def _split(file: AdapterFile, model: nn.Module, strength: Callable[[str], float]) -> tuple[Lora, Adapter]:
    """Split off the LoRA layers that can run unmerged, since merging into half precision rounds part of them away."""
    linear = {path for path, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    unmerged = {p: times(u, strength(p)) for p, u in file.layers.items() if p in linear and isinstance(u, LoRAWeights)}
    return unmerged, {path: update for path, update in file.layers.items() if path not in unmerged}


def sample_files(
    files: ModelFiles,
    prompts: list[str],
    negative: str,
    size: tuple[int, int],
    settings: SampleSettings,
    *,
    lora: Path | None = None,
    strengths: Strengths | None = None,
    made_for: int = 0,
    precision: str = "auto",
    device: str = "auto",
    observer: Observer = QUIET,
    attention: str = "auto",
    quantize: str = OFF,
    frames: int = 1,
    image: Path | None = None,
) -> tuple[Tensor, Tensor]:
    """Sample one image or clip for each prompt. Returns the normalised latents and their pixels."""
    where = pick_device(device)
    dtype = compute_dtype(precision, where)
    family, base = open_model(needed(files.model, "a model"), files.llm_adapter)
    start = empty_latents(family, *size, len(prompts), frames)
    skeleton = family.skeleton(base)
    require_quantization(quantize, where)
    require(image is not None or not family.takes_control(skeleton), f"{base.name} needs an image. Give it as --image.")
    require(image is None or family.takes_control(skeleton), f"{base.name} takes no start image. Leave --image out.")
    start_image = read_image(image) if image else None
    file = open_adapter(lora, family, skeleton) if lora else AdapterFile("", {})
    file, strengths = fitted(file, family, skeleton, observer.note, made_for), strengths or Strengths()
    strength = strengths.for_layers(family, len(family.blocks(skeleton)))
    unmerged, rest = _split(file, skeleton, strength)
    codec = load_codec(needed(files.vae, "a VAE"), where, observer=observer, space=family.latent_space)
    control = load_control_encoder(family, files, start_image is not None, codec, where, observer)
    controls = [encode_control(control, start_image, size, frames)] if control and start_image else []
    del control

    encoder = load_text_encoder(family, files, [(file, strengths)], where, observer)
    *positive, unwanted = encoder.encode([*prompts, negative], literal=False)
    del encoder
    release()

    weights = merged(family.stored_for(base, dtype, where), rest, strength, dtype)
    model = family.load_quantized(weights, quantize, "cpu", observer)
    blocks, working = family.blocks(model), sampling_memory(family, skeleton, start.shape, dtype, together=False)
    use_kernel(blocks, choose_kernel(attention, where, dtype, False, observer.note))
    with attached(model, unmerged), fitted_to(where, model, blocks, working) as streamed:
        if streamed:
            observer.note(f"The model does not fit in VRAM, so {streamed} of its blocks are streamed from RAM.")
        latents = generate(family, model, positive, [unwanted], start, settings, dtype, observer, controls=controls)
    del model, blocks
    release()
    return latents, torch.cat([codec.decode(item[None]) for item in latents])

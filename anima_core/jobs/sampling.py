"""Sampling from files on disk, with one model in memory at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..base.callbacks import QUIET, Observer
from ..base.encoders import EncodedText
from ..base.errors import require
from ..evaluation.preview_prompts import encode_control, read_image
from ..evaluation.prompts import Prompt
from ..families import open_model
from ..families.contract import Family
from ..families.generate import empty_latents, generate, sampling_memory
from ..methods.lora.editing import merged
from ..methods.lora.files import fitted, open_adapter
from ..methods.lora.keys import AdapterFile
from ..methods.lora.layers import Lora, attached
from ..methods.lora.strengths import Strengths
from ..methods.lora.updates import LoRAWeights, times
from ..runtime.attention import choose_kernel, use_kernel
from ..runtime.devices import pick_device
from ..runtime.fitting import fitted_to
from ..runtime.precision import compute_dtype
from ..runtime.quantizing import OFF, require_quantization
from ..sampling.euler import SampleSettings
from ..training.callbacks.previews import encode_prompts
from ..training.run import ModelFiles
from ..weights.lazy import Weights
from .encoders import load_codec, load_control_encoder, load_text_encoder, needed, release

Adapters = Sequence[tuple[AdapterFile, Strengths]]


class AppliedLora(NamedTuple):
    path: Path
    strengths: Strengths = Strengths()
    made_for: int = 0
    """The number of blocks that it was trained on. 0 detects it."""


def _summed(updates: Sequence[LoRAWeights]) -> LoRAWeights:
    """One LoRA whose change is the sum of theirs."""
    if len(updates) == 1:
        return updates[0]
    down = torch.cat([update.down for update in updates])
    up = torch.cat([update.up * update.scale for update in updates], dim=1)
    return LoRAWeights(down, up, alpha=len(down))


def _with_adapters(
    family: Family[Any], weights: Weights, skeleton: nn.Module, adapters: Adapters, dtype: torch.dtype
) -> tuple[Weights, Lora]:
    """Merge the adapters in order, but for the linear layers that have only plain LoRAs.

    Those are returned, to run unmerged, since merging into half precision rounds part of them away.
    """
    plain = {path for path, layer in skeleton.named_modules() if isinstance(layer, nn.Linear)}
    for file, _ in adapters:
        plain -= {path for path, update in file.layers.items() if not isinstance(update, LoRAWeights)}
    unmerged: dict[str, list[Any]] = defaultdict(list)
    for file, strengths in adapters:
        strength = strengths.for_layers(family, len(family.blocks(skeleton)))
        rest = {}
        for path, update in file.layers.items():
            if path in plain and isinstance(update, LoRAWeights):
                unmerged[path].append(times(update, strength(path)))
            else:
                rest[path] = update
        weights = merged(weights, rest, strength, dtype)
    return weights, {path: _summed(updates) for path, updates in unmerged.items()}


@contextmanager
def sampling_model(
    family: Family[Any],
    base: Weights,
    adapters: Adapters,
    latents: Tensor,
    device: torch.device,
    dtype: torch.dtype,
    observer: Observer = QUIET,
    attention: str = "auto",
    quantize: str = OFF,
) -> Iterator[nn.Module]:
    """Load the model with adapters, and keep as much of it on the device as leaves room to sample such latents."""
    skeleton = family.skeleton(base)
    weights, unmerged = _with_adapters(family, family.stored_for(base, dtype, device), skeleton, adapters, dtype)
    model = family.load_quantized(weights, quantize, "cpu", observer)
    blocks, working = family.blocks(model), sampling_memory(family, skeleton, latents.shape, dtype, together=False)
    use_kernel(blocks, choose_kernel(attention, device, dtype, False, observer.note))
    with attached(model, unmerged), fitted_to(device, model, blocks, working) as streamed:
        if streamed:
            observer.note(f"The model does not fit in VRAM, so {streamed} of its blocks are streamed from RAM.")
        yield model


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
    loras: Sequence[AppliedLora] = (),
) -> tuple[Tensor, Tensor]:
    """Sample one image or clip for each prompt. Returns the normalised latents and their pixels.

    `loras` are applied after `lora`, each with its own strengths.
    """
    where = pick_device(device)
    dtype = compute_dtype(precision, where)
    family, base = open_model(needed(files.model, "a model"), files.llm_adapter)
    start = empty_latents(family, *size, len(prompts), frames)
    skeleton = family.skeleton(base)
    require_quantization(quantize, where)
    require(image is not None or not family.takes_control(skeleton), f"{base.name} needs an image. Give it as --image.")
    takes_image = family.takes_control(skeleton) or family.may_take_start_image
    require(image is None or takes_image, f"{base.name} takes no start image. Leave --image out.")
    family.require_image_encoder(skeleton, files.image_encoder is not None)
    start_image = read_image(image) if image else None
    if lora:
        loras = [AppliedLora(lora, strengths or Strengths(), made_for), *loras]
    adapters = []
    for one in loras:
        file = fitted(open_adapter(one.path, family, skeleton), family, skeleton, observer.note, one.made_for)
        one.strengths.for_layers(family, len(family.blocks(skeleton)))  # it refuses unknown blocks before any loading
        adapters.append((file, one.strengths))
    codec = load_codec(needed(files.vae, "a VAE"), where, observer=observer, space=family.latent_space)
    control = load_control_encoder(family, files, start_image is not None, codec, where, observer)
    controls = [encode_control(control, start_image, size, frames)] if control and start_image else []
    del control

    encoder = load_text_encoder(family, files, adapters, where, observer)
    *positive, unwanted = encoder.encode([*prompts, negative], literal=False)
    del encoder
    release()

    with sampling_model(family, base, adapters, start, where, dtype, observer, attention, quantize) as model:
        latents = generate(family, model, positive, [unwanted], start, settings, dtype, observer, controls=controls)
    del model
    release()
    return latents, torch.cat([codec.decode(item[None]) for item in latents])


def generate_each(
    family: Family[Any],
    model: nn.Module,
    prompts: Sequence[Prompt],
    texts: Mapping[str, EncodedText],
    dtype: torch.dtype,
    observer: Observer,
) -> list[Tensor]:
    """Sample the latents of one still image for each prompt."""

    def one(p: Prompt) -> Tensor:
        start, settings = (
            empty_latents(family, p.width, p.height),
            SampleSettings(p.sample_steps, p.scale, p.flow_shift, seed=p.seed),
        )
        return generate(family, model, [texts[p.prompt]], [texts[p.negative_prompt]], start, settings, dtype, observer)

    return list(map(one, prompts))


def sample_prompts(
    files: ModelFiles,
    prompts: Sequence[Prompt],
    lora: Path,
    device: str = "auto",
    observer: Observer = QUIET,
    strength: float = 1.0,
) -> list[Tensor]:
    """Sample still images with a LoRA, each with its own size, seed and settings. Returns their pixels."""
    where, strengths = pick_device(device), Strengths(strength)
    dtype, (family, base) = compute_dtype("auto", where), open_model(needed(files.model, "a model"), files.llm_adapter)
    skeleton, starts = family.skeleton(base), [empty_latents(family, p.width, p.height) for p in prompts]
    file = fitted(open_adapter(lora, family, skeleton), family, skeleton, observer.note)
    codec = load_codec(needed(files.vae, "a VAE"), where, observer=observer, space=family.latent_space)
    texts = encode_prompts(prompts, load_text_encoder(family, files, [(file, strengths)], where, observer))
    release()
    with sampling_model(
        family, base, [(file, strengths)], max(starts, key=Tensor.numel), where, dtype, observer
    ) as model:
        results = generate_each(family, model, prompts, texts, dtype, observer)
    del model
    release()
    return [codec.decode(latents)[0] for latents in results]

"""Made-up weights and inputs at the published model's width."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from ..base.encoders import EncodedText
from ..base.hashing import seed_of
from ..data.batches import Batch
from ..families.anima.config import AnimaConfig
from ..families.anima.context import HIDDEN, IDS, WEIGHTS
from ..families.anima.dit import AnimaDiT
from ..families.wan_vae.network import LATENT_CHANNELS, SPACE_FACTOR, WanVAE
from ..weights.lazy import Entry, Weights

_CAPTION_TOKENS = 100


@dataclass(frozen=True)
class Sizes:
    """How large the checks are. Sides are in pixels."""

    config: AnimaConfig = field(default_factory=AnimaConfig)
    """The model whose step is timed."""
    side: int = 1024
    compared_size: tuple[int, int] = (208, 240)
    """For what the CPU must repeat in fp32. Its tokens do not fill a kernel's tiles."""
    vae_width: int = 96
    sample_side: int = 512
    sample_steps: int = 20

    @property
    def compared_config(self) -> AnimaConfig:
        """Streaming reuses memory from the third block on."""
        return replace(self.config, depth=3, adapter=replace(self.config.adapter, depth=1, vocabulary=1000))


ON_A_GPU = Sizes()
ON_A_CPU = Sizes(AnimaConfig(depth=2), 256, (112, 144), sample_side=256, sample_steps=4)


def _values(name: str, shape: tuple[int, ...]) -> Tensor:
    """They keep the activations near 1."""
    tensor = torch.empty(shape, device="cpu")
    if (inputs := tensor[0].numel()) == 1:
        return tensor.fill_(float(not name.endswith("bias"))).bfloat16()
    generator = torch.Generator().manual_seed(seed_of("doctor", name))
    return tensor.uniform_(-((3 / inputs) ** 0.5), (3 / inputs) ** 0.5, generator=generator).bfloat16()


def _made_up(skeleton: nn.Module, same_blocks: bool = False) -> Weights:
    entries = {name: Entry(tuple(p.shape), torch.bfloat16) for name, p in skeleton.named_parameters()}
    made: dict[str, Tensor] = {}

    def read(key: str) -> Tensor:
        name = re.sub(r"blocks\.\d+", "blocks.0", key) if same_blocks else key
        if name not in made:
            made[name] = _values(name, entries[key].shape)
        return made[name]

    return Weights("The made-up model", entries, read)


def model_weights(config: AnimaConfig, same_blocks: bool = False) -> Weights:
    """With `same_blocks`, a model of any depth takes one block's time to make, and one block's RAM."""
    with torch.device("meta"):
        return _made_up(AnimaDiT(config), same_blocks)


def vae_weights(width: int) -> Weights:
    with torch.device("meta"):
        return _made_up(WanVAE(width))


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed_of("doctor", shape)), device="cpu")


def caption(config: AnimaConfig) -> EncodedText:
    ids = torch.arange(_CAPTION_TOKENS) * 7 % config.adapter.vocabulary
    return {HIDDEN: noise(_CAPTION_TOKENS, config.adapter.source_width), IDS: ids, WEIGHTS: torch.ones(len(ids))}


def batch(config: AnimaConfig, width: int, height: int) -> Batch:
    latents, target = noise(2, 1, LATENT_CHANNELS, 1, height // SPACE_FACTOR, width // SPACE_FACTOR)
    return Batch(latents, [caption(config)], target, torch.tensor([0.5]), seeds=(0,))

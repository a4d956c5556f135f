"""A video family with its own VAE: 48 channels, 16x in space and 8x in time. See docs/adding-a-model.md."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from anima_core import Family, SampleSettings
from anima_core.families.latent_space import Codec, LatentSpace
from anima_core.families.positions import time_features, video_rotation
from anima_core.families.tokens import patched, unpatched
from anima_core.runtime.layers import Linear
from anima_core.runtime.transfer import send
from anima_core.sampling.euler import Sampler
from anima_core.weights.tensor_file import open_weights

from .colouring import HEAD_WIDTH, Block, ByteEncoder

CHANNELS, SPACE, TIME = 48, 16, 8


class TileVae(nn.Module):
    """Each latent cell is a 4x4 thumbnail of its pixels, times a gain. It keeps every eighth frame."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(CHANNELS, 1, 1, 1))

    def encode(self, pixels):
        small = F.avg_pool3d(pixels[:, :, ::TIME], (1, 4, 4))
        return F.pixel_unshuffle(small.transpose(1, 2), 4).transpose(1, 2) * self.gain

    def decode(self, raw):
        small = F.pixel_shuffle((raw / self.gain).transpose(1, 2), 4).transpose(1, 2)
        return F.interpolate(small, scale_factor=(TIME, 4, 4))[:, :, TIME - 1 :]


class TileCodec(Codec):
    def normalise(self, raw):
        return raw / 2

    def denormalise(self, latents):
        return latents * 2


def load_vae(stored, device, dtype, observer):
    if "gain" not in stored.entries:
        stored.refuse("a tile VAE")
    vae = TileVae()
    stored.cast(dtype).fill(vae, device, observer)
    return vae


class Network(nn.Module):
    def __init__(self, width, depth, text_width):
        super().__init__()
        self.tiles_in, self.head = Linear(4 * CHANNELS, width), Linear(width, 4 * CHANNELS)
        self.time, self.text = Linear(width, width), Linear(text_width, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, noisy, sigma, text):
        (frames, height, width), x = noisy.shape[2:], self.tiles_in(patched(noisy))
        x = x + self.time(time_features(10 * sigma, x.shape[-1]).to(x.dtype)) + self.text(text)[:, None]
        grid = video_rotation((frames, height // 2, width // 2), HEAD_WIDTH, 100, x.device)
        for block in self.blocks:
            x = block(x, grid)
        clean = unpatched(self.head(x), frames, height, width)
        return (noisy - clean) / sigma.clamp(min=0.1).view(-1, 1, 1, 1, 1)


class Tiles(Family[Network]):
    name = "tiles"
    latent_space = LatentSpace(CHANNELS, SPACE, TIME, load_vae, TileCodec)
    size_multiple = 2 * SPACE
    frame_rate = 16
    tasks = ("tiles-S",)
    checkpoint_prefix = ""
    adapter_metadata: ClassVar = {"ss_network_module": "networks.lora_tiles"}
    sampler = Sampler(usual=SampleSettings(steps=8, cfg=1, shift=1), size=(64, 64), frames=9)

    def with_run_defaults(self, values):
        return {"bucket_reso_steps": self.size_multiple, "resolution": 64, **values}

    def recognises(self, stored):
        return "tiles_in.weight" in stored.entries

    def own_weights(self, stored, extra=None):
        return stored

    def build(self, weights):
        width, text_width = weights.shape("text.weight")
        return Network(width, weights.depth("blocks."), text_width)

    def load_text_encoder(self, path, device, tokenizers, observer):
        stored = open_weights(path)
        return ByteEncoder(stored.read("table"), stored.digest())

    def condition(self, model, texts, device, dtype):
        return torch.stack([send(text["rows"], device, dtype).mean(0) for text in texts])

    def velocity(self, model, noisy, sigma, condition):
        return model(noisy, sigma, condition)

    def blocks(self, model):
        return list(model.blocks)

    def default_targets(self, model):
        return [f"blocks.{path}" for path, layer in model.blocks.named_modules() if isinstance(layer, nn.Linear)]


TILES = Tiles()

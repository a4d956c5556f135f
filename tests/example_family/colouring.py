"""A whole model family: a small transformer that colours a control image in. See docs/adding-a-model.md."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from anima_core.base.encoders import ImageCodec
from anima_core.base.hashing import key_of
from anima_core.families.contract import Family
from anima_core.families.positions import rotate, time_features, video_rotation
from anima_core.families.tokens import patched, unpatched
from anima_core.runtime.activations.recomputing import recompute
from anima_core.runtime.attention import Attend
from anima_core.runtime.layers import LayerNorm, Linear
from anima_core.runtime.transfer import send
from anima_core.sampling.euler import Sampler, SampleSettings
from anima_core.weights.tensor_file import open_weights

PATCH_VALUES, HEAD_WIDTH = 16 * 2 * 2, 32


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.qkv, self.out = LayerNorm(width), Linear(width, 3 * width), Linear(width, width)
        self.norm2, self.up, self.down = LayerNorm(width), Linear(width, 2 * width), Linear(2 * width, width)
        self.attend = Attend()

    def forward(self, x, grid):
        q, k, v = self.qkv(recompute(self.norm1, x)).unflatten(-1, (3, -1, HEAD_WIDTH)).unbind(2)
        x = x + self.out(self.attend(rotate(q, grid), rotate(k, grid), v).flatten(2))
        return x + self.down(recompute(nn.functional.gelu, self.up(recompute(self.norm2, x))))


class Network(nn.Module):
    def __init__(self, width, depth, text_width):
        super().__init__()
        self.colouring_in, self.head = Linear(2 * PATCH_VALUES, width), Linear(width, PATCH_VALUES)
        self.time, self.text = Linear(width, width), Linear(text_width, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, noisy, sigma, text, control):
        frames, height, width = noisy.shape[2:]
        x = self.colouring_in(patched(torch.cat([noisy, control], dim=1)))
        x = x + self.time(time_features(10 * sigma, x.shape[-1]).to(x.dtype)) + self.text(text)[:, None]
        grid = video_rotation((frames, height // 2, width // 2), HEAD_WIDTH, 100, x.device)
        for block in self.blocks:
            x = block(x, grid)
        return unpatched(self.head(x), frames, height, width)


@dataclass
class ByteEncoder:
    """A `TextEncoder` that looks each byte up in a table."""

    table: Tensor
    identity: str

    def encode(self, texts, *, literal):
        return [{"rows": self.table[[0, *text.encode()]]} for text in texts]


@dataclass
class OutlineEncoder:
    """A `ControlEncoder` for images from the dataset's control folder."""

    codec: ImageCodec
    from_first_frame = False

    @property
    def identity(self):
        return key_of("outline", self.codec.identity)

    def encode(self, pixels, frames):
        return {"latents": self.codec.encode(pixels[None, :, None])[0]}


class Condition(NamedTuple):
    text: Tensor
    control: Tensor | None = None


class Colouring(Family[Network]):
    name = "colouring"
    size_multiple = 16
    checkpoint_prefix = ""
    adapter_metadata: ClassVar = {"ss_base_model_version": "colouring", "ss_network_module": "networks.lora_colouring"}
    sampler = Sampler(usual=SampleSettings(steps=8, cfg=1, shift=1), size=(64, 64))

    def recognises(self, stored):
        return "colouring_in.weight" in stored.entries

    def own_weights(self, stored, extra=None):
        return stored

    def build(self, weights):
        width, text_width = weights.shape("text.weight")
        return Network(width, weights.depth("blocks."), text_width)

    def load_text_encoder(self, path, device, tokenizers, observer):
        stored = open_weights(path)
        if "table" not in stored.entries:
            stored.refuse("a table of bytes")
        return ByteEncoder(stored.read("table"), stored.digest())

    def condition(self, model, texts, device, dtype):
        return Condition(torch.stack([send(text["rows"], device, dtype).mean(0) for text in texts]))

    def takes_control(self, model):
        return True

    def control_encoder(self, codec, image_encoder):
        return OutlineEncoder(codec)

    def controlled(self, model, condition, controls, device, dtype):
        return condition._replace(control=send(torch.stack([c["latents"] for c in controls]), device, dtype))

    def velocity(self, model, noisy, sigma, condition):
        return model(noisy, sigma, *condition)

    def blocks(self, model):
        return list(model.blocks)

    def default_targets(self, model):
        return [f"blocks.{path}" for path, layer in model.blocks.named_modules() if isinstance(layer, nn.Linear)]


COLOURING = Colouring()

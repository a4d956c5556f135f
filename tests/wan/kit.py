"""Small stand-ins for all that Wan needs, in the layouts of ComfyUI's files. Their widths are the real ones."""

import io
from dataclasses import dataclass
from functools import cached_property

import sentencepiece
import torch
from safetensors.torch import load_file, save_file

from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.families.wan.config import WanConfig
from anima_core.families.wan.dit import WanDiT
from anima_core.families.wan.family import WAN
from anima_core.families.wan.start_image import FEATURES, LATENTS
from anima_core.families.wan.text_encoder import HIDDEN
from anima_core.families.wan_vae.wan22 import Wan22VAE

from ..conformance import synth
from ..conformance.kit import StandIns, expected

CPU = torch.device("cpu")
UMT5_SIZES = {"vocab_size": 320, "d_ff": 64, "num_heads": 2, "num_layers": 3}
CLIP_SIZES = {"intermediate_size": 64, "num_hidden_layers": 2}
_WORDS = "a red green blue square moves slides to the left right up down on white background jumping cat (quickly), fox"


def spiece_model(size=UMT5_SIZES["vocab_size"]):
    model, ids = io.BytesIO(), {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_WORDS.split() * 3),
        model_writer=model,
        vocab_size=size,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
        **ids,
    )
    return model.getvalue()


def umt5_shapes(vocab_size, d_ff, num_heads, num_layers, width=4096):
    shapes, inner = {"shared.weight": (vocab_size, width), "encoder.final_layer_norm.weight": (width,)}, 64 * num_heads
    block = {
        **{f"0.SelfAttention.{name}": (inner, width) for name in "qkv"},
        "0.SelfAttention.o": (width, inner),
        "0.SelfAttention.relative_attention_bias": (32, num_heads),
        **{f"1.DenseReluDense.wi_{number}": (d_ff, width) for number in (0, 1)},
        "1.DenseReluDense.wo": (width, d_ff),
        **{f"{number}.layer_norm": (width,) for number in (0, 1)},
    }
    return shapes | {f"encoder.block.{n}.layer.{k}.weight": s for n in range(num_layers) for k, s in block.items()}


def clip_shapes(intermediate_size, num_hidden_layers, width=1280, tokens=257):
    layers = {"pre_layrnorm": (width,), "post_layernorm": (width,)}
    block = {
        **{f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")},
        **{f"layer_norm{number}": (width,) for number in (1, 2)},
        "mlp.fc1": (intermediate_size, width),
        "mlp.fc2": (width, intermediate_size),
    }
    layers |= {f"encoder.layers.{n}.{name}": shape for n in range(num_hidden_layers) for name, shape in block.items()}
    shapes = {
        f"{k}.{part}": s[: 1 if part == "bias" else None] for k, s in layers.items() for part in ("weight", "bias")
    }
    shapes["embeddings.class_embedding"] = (width,)
    shapes["embeddings.patch_embedding.weight"] = (width, 3, 14, 14)
    shapes["embeddings.position_embedding.weight"] = (tokens, width)
    return {f"vision_model.{key}": s for key, s in shapes.items()} | {"visual_projection.weight": (1024, width)}


def umt5_tensors():
    tensors = {key: synth.tensor(key, shape) for key, shape in umt5_shapes(**UMT5_SIZES).items()}
    tensors |= {key: tensor / 8 for key, tensor in tensors.items() if key.endswith(".q.weight")}  # T5 does not scale
    return tensors | {"spiece_model": torch.frombuffer(bytearray(spiece_model()), dtype=torch.uint8)}


def clip_tensors():
    tensors = {key: synth.tensor(key, shape).half() for key, shape in clip_shapes(**CLIP_SIZES).items()}
    return tensors | {"vision_model.embeddings.position_ids": torch.arange(257)[None]}


def video_vae_tensors():
    """The toy VAE knows only stills. This one keeps every fourth frame, and shows it four times."""
    tensors = load_file(miniature.VAE)
    for key, tensor in tensors.items():
        if "time_conv" in key or (tensor.ndim == 5 and tensor.shape[2] == 3):
            (tensor if "time_conv" in key else tensor[:, :, :2]).zero_()
        if key.endswith("time_conv.weight"):
            tensor[:, :, 2, 0, 0] = torch.eye(tensor.shape[1]).repeat(len(tensor) // tensor.shape[1], 1)
    return tensors


def scaled_fp8(tensors, is_scaled=lambda key: key.startswith("blocks.")):
    """As ComfyUI's `fp8_scaled` files are."""
    packed = {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)}
    for key, tensor in tensors.items():
        packed[key] = tensor
        if tensor.ndim == 2 and is_scaled(key):
            scale = packed[key.removesuffix("weight") + "scale_weight"] = tensor.float().abs().max() / 448
            packed[key] = (tensor.float() / scale).to(torch.float8_e4m3fn)
    return packed


class WanFiles:
    def __init__(self, stand_in):
        self.stand_in = stand_in

    def _written(self, name, make):
        path = self.stand_in.folder / f"{name}.safetensors"
        if not path.exists():
            save_file(make(), path)
        return path

    def model(self, kind):
        return self.stand_in(f"wan_{kind}_small")

    def _made_up(self, name, build):
        """Each file has values of its own."""
        with torch.device("meta"):
            shapes = {key: parameter.shape for key, parameter in build().named_parameters()}
        return self._written(name, lambda: {key: synth.tensor(f"{name}.{key}", s) for key, s in shapes.items()})

    def model_22(self, kind):
        """`5b`, or an expert such as `i2v_high`."""
        config = WanConfig(256, 512, 2, channels=48 if kind == "5b" else 16, has_start_channels="i2v" in kind)
        return self._made_up(f"wan2.2_{kind}", lambda: WanDiT(config))

    def vae_22(self, encoder_width=8, decoder_width=16):
        return self._made_up(f"wan2.2_vae_{encoder_width}", lambda: Wan22VAE(encoder_width, decoder_width))

    @property
    def umt5(self):
        return self._written("umt5_small", umt5_tensors)

    @property
    def clip(self):
        return self._written("clip_vision_small", clip_tensors)

    @property
    def vae(self):
        return self.stand_in("vae_small")

    @property
    def toy_vae(self):
        return self._written("toy_video_vae", video_vae_tensors)


@dataclass
class WanCase:
    """One recorded Wan model, on a device and in a precision."""

    files: StandIns
    kind: str
    device: torch.device = CPU
    dtype: torch.dtype = torch.float32

    @cached_property
    def want(self):
        return expected(f"wan_{self.kind}_small")

    @cached_property
    def model(self):
        weights = open_model(self.files(f"wan_{self.kind}_small"))[1]
        return WAN.load(WAN.stored_for(weights, self.dtype, self.device), self.device)

    def text(self, name="context"):
        return {HIDDEN: self.want[name]}

    @property
    def controls(self):
        if self.kind == "t2v":
            return []
        return [{LATENTS: self.want["image_latents"][4:], FEATURES: self.want["clip"][0]}]

    def condition(self, texts, model=None):
        """The recorded mask is noise too, so it replaces ours."""
        model = model or self.model
        condition = WAN.condition(model, texts, self.device, self.dtype)
        if not self.controls:
            return condition
        condition = WAN.controlled(model, condition, self.controls * len(texts), self.device, self.dtype)
        return condition._replace(start=self.want["image_latents"].to(condition.start).expand_as(condition.start))

    def velocity(self, texts=None, model=None):
        texts = texts or [self.text()]
        noisy = self.want["noise"].to(self.device, self.dtype).expand(len(texts), -1, -1, -1, -1)
        sigma = torch.full((len(texts),), 0.7, device=self.device)
        return WAN.velocity(model or self.model, noisy, sigma, self.condition(texts, model)).float().cpu()

"""The VAE of Wan 2.2 TI2V-5B: 48 channels at a sixteenth of the size. Attribute names are the checkpoint's keys.

It has Wan 2.1's layers. Pixels are folded 2x2 first, and each stage has a shortcut without weights.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...base.callbacks import QUIET, Observer
from ...base.hashing import key_of
from ...weights.lazy import Weights
from ..latent_space import LatentSpace
from .codec import WanCodec
from .loading import filled, vae_dtype, vae_weights
from .network import TIME_FACTOR, Causal, CausalConv, Down, History, Up, middle, norm_act_conv, residuals, run

CHANNELS = 48
SPACE_FACTOR = 16
# fmt: off
MEAN = (-0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
        0.1570, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
        -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230, -0.0313, -0.1649, 0.0117, 0.0723,
        -0.2839, -0.2083, -0.0520, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667)
STD = (0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
       0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
       0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
       0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744)
# fmt: on


def _folded(x: Tensor, time: int, space: int) -> Tensor:
    """Move blocks of cells into the channels, in the order (channel, frame, row, column)."""
    x = x.unflatten(4, (-1, space)).unflatten(3, (-1, space)).unflatten(2, (-1, time))
    return x.permute(0, 1, 3, 5, 7, 2, 4, 6).flatten(1, 4)


def _unfolded(x: Tensor, time: int, space: int) -> Tensor:
    x = x.unflatten(1, (-1, time, space, space)).permute(0, 1, 5, 2, 6, 3, 7, 4)
    return x.flatten(6).flatten(4, 5).flatten(2, 3)


class _Step(Causal):
    """A function as one of the layers that the codec runs."""

    def __init__(self, function: Callable[[Tensor, History | None], Tensor]) -> None:
        super().__init__()
        self.forward = function  # type: ignore[assignment]


class DownStage(Causal):
    def __init__(self, inputs: int, outputs: int, in_space: bool, in_time: bool) -> None:
        super().__init__()
        self.outputs = outputs
        self.factors = (1 + in_time, 1 + in_space)
        self.downsamples = nn.ModuleList(
            [*residuals(inputs, outputs, 2), *([Down(outputs, in_time)] if in_space else [])]
        )

    def forward(self, x: Tensor, history: History | None) -> Tensor:
        folded = _folded(F.pad(x, (0, 0, 0, 0, x.shape[2] % self.factors[0], 0)), *self.factors)
        return run(self.downsamples, x, history) + folded.unflatten(1, (self.outputs, -1)).mean(2)


class UpStage(Causal):
    def __init__(self, inputs: int, outputs: int, in_time: bool) -> None:
        super().__init__()
        self.inputs = inputs
        self.outputs = outputs
        self.time = 1 + in_time
        self.upsamples = nn.ModuleList([*residuals(inputs, outputs, 3), Up(outputs, in_time, outputs)])

    def before(self, x: Tensor, history: History | None) -> Tensor:
        """The part at the input's size. The input is handed on in the first channels."""
        return torch.cat([x, run(self.upsamples[:-1], x, history)], dim=1)

    def after(self, both: Tensor, history: History | None) -> Tensor:
        x = self.upsamples[-1](both[:, self.inputs :], history)
        repeated = both[:, : self.inputs].repeat_interleave(4 * self.time * self.outputs // self.inputs, dim=1)
        return x + _unfolded(repeated, self.time, 2)[:, :, -x.shape[2] :]  # frame 0 is not doubled

    def forward(self, x: Tensor, history: History | None) -> Tensor:
        return self.after(self.before(x, history), history)


class Encoder(nn.Module):
    def __init__(self, w: int) -> None:
        super().__init__()
        self.conv1 = CausalConv(12, w)
        stages = (w, w, True, False), (w, 2 * w, True, True), (2 * w, 4 * w, True, True), (4 * w, 4 * w, False, False)
        self.downsamples = nn.ModuleList(DownStage(*stage) for stage in stages)
        self.middle = middle(4 * w)
        self.head = nn.ModuleList(norm_act_conv(4 * w, 2 * CHANNELS))


class LastStage(Causal):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.upsamples = nn.ModuleList(residuals(inputs, outputs, 3))

    def forward(self, x: Tensor, history: History | None) -> Tensor:
        return run(self.upsamples, x, history)


class Decoder(nn.Module):
    def __init__(self, w: int) -> None:
        super().__init__()
        self.conv1 = CausalConv(CHANNELS, 4 * w)
        self.middle = middle(4 * w)
        stages = UpStage(4 * w, 4 * w, True), UpStage(4 * w, 4 * w, True), UpStage(4 * w, 2 * w, False)
        self.upsamples = nn.ModuleList([*stages, LastStage(2 * w, w)])
        self.head = nn.ModuleList(norm_act_conv(w, 12))


class Wan22VAE(nn.Module):
    """It has the interface of `WanVAE`. A folded pixel's channels are ordered (colour, column, row)."""

    CHANNELS = CHANNELS
    SPACE_FACTOR = SPACE_FACTOR
    FINE_REACH = 7

    def __init__(self, encoder_width: int, decoder_width: int) -> None:
        super().__init__()
        self.channels_per_pixel = decoder_width
        self.encoder = Encoder(encoder_width)
        self.decoder = Decoder(decoder_width)
        self.conv1 = CausalConv(2 * CHANNELS, 2 * CHANNELS, 1, 1)
        self.conv2 = CausalConv(CHANNELS, CHANNELS, 1, 1)

    def encoding_layers(self) -> tuple[list[nn.Module], list[nn.Module]]:
        e = self.encoder
        *fine, last = self.encoder.downsamples
        fold = _Step(lambda x, history: _folded(x.mT, 1, 2).mT)
        return [fold, e.conv1, *fine], [last, *e.middle, *e.head, self.conv1]

    def decoding_layers(self) -> tuple[list[nn.Module], list[nn.Module]]:
        d = self.decoder
        first, *rest = self.decoder.upsamples
        assert isinstance(first, UpStage)
        unfold = _Step(lambda x, history: _unfolded(x.mT, 1, 2).mT)
        return [self.conv2, d.conv1, *d.middle, _Step(first.before)], [_Step(first.after), *rest, *d.head, unfold]


class Wan22Codec(WanCodec):
    @cached_property
    def identity(self) -> str:
        return key_of("wan-2.2-vae", Weights.of(self.network.state_dict()).digest())

    def normalise(self, raw: Tensor) -> Tensor:
        return (raw - raw.new_tensor(MEAN).view(-1, 1, 1, 1)) / raw.new_tensor(STD).view(-1, 1, 1, 1)

    def denormalise(self, latents: Tensor) -> Tensor:
        return latents * latents.new_tensor(STD).view(-1, 1, 1, 1) + latents.new_tensor(MEAN).view(-1, 1, 1, 1)


def load_wan22_vae(
    stored: Weights, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32, observer: Observer = QUIET
) -> Wan22VAE:
    weights = vae_weights(stored, CHANNELS)
    with torch.device("meta"):
        vae = Wan22VAE(weights.shape("encoder.conv1.weight", 5)[0], weights.shape("decoder.head.2.weight", 5)[1])
    return filled(vae, weights, device, dtype, observer)


WAN22_VAE = LatentSpace(CHANNELS, SPACE_FACTOR, TIME_FACTOR, load_wan22_vae, Wan22Codec, vae_dtype)

"""Wan 2.1's causal video autoencoder. Attribute names are the checkpoint's keys.

Tensors are `[B, C, T, H, W]`. A clip passes through in pieces, frame 0 alone and then one latent frame's
worth at a time, and a `History` carries what each layer must remember between pieces. A still image is
a first piece with no history to keep, and needs only 2-D convolutions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...runtime.attention.chunked import chunked_attention
from ...runtime.attention.kernels import sdpa
from ...runtime.convolution import Conv2d, Conv3d, conv2d
from ...runtime.devices import backend_of

LATENT_CHANNELS = 16
SPACE_FACTOR = 8
TIME_FACTOR = 4

History = dict[nn.Module, Tensor]


def latent_frames(frames: int) -> int:
    return 1 + (frames - 1) // TIME_FACTOR


def per_frame(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function of `[N, C, H, W]` to every frame."""
    if x.shape[2] == 1:
        return layer(x.squeeze(2)).unsqueeze(2)
    return layer(x.transpose(1, 2).flatten(0, 1)).unflatten(0, (x.shape[0], -1)).transpose(1, 2)


class Causal(nn.Module):
    """A layer that looks at earlier frames."""


def run(layers: Iterable[nn.Module], x: Tensor, history: History | None) -> Tensor:
    for layer in layers:
        x = layer(x, history) if isinstance(layer, Causal) else layer(x)
    return x


class CausalConv(Conv3d, Causal):
    def __init__(self, inputs: int, outputs: int, frames: int = 3, side: int = 3) -> None:
        super().__init__(inputs, outputs, (frames, side, side), padding=(0, side // 2, side // 2))

    def forward(self, x: Tensor, history: History | None = None) -> Tensor:
        reach = self.kernel_size[0] - 1
        past = history.get(self) if history is not None else None
        if past is None and x.shape[2] == 1:  # only zeros precede it, so only the kernel's last slice counts
            if history is not None and reach:
                history[self] = F.pad(x, (0, 0, 0, 0, reach - 1, 0))
            padding = self.kernel_size[1] // 2
            return conv2d(x.squeeze(2), self.weight[:, :, -1], self.bias, padding=padding).unsqueeze(2)
        x = F.pad(x, (0, 0, 0, 0, reach, 0)) if past is None else torch.cat([past, x], dim=2)
        if history is not None and reach:
            history[self] = x[:, :, -reach:].clone()
        return super().forward(x)


class ChannelNorm(nn.Module):
    def __init__(self, channels: int, axes: int = 3) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(channels, *[1] * axes))

    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=1) * (self.gamma * x.shape[1] ** 0.5)


def norm_act_conv(inputs: int, outputs: int) -> list[nn.Module]:
    return [ChannelNorm(inputs), nn.SiLU(), CausalConv(inputs, outputs)]


class Residual(Causal):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        norm, act, conv = norm_act_conv(outputs, outputs)
        # The checkpoint's numbering leaves a gap where the original had dropout.
        self.residual = nn.ModuleList([*norm_act_conv(inputs, outputs), norm, act, nn.Identity(), conv])
        self.shortcut = CausalConv(inputs, outputs, 1, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, history: History | None) -> Tensor:
        return run(self.residual, x, history) + self.shortcut(x)


class FrameAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = ChannelNorm(channels, axes=2)
        self.to_qkv = Conv2d(channels, 3 * channels, 1)
        self.proj = Conv2d(channels, channels, 1)

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = self.to_qkv(self.norm(x)).flatten(2).transpose(1, 2).contiguous().unsqueeze(2).chunk(3, dim=-1)
        mix = sdpa if backend_of(x.device).has_fused_vae_attention else chunked_attention
        return self.proj(mix(q, k, v).squeeze(2).transpose(1, 2).reshape(x.shape))

    def forward(self, x: Tensor) -> Tensor:
        return x + per_frame(self.attend, x)


class Down(Causal):
    def __init__(self, channels: int, in_time: bool) -> None:
        super().__init__()
        self.resample = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), Conv2d(channels, channels, 3, stride=2))
        self.time_conv = Conv3d(channels, channels, (3, 1, 1), stride=(2, 1, 1)) if in_time else None

    def forward(self, x: Tensor, history: History | None) -> Tensor:
        x = per_frame(self.resample, x)
        if self.time_conv is None or history is None:
            return x
        past = history.get(self)
        history[self] = x[:, :, -1:].clone()
        return x if past is None else self.time_conv(torch.cat([past, x], dim=2))


class Up(Causal):
    def __init__(self, channels: int, in_time: bool, outputs: int = 0) -> None:
        super().__init__()
        convolution = Conv2d(channels, outputs or channels // 2, 3, padding=1)
        self.resample = nn.Sequential(nn.Upsample(scale_factor=2), convolution)
        self.time_conv = CausalConv(channels, 2 * channels, side=1) if in_time else None

    def forward(self, x: Tensor, history: History | None) -> Tensor:
        if self.time_conv is not None and history is not None:
            if self in history:
                x = torch.stack(self.time_conv(x, history).chunk(2, dim=1), dim=3).flatten(2, 3)
            history[self] = x.new_empty(0)  # marks that frame 0 has passed
        return per_frame(self.resample, x)


def middle(channels: int) -> nn.ModuleList:
    return nn.ModuleList([Residual(channels, channels), FrameAttention(channels), Residual(channels, channels)])


def residuals(inputs: int, outputs: int, count: int) -> list[nn.Module]:
    return [Residual(outputs if index else inputs, outputs) for index in range(count)]


class Encoder(nn.Module):
    def __init__(self, w: int) -> None:
        super().__init__()
        self.conv1 = CausalConv(3, w)
        self.downsamples = nn.ModuleList(residuals(w, w, 2))
        self.downsamples.extend([Down(w, in_time=False), *residuals(w, 2 * w, 2)])
        self.downsamples.extend([Down(2 * w, in_time=True), *residuals(2 * w, 4 * w, 2)])
        self.downsamples.extend([Down(4 * w, in_time=True), *residuals(4 * w, 4 * w, 2)])
        self.middle = middle(4 * w)
        self.head = nn.ModuleList(norm_act_conv(4 * w, 2 * LATENT_CHANNELS))


class Decoder(nn.Module):
    def __init__(self, w: int) -> None:
        super().__init__()
        self.conv1 = CausalConv(LATENT_CHANNELS, 4 * w)
        self.middle = middle(4 * w)
        self.upsamples = nn.ModuleList(residuals(4 * w, 4 * w, 3))
        self.upsamples.extend([Up(4 * w, in_time=True), *residuals(2 * w, 4 * w, 3)])
        self.upsamples.extend([Up(4 * w, in_time=True), *residuals(2 * w, 2 * w, 3)])
        self.upsamples.extend([Up(2 * w, in_time=False), *residuals(w, w, 3)])
        self.head = nn.ModuleList(norm_act_conv(w, 3))


class WanVAE(nn.Module):
    """The VAE. Each direction is two lists of layers: coarse ones at the latents' size, and fine ones above it.

    The fine layers take nearly all the memory, and see no further than `FINE_REACH` latent rows.
    """

    CHANNELS = LATENT_CHANNELS
    SPACE_FACTOR = SPACE_FACTOR
    FINE_REACH = 7

    def __init__(self, width: int) -> None:
        super().__init__()
        self.channels_per_pixel = width
        """The unit in which its memory is estimated."""
        self.encoder = Encoder(width)
        self.conv1 = CausalConv(2 * LATENT_CHANNELS, 2 * LATENT_CHANNELS, 1, 1)
        self.conv2 = CausalConv(LATENT_CHANNELS, LATENT_CHANNELS, 1, 1)
        self.decoder = Decoder(width)

    def encoding_layers(self) -> tuple[list[nn.Module], list[nn.Module]]:
        """Return the fine and the coarse layers. The output's first `LATENT_CHANNELS` are the posterior's mean."""
        e = self.encoder
        down = list(e.downsamples)
        return [e.conv1, *down[:-2]], [*down[-2:], *e.middle, *e.head, self.conv1]

    def decoding_layers(self) -> tuple[list[nn.Module], list[nn.Module]]:
        """Return the coarse and the fine layers."""
        d = self.decoder
        up = list(d.upsamples)
        return [self.conv2, d.conv1, *d.middle, *up[:3]], [*up[3:], *d.head]

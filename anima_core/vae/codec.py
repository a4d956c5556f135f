"""Runs the VAE over pictures and clips, a few frames and optionally a strip of rows at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from ..errors import require
from ..formats.weights import Weights
from ..hashing import key_of
from ..protocols import QUIET, Observer, stop_if_asked
from .latents import denormalise, normalise
from .network import LATENT_CHANNELS, SPACE_FACTOR, TIME_FACTOR, History, WanVAE, run


def encodable(pixels: Tensor, observer: Observer = QUIET) -> Tensor:
    """Crop the sides to multiples of 8 around the middle, and repeat a clip's last frame to reach 4n + 1."""
    for axis in (3, 4):
        excess = pixels.shape[axis] % SPACE_FACTOR
        pixels = pixels.narrow(axis, excess // 2, pixels.shape[axis] - excess)
    if lacking := (1 - pixels.shape[2]) % TIME_FACTOR:
        observer.note(f"The clip has {pixels.shape[2]} frames, so its last one was added {lacking} more times.")
        pixels = torch.cat([pixels, *[pixels[:, :, -1:]] * lacking], dim=2)
    return pixels


class WanCodec:
    """The `ImageCodec` of Anima and Wan 2.1. It computes wherever the network is, and answers on the CPU.

    `chunk_size` is the height in pixels of the strips that the memory-hungry layers work on, or 0 for whole
    pictures. Strips overlap by all that those layers can see, so there are no seams.
    """

    def __init__(self, network: WanVAE, chunk_size: int = 0, observer: Observer = QUIET) -> None:
        require(chunk_size >= 0, f"The VAE's chunk size must be 0 or more, not {chunk_size}.")
        self.network, self.chunk_size, self.observer = network, chunk_size, observer

    @cached_property
    def identity(self) -> str:
        return key_of("wan-vae", Weights.of(self.network.state_dict()).digest())

    def encode(self, pixels: Tensor) -> Tensor:
        return normalise(self.encode_raw(pixels))

    def decode(self, latents: Tensor) -> Tensor:
        return self.decode_raw(denormalise(latents))

    @torch.no_grad()
    def encode_raw(self, pixels: Tensor) -> Tensor:
        frames, height, width = pixels.shape[2:]
        require(
            height % SPACE_FACTOR == width % SPACE_FACTOR == 0 and min(height, width) > 0,
            f"The VAE needs sides that are multiples of {SPACE_FACTOR}, not {width}x{height}.",
        )
        require(frames % TIME_FACTOR == 1, f"The VAE needs {TIME_FACTOR}n + 1 frames, not {frames}.")
        fine, coarse = self.network.encoding_layers()
        strips = [
            self._through(fine, pixels[:, :, :, first * SPACE_FACTOR : last * SPACE_FACTOR], TIME_FACTOR)[:, :, :, keep]
            for first, last, keep in self._strips(height // SPACE_FACTOR, 1)
        ]
        return self._through(coarse, torch.cat(strips, dim=3), 1)[:, :LATENT_CHANNELS].float()

    @torch.no_grad()
    def decode_raw(self, raw: Tensor) -> Tensor:
        require(
            raw.ndim == 5 and raw.shape[1] == LATENT_CHANNELS,
            f"This VAE decodes latents of {LATENT_CHANNELS} channels, but these have the shape {list(raw.shape)}.",
        )
        coarse, fine = self.network.decoding_layers()
        features = self._through(coarse, raw, 1)
        strips = [
            self._through(fine, features[:, :, :, first:last], 1)[:, :, :, keep]
            for first, last, keep in self._strips(raw.shape[3], SPACE_FACTOR)
        ]
        return torch.cat(strips, dim=3).float().clamp_(-1, 1)

    def _strips(self, rows: int, scale: int) -> Iterator[tuple[int, int, slice]]:
        """Each strip's latent rows with their margins, and the part of its result to keep."""
        step = -(-self.chunk_size // SPACE_FACTOR) or rows
        for start in range(0, rows, step):
            end = min(start + step, rows)
            first, last = max(start - WanVAE.FINE_REACH, 0), min(end + WanVAE.FINE_REACH, rows)
            yield first, last, slice((start - first) * scale, (end - first) * scale)

    def _through(self, layers: Sequence[nn.Module], x: Tensor, piece_frames: int) -> Tensor:
        weight = self.network.conv1.weight
        later = x.shape[2] - 1
        history: History | None = {} if later else None
        results = []
        for piece in x.split([1, *[piece_frames] * (later // piece_frames)], dim=2):
            stop_if_asked(self.observer)
            results.append(run(layers, piece.to(weight.device, weight.dtype), history).cpu())
        return torch.cat(results, dim=2)

"""A family's latent space: its VAE, its channels, and how much it compresses space and time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from ..base.callbacks import QUIET, Observer
from ..base.errors import require
from ..base.hashing import key_of
from ..base.sizes import whole_clip
from ..runtime.counting import bytes_of
from ..weights.lazy import Weights


def as_pixels(frame: Tensor) -> Tensor:
    """Scale a uint8 frame to -1..1. A float frame is in that range already."""
    return frame if frame.is_floating_point() else frame / 127.5 - 1


class Codec:
    """A `VideoCodec` around a VAE with `encode` and `decode` methods. It runs on the VAE's device, and returns fp32
    on the CPU.

    Raw latents are the VAE's own, as in ComfyUI's LATENT. The diffusion model sees them normalised. `chunk_size` and
    `history_in_ram` are the run's `vae_chunk_size` and `vae_cache_cpu`, for subclasses that can work in pieces.
    """

    def __init__(
        self, network: nn.Module, chunk_size: int = 0, observer: Observer = QUIET, history_in_ram: bool = False
    ) -> None:
        require(chunk_size >= 0, f"The VAE's chunk size must be 0 or more, not {chunk_size}.")
        self.network = network
        self.chunk_size = chunk_size
        self.observer = observer
        self.history_in_ram = history_in_ram
        self.make_room: Callable[[int], None] = lambda working_bytes: None
        """Called before each pass, so that ComfyUI can load the VAE and free that much VRAM."""

    @cached_property
    def identity(self) -> str:
        return key_of(type(self).__name__, Weights.of(self.network.state_dict()).digest())

    def normalise(self, raw: Tensor) -> Tensor:
        return raw

    def denormalise(self, latents: Tensor) -> Tensor:
        return latents

    def encode(self, pixels: Tensor) -> Tensor:
        return self.normalise(self.encode_raw(pixels))

    def decode(self, latents: Tensor) -> Tensor:
        return self.decode_raw(self.denormalise(latents))

    def encode_frames(self, frames: Sequence[Tensor]) -> Tensor:
        return self.encode(torch.stack(list(map(as_pixels, frames)), dim=1)[None])[0]

    def encode_raw(self, pixels: Tensor) -> Tensor:
        return self._run("encode", pixels)

    def decode_raw(self, raw: Tensor) -> Tensor:
        return self._run("decode", raw).clamp(-1, 1)

    def least_decoding_memory(self, latents: Tensor) -> int:
        """The bytes of VRAM that the memory planner keeps free for decoding a preview."""
        return bytes_of(self.network.parameters())

    @torch.no_grad()
    def _run(self, method: str, x: Tensor) -> Tensor:
        self.make_room(0)
        return getattr(self.network, method)(x.to(next(self.network.parameters()))).float().cpu()


@dataclass(frozen=True)
class LatentSpace:
    channels: int
    space_factor: int
    """The pixels along one side of a latent cell."""
    time_factor: int
    """The frames in each latent frame after the first, which holds one. It is 1 for an image VAE."""
    load_vae: Callable[[Weights, torch.device, torch.dtype, Observer], nn.Module]
    """Builds the VAE from a file's weights, and raises `AnimaError` for any other model."""
    codec: type[Codec] = Codec
    vae_dtype: Callable[[torch.device], torch.dtype] = lambda device: torch.float32
    """The dtype that the VAE runs in, unless `no_half_vae` is set."""

    def whole_clip(self, frames: int) -> int:
        return whole_clip(frames, self.time_factor)

    def latent_frames(self, frames: int) -> int:
        return 1 + (frames - 1) // self.time_factor

    def shape(self, width: int, height: int, frames: int = 1) -> tuple[int, int, int, int]:
        """The `[C, T, h, w]` of one image's or clip's latents."""
        return self.channels, self.latent_frames(frames), height // self.space_factor, width // self.space_factor

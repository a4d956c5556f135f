"""Runs the VAE over images and clips, a few frames and optionally a strip of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from ...base.callbacks import QUIET, Observer, stop_if_asked
from ...base.errors import AnimaError, require
from ...base.hashing import key_of
from ...runtime.counting import bytes_of
from ...runtime.devices import backend_of
from ...runtime.memory import free_device_memory, free_memory, is_out_of_memory
from ...weights.lazy import Weights
from ..latent_space import Codec, as_pixels
from .latents import denormalise, normalise
from .network import SPACE_FACTOR, TIME_FACTOR, History, WanVAE, run

_CHUNK_SIZES = (1024, 512, 256, 128, 64, 32)
_IMAGE_VALUES, _CLIP_VALUES, _SCRATCH_VALUES = 4, 44, 6
"""Values per pixel, in multiples of the network's width: peak activations, and convolution workspace."""
_ALL = slice(None)

Pieces = Callable[[slice, slice], Tensor]
"""Returns a slice of a batch's frames and rows, so that the whole batch need never be in memory."""


def encodable(pixels: Tensor, observer: Observer = QUIET, factor: int = SPACE_FACTOR) -> Tensor:
    """Crop the sides to multiples of `factor` around the middle, and repeat a clip's last frame to reach 4n + 1."""
    for axis in (3, 4):
        excess = pixels.shape[axis] % factor
        pixels = pixels.narrow(axis, excess // 2, pixels.shape[axis] - excess)
    if lacking := (1 - pixels.shape[2]) % TIME_FACTOR:
        observer.note(f"The clip has {pixels.shape[2]} frames, so its last one was added {lacking} more times.")
        pixels = torch.cat([pixels, *[pixels[:, :, -1:]] * lacking], dim=2)
    return pixels


def _require_encodable(factor: int, frames: int, height: int, width: int) -> None:
    require(
        height % factor == width % factor == 0 and min(height, width) > 0,
        f"The VAE needs sides that are multiples of {factor}, not {width}x{height}.",
    )
    require(frames % TIME_FACTOR == 1, f"The VAE needs {TIME_FACTOR}n + 1 frames, not {frames}.")


class _HistoryInRam(History):
    """A `History` in RAM. Each layer's cached frames are on the device only while that layer runs."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __setitem__(self, layer: nn.Module, frames: Tensor) -> None:
        super().__setitem__(layer, frames.cpu())

    def get(self, layer: nn.Module) -> Tensor | None:  # type: ignore[override]
        return self[layer].to(self._device) if layer in self else None


def _spans(frames: int, length: int) -> list[slice]:
    """Split frames into slices: frame 0 alone, and then `length` at a time."""
    return [slice(0, 1), *(slice(start, start + length) for start in range(1, frames, length))]


def _cut(x: Tensor) -> Pieces:
    return lambda frames, rows: x[:, :, frames, rows]


class WanCodec(Codec):
    """The codec of Anima and Wan 2.1, which can tile an image in strips and stream a clip.

    `chunk_size` is the height in pixels of the strips that the memory-hungry layers work on. With 0 they take whole
    images, unless memory is short. Strips overlap by those layers' receptive field, so there are no seams.
    With `history_in_ram`, the layers' cache of earlier frames is kept in RAM.
    """

    network: WanVAE
    _failed_bytes = math.inf
    """The smallest working memory that has caused an out-of-memory error."""
    _has_noted = False

    @cached_property
    def identity(self) -> str:
        return key_of("wan-vae", Weights.of(self.network.state_dict()).digest())

    @property
    def _factor(self) -> int:
        return self.network.SPACE_FACTOR

    def normalise(self, raw: Tensor) -> Tensor:
        return normalise(raw)

    def denormalise(self, latents: Tensor) -> Tensor:
        return denormalise(latents)

    @torch.no_grad()
    def encode_raw(self, pixels: Tensor) -> Tensor:
        _require_encodable(self._factor, *pixels.shape[2:])
        return self._within_memory(lambda part, chunk_size: self._encode(_cut(part), part.shape, chunk_size), pixels, 1)

    @torch.no_grad()
    def encode_frames(self, frames: Sequence[Tensor]) -> Tensor:
        outline = frames[0][None, :, None].expand(-1, -1, len(frames), -1, -1)
        _require_encodable(self._factor, *outline.shape[2:])

        def pieces(span: slice, rows: slice) -> Tensor:
            return torch.stack([as_pixels(frame[:, rows]) for frame in frames[span]], dim=1)[None]

        raw = self._within_memory(lambda x, chunk: self._encode(pieces, x.shape, chunk), outline, 1)
        return self.normalise(raw)[0]

    @torch.no_grad()
    def decode_raw(self, raw: Tensor) -> Tensor:
        require(
            raw.ndim == 5 and raw.shape[1] == self.network.CHANNELS,
            f"This VAE decodes latents of {self.network.CHANNELS} channels, but these have the shape "
            f"{list(raw.shape)}.",
        )
        return self._within_memory(self._decode, raw, self._factor)

    def working_memory(self, x: Tensor, scale: int, count: int, chunk_size: int, scratch: bool = True) -> int:
        """Estimate the bytes of activations for `count` items of `x`, whose cells are `scale` pixels wide."""
        rows = x.shape[-2] * scale
        rows = min(rows, chunk_size + 2 * self.network.FINE_REACH * self._factor) if chunk_size else rows
        weight = self.network.encoder.conv1.weight
        each = (_CLIP_VALUES if x.shape[2] > 1 else _IMAGE_VALUES) + _SCRATCH_VALUES * scratch
        return count * rows * x.shape[-1] * scale * self.network.channels_per_pixel * each * weight.element_size()

    def least_decoding_memory(self, latents: Tensor) -> int:
        """Estimate the bytes to decode in the thinnest strips, including the weights."""
        return bytes_of(self.network.parameters()) + self.working_memory(latents, self._factor, 1, _CHUNK_SIZES[-1])

    def _within_memory(self, work: Callable[[Tensor, int], Tensor], x: Tensor, scale: int) -> Tensor:
        """Run `work` on the whole batch, else on one item at a time, else in ever thinner strips.

        What would not fit is not even tried, because Windows would spill into RAM and Linux would end the process.
        """
        self.make_room(self.working_memory(x, scale, len(x), self.chunk_size))
        thinner = [size for size in _CHUNK_SIZES if size < (self.chunk_size or x.shape[-2] * scale)]
        ways = list(dict.fromkeys([(len(x), self.chunk_size), *((1, size) for size in (self.chunk_size, *thinner))]))
        device = self.network.conv1.weight.device
        for way in ways:
            need = self.working_memory(x, scale, *way)
            free = free_memory(device)
            if way != ways[-1] and (need >= self._failed_bytes or (free is not None and need > free)):
                continue
            if way != ways[0] and not self._has_noted:
                self._has_noted = True
                how = f"strips of {way[1]} rows" if way[1] else "one image at a time"
                self.observer.note(f"Memory is short, so the VAE works on {how}. The result is the same.")
            try:
                results = [work(part, way[1]) for part in x.split(way[0])]
                return results[0] if len(results) == 1 else torch.cat(results)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self._failed_bytes = min(self._failed_bytes, need)
            free_device_memory()
        raise AnimaError(
            f"The device {device} ran out of memory for an image of {x.shape[-1] * scale}x{x.shape[-2] * scale}, "
            "even in strips. Close other programs that use it, or lower the resolution."
        )

    def _encode(self, pieces: Pieces, shape: Sequence[int], chunk_size: int) -> Tensor:
        """Encode a clip a few frames at a time. Strips are joined at the latents' size, before the coarse layers."""
        fine, coarse = self.network.encoding_layers()
        frames = shape[2]
        strips = list(self._strips(shape[3] // self._factor, 1, chunk_size))
        if len(strips) == 1 and frames > 1:
            return self._whole([*fine, *coarse], pieces, frames, TIME_FACTOR)[:, : self.network.CHANNELS].float()
        parts = [
            self._whole(fine, pieces, frames, TIME_FACTOR, slice(first * self._factor, last * self._factor))[
                ..., keep, :
            ]
            for first, last, keep in strips
        ]
        features = torch.cat(parts, dim=3)
        return self._whole(coarse, _cut(features), features.shape[2], 1)[:, : self.network.CHANNELS].float()

    def _decode(self, raw: Tensor, chunk_size: int) -> Tensor:
        coarse, fine = self.network.decoding_layers()
        count, _, frames, height, width = raw.shape
        strips = list(self._strips(height, self._factor, chunk_size))
        if len(strips) == 1 and frames > 1:
            layers = [*coarse, *fine]
            source = raw
        else:
            layers = fine
            source = self._whole(coarse, _cut(raw), frames, 1)
        pixels = torch.empty(count, 3, TIME_FACTOR * (frames - 1) + 1, height * self._factor, width * self._factor)
        for first, last, keep in strips:
            strip = pixels[..., first * self._factor : last * self._factor, :][..., keep, :]
            made = self._through(layers, _cut(source), frames, 1, slice(first, last))
            for span, piece in zip(_spans(pixels.shape[2], TIME_FACTOR), made, strict=True):
                strip[:, :, span] = piece[..., keep, :]
        return pixels.clamp_(-1, 1)

    def _strips(self, rows: int, scale: int, chunk_size: int) -> Iterator[tuple[int, int, slice]]:
        """Yield each strip's first and last latent row, with margins, and the part of its result to keep."""
        step = -(-chunk_size // self._factor) or rows
        for start in range(0, rows, step):
            end = min(start + step, rows)
            first, last = max(start - self.network.FINE_REACH, 0), min(end + self.network.FINE_REACH, rows)
            yield first, last, slice((start - first) * scale, (end - first) * scale)

    def _whole(
        self, layers: Sequence[nn.Module], pieces: Pieces, frames: int, length: int, rows: slice = _ALL
    ) -> Tensor:
        return torch.cat(list(self._through(layers, pieces, frames, length, rows)), dim=2)

    def _through(
        self, layers: Sequence[nn.Module], pieces: Pieces, frames: int, length: int, rows: slice
    ) -> Iterator[Tensor]:
        weight = self.network.conv1.weight
        is_clip = frames > 1
        backend = backend_of(weight.device)
        history: History | None = None
        if is_clip:
            history = _HistoryInRam(weight.device) if self.history_in_ram else {}
        # Convolution kernels prefer channels-last, and would otherwise convert an image at every layer.
        order = torch.contiguous_format if is_clip or not backend.prefers_channels_last else torch.channels_last_3d
        for span in _spans(frames, length):
            stop_if_asked(self.observer)
            piece = pieces(span, rows).to(weight.device, weight.dtype, memory_format=order)
            yield run(layers, piece, history).contiguous().cpu()

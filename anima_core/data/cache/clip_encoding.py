"""Making the cache entries of clips and of controls. A video is read once for all its clips of one size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from PIL import Image

from ...base.callbacks import Observer, stop_if_asked
from ...base.encoders import ControlEncoder, ImageCodec, VideoCodec
from ...base.errors import AnimaError
from ...families.contract import DEFAULT_SPACE
from ...families.latent_space import LatentSpace
from ..media.images import to_bytes, to_pixels
from ..media.rendering import render_control, render_frames, render_images
from ..media.views import View
from ..sources.dataset import Item
from .encoding import Made, Shot, store
from .entries import LATENTS, is_whole

Spans = dict[tuple[range, View], list[Path]]
"""Maps each range of frames and view to the entries that are made from it."""


def _by_video(shots: Mapping[Path, Shot], span_of: Callable[[Item], range]) -> list[tuple[Item, Spans]]:
    groups: dict[object, tuple[Item, Spans]] = {}
    for path, (item, view) in shots.items():
        key = item.path, item.bucket, item.clip and item.clip.timing, item.source.pictures.interpolation
        groups.setdefault(key, (item, defaultdict(list)))[1][span_of(item), view].append(path)
    return list(groups.values())


def _in_order(item: Item, spans: Spans, observer: Observer) -> Iterator[tuple[list[Path], list[Image.Image]]]:
    """Yield each range's entries and frames. Only the current range's frames are kept in memory."""
    waiting = sorted((key for key in spans if not all(map(is_whole, spans[key]))), key=lambda key: key[0].start)
    views = list(dict.fromkeys(view for _, view in waiting))
    frames = render_frames(item, views, {number for span, _ in waiting for number in span}, observer)
    held: dict[int, list[Image.Image]] = {}
    for span, view in waiting:
        held = {number: shown for number, shown in held.items() if number >= span.start}
        while span[-1] not in held:
            held.update([next(frames)])
        yield spans[span, view], [held[number][views.index(view)] for number in span]


def _span(item: Item) -> range:
    return item.clip.span if item.clip else range(1)


def encode_clips(
    shots: Mapping[Path, Shot], codec: ImageCodec, observer: Observer, space: LatentSpace = DEFAULT_SPACE
) -> int:
    """Encode the clips. The VAE is causal, so of clips with the same start only the longest is encoded."""
    if not shots:
        return 0
    if not isinstance(codec, VideoCodec):
        raise AnimaError("This VAE encodes only images, and the dataset has videos.")

    def entries() -> Iterator[Made]:
        for item, spans in _by_video(shots, _span):
            longest: dict[tuple[int, View], range] = {}
            merged: Spans = defaultdict(list)
            for span, view in sorted(spans, key=lambda key: -len(key[0])):
                merged[longest.setdefault((span.start, view), span), view] += spans[span, view]
            for paths, frames in _in_order(item, merged, observer):
                latents = codec.encode_frames(list(map(to_bytes, frames)))
                for path in paths:
                    length = space.latent_frames(shots[path].item.frames)
                    yield Made(path, {LATENTS: latents[:, :length]}, item.path.name)

    return store("Caching clips", entries(), len(shots), observer)


def _control_images(shots: Mapping[Path, Shot], observer: Observer) -> Iterator[tuple[Path, Image.Image]]:
    starts = {path: shot for path, shot in shots.items() if shot.item.clip and not shot.item.control}
    for item, spans in _by_video(starts, lambda item: _span(item)[:1]):
        for paths, (frame,) in _in_order(item, spans, observer):
            yield from ((path, frame) for path in paths)
    for path, (item, view) in shots.items():
        if path not in starts and not is_whole(path):
            yield path, render_control(item, view) if item.control else render_images(item, [view])[0]


def encode_controls(shots: Mapping[Path, Shot], encoder: ControlEncoder, observer: Observer) -> int:
    def entries() -> Iterator[Made]:
        for path, image in _control_images(shots, observer):
            stop_if_asked(observer)
            item = shots[path].item
            yield Made(path, encoder.encode(to_pixels(image)[:, 0], item.frames), item.path.name)

    are_starts = encoder.from_first_frame and any(shot.item.clip for shot in shots.values())
    stage = "Caching start images" if are_starts else "Caching control images"
    return store(stage, entries(), len(shots), observer)

"""Videos through PyAV: their frames as a player shows them, at evenly spaced times."""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from ...base.callbacks import Observer, stop_if_asked
from ...base.errors import AnimaError, require
from ...base.messages import say
from .animations import timed_frames
from .clips import Timing
from .image_files import MAX_PIXELS, open_image
from .images import Layers
from .looks import scaled_down

VIDEO_SUFFIXES = frozenset(".mp4 .m4v .mov .mkv .webm .avi .wmv .flv .mpg .mpeg .mts .m2ts".split())
_CONTAINERS = "mov,mp4,matroska,webm,avi,asf,flv,mpeg,mpegts"
"""FFmpeg also reads playlists, whatever their suffix, and those name other files and addresses."""
_TRANSPOSES = {
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
"""Maps the signs of a display matrix's top-left 2x2 to a rotation or flip."""
_BT709 = 1
_UNTAGGED = 2
_BT2020 = 9
_HDR_CURVES = (16, 18)
_FALLBACK_RATE = 25


class Video(NamedTuple):
    size: tuple[int, int]
    """Upright, in square pixels."""
    frames: int
    seconds: float
    is_hdr: bool


class Frame(NamedTuple):
    show: Callable[[int | None], Image.Image]
    """Converts it, at most so many pixels long."""
    until: float
    """The time in seconds at which it ends."""


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def pyav() -> Any:
    try:
        import av
    except ImportError as error:
        raise AnimaError(say("videos need the Python package av ({error})", error=error)) from error
    return av


@contextmanager
def video_stream(path: Path) -> Iterator[Any]:
    av = pyav()
    try:
        with (
            open(path, "rb") as file,
            av.open(file, container_options={"format_whitelist": _CONTAINERS}, metadata_errors="ignore") as container,
        ):
            moving = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
            require(bool(moving), say("it has no video track"))
            require(moving[0].codec_context is not None, say("PyAV cannot decode its codec"))
            require(moving[0].width * moving[0].height <= MAX_PIXELS, say("its frames are too large"))
            moving[0].thread_type = "AUTO"
            yield moving[0]
    except (av.FFmpegError, OSError, EOFError) as error:
        raise AnimaError(
            say("not a video that PyAV can read, or cut off: {cause}", cause=getattr(error, "strerror", error))
        ) from None


def _timed(stream: Any, stated_rate: float = 0) -> Iterator[tuple[Any, float]]:
    """Yield each frame with the time in seconds at which it ends.

    A frame whose timestamp is missing or out of order comes at the usual distance after the one before.
    """
    usual = 1 / float(stated_rate or stream.average_rate or stream.guessed_rate or _FALLBACK_RATE)
    is_stamped = not stated_rate and stream.container.format.name != "avi"  # its stamps are in the order of decoding
    held = None
    since = 0.0
    origin = 0.0
    packets = 0
    for packet in stream.container.demux(stream):
        packets += bool(packet.size)
        for frame in packet.decode():
            stamp = frame.time if is_stamped else None
            if held is None:
                origin = stamp or 0.0
            else:
                since = stamp - origin if stamp is not None and stamp - origin > since else since + usual
                yield held, since
            held = frame
    if held is None:
        raise AnimaError(say("it has no frames"))
    require(not _is_cut_off(stream, packets), say("it is cut off"))
    own = float(held.duration * stream.time_base) if is_stamped and held.duration else usual
    yield held, since + own


def _is_cut_off(stream: Any, packets: int) -> bool:
    """Whether an MP4's index lists frames past the file's end. Unread packets alone may be due to an edit list."""
    entries = getattr(stream, "index_entries", None)
    if not (entries and packets < stream.frames and "mp4" in stream.container.format.name):
        return False
    return bool(entries[-1].pos + entries[-1].size > stream.container.size)


class _FrameConverter:
    """Converts frames to images as a player would show them, with settings read from the first frame."""

    def __init__(self, stream: Any, first: Any) -> None:
        self._transpose = None
        if matrix := first.side_data.get("DISPLAYMATRIX"):
            a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
            longest = max(map(abs, (a, b, c, d))) or 1
            signs: Any = tuple((value > 0) - (value < 0) if 2 * abs(value) > longest else 0 for value in (a, b, c, d))
            self._transpose = _TRANSPOSES.get(signs)
        stretch = float(stream.sample_aspect_ratio or 1)
        self._size = max(round(first.width * min(stretch, 8)), 1), first.height
        is_hd = first.width >= 1280 or first.height > 576
        self._matrix = {_UNTAGGED: _BT709 if is_hd else None, _BT2020: _BT2020}.get(first.colorspace)
        self._has_alpha = any(component.is_alpha for component in first.format.components)
        self._converter = pyav().video.reformatter.VideoReformatter()

    def show(self, frame: Any, side: int | None = None) -> Image.Image:
        """Convert one frame, with transparency on white, and at most `side` pixels long."""
        scale = min(side / max(self._size), 1) if side else 1
        size = (max(round(length * scale), 1) for length in self._size)
        if self._matrix:
            frame.colorspace = self._matrix
        ways = pyav().video.reformatter.Interpolation
        exact = ways.BICUBIC | getattr(ways, "ACCURATE_RND", 0) | getattr(ways, "FULL_CHR_H_INT", 0)
        shown = self._converter.reformat(frame, *size, "rgba" if self._has_alpha else "rgb24", interpolation=exact)
        image = Image.fromarray(shown.to_ndarray())
        if self._has_alpha:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        return image if self._transpose is None else image.transpose(self._transpose)


def examine_video(path: Path, observer: Observer) -> Video:
    """Measure a video by decoding every frame, since headers miscount them and hide damage. Raises if unusable."""
    with video_stream(path) as stream:
        frames = _timed(stream)
        first, seconds = next(frames)
        count = 1
        size = _FrameConverter(stream, first).show(first).size
        is_hdr = getattr(first, "color_trc", 0) in _HDR_CURVES
        for _, seconds in frames:  # noqa: B007
            count += 1
            stop_if_asked(observer)
        return Video(size, count, seconds, is_hdr or stream.codec_context.color_trc in _HDR_CURVES)


def _shown(layers: Layers, side: int | None) -> Image.Image:
    return scaled_down(layers.on_white(), side) if side else layers.on_white()


def frames_of(path: Path, stated_rate: float = 0) -> Generator[Frame, None, None]:
    """Yield the frames of a video, or of an animated image. `stated_rate` replaces their times."""
    if is_video(path):
        converter = None
        with video_stream(path) as stream:
            for frame, until in _timed(stream, stated_rate):
                converter = converter or _FrameConverter(stream, frame)
                yield Frame(partial(converter.show, frame), until)
        return
    with path.open("rb") as file:
        for count, (layers, until) in enumerate(timed_frames(open_image(file)), 1):
            yield Frame(partial(_shown, layers), count / stated_rate if stated_rate else until)


def read_frames(path: Path, timing: Timing, wanted: Collection[int], observer: Observer) -> Iterator[Image.Image]:
    """Yield the resampled frames that have these numbers, in order."""
    waiting = sorted(wanted, reverse=True)
    try:
        with closing(frames_of(path, timing.stated_rate)) as frames:
            for count, frame in enumerate(frames, 1):
                stop_if_asked(observer)
                image = None
                while waiting and waiting[-1] < (timing.frames_before(frame.until) if timing.rate else count):
                    waiting.pop()
                    yield (image := image or frame.show(None))
                if not waiting:
                    return
    except (AnimaError, OSError) as error:
        raise AnimaError(say("Cannot read {path}: {error}.", path=path, error=error)) from None
    raise AnimaError(say("{path} has fewer frames than when it was checked. Run again.", path=path))

"""A video with only the track that is trained, which is not encoded again. Sound, GPS tracks and tags stay behind."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ....base.callbacks import Observer, stop_if_asked
from ....base.errors import require
from ....base.files import atomic
from ..clips import Clip
from ..video_files import pyav, read_frames, video_stream
from .images import stripped_jpeg

_FILTERS = {"h264": "filter_units=remove_types=6", "hevc": "filter_units=remove_types=39|40"}
"""They drop SEI messages, in which cameras and drones write their position between the frames."""


def _muxer(container: Any) -> str:
    """One demuxer reads QuickTime and MP4, and one both kinds of MPEG program stream."""
    name = container.format.name.partition(",")[0]
    if name == "mov" and container.metadata.get("major_brand", "qt").strip() != "qt":
        return "mp4"
    return "vob" if name == "mpeg" else name


def _without_exif(packet: Any) -> Any:
    stripped = pyav().Packet(stripped_jpeg(bytes(packet)))
    for name in ("pts", "dts", "duration", "time_base", "is_keyframe"):
        setattr(stripped, name, getattr(packet, name))
    return stripped


def write_stripped_video(source: Path, target: Path, observer: Observer) -> None:
    av = pyav()
    with (
        video_stream(source) as stream,
        atomic(target, overwrite=False) as file,
        av.open(file, "w", _muxer(stream.container)) as container,
    ):
        copy = container.add_stream_from_template(stream, opaque=True)
        codec = stream.codec_context.name
        bitstream_filter = av.BitStreamFilterContext(_FILTERS.get(codec, "null"), stream, copy)
        if stream.average_rate:  # after the filter, which resets the copy's parameters
            copy.codec_context.framerate = stream.average_rate
        if stream.sample_aspect_ratio:
            copy.codec_context.sample_aspect_ratio = stream.sample_aspect_ratio
        for packet in stream.container.demux(stream):
            stop_if_asked(observer)
            if not packet.size:
                continue
            for kept in bitstream_filter.filter(_without_exif(packet) if codec == "mjpeg" else packet):
                kept.stream = copy
                container.mux(kept)


def require_same_frames(source: Path, copy: Path, clips: Sequence[Clip], observer: Observer) -> None:
    for timing in {clip.timing for clip in clips}:
        wanted = {number for clip in clips if clip.timing == timing for number in clip.span}
        pairs = zip(*(read_frames(path, timing, wanted, observer) for path in (source, copy)), strict=True)
        require(all(old == new for old, new in pairs), "the copy would show other frames")

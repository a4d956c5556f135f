"""Saving sampled pixels: a PNG for one frame, and an MP4 that browsers play for more."""

from __future__ import annotations

import io
from pathlib import Path

from torch import Tensor

from ...base.errors import AnimaError, first_line
from ...base.files import write_bytes
from ...base.marks import marked
from .images import png_bytes, to_image
from .video_files import pyav

IMAGE_SUFFIX, VIDEO_SUFFIX = ".png", ".mp4"
_ENCODERS = {"libx264": {"crf": "16"}, "libopenh264": {"b": "8M"}, "libvpx-vp9": {"crf": "20", "b": "0"}}
_BT709 = 1
_LIMITED_RANGE = 1


def suffix_for(frames: int) -> str:
    return VIDEO_SUFFIX if frames > 1 else IMAGE_SUFFIX


def mp4_bytes(pixels: Tensor, rate: int, mark: str = "") -> bytes:
    """Encode `[3, frames, H, W]` pixels in -1..1 as an MP4."""
    av = pyav()
    buffer = io.BytesIO()
    encoder = next((name for name in _ENCODERS if name in av.codecs_available), None)
    if encoder is None:
        raise AnimaError("This PyAV has no encoder for videos that browsers play. Install av from PyPI.")
    try:
        with av.open(buffer, "w", format="mp4") as container:
            container.metadata.update({"comment": mark} if mark else {})
            stream = container.add_stream(encoder, rate=rate, options=_ENCODERS[encoder])
            stream.height, stream.width, stream.pix_fmt = *pixels.shape[2:], "yuv420p"
            context = stream.codec_context
            context.colorspace = context.color_primaries = context.color_trc = _BT709
            context.color_range = _LIMITED_RANGE
            for frame in pixels.split(1, dim=1):
                rgb = av.VideoFrame.from_image(to_image(frame))
                container.mux(
                    stream.encode(rgb.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"))
                )
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise AnimaError(f"Encoding the video failed: {first_line(error)}.") from error
    return buffer.getvalue()


def write_sample(path: Path, pixels: Tensor, rate: int, mark: str = "") -> None:
    """Write a PNG or an MP4, by the path's suffix. With a `mark`, only a file with the same mark is replaced."""
    is_video = path.suffix.lower() == VIDEO_SUFFIX
    data = mp4_bytes(pixels, rate, mark) if is_video else png_bytes(to_image(pixels), mark)
    write_bytes(path, data, overwrite=marked(mark) if mark else True)

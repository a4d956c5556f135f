"""Real video files for the tests."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image, ImageDraw


def numbered(number, size=(64, 48)):
    """A frame that shows its number as eight bars, which survive compression and scaling."""
    bars = np.array([[255 * (number >> bit & 1) for bit in range(8)]], dtype=np.uint8)
    return Image.fromarray(bars).resize(size, Image.Resampling.NEAREST).convert("RGB")


def number_of(image):
    bars = np.array(image.convert("L").resize((8, 1), Image.Resampling.BOX))[0]
    return sum(1 << bit for bit in range(8) if bars[bit] > 127)


def write_video(path, frames, rate=16, times=None, caption=None, codec="libx264", prepare=None, **options):
    """`frames` is a count or images. `times` are their stamps in milliseconds, and `prepare` sees the stream."""
    frames = [numbered(n) for n in range(frames)] if isinstance(frames, int) else frames
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=Fraction(rate), options={"crf": "12"})
        stream.width, stream.height, stream.pix_fmt = frames[0].width, frames[0].height, "yuv420p"
        container.metadata["title"] = path.name  # so that no two files are duplicates
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for index, image in enumerate(frames):
            frame = av.VideoFrame.from_image(image) if isinstance(image, Image.Image) else image
            if times:
                frame.pts, frame.time_base = times[index], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    if caption is not None:
        path.with_suffix(".txt").write_text(caption, encoding="utf-8")
    return path


def read_video(path):
    with av.open(str(path)) as container:
        return [frame.to_image() for frame in container.decode(video=0)]


def moving_square(start, step, count, colour="red", side=64):
    """`start` and `step` are in pixels, across and down."""
    frames = []
    for index in range(count):
        x, y = (round(start[axis] + index * step[axis]) for axis in (0, 1))
        frames.append(Image.new("RGB", (side, side), "white"))
        ImageDraw.Draw(frames[-1]).rectangle((x - 10, y - 10, x + 10, y + 10), colour)
    return frames

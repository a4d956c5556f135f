"""Exported images and videos train as their originals do, and hold none of their other metadata."""

import hashlib
import io
import random
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms
from PIL.PngImagePlugin import PngInfo

from anima_core.base.callbacks import QUIET
from anima_core.base.errors import AnimaError
from anima_core.data.media.clips import ClipSettings
from anima_core.data.media.digests import digest_of
from anima_core.data.media.image_files import readable_formats
from anima_core.data.media.rendering import render_control, render_frames, render_images, render_masks, render_small
from anima_core.data.media.stripping import copy_stripped
from anima_core.data.media.views import View
from anima_core.data.sources.dataset import Source
from anima_core.data.sources.scan import scan
from anima_core.interop.bundle import write_bundle
from anima_core.interop.run_file import read_run_file

from ..videos import write_video

SECRET = "12 Private Lane"
XMP = f'<x:xmpmeta xmlns:x="adobe:ns:meta/">{SECRET}</x:xmpmeta>'.encode()


def wide_profile():
    """sRGB with its red and green swapped, so that losing it shows."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"????").replace(b"gXYZ", b"rXYZ").replace(b"????", b"gXYZ")


def photograph(path, mode="RGB", **options):
    """An image with the secret wherever its format has room, and after its end. It is stored on its side."""
    noise = random.Random(path.name).randbytes(8 * 8 * 4)
    image = Image.frombytes("RGBA", (8, 8), noise).resize((48, 80)).convert(mode)
    exif, text = Image.Exif(), PngInfo()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.Artist] = SECRET
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: SECRET}
    text.add_text("workflow", SECRET)
    usual = {"exif": exif.tobytes(), "xmp": XMP, "comment": SECRET, "pnginfo": text, "icc_profile": wide_profile()}
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **usual | options)
    path.write_bytes(path.read_bytes() + SECRET.encode())
    return path


def copied(path, clips=()):
    copy_stripped(path, copy := path.parent.parent / "copies" / path.name, clips, QUIET)
    assert SECRET.encode() in path.read_bytes() and SECRET.encode() not in copy.read_bytes()
    return copy


def as_trained(item):
    views = [View()]
    rendered = *render_images(item, views), *render_masks(item, views), render_small(item, 16)
    control = [render_control(item, View())] if item.control else []
    return item.digest, item.corrections, item.size, [image.tobytes() for image in (*rendered, *control)]


def require_alike(path):
    copy = copied(path)
    (old,), (new,) = (scan([Source(file.parent)]).items for file in (path, copy))
    assert as_trained(old) == as_trained(new)
    with Image.open(copy) as image:
        assert set(image.getexif()) <= {ExifTags.Base.Orientation}
        return image.format


@pytest.mark.parametrize(("kind", "suffix"), readable_formats().items())
def test_every_format_keeps_its_pixels_and_loses_the_rest(tmp_path, kind, suffix):
    written = require_alike(photograph(tmp_path / f"own/a{suffix}"))
    assert written == (kind if kind in ("JPEG", "WEBP") else "PNG")


FRAMES = {"save_all": True, "append_images": [Image.new("RGB", (48, 80), "red")]}


@pytest.mark.parametrize(
    ("name", "mode", "options", "written"),
    [
        ("a.jpg", "CMYK", {"icc_profile": None}, "JPEG"),
        ("a.jpg", "L", {"progressive": True}, "JPEG"),
        ("a.jpg", "RGB", {"restart_marker_blocks": 1, "keep_rgb": True}, "JPEG"),
        ("a.jpg", "RGB", {"exif": b"", "xmp": XMP + b' tiff:Orientation="8"'}, "JPEG"),
        ("a.mpo", "RGB", FRAMES, "JPEG"),
        ("a.png", "RGBA", {}, "PNG"),
        ("a.png", "P", {"transparency": 3}, "PNG"),
        ("a.png", "RGB", FRAMES, "PNG"),
        ("a.webp", "RGBA", {}, "WEBP"),
        ("a.webp", "RGBA", {"lossless": True}, "WEBP"),
        ("a.webp", "RGB", FRAMES, "PNG"),
        ("a.tif", "RGBA", {}, "PNG"),
        ("a.tif", "F", {}, "PNG"),
        ("a.gif", "P", {"transparency": 3}, "PNG"),
    ],
)
def test_so_does_every_kind_of_image(tmp_path, name, mode, options, written):
    assert require_alike(photograph(tmp_path / "own" / name, mode, **options)) == written


def test_a_png_keeps_its_gamma_and_its_16_bits(tmp_path):
    text = PngInfo()
    text.add(b"gAMA", (100_000).to_bytes(4, "big"))
    text.add_text("Comment", SECRET)
    (tmp_path / "own").mkdir()
    Image.fromarray(np.arange(4096, dtype=np.uint16).reshape(64, 64) * 7).save(tmp_path / "own/a.png", pnginfo=text)
    require_alike(tmp_path / "own/a.png")
    assert scan([Source(tmp_path / "copies")]).items[0].corrections == ("gAMA",)


def test_a_copy_has_its_originals_digest_until_it_is_changed(tmp_path):
    original = photograph(tmp_path / "own/a.jpg")
    copy_stripped(copied(original), again := tmp_path / "again.jpg", (), QUIET)
    assert digest_of(again, QUIET) == hashlib.sha256(original.read_bytes()).hexdigest()
    again.write_bytes(changed := again.read_bytes().replace(b"JFIF\0\1\1", b"JFIF\0\1\2"))
    assert digest_of(again, QUIET) == hashlib.sha256(changed).hexdigest() != digest_of(original, QUIET)


def test_an_export_strips_masks_controls_and_start_images_and_leaves_out_broken_files(run_file, pictures, tmp_path):
    for image in list(pictures.glob("*.png")):
        for path in (image, tmp_path / f"masks/{image.name}", tmp_path / f"controls/{image.stem}.jpg"):
            photograph(path)
    (pictures / "cut.jpg").write_bytes(photograph(tmp_path / "start.jpg").read_bytes()[:1500])
    (tmp_path / "prompts.txt").write_text("a star --i start.jpg")
    more = "conditioning_data_dir = 'masks'\ncontrol_directory = 'controls'\nsample_prompts = 'prompts.txt'"
    run = read_run_file(run_file(more), print)
    write_bundle(tmp_path / "bundle", run, dataset := scan(run.sources))
    files = [path for path in (tmp_path / "bundle").rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes() or path.name == "cut.jpg"]
    there = read_run_file(tmp_path / "bundle/mine.run.toml", print)
    assert list(map(as_trained, scan(there.sources).items)) == list(map(as_trained, dataset.items))
    assert all(item.mask and item.control for item in dataset.items) and (tmp_path / "bundle/previews/1.jpg").exists()

    (tmp_path / "start.jpg").write_bytes(b"no image")
    with pytest.raises(AnimaError, match=r"start\.jpg without its metadata"):
        write_bundle(tmp_path / "other", run, dataset)


def tagged(stream):
    stream.container.metadata["title"] = stream.metadata["handler_name"] = SECRET
    stream.container.metadata["service_name"] = SECRET


def filmed_upright(stream):
    tagged(stream)
    stream.set_display_rotation(90)
    stream.codec_context.sample_aspect_ratio = Fraction(3, 2)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"prepare": filmed_upright}),
        ("a.mp4", "libx264", {"times": [-120, -80, -40, 0, 40, 130, 300, 340, 400]}),
        ("a.mp4", "libvpx-vp9", {}),
        ("a.mov", "libx264", {"rate": Fraction(30000, 1001)}),
        ("a.mkv", "libx264", {}),
        ("a.webm", "libvpx-vp9", {"times": [0, 40, 100, 130, 300, 340, 380, 400, 500]}),
        ("a.avi", "mpeg4", {}),
        ("a.flv", "flv", {}),
        ("a.mts", "libx264", {}),
    ],
)
def test_a_video_keeps_its_frames_and_their_times(tmp_path, name, codec, options):
    video = write_video(tmp_path / "own" / name, 9, codec=codec, **{"prepare": tagged} | options)
    clips = ClipSettings(extraction="full")
    (old,) = scan([Source(video.parent, clips=clips)]).items
    copy = copied(video, [old.clip])
    (new,) = scan([Source(copy.parent, clips=clips)]).items
    assert (old.digest, old.size, old.clip) == (new.digest, new.size, new.clip)
    assert list(render_frames(old, [View()], old.clip.span)) == list(render_frames(new, [View()], new.clip.span))
    assert b"x264 - core" not in copy.read_bytes()  # an SEI message, as cameras' positions are


def test_a_video_loses_its_sound_and_the_exif_of_its_frames(tmp_path):
    frame = photograph(tmp_path / "own/frame.jpg", exif=b"", icc_profile=None).read_bytes()
    with av.open(str(video := tmp_path / "own/a.avi"), "w") as container:
        stream, sound = container.add_stream("mjpeg", rate=16), container.add_stream("pcm_s16le", rate=8000)
        stream.width, stream.height, stream.pix_fmt = 48, 80, "yuvj420p"
        for index in range(5):
            for own, data in ((stream, frame), (sound, bytes(2000))):
                packet = av.Packet(data)
                packet.stream, packet.pts, packet.dts, packet.time_base = own, index, index, Fraction(1, 16)
                container.mux(packet)
    (item,) = scan([Source(video.parent, clips=ClipSettings(lengths=(5,), stills=False))]).items
    with av.open(io.BytesIO(copied(video, [item.clip]).read_bytes())) as container:
        assert [stream.type for stream in container.streams] == ["video"]

"""PNG chunks that Pillow does not apply. The expected colours are those of Chromium's screenshots."""

import json
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from anima_core.data.cache.plan import CachePlan
from anima_core.data.media.buckets import Buckets
from anima_core.data.media.images import decode_image
from anima_core.data.media.rendering import render_images, render_masks
from anima_core.data.media.views import PictureSettings, View
from anima_core.data.sources import index
from anima_core.data.sources.dataset import Source
from anima_core.data.sources.scan import scan

GREY, RGB, PALETTE, GREY_ALPHA, RGBA = 0, 2, 3, 4, 6
PINK = [200, 40, 90]


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def fractions(kind, *values):
    return chunk(kind, struct.pack(f">{len(values)}I", *(round(value * 100_000) for value in values)))


def key(*samples):
    return chunk(b"tRNS", struct.pack(f">{len(samples)}H", *samples))


def png(row, depth, kind, before=b"", after=b"", height=1):
    data = np.array(row, ">u2" if depth == 16 else "u1")
    if depth < 8:
        data = np.packbits(np.unpackbits(data[:, None], axis=1)[:, -depth:])
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", len(row), height, depth, kind, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress((b"\0" + data.tobytes()) * height))
    return b"\x89PNG\r\n\x1a\n" + header + before + pixels + after + chunk(b"IEND", b"")


def shown(*arguments, **options):
    return np.array(decode_image(png(*arguments, **options)))[0].tolist()


LINEAR, USUAL = fractions(b"gAMA", 1), fractions(b"gAMA", 0.45455)
ADOBE = fractions(b"cHRM", 0.3127, 0.329, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06)
PROPHOTO = fractions(b"cHRM", 0.3457, 0.3585, 0.7347, 0.2653, 0.1596, 0.8404, 0.0366, 0.0001)
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.mark.parametrize(
    ("chunks", "want"),
    [
        (LINEAR, [229, 110, 160]),
        (fractions(b"gAMA", 0.55556), [210, 53, 109]),
        (fractions(b"gAMA", 0.43), [199, 31, 84]),
        (USUAL, PINK),
        (fractions(b"gAMA", 0.47), PINK),
        (fractions(b"gAMA", 0), PINK),
        (LINEAR + chunk(b"sRGB", b"\0"), PINK),
        (LINEAR + chunk(b"iCCP", b"p\0\0" + zlib.compress(SRGB_PROFILE)), PINK),
        (LINEAR + chunk(b"iCCP", b"p\0\0" + zlib.compress(b"broken")), [229, 110, 160]),
        (chunk(b"cICP", bytes([1, 13, 0, 1])) + LINEAR, PINK),
        (USUAL + ADOBE, [233, 35, 91]),
        (fractions(b"gAMA", 0.55556) + PROPHOTO, [255, 0, 114]),
        (ADOBE, PINK),
        (LINEAR + fractions(b"cHRM", *[0] * 8), PINK),
    ],
    ids=lambda value: "",
)
def test_gamma_and_what_overrides_it(chunks, want):
    assert shown([PINK], 8, RGB, chunks)[0] == pytest.approx(want, abs=1)


@pytest.mark.parametrize(
    ("pixel", "depth", "kind", "want"),
    [
        (128, 8, GREY, 188),
        (128 * 257, 16, GREY, 188),
        ([128 * 257] * 3, 16, RGB, 188),
        (0, 8, PALETTE, 188),
        ([128, 128], 8, GREY_ALPHA, 221),
        ([128 * 257] * 2, 16, GREY_ALPHA, 221),
        ([128] * 4, 8, RGBA, 221),
        ([128 * 257] * 4, 16, RGBA, 221),
    ],
)
def test_gamma_in_every_colour_type_leaves_opacity_alone(pixel, depth, kind, want):
    palette = chunk(b"PLTE", bytes([128] * 3)) * (kind == PALETTE)
    assert shown([pixel], depth, kind, LINEAR + palette) == [[want] * 3]


@pytest.mark.parametrize(
    ("pixel", "kind"), [(200, GREY), ([200] * 3, RGB), ([200, 65535], GREY_ALPHA), ([200] * 3 + [65535], RGBA)]
)
def test_linear_shadows_keep_all_16_bits(pixel, kind):
    assert shown([pixel], 16, kind, LINEAR) == [[round(200 / 65535 * 12.92 * 255)] * 3]


def test_gamma_after_the_pixels_is_ignored():
    assert shown([PINK], 8, RGB, after=LINEAR) == [PINK]


def test_only_the_exact_transparent_colour_becomes_white():
    assert [p[0] for p in shown([0x1234, 0x1235, 0x3412], 16, GREY, key(0x1234))] == [255, 18, 52]
    assert [p[0] for p in shown([0x1234, 0x1235], 16, GREY, LINEAR + key(0x1234))] == [255, 75]
    assert [p[0] for p in shown([3, 7], 4, GREY, key(7))] == [51, 255]
    row = [[0x1234, 0x5678, 0x9ABC], [0x1235, 0x5678, 0x9ABC], [0x3434, 0x7878, 0xBCBC]]
    assert shown(row, 16, RGB, key(*row[0])) == [[255] * 3, [18, 86, 154], [52, 120, 188]]


def test_a_corrected_image_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    turn = chunk(b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0"))
    (tmp_path / "a.png").write_bytes(png([7, 0x8080] * 32, 16, GREY, LINEAR + key(7) + turn, height=32))
    (item,) = scan([Source(tmp_path)]).items
    assert (item.size, item.orientation) == ((32, 64), 6) and decode_image(item.path.read_bytes()).size == (32, 64)


@pytest.fixture
def source(tmp_path):
    srgb = fractions(b"cHRM", 0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
    (folder := tmp_path / "set").mkdir()
    for name, chunks in {"plain": b"", "usual": USUAL + srgb, "linear": LINEAR, "keyed": key(7)}.items():
        (folder / f"{name}.png").write_bytes(png([7] * 16 + [0x8080] * 16, 16, GREY, chunks, height=32))
    return Source(folder, Buckets((32, 32)))


def test_only_corrected_images_get_new_cache_entries(source, tmp_path):
    plan, items = CachePlan(tmp_path, None, "vae"), scan([source]).items
    renamed = {i.path.stem for i in items if plan.add(i).latents != plan.add(replace(i, corrections=())).latents}
    assert renamed == {"linear", "keyed"}


def test_a_masks_weights_ignore_gamma_and_follow_transparency(source, tmp_path):
    (masks := tmp_path / "masks").mkdir()
    (masks / "linear.png").write_bytes(png([128] * 32, 8, GREY, LINEAR, height=32))
    pictures = PictureSettings(mask_folder=masks, alpha_mask=True)
    keyed, linear, *_ = scan([replace(source, pictures=pictures)]).items
    assert [render_masks(keyed, [View()])[0].getpixel((x, 9)) for x in (3, 29)] == [0, 255]
    assert render_masks(linear, [View()])[0].getpixel((3, 9)) == 128
    assert render_images(linear, [View()])[0].getpixel((29, 9)) == (188,) * 3
    plan = CachePlan(tmp_path, None, "vae")
    for item, is_same in ((keyed, False), (linear, True)):
        released = replace(item, mask=item.mask._replace(corrections=()))
        assert (plan.add(item).masks == plan.add(released).masks) == is_same


def test_an_index_without_corrections_is_completed_once(source, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_CLOCK_GRAIN_NS", -1)
    want = scan([replace(source, pictures=PictureSettings(alpha_mask=True))], cache=tmp_path / "cache")
    (file,) = (tmp_path / "cache/index").glob("*.json")
    stored = json.loads(file.read_bytes())
    for _, facts in stored["files"].values():
        facts[5], facts[11:] = False, []  # not transparent
    file.write_text(json.dumps(stored))
    decoded, real = [], index.decode_layers
    monkeypatch.setattr(index, "decode_layers", lambda image: decoded.append(1) or real(image))
    for _ in range(2):
        assert scan(want.sources, cache=tmp_path / "cache") == want and len(decoded) == len(stored["files"])

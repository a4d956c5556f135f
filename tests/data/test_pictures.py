"""Image files: their formats, how they are shown, and those that cannot be trained."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile

from anima_core.data.media.buckets import Buckets
from anima_core.data.media.images import decode_image
from anima_core.data.media.rendering import render_images, render_masks
from anima_core.data.media.views import PictureSettings, View
from anima_core.data.sources.dataset import Source
from anima_core.data.sources.finding import Finder
from anima_core.data.sources.scan import scan

from ..helpers import put, turned
from .test_png import chunk as png_chunk


def problems_of(dataset):
    return {problem.path.name: problem.message for problem in dataset.problems}


@pytest.mark.parametrize("suffix", ["png", "JPG", "jpeg", "WebP", "bmp", "TIFF", "avif", "gif", "tga"])
def test_formats(tmp_path, suffix):
    if f".{suffix.lower()}" not in Image.registered_extensions():
        pytest.skip(f"this Pillow cannot write {suffix}")
    Image.new("RGB", (96, 48), (200, 40, 40)).save(tmp_path / f"a.{suffix}")
    (item,) = scan([Source(tmp_path, Buckets((64, 64)))]).items
    assert item.size == (96, 48)
    assert render_images(item, [View()])[0].getpixel((9, 9)) == pytest.approx((200, 40, 40), abs=6)


def test_a_plug_ins_format_is_found_and_a_missing_plug_in_is_named(tmp_path, monkeypatch):
    class Plain(ImageFile.ImageFile):
        format = "PLAIN"

        def _open(self):
            self._mode, self._size = "L", (40, 40)
            self.tile = [("raw", (0, 0, 40, 40), 5, ("L", 0, 1))]

    Image.init()
    monkeypatch.setitem(Image.OPEN, "PLAIN", (Plain, lambda start: start.startswith(b"PLAIN")))
    monkeypatch.setitem(Image.EXTENSION, ".plain", "PLAIN")
    monkeypatch.delitem(Image.EXTENSION, ".heic", raising=False)
    (tmp_path / "a.plain").write_bytes(b"PLAIN" + bytes(1600))
    (tmp_path / "b.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    dataset = scan([Source(tmp_path)])
    assert [item.size for item in dataset.items] == [(40, 40)] and "pillow-heif" in problems_of(dataset)["b.HEIC"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [("a.mpo", "MPO"), ("a.APNG", "PNG"), ("a.jif", "MPO"), ("a.dib", "DIB"), ("a.pnm", "PPM"), ("a.png", "GIF")],
)
def test_other_suffixes_are_trained_by_their_content(tmp_path, name, kind):
    frames = {"save_all": True, "append_images": [Image.new("RGB", (64, 64), "blue")]}
    Image.new("RGB", (64, 64), "red").save(tmp_path / name, kind, **(frames if kind in ("MPO", "PNG") else {}))
    (item,) = scan([Source(tmp_path, Buckets((64, 64)))]).items
    assert render_images(item, [View()])[0].getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=3)


def test_every_image_that_is_not_trained_is_named(tmp_path, monkeypatch):
    Image.init()
    monkeypatch.delitem(Image.EXTENSION, ".heic", raising=False)
    for name, kind in {"bare": "PNG", "a.jpg_large": "JPEG", "b.dat": "TGA", "c.ico": "ICO", "d.NEF": "TIFF"}.items():
        Image.new("RGB", (64, 64)).save(tmp_path / name, kind)
    heic = b"\0\0\0\x18ftypheic"
    files = {"e.psd": b"8BPS", "f.exr": b"?", "g": b"<?xml?>\n<svg/>", "h": heic, "i.jpg": heic}
    for name, data in (files | {"bare.txt": b"x", "BMW": b"BMW notes", "j.csv": b"P1,P2"}).items():
        (tmp_path / name).write_bytes(data)
    reasons = {"bare": "end in .png", "a.jpg_large": "end in .jpg", "b.dat": "end in .tga", "c.ico": "ICO"}
    reasons |= {"d.NEF": "raw", "e.psd": "PSD", "f.exr": ".exr", "g": "SVG", "h": "pillow-heif", "i.jpg": "pillow-heif"}
    problems = problems_of(scan([Source(tmp_path)]))
    assert problems.keys() == reasons.keys() and all(reason in problems[name] for name, reason in reasons.items())
    (tmp_path / "i.jpg").unlink()
    assert Finder(Source(tmp_path)).has_pictures()  # so that a node goes on to name them
    (listing := tmp_path / "m.json").write_text('{"bare": "listed"}')
    dataset = scan([Source(tmp_path, metadata_file=listing)])
    assert [item.caption for item in dataset.items] == ["listed"] and "a.jpg_large" in problems_of(dataset)


def decoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return decode_image(buffer.getvalue())


@pytest.mark.parametrize(
    ("image", "options", "want"),
    [
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), {}, (255, 255, 255)),
        (Image.new("LA", (2, 2), (0, 128)), {}, (127, 127, 127)),
        (Image.new("P", (2, 2), 0), {"transparency": 0}, (255, 255, 255)),
        (Image.new("RGB", (2, 2), (9, 99, 199)).quantize(), {}, (9, 99, 199)),
        (Image.new("L", (2, 2), 77), {}, (77, 77, 77)),
        (Image.new("1", (2, 2), 1), {}, (255, 255, 255)),
        (Image.fromarray(np.full((2, 2), 128 * 257, np.uint16)), {}, (128, 128, 128)),
        (Image.new("F", (2, 2), 0.2), {"kind": "TIFF"}, (51, 51, 51)),
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), {"kind": "TIFF"}, (255, 0, 0)),
        (Image.new("RGB", (2, 2), (1, 2, 3)), {"icc_profile": b"broken"}, (1, 2, 3)),
    ],
)
def test_pictures_are_read_as_a_viewer_shows_them(image, options, want):
    assert decoded(image, **options).getpixel((0, 0)) == want


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_colour_profile_is_applied(mode):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    image = decoded(Image.new("RGB", (2, 2), "red").convert(mode), icc_profile=swapped)
    assert image.getpixel((0, 0)) == pytest.approx((0, 0, 255), abs=2)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_exif_rotation_decides_the_size_the_bucket_and_the_pixels(tmp_path, suffix):
    upright = Image.new("RGB", (64, 256), "white")
    upright.paste("black", (0, 0, 64, 128))
    path = turned(upright, tmp_path / f"a.{suffix}") if suffix != "tif" else tmp_path / "a.tif"
    if suffix == "tif":
        upright.transpose(Image.Transpose.ROTATE_90).save(path, tiffinfo={274: 6})
    (item,) = scan([Source(tmp_path, Buckets((64, 64)))]).items
    (shown,) = render_images(item, [View()])
    assert (item.size, item.bucket) == ((64, 256), (32, 128))
    assert shown.getpixel((5, 5))[0] < 20 and shown.getpixel((5, 120))[0] > 235


def png_claiming(width, height):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", b"")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_what_cannot_be_trained_is_named_and_the_rest_is_kept(pictures, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # as other node packs do
    put(pictures / "tiny.png", (8, 8))
    put(pictures / "long.png", (2000, 40))
    Image.new("RGBA", (64, 64)).save(pictures / "clear.png")
    (pictures / "cut.png").write_bytes((pictures / "0.png").read_bytes()[:200])
    (pictures / "cut.jpg").write_bytes(put(pictures / "cut.jpg", (256, 256)).read_bytes()[:-900])
    (pictures / "text.jpg").write_text("not an image")
    (pictures / "big.png").write_bytes(png_claiming(13_300, 13_300))
    (pictures / "bomb.png").write_bytes(png_claiming(10**6, 10**6))
    dataset = scan([Source(pictures)])
    reasons = {"tiny.png": "under 32", "long.png": "8 times", "cut.png": "cut off", "cut.jpg": "cut off"}
    reasons |= {"clear.png": "transparent", "text.jpg": "not an image"}
    reasons |= {"big.png": "175 megapixels", "bomb.png": "175 megapixels"}
    assert len(dataset.items) == 4 and problems_of(dataset).keys() == reasons.keys()
    assert all(reason in problems_of(dataset)[name] and name in dataset.report() for name, reason in reasons.items())
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def test_an_animation_is_trained_by_one_frame_and_said_so(tmp_path):
    frames = [Image.new("RGB", (64, 64), colour) for colour in ("red", "blue")]
    frames[0].save(tmp_path / "a.gif", save_all=True, append_images=frames[1:])
    dataset = scan([Source(tmp_path, default_caption="x")])
    assert render_images(dataset.items[0], [View()])[0].getpixel((0, 0)) == (255, 0, 0)
    assert "only one is trained" in dataset.report()


def half_mask(path, size=(64, 64), mode="L"):
    mask = Image.new(mode, size, (255, 255, 255, 0) if mode == "RGBA" else 0)
    mask.paste("white", (0, 0, size[0] // 2, size[1]))
    path.parent.mkdir(parents=True, exist_ok=True)
    mask.save(path)
    return mask


def masked(folder, **settings):
    return scan([Source(folder, Buckets((64, 64)), pictures=PictureSettings(**settings))])


def test_masks_are_matched_by_path_or_name_and_are_not_pictures(tmp_path):
    for name in ("a.jpg", "sub/a.png", "sub/b.png", "other/a.png", "c.png", "d.png", "e.png"):
        put(tmp_path / name, caption="x")
    half_mask(tmp_path / "masks/A.PNG", (128, 128))
    half_mask(tmp_path / "masks/sub/a.png", mode="RGBA")
    half_mask(tmp_path / "masks/b.bmp")
    half_mask(tmp_path / "masks/c.png", (64, 128))
    Image.new("L", (64, 64)).save(tmp_path / "masks/d.png")
    (tmp_path / "masks/e.png").write_text("broken")
    dataset = masked(tmp_path, mask_folder=tmp_path / "masks")
    masks = {item.path.relative_to(tmp_path).as_posix(): item.mask and item.mask.path.name for item in dataset.items}
    assert masks == {"a.jpg": "A.PNG", "other/a.png": None, "sub/a.png": "a.png", "sub/b.png": "b.bmp"}
    reasons = {"a.png": "no mask", "c.png": "another shape", "d.png": "all black", "e.png": "mask e.png is unusable"}
    assert all(reason in problems_of(dataset)[name] for name, reason in reasons.items())
    for item in filter(lambda item: item.mask, dataset.items):
        plain, flipped = render_masks(item, [View(), View(flipped=True)])
        assert [mask.getpixel((x, 9)) for mask in (plain, flipped) for x in (9, 55)] == [255, 0, 0, 255]


def test_onetrainers_masks_are_used_on_request(tmp_path):
    put(tmp_path / "a.jpg", caption="x")
    half_mask(tmp_path / "a-masklabel.png")
    put(tmp_path / "a-condlabel.png")
    assert [item.mask.path.name for item in masked(tmp_path, masks_beside=True).items] == ["a-masklabel.png"]
    assert [item.mask for item in masked(tmp_path).items] == [None] and "masks are off" in masked(tmp_path).report()


def test_alpha_as_a_mask_keeps_the_colours_under_it(tmp_path):
    image = Image.new("RGB", (64, 64), "red")
    image.putalpha(half_mask(tmp_path / "a.png"))
    image.save(tmp_path / "a.png")
    (plain,), (weighted,) = masked(tmp_path).items, masked(tmp_path, alpha_mask=True).items
    assert [render_images(item, [View()])[0].getpixel((60, 9)) for item in (plain, weighted)] == [
        (255,) * 3,
        (255, 0, 0),
    ]
    assert render_masks(weighted, [View()])[0].getpixel((60, 9)) == 0

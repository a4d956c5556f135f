import io
import math
import random
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from anima_core.data.batches import epoch_batches
from anima_core.data.buckets import Buckets
from anima_core.data.dataset import Source
from anima_core.data.images import decode_image
from anima_core.data.scan import scan
from anima_core.errors import AnimaError

from ..helpers import draw_pictures


def put(path, size=(64, 64), caption=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, "red").save(path)
    if caption is not None:
        path.with_suffix(".txt").write_text(caption, encoding="utf-8")


@pytest.mark.parametrize("side", [256, 1024, 1536])
def test_buckets_keep_the_area_and_crop_little(side):
    rng, buckets = random.Random(0), Buckets((side, side))
    for _ in range(200):
        size = rng.randint(500, 2000), rng.randint(500, 2000)
        width, height = buckets.choose(size)
        assert width % 16 == height % 16 == 0 and 0.85 * side**2 <= width * height <= side**2
        assert abs(math.log(width / height * size[1] / size[0])) < 40 / side


def test_bucket_options():
    assert Buckets((512, 256), enabled=False).choose((100, 900)) == (512, 256)
    assert Buckets(no_upscale=True).choose((500, 300)) == (496, 288)
    assert Buckets((1024, 1024), step=64, max_side=1280).choose((4000, 2000)) == (1280, 640)
    with pytest.raises(AnimaError, match="multiples of 16"):
        Buckets((1000, 1000))


def test_an_epoch_shows_every_item_in_batches_of_one_bucket(tmp_path):
    draw_pictures(tmp_path / "square", 5)
    draw_pictures(tmp_path / "3_wide", 1, (128, 64))
    items = scan([Source(tmp_path, Buckets((64, 64)))]).items
    batches = epoch_batches(items, 4, seed=0, epoch=1)
    assert Counter(v.item for batch in batches for v in batch) == {i: item.repeats for i, item in enumerate(items)}
    assert sorted(map(len, batches)) == [1, 3, 4]
    assert all(len({items[visit.item].bucket for visit in batch}) == 1 for batch in batches)
    assert batches == epoch_batches(items, 4, 0, 1) != epoch_batches(items, 4, 0, 2)


def test_names_and_captions_as_people_keep_them(tmp_path):
    put(tmp_path / "初音 🌸/a.PNG", caption="one \r\ntwo \n")
    put(tmp_path / "b/a.png", caption="shared")
    put(tmp_path / "b/a.jpg")
    put(tmp_path / "c.webp")
    (tmp_path / "C.Caption").write_text("other\xa0extension", encoding="utf-8")
    put(tmp_path / ".thumbnails/x.png")
    for clutter in ("Thumbs.db", "._c.webp", "c_0064x0064_anima.npz"):
        (tmp_path / clutter).write_bytes(b"\0")
    dataset = scan([Source(tmp_path)])
    assert [item.caption for item in dataset.items] == ["other extension", "shared", "shared", "one\ntwo"]
    assert not dataset.problems


def test_what_cannot_be_trained_is_named_and_the_rest_is_kept(pictures):
    put(pictures / "tiny.png", (8, 8))
    put(pictures / "long.png", (2000, 40))
    put(pictures / "silent.png")
    (pictures / "cut.png").write_bytes((pictures / "0.png").read_bytes()[:200])
    (pictures / "text.jpg").write_text("not a picture")
    dataset = scan([Source(pictures)])
    assert len(dataset.items) == 5
    assert {p.path.stem for p in dataset.problems} == {"tiny", "long", "silent", "cut", "text"}
    assert "1 x no caption" in dataset.report()


def test_a_missing_or_empty_folder_is_an_error(tmp_path):
    with pytest.raises(AnimaError, match="does not exist"):
        scan([Source(tmp_path / "absent")])
    with pytest.raises(AnimaError, match="no picture to train on"):
        scan([Source(tmp_path)]).require_items()


def decoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return decode_image(buffer.getvalue())


def test_pictures_are_read_as_a_viewer_shows_them():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert decoded(Image.new("RGB", (40, 20)), "JPEG", exif=exif).size == (20, 40)
    for image, options, want in (
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), {}, (255, 255, 255)),
        (Image.new("LA", (2, 2), (0, 128)), {}, (127, 127, 127)),
        (Image.new("P", (2, 2), 0), {"transparency": 0}, (255, 255, 255)),
        (Image.fromarray(np.full((2, 2), 128 * 257, np.uint16)), {}, (128, 128, 128)),
    ):
        assert decoded(image, **options).getpixel((0, 0)) == want

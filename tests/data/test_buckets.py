import math
import random
from collections import Counter

import pytest

from anima_core.base.errors import AnimaError
from anima_core.data.batches import epoch_batches
from anima_core.data.media.buckets import Buckets
from anima_core.data.media.views import PictureSettings, crop_loss
from anima_core.data.sources.dataset import Source, steps_per_epoch
from anima_core.data.sources.scan import scan

from ..helpers import draw_pictures


def random_size(rng):
    short = rng.randint(32, 4000)
    return rng.choice([tuple, lambda size: size[::-1]])((short, int(short * 8 ** rng.random())))


@pytest.mark.parametrize("side", [256, 1024, 1536])
def test_buckets_keep_the_area_and_crop_little(side):
    rng, buckets = random.Random(0), Buckets((side, side))
    for _ in range(200):
        size = rng.randint(500, 2000), rng.randint(500, 2000)
        width, height = buckets.choose(size)
        assert width % 16 == height % 16 == 0 and 0.85 * side**2 <= width * height <= side**2
        assert crop_loss(size, (width, height)) < 40 / side


@pytest.mark.parametrize("seed", range(20))
def test_any_settings_give_the_allowed_bucket_that_crops_least(seed):
    rng = random.Random(seed)
    step, resolution = rng.choice([16, 32, 64]), (64 * rng.randint(6, 24), 64 * rng.randint(6, 24))
    least, most = rng.choice([None, 256, 300]), rng.choice([None, 1536, 2000])
    buckets = Buckets(resolution, True, step, least, most)
    chosen = {size: buckets.choose(size) for size in (random_size(rng) for _ in range(100))}
    for size, bucket in chosen.items():
        assert all(side % step == 0 and (least or 0) <= side <= (most or side) for side in bucket)
        assert math.prod(bucket) <= math.prod(resolution) and buckets.choose(bucket) == bucket
        assert crop_loss(size, bucket) <= min(crop_loss(size, other) for other in chosen.values()) + 1e-9


@pytest.mark.parametrize("seed", range(10))
def test_no_upscale_never_enlarges(seed):
    rng = random.Random(seed)
    side = 64 * rng.randint(4, 24)
    buckets = Buckets((side, side), step=rng.choice([16, 64]), no_upscale=True)
    for size in (random_size(rng) for _ in range(200)):
        width, height = buckets.choose(size)
        assert width % 16 == height % 16 == 0 and 0 < width <= size[0] and 0 < height <= size[1]
        assert width * height <= side**2


def test_bucket_options():
    assert Buckets((512, 256), enabled=False).choose((100, 900)) == (512, 256)
    assert Buckets(no_upscale=True).choose((500, 300)) == (496, 288)
    assert Buckets((1024, 1024), step=64, max_side=1280).choose((4000, 2000)) == (1280, 640)
    with pytest.raises(AnimaError, match="multiples of 16"):
        Buckets((1000, 1000))


def test_resolution_1536_meets_no_hidden_limit():
    assert [Buckets((1536, 1536)).choose(size) for size in ((3000, 3000), (4000, 1000))] == [(1536, 1536), (3072, 768)]


def test_an_epoch_shows_every_item_in_batches_of_one_bucket(tmp_path):
    draw_pictures(tmp_path / "square", 5)
    draw_pictures(tmp_path / "3_wide", 1, (128, 64))
    items = scan([Source(tmp_path, Buckets((64, 64)))]).items
    batches = epoch_batches(items, 4, seed=0, epoch=1)
    assert Counter(v.item for batch in batches for v in batch) == {i: item.repeats for i, item in enumerate(items)}
    assert sorted(map(len, batches)) == [1, 3, 4]
    assert all(len({items[sample.item].bucket for sample in batch}) == 1 for batch in batches)
    assert batches == epoch_batches(items, 4, 0, 1) != epoch_batches(items, 4, 0, 2)
    assert all(steps_per_epoch(items, size) == len(epoch_batches(items, size, 0, 1)) for size in range(1, 9))
    assert steps_per_epoch(items, 4, accumulation=2) == 2


def test_random_crops_spread_and_more_of_them_keep_the_first():
    def positions(count, size=(200, 100)):
        views = PictureSettings(random_crop=True, crop_variants=count).views("5a" * 32, size, (64, 64))
        return [view.position for view in views]

    assert positions(8)[:4] == positions(4) and len(set(positions(8))) == 8
    assert 0 <= min(positions(8)) < 0.2 and 0.8 < max(positions(8)) <= 1
    assert positions(8, (100, 100)) == [0.5]

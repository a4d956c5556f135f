import itertools
import json
import random

import numpy as np
import pytest
from PIL import Image

from anima_core.data.duplicates import matching, signatures
from anima_core.data.duplicates.groups import near_duplicates
from anima_core.data.sources.dataset import Source
from anima_core.data.sources.scan import scan
from anima_core.interop.dataset_file import read_dataset
from benchmarks.near_duplicates import KINDS, cropped, plant

from ..helpers import put


@pytest.fixture(scope="module")
def tiles():
    """Parts of photographs that do not overlap."""
    data = pytest.importorskip("skimage.data")
    names = "astronaut chelsea coffee rocket camera immunohistochemistry coins gravel grass".split()
    photographs = [Image.fromarray(getattr(data, name)()).convert("RGB") for name in names]
    corners = ((p, itertools.product(range(0, p.width - 95, 96), range(0, p.height - 95, 96))) for p in photographs)
    return [photograph.crop((x, y, x + 96, y + 96)) for photograph, own in corners for x, y in own]


def test_planted_copies_are_found_also_when_the_search_is_split(tiles, monkeypatch):
    monkeypatch.setattr(matching, "_LEAF", 64)
    rng = random.Random(0)
    rows = np.array([signatures.signature_of(image) for image in (*tiles, *(cropped(tile, rng) for tile in tiles))])
    found, planted = set(matching.matching_pairs(rows)), {(n, n + len(tiles)) for n in range(len(tiles))}
    assert len(tiles) > 190 and len(found & planted) > 0.9 * len(planted) and len(found - planted) < 0.01 * len(found)


def test_check_names_each_copy_beside_the_largest_and_repeats_no_work(anima, tiles, tmp_path, monkeypatch):
    (folder := tmp_path / "data").mkdir()
    (face := tiles[11].resize((256, 256))).save(folder / "large.png")
    Image.merge("RGB", face.split()[::-1]).save(folder / "recoloured.png")
    for colour in ("white", "ivory"):
        Image.new("RGB", (64, 64), colour).save(folder / f"{colour}.png")
    copies = [plant(face.resize((200, 200)), kind, folder / kind, random.Random(1)) for kind in KINDS]
    assert "4 x a near-duplicate, which is trained too (all three.jpg ~ large.png," in anima("check", folder).out
    monkeypatch.delattr(signatures, "render_small")
    copies.pop().unlink()
    anima("check", folder)
    monkeypatch.delattr(matching, "_descriptors")
    pairs = json.loads(anima("check", folder, "--json").out)["near_duplicates"]
    assert sorted(pairs) == sorted([str(folder / "large.png"), str(copy)] for copy in copies)


def test_a_split_keeps_copies_together(tmp_path):
    for number in range(6):
        image = Image.open(put(tmp_path / f"a/{number}.png"))
        image.resize((48, 48)).save(put(tmp_path / f"{'ab'[number % 2]}/{number} copy.png"))

    def parted(seed, **asked):
        options = {"validation_split": 0.3, "validation_seed": seed, **asked}
        items = scan([*read_dataset(tmp_path / "a", print, options), Source(tmp_path / "b")]).items
        held, trained = ({item.path.name[0] for item in items if item.held_out == side} for side in (True, False))
        assert held and trained
        return held & trained

    assert all(not parted(seed) and parted(seed, validation_group_duplicates=False) for seed in range(3))


def test_too_few_images_have_no_copies(tmp_path):
    assert (
        near_duplicates([], None) == near_duplicates(scan([Source(put(tmp_path / "a.png").parent)]).items, None) == {}
    )

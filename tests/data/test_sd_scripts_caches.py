"""The files as their specification has them. `tests/test_sd_scripts.py` meets the real program."""

import numpy as np
import pytest
import torch
from PIL import Image

from anima_core.base.errors import AnimaError
from anima_core.data.cache.entries import read_entry
from anima_core.data.media.buckets import Buckets
from anima_core.data.media.views import PictureSettings
from anima_core.data.sources.captions import CaptionSettings
from anima_core.families.anima.context import HIDDEN, IDS
from anima_core.interop.run_file import read_run_file
from anima_core.interop.sd_scripts.buckets import TheirBuckets

from ..conformance.kit import error
from ..helpers import put, turned

WRITE, REUSE = {"sd_scripts": "write"}, {"sd_scripts": "reuse"}


@pytest.mark.parametrize(
    ("settings", "size", "want"),
    [
        (((1024, 768), True, 32, 256, 1536, False), (832, 1216), (736, 1056)),
        (((1024, 1024), True, 16, 512, 1024, False), (2901, 1452), (1024, 512)),
        (((512, 512), True, 64, 256, 1024, False), (1536, 256), (1024, 256)),
        (((1024, 1024), True, 64, 256, 1536, False), (1473, 3561), (640, 1536)),
        (((1536, 1536), True, 16, 512, 1536, True), (3195, 488), (3184, 480)),
        (((768, 768), True, 64, 320, 1024, True), (1410, 3684), (448, 1152)),
        (((512, 512), True, 64, 512, 2048, True), (2988, 2248), (448, 384)),
    ],
)
def test_buckets_that_sd_scripts_was_seen_to_choose(settings, size, want):
    assert TheirBuckets(*settings).choose(size) == want


def test_what_a_run_file_leaves_out_takes_sd_scripts_defaults(run_file):
    def theirs(more):
        return TheirBuckets.of(read_run_file(run_file(more), print).sources[0].buckets)

    assert not theirs("").enabled
    assert theirs("enable_bucket = true") == TheirBuckets((64, 64), True, 64, 64, 1024, False)
    assert theirs("enable_bucket = true\nbucket_reso_steps = 16\nmax_bucket_reso = 100").max_side == 112


def test_writing(cache_of, tmp_path, observer, encoder):
    put(tmp_path / "set/a.png", (250, 100), "a red star", "RGBA")
    options = {
        "buckets": Buckets((128, 128), min_side=64),
        "caption_dropout": 0.25,
        "captions": CaptionSettings("blue"),
    }
    options |= {"pictures": PictureSettings(flip=True, alpha_mask=True), "settings": WRITE, "observer": observer}
    latents_file, text_file = tmp_path / "set/a_0250x0100_anima.npz", tmp_path / "set/a_anima_te.npz"
    np.savez(latents_file, latents_2x2=np.ones(3))
    assert cache_of(tmp_path / "set", **options).items[0].item.bucket != (192, 64)
    got = {key: array.shape for key, array in np.load(latents_file).items()}
    shapes = {"latents": (16, 8, 24), "latents_flipped": (16, 8, 24), "alpha_mask": (64, 192)}
    shapes |= {"original_size": (2,), "crop_ltrb": (4,)}
    assert got == {"latents_2x2": (3,), **{f"{key}_8x24": shape for key, shape in shapes.items()}}
    assert np.load(latents_file)["crop_ltrb_8x24"].tolist() == [16, 0, 176, 64]
    assert "bucket_reso_steps = 64, min_bucket_reso = 64" in observer.text

    text, (want,) = dict(np.load(text_file)), encoder.encode(["blue, a red star"], literal=True)
    assert text["caption_dropout_rate"] == 0.25 and len(text["prompt_embeds"]) == len(text["t5_input_ids"]) == 512
    assert error(torch.tensor(text["prompt_embeds"][text["attn_mask"] == 1]), want[HIDDEN]) < 1e-3
    assert text["t5_input_ids"][text["t5_attn_mask"] == 1].tolist() == want[IDS].tolist()
    assert not text["prompt_embeds"][text["attn_mask"] == 0].any()

    cache_of(tmp_path / "set", **options)
    (tmp_path / "set/a.txt").write_text("edited")
    cache_of(tmp_path / "set", **options)
    assert [note.split("; ")[1][0] for note in observer.notes] == ["2", "0", "1"]


def test_writing_names_what_sd_scripts_will_get_wrong(cache_of, tmp_path, observer):
    for name in ("twin.png", "twin.jpg", "resized.png"):
        put(tmp_path / "set" / name, caption="star " * 600)
    np.savez(tmp_path / "set/resized_0999x0999_anima.npz")
    turned(Image.open(tmp_path / "set/twin.png").resize((64, 128)), tmp_path / "set/phone.jpg")
    cache_of(tmp_path / "set", settings=WRITE, observer=observer, captions=CaptionSettings(shuffle=True))
    assert (tmp_path / "set/phone_0128x0064_anima.npz").exists() and not list(tmp_path.glob("set/twin*.npz"))
    for part in (
        "twin.jpg, twin.png",
        "upright: phone.jpg",
        "1 captions are truncated",
        "no variants",
        "resized_0999x0999",
    ):
        assert part in observer.text


def their_files(picture, shape=(16, 8, 8), size="0064x0064"):
    rng, end = np.random.default_rng(list(picture.name.encode())), "_{}x{}".format(*shape[-2:])
    latents, hidden = rng.normal(size=shape).astype("f"), rng.normal(size=(512, 64)).astype("f")
    np.savez(picture.with_name(f"{picture.stem}_{size}_anima.npz"), **{f"latents{end}": latents})
    masks = {"attn_mask": np.arange(512) < 5, "t5_attn_mask": np.arange(512) < 7}
    np.savez(
        picture.with_name(f"{picture.stem}_anima_te.npz"), prompt_embeds=hidden, t5_input_ids=np.arange(512), **masks
    )
    return torch.tensor(latents), torch.tensor(hidden)


@pytest.mark.parametrize("shape", [(16, 4, 14), (16, 1, 4, 14)])
def test_reuse_takes_their_bucket_and_warns_and_is_never_met_unasked(cache_of, tmp_path, observer, shape):
    picture = put(tmp_path / "set/a.png", (200, 64), "x")
    latents, hidden = their_files(picture, shape, "0200x0064")
    data = cache_of(picture.parent, settings=REUSE, observer=observer)
    (cached,) = data.items
    assert data.encoded == (0, 1) and "cannot be checked against their source" in observer.text
    assert data.dataset.items[0].bucket == (112, 32)
    assert torch.equal(read_entry(cached.latents)["latents"], latents.reshape(16, 1, 4, 14))
    assert error(read_entry(cached.text)[HIDDEN], hidden[:5]) < 1e-3 and read_entry(cached.text)[IDS].tolist() == [
        *range(7)
    ]
    assert cache_of(picture.parent).encoded == (1, 1)

    np.savez(tmp_path / "set/a_0200x0064_anima.npz", latents_4x14=latents.numpy() + 1)
    newer = cache_of(picture.parent, settings=REUSE).items[0].latents
    assert torch.equal(read_entry(newer)["latents"].flatten(), latents.flatten() + 1)


def test_what_would_be_wrong_is_encoded_here(cache_of, pictures, observer):
    their_files(pictures / "0.png")
    their_files(pictures / "1.png", (16, 4, 4))
    their_files(pictures / "2.png")
    (pictures / "2_0064x0064_anima.npz").write_bytes(b"PK cut off")
    (pictures / "2.txt").write_text("two\nlines")
    their_files(turned(Image.open(pictures / "3.png"), pictures / "3.png"))
    assert cache_of(pictures, settings=REUSE, observer=observer).encoded == (3, 2)
    assert all(part in observer.text for part in ("another resolution", "no readable file", "EXIF", "first line"))
    assert cache_of(pictures, settings=REUSE, pictures=PictureSettings(flip=True)).encoded == (4, 0)


@pytest.mark.parametrize("array", [np.zeros((4, 8, 8), "f"), np.full((16, 8, 8), np.nan), np.array([print], object)])
def test_a_file_with_other_contents_is_named(cache_of, pictures, array):
    np.savez(pictures / "0_0064x0064_anima.npz", latents_8x8=array)
    with pytest.raises(AnimaError, match=r"0_0064x0064_anima\.npz.*Delete it"):
        cache_of(pictures, settings=REUSE)


def test_the_command_writes_and_then_trains_from_the_files(anima, run_file, pictures):
    anima("cache", run_file(), "--sd-scripts", "write")
    assert "for 4 images and 4 texts" in anima("train", run_file("sd_scripts_cache = 'reuse'")).err
    assert "already finished" in anima("train", "out/mine.run.toml").err

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from anima_core.data.batches import Visit, load_batch
from anima_core.data.buckets import Buckets
from anima_core.data.cache import read_entry
from anima_core.demo import miniature
from anima_core.errors import Cancelled
from anima_core.families.anima.context import HIDDEN, IDS
from anima_core.families.anima.text_encoder import Qwen3Encoder
from anima_core.flow import NoiseSettings
from anima_core.jobs import load_codec

from ..conformance.kit import error
from ..helpers import Recorder


def test_exactly_the_changed_entries_are_redone(cache_of, pictures):
    before = set(pictures.iterdir())
    assert cache_of(pictures).encoded == (4, 5)
    assert cache_of(pictures).encoded == (0, 0) and set(pictures.iterdir()) == before
    (pictures / "0.txt").write_text("edited")
    assert cache_of(pictures).encoded == (0, 1)
    Image.new("RGB", (64, 64), "blue").save(pictures / "1.png")
    assert cache_of(pictures).encoded == (1, 0)
    (pictures / "2.png").unlink()
    moved = cache_of(pictures.rename(pictures.with_name("moved")))
    assert (moved.encoded, len(moved.items)) == ((0, 0), 3)
    assert cache_of(pictures.with_name("moved"), buckets=Buckets((32, 32))).encoded == (3, 0)


def test_a_changed_encoder_has_its_entries_redone(cache_of, pictures, tmp_path):
    cache_of(pictures)
    tensors = load_file(miniature.VAE)
    save_file(tensors | {"conv1.bias": tensors["conv1.bias"] + 1}, tmp_path / miniature.VAE.name)
    assert cache_of(pictures, codec=load_codec(tmp_path / miniature.VAE.name, torch.device("cpu"))).encoded == (4, 0)
    encoder = Qwen3Encoder.load(miniature.TEXT_ENCODER)
    encoder.model.norm.weight += 1
    assert cache_of(pictures, encoder=encoder).encoded == (0, 5)


def test_a_half_written_entry_alone_is_rebuilt(cache_of, pictures):
    entry = cache_of(pictures).items[2].latents
    want = read_entry(entry)["latents"]
    entry.write_bytes(entry.read_bytes()[:-9])
    assert cache_of(pictures).encoded == (1, 0) and error(read_entry(entry)["latents"], want) < 1e-5


def test_a_stopped_job_continues(cache_of, pictures):
    with pytest.raises(Cancelled):
        cache_of(pictures, observer=Recorder(stop_at=("Caching pictures", 3)))
    assert cache_of(pictures).encoded == (1, 5)


def test_text_is_stored_literally_at_its_natural_length(cache_of, pictures, encoder):
    (pictures / "0.txt").write_text("a (red:2) star")
    for cached in cache_of(pictures).items:
        (want,), got = encoder.encode([cached.item.caption], literal=True), read_entry(cached.text)
        assert error(got[HIDDEN], want[HIDDEN]) < 1e-3 and got["t5_weights"].eq(1).all()


@pytest.mark.parametrize("rate", [0, 0.25, 1])
def test_caption_dropout_swaps_in_the_empty_text_at_the_rate_of_the_moment(cache_of, pictures, rate):
    cache_of(pictures, caption_dropout=0.9)
    data = cache_of(pictures, caption_dropout=rate)
    texts = load_batch(data, [Visit(0, seed) for seed in range(400)], NoiseSettings(), 16).texts
    dropped = [text for text in texts if text[IDS].tolist() == [1]]
    assert data.encoded == (0, 0) and len(dropped) / 400 == pytest.approx(rate, abs=0.05 * (0 < rate < 1))
    assert all(len(text[HIDDEN]) == 1 and text[HIDDEN].any() for text in dropped)

"""Settings and files that would take all the memory or all the time."""

import json
import random
import struct
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from PIL import Image

from anima_core.base.errors import AnimaError
from anima_core.base.hashing import seed_of
from anima_core.data.batches import Sample, epoch_batches
from anima_core.data.media.buckets import Buckets
from anima_core.data.media.images import decode_layers
from anima_core.data.sources.dataset import Source
from anima_core.data.sources.scan import scan
from anima_core.families.anima.family import ANIMA, Anima
from anima_core.families.generate import empty_latents
from anima_core.methods.lora import patterns
from anima_core.methods.lora.settings import LoraSettings, Targets
from anima_core.training.schedule import Schedule
from anima_core.training.settings import TrainSettings
from anima_core.weights.tensor_file import open_weights

from ..helpers import put


@pytest.mark.parametrize(
    "lora",
    [LoraSettings(10**9), LoraSettings(10**30, kind="loha"), LoraSettings(targets=Targets(ranks=((".*", 10**9),)))],
)
def test_a_rank_that_no_ram_holds_is_refused(run, lora):
    with pytest.raises(AnimaError, match=r"rank \(network_dim\) 1000000000\d* is too high"):
        run(lora=lora)


def test_a_lokr_takes_a_huge_rank_to_mean_a_full_matrix(run):
    assert run(lora=LoraSettings(10**9, kind="lokr"), steps=1).path.exists()


@pytest.mark.parametrize("field", ["include", "exclude", "ranks", "rates"])
def test_a_layer_pattern_cannot_hang_the_run(run, monkeypatch, field):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.1)
    pattern = r"(.|.?.)*(.|.?.)*\1\2\d"
    targets = Targets(**{field: ((pattern, 1) if field.startswith("ra") else pattern,)})
    with pytest.raises(AnimaError, match="takes too long to match"):
        run(lora=LoraSettings(targets=targets))


def test_a_pattern_that_would_hang_the_compiler_is_refused():
    assert Targets(include=(r"blocks\.\d{1,2}\..*",)).patterns
    with pytest.raises(AnimaError, match="repeats more than"):
        Targets(include=("((a{1000}){1000}){1000}",))


def test_a_resolution_of_10240_is_refused_unless_nothing_is_enlarged(pictures):
    with pytest.raises(AnimaError, match="no GPU can train"):
        scan([Source(pictures, Buckets((10240, 10240)))])
    assert scan([Source(pictures, Buckets((10240, 10240), no_upscale=True))]).items
    with pytest.raises(AnimaError, match="too large to sample"):
        empty_latents(ANIMA, 10240, 10240)


def test_buckets_must_fit_the_models_patches(run, pictures, cache_of):
    class Coarse(Anima):
        size_multiple = 32

    with pytest.raises(AnimaError, match=r"multiples of 32, and some buckets are not \(48x48\)"):
        run(family=Coarse(), data=cache_of(pictures, buckets=Buckets((48, 48), enabled=False)))


def test_a_huge_image_is_named_and_never_copied_for_nothing(pictures, monkeypatch):
    monkeypatch.setattr("anima_core.data.sources.scan._MANY_PIXELS", 10)
    assert "Scale it down" in scan([Source(pictures)]).warnings()[0]
    assert decode_layers(image := Image.new("RGB", (8, 8))).colour is image


def test_millions_of_repeats_are_named_and_can_be_resumed(pictures):
    dataset = scan([Source(pictures, repeats=300_000)])
    assert "with 300,000 repeats, one epoch has 1,200,000 samples" in dataset.warnings()[0]
    ((epoch, (batch,)),) = Schedule(dataset.items, TrainSettings(steps=1_100_001)).steps(1_100_000)
    assert (epoch, len(batch)) == (1, 1)


def released_order(items, batch_size, seed, epoch):
    rng = random.Random(seed_of(seed, "epoch", epoch))
    samples = [Sample(index, rng.getrandbits(63)) for index, item in enumerate(items) for _ in range(item.repeats)]
    batches, filling = [], defaultdict(list)
    for sample in sorted(samples, key=lambda sample: sample.seed):
        key = items[sample.item].shape, items[sample.item].source.batch_size or batch_size
        batches += [] if filling[key] else [filling[key]]
        filling[key].append(sample)
        if len(filling[key]) == key[1]:
            del filling[key]
    return batches


def test_the_order_of_batches_is_the_released_one(tmp_path):
    put(tmp_path / "one/a.png")
    rng, (item,) = random.Random(0), scan([Source(tmp_path / "one")]).items
    sources = [item.source, replace(item.source, batch_size=3)]
    for seed in range(50):
        items = [
            replace(item, source=rng.choice(sources), bucket=(64, rng.choice([32, 64])), repeats=rng.randint(1, 4))
            for _ in range(rng.randint(0, 9))
        ]
        size = rng.randint(1, 4)
        assert list(epoch_batches(items, size, seed, 2)) == released_order(items, size, seed, 2)


ODD = [None, True, -1, 1.5, 1e999, 10**30, "2", "F32", {}, {"a": 1}, [], [[2]], [2.0], ["2"], [0, 8.0], [0, 2**62, 4]]


@pytest.mark.parametrize("field", ["dtype", "shape", "data_offsets", "entry", "__metadata__"])
def test_a_header_with_wrong_types_is_read_right_or_refused(tmp_path, field):
    entry, refused = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}, 0
    for value in ODD:
        headers = {"entry": {"a": value}, "__metadata__": {"a": entry, field: value}}
        text = json.dumps(headers.get(field) or {"a": entry | {field: value}}).encode()
        (path := tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(8))
        try:
            assert torch.equal(open_weights(path).read("a"), torch.zeros(2))
        except AnimaError as error:
            refused += "a.safetensors" in str(error)
    assert refused >= 10

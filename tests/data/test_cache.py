import errno
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from anima_core.base.errors import AnimaError, Cancelled
from anima_core.data.batches import Sample, load_batch
from anima_core.data.cache.building import CachedDataset, build_cache
from anima_core.data.cache.entries import read_entry
from anima_core.data.cache.plan import CachePlan
from anima_core.data.media.buckets import Buckets
from anima_core.data.media.images import fit, to_pixels
from anima_core.data.sources.dataset import Dataset, Item, Source
from anima_core.data.sources.scan import scan
from anima_core.demo import miniature
from anima_core.families.anima.context import HIDDEN, IDS
from anima_core.families.anima.text_encoder import Qwen3Encoder
from anima_core.interop.run_file import read_run_file
from anima_core.jobs.caching import cache_run
from anima_core.pipeline.file_models import load_codec
from anima_core.sampling.flow import NoiseSettings
from anima_core.training.identity import identify
from anima_core.training.settings import TrainSettings

from ..conformance.kit import error
from ..helpers import ROOT, Recorder, draw_pictures, put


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


def test_a_stopped_job_continues(cache_of, tmp_path):
    folder = draw_pictures(tmp_path / "many", 12)
    with pytest.raises(Cancelled):
        cache_of(folder, observer=Recorder(stop_at=("Caching images", 3)), settings={"vae_batch_size": 1})
    kept = len(list((tmp_path / "cache/latents").iterdir()))
    assert 3 <= kept < 12 and cache_of(folder).encoded[0] == 12 - kept


def test_a_full_disk_is_a_clear_error_and_damages_nothing(cache_of, pictures, tmp_path, monkeypatch):
    first = cache_of(pictures)
    before = {path: path.read_bytes() for path in first.files()}
    put(pictures / "new.png", caption="new")

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(AnimaError, match=r"latents.*No space left.*is kept"):
        patch.setattr(os, "fsync", full)
        cache_of(pictures)
    assert {path: path.read_bytes() for path in first.folder.rglob("*.safetensors")} == before
    assert not list(first.folder.rglob("*.tmp")) and cache_of(pictures).encoded == (1, 1)


def test_a_picture_that_changes_after_the_check_is_not_cached_under_its_old_name(pictures, encoder, codec, tmp_path):
    dataset = scan([Source(pictures, Buckets((64, 64)))])
    put(pictures / "1.png")
    with pytest.raises(AnimaError, match=r"1\.png changed"):
        build_cache(dataset, encoder, codec, tmp_path / "cache")


@pytest.mark.parametrize(("size", "want"), [(0, [1, 5]), (2, [1, 1, 2, 2])])
def test_the_vae_works_in_batches_of_one_bucket(cache_of, pictures, codec, size, want):
    put(pictures / "wide.png", (128, 32))
    put(pictures / "x.png")
    sizes = []
    spy = SimpleNamespace(identity="spy", encode=lambda pixels: sizes.append(len(pixels)) or codec.encode(pixels))
    data = cache_of(pictures, codec=spy, settings={"vae_batch_size": size})
    assert sorted(sizes) == want
    for cached in data.items:
        alone = codec.encode(to_pixels(fit(Image.open(cached.item.path), cached.item.bucket))[None])[0]
        assert error(read_entry(cached.latents)["latents"], alone) < 1e-5


def test_a_caption_of_100_tokens_takes_under_256_kb(cache_of, pictures):
    text = {HIDDEN: torch.randn(100, 1024), IDS: torch.ones(130, dtype=torch.int32), "t5_weights": torch.ones(130)}
    data = cache_of(pictures, encoder=SimpleNamespace(identity="", encode=lambda texts, literal: [text] * len(texts)))
    assert 200_000 < data.items[0].text.stat().st_size < 256_000


def test_the_first_releases_entries_and_runs_keep_their_names():
    item = Item(
        Source(Path("/pictures"), caption_dropout=0.1), Path("a.png"), "ab" * 32, (640, 480), (64, 48), "a star", 2
    )
    cached = CachePlan(Path("cache"), "qwen", "vae").add(item)
    assert cached.latents == Path("cache/latents/fcfb48854cebccb183bfac6a94a92aca.safetensors")
    assert cached.text == Path("cache/text/79462a286ec2245aa161f72f6ef87808.safetensors")
    data = CachedDataset(Dataset((item.source,), (item,)), Path("cache"), (cached,), Path("empty"), (0, 0))
    assert identify("base", data, TrainSettings(), torch.float32).key == "5404817644b395f1c2d3037225cf9330"


@pytest.mark.slow
def test_two_processes_fill_one_cache_at_once(run_file, pictures, tmp_path):
    draw_pictures(pictures, 60)
    command = [sys.executable, "-m", "anima_core", "cache", run_file("shuffle_caption = true\nvae_batch_size = 1")]
    processes = [subprocess.Popen(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}) for _ in range(2)]
    assert [process.wait(300) for process in processes] == [0, 0]
    data = cache_run(read_run_file(tmp_path / "run.toml", print))
    assert data.encoded == (0, 0) and all(map(read_entry, data.files()))


@pytest.mark.slow
def test_torchrun_splits_the_work(run_file, pictures, tmp_path):
    draw_pictures(pictures, 20)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        command += [
            f"--master-port={free.getsockname()[1]}",
            "-m",
            "anima_core",
            "cache",
            run_file("enable_bucket = true"),
        ]
    done = subprocess.run([*command, "--sd-scripts", "write"], cwd=ROOT, capture_output=True, text=True, timeout=300)
    shares = re.findall(r"Process (\d) of 2 .*?: (\d+) images", done.stdout)
    assert done.returncode == 0 and sorted(rank for rank, _ in shares) == ["1", "2"], done.stderr
    assert all(int(count) < 20 for _, count in shares) and sum(int(count) for _, count in shares) <= 20
    assert cache_run(read_run_file(tmp_path / "run.toml", print)).encoded == (0, 0)
    assert len(list(pictures.glob("*.npz"))) == 40


def test_text_is_stored_literally_at_its_natural_length(cache_of, pictures, encoder):
    (pictures / "0.txt").write_text("a (red:2) star")
    for cached in cache_of(pictures).items:
        (want,), got = encoder.encode([cached.item.caption], literal=True), read_entry(cached.text)
        assert error(got[HIDDEN], want[HIDDEN]) < 1e-3 and got["t5_weights"].eq(1).all()


@pytest.mark.parametrize("rate", [0, 0.25, 1])
def test_caption_dropout_swaps_in_the_empty_text_at_the_rate_of_the_moment(cache_of, pictures, rate):
    cache_of(pictures, caption_dropout=0.9)
    data = cache_of(pictures, caption_dropout=rate)
    texts = load_batch(data, [Sample(0, seed) for seed in range(400)], NoiseSettings(), 16).texts
    dropped = [text for text in texts if text[IDS].tolist() == [1]]
    assert data.encoded == (0, 0) and len(dropped) / 400 == pytest.approx(rate, abs=0.05 * (0 < rate < 1))
    assert all(len(text[HIDDEN]) == 1 and text[HIDDEN].any() for text in dropped)

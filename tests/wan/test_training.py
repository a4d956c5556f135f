import json
import os
import re
import subprocess
import sys
import weakref
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from anima_core.base.errors import AnimaError, Cancelled
from anima_core.data.cache.settings import CacheSettings
from anima_core.data.media.buckets import Buckets
from anima_core.data.media.clips import ClipSettings
from anima_core.data.sources.dataset import Source
from anima_core.data.sources.report import estimated_cache_bytes
from anima_core.data.sources.scan import scan
from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.families.wan.family import NEGATIVE, WAN, Wan
from anima_core.families.wan.text_encoder import HIDDEN
from anima_core.interop.bundle import write_bundle
from anima_core.interop.run_file import read_run_file
from anima_core.jobs.caching import cache_dataset, cache_run
from anima_core.pipeline.file_models import load_codec
from anima_core.runtime import transfer
from anima_core.training.loading import loading_device
from anima_core.training.memory.settings import MemorySettings
from anima_core.training.memory.survey import largest_batch
from anima_core.training.optim.settings import OptimizerSettings
from anima_core.training.settings import OutputSettings, TrainSettings
from anima_core.weights.lazy import Weights
from anima_core.weights.tensor_file import open_weights
from benchmarks.rig.counted import as_a_card

from ..conformance.kit import PLANS, error, plan, tensors_of
from ..helpers import HAS_COMPILER, ROOT, HeldModels, Recorder, put, train_on
from ..training.conftest import LateLane
from ..training.kit import ADAPTERS, flat, logged, same
from ..videos import moving_square, read_video, write_video
from .kit import CPU, scaled_fp8


@pytest.fixture(scope="module")
def data(tmp_path_factory, wan_files):
    """For image-to-video, whose model has every layer that the other has."""
    folder, codec = tmp_path_factory.mktemp("wan"), load_codec(wan_files.toy_vae, CPU)
    for index, colour in enumerate(("red", "green", "blue")):
        write_video(folder / f"in/{index}.mp4", moving_square((12, 30), (4, index), 9, colour), caption=colour * index)
    source = Source(folder / "in", Buckets((32, 32)), clips=ClipSettings((5, 9)), validation_split=0.3)
    control = WAN.control_encoder(codec, WAN.load_image_encoder(wan_files.clip, CPU, Recorder()))
    encoder = WAN.load_text_encoder(wan_files.umt5, CPU, {}, Recorder())
    return cache_dataset(
        scan([source]), HeldModels(WAN, None, encoder, codec), folder / "cache", CacheSettings(), control=control
    )


@pytest.fixture
def run(data, wan_files, tmp_path, observer):
    def run(name, base=None, observer=observer, family=WAN, data=data, **changes):
        usual = {"steps": 3, "batch_size": 2, "lora": ADAPTERS["lora"], "optimizer": OptimizerSettings(1e-3)}
        settings = TrainSettings(**usual | changes, output=OutputSettings(tmp_path, name))
        return train_on(data, settings, HeldModels(family, base or open_model(wan_files.model("i2v"))[1]), observer)

    return run


@pytest.mark.parametrize("kind", [*ADAPTERS, "full"])
def test_every_kind_lowers_the_validation_loss_and_resumes_exactly(run, kind):
    with pytest.raises(Cancelled):
        run("stopped", lora=ADAPTERS.get(kind), observer=Recorder(("Training", 1)))
    whole, resumed = (run(name, lora=ADAPTERS.get(kind)) for name in ("whole", "stopped"))
    validation = [entry["validation_loss"] for entry in logged(whole) if "validation_loss" in entry]
    assert same(whole, resumed) and validation[-1] < validation[0]
    assert open_weights(whole.path).metadata["ss_base_model_version"] == "wan"
    assert kind != "full" or open_model(whole.path)[0] is WAN


def test_every_memory_plan_gives_the_same_weights(run, observer, monkeypatch):
    want = run("usual", steps=2)
    assert all(t.abs().max() > 0 for key, t in load_file(want.path).items() if "lora_B" in key)
    monkeypatch.setattr(transfer, "TransferStream", LateLane)
    with as_a_card():
        for name, (_, told) in PLANS.items():
            assert same(run(name, steps=2, memory=plan(name, 2)), want) and told in observer.text
    assert "cannot be counted" not in observer.text


@pytest.mark.parametrize(
    "how",
    [
        "bf16",
        "fp16",
        "fp8 file",
        pytest.param("compiled", marks=[pytest.mark.slow, pytest.mark.skipif(not HAS_COMPILER, reason="no compiler")]),
    ],
)
def test_it_learns_the_same_in_half_precision_in_8_bits_and_compiled(run, observer, tmp_path, how):
    save_file(scaled_fp8(tensors_of("wan_i2v_small")), tmp_path / "fp8.safetensors")
    base = open_model(tmp_path / "fp8.safetensors")[1] if how == "fp8 file" else None
    memory = MemorySettings(how) if how.endswith("16") else MemorySettings(compile=how == "compiled")
    got, want = run("other", base, steps=2, memory=memory), run("usual", steps=2)
    assert got.losses == pytest.approx(want.losses, rel=0.02) and "failed" not in observer.text
    assert torch.cosine_similarity(flat(got), flat(want), 0) > (0.999 if how == "compiled" else 0.85)


def test_weights_that_move_to_the_device_do_not_stay_in_ram_too(run):
    tensors, read, alive = tensors_of("wan_i2v_small"), [], []

    def from_a_file(key):
        tensor = tensors[key].clone()
        read.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    class Moving(Wan):
        def velocity(self, model, noisy, *rest):
            if not (noisy.is_meta or alive):
                for parameter in model.parameters():
                    parameter.data = parameter.data.clone()
                alive.append(sum(storage() is not None for storage in read))
            return super().velocity(model, noisy, *rest)

    run("a", replace(Weights.of(tensors), read=from_a_file), family=Moving(), steps=1)
    assert alive == [0] and len(read) == len(tensors)


def test_the_plan_is_for_the_longest_clip(data):
    batch = largest_batch(data, TrainSettings(batch_size=2), 16)
    assert batch.latents.shape == (2, 16, 3, 4, 4) and len(batch.controls) == 2


def test_a_cache_for_another_kind_of_model_is_refused_or_trimmed(run, data, wan_files, observer):
    with pytest.raises(AnimaError, match="cached with the wan family's text encoder"):
        run("a", open_model(miniature.MODEL)[1], family=open_model(miniature.MODEL)[0])
    run("variant", family=type("Variant", (Wan,), {"name": "variant"})(), steps=1)
    t2v = open_model(wan_files.model("t2v"))[1]
    run("a", t2v)
    assert "takes no start image" in observer.text and run("a", t2v, data=data.without_controls()).reused


@pytest.mark.parametrize("kind", ["t2v", "i2v"])
def test_a_musubi_run_file_trains_and_its_previews_are_what_sample_gives(anima, wan_run, wan_files, tmp_path, kind):
    start = put(tmp_path / "my images/start.png", (80, 50))
    image = " --i my images\\start.png" * (kind == "i2v")
    (tmp_path / "prompts.txt").write_text(
        f"a (cat:1.2) --w 48 --h 32 --f 65 --s 2 --d 3{image}\na fox --s 1\nb --f 1 --s 1 --n"
    )
    theirs = {"task": f"{kind}-14B", "sdpa": True, "vae_cache_cpu": True, "max_data_loader_n_workers": 2}
    file = wan_run(
        kind,
        sample_prompts="prompts.txt",
        sample_at_first=False,
        logging_dir="logs" if find_spec("tensorboard") else None,
        **theirs,
    )
    told = anima("train", file).err
    assert "Qwen3" not in told and "failed" not in told and ("get that of blue.mp4" in told) == (kind == "i2v")
    first, second, third = sorted((tmp_path / "out/sample").iterdir())
    assert [len(read_video(path)) for path in (first, second)] == [65, 5] and Image.open(third).size == (32, 32)

    files = ["--model", wan_files.model(kind), "--text-encoder", wan_files.umt5, "--vae", wan_files.toy_vae]
    files += ["--clip", wan_files.clip, "--i", start] * (kind == "i2v")
    shape = ["--width", 48, "--height", 32, "--f", 65, "--steps", 2, "--seed", 3]
    anima("sample", *files, *shape, "--prompt", "a (cat:1.2)", "--lora", "out/mine.safetensors", "--out", "x.mp4")
    assert np.abs(np.array(read_video("x.mp4"), int) - np.array(read_video(first))).mean() < 0.5

    written = (tmp_path / "out/mine.run.toml").read_text(encoding="utf-8")
    assert all(f"\n{key} = " in written for key in ("dit", "t5")) and "networks.lora_wan" in written
    prompts = json.loads((tmp_path / "out/mine.prompts.json").read_text(encoding="utf-8"))
    assert [(p["negative_prompt"], p["scale"], p["flow_shift"]) for p in prompts[1:]] == [(NEGATIVE, 5, 5), ("", 5, 5)]
    assert "finished" in anima("train", "out/mine.run.toml").err


def test_a_65_frame_video_is_cached_as_65_frames_without_the_model(anima, wan_run, wan_files, tmp_path):
    write_video(tmp_path / "long/a.mp4", moving_square((12, 32), (0.6, 0), 65), caption="a")
    anima("cache", wan_run("i2v", dit="absent.safetensors", train_data_dir="long", target_frames=65, resolution=64))
    (latents,), (control,) = (list((tmp_path / "out/cache" / kind).iterdir()) for kind in ("latents", "control"))
    latents, control = load_file(latents)["latents"], load_file(control)
    pixels = load_codec(wan_files.toy_vae, CPU).decode(latents[None])
    assert pixels.shape == (1, 3, 65, 64, 64) and pixels[0, 1, 64, 32, 50] < -0.5 < 0.5 < pixels[0, 1, 0, 32, 50]
    assert control["start_latents"].shape == latents.shape and control["clip_features"].shape == (257, 1280)
    assert error(control["start_latents"][:, 0], latents[:, 0]) < 1e-5


@pytest.mark.parametrize("kind", ["t2v", "i2v"])
def test_the_report_knows_how_large_the_cache_will_be(wan_run, observer, monkeypatch, kind):
    data = cache_run(read_run_file(wan_run(kind), observer.note))
    tokens = sum(len(data.read_text(cached.text)[HIDDEN]) - 1 for cached in data.items)
    characters = sum(len(item.caption) for item in data.dataset.items)
    monkeypatch.setattr(
        "anima_core.data.sources.report._CHARACTERS_PER_TOKEN", characters / tokens
    )  # of the toy tokenizer
    assert estimated_cache_bytes(data.dataset.items, kind == "i2v") == pytest.approx(data.disk_bytes, rel=0.1)


def test_musubis_keys_and_defaults(wan_run, observer):
    theirs = {"fp8_base": True, "fp8_t5": True, "compile": True, "flash_attn": True, "vae_cache_cpu": True}
    run = read_run_file(wan_run(target_frames=None, gradient_checkpointing_cpu_offload=True, **theirs), observer.note)
    assert run.settings.memory == MemorySettings(
        offload_activations=True, compile=True, attention="flash_attn", quantize="fp8"
    )
    assert (run.files.text_quantization, run.vae_history_in_ram, run.sources[0].clips.lengths) == ("fp8", True, (33,))
    assert run.settings.noise.timestep_sampling == "sigma" and not observer.notes


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("t2v", {"task": "i2v-14B"}, "the model's file is for t2v-14B"),
        ("t2v", {"task": "i2v-A14B"}, "the model's file is for t2v"),
        ("t2v", {"task": "flf2v-14B"}, "FLF2V"),
        ("t2v", {"task": "t2v-1.3B-FC"}, "Fun Control"),
        ("t2v", {"task": "v2v"}, "one of: t2v-1.3B"),
        ("i2v", {"dit_high_noise": "high.safetensors"}, "no high-noise expert"),
        ("t2v", {"qwen3": "other.safetensors"}, "t5 and qwen3 differ"),
        ("t2v", {"sd_scripts_cache": "write"}, "for Anima"),
        ("t2v", {"target_frames": 81, "still_images": False}, "too short for a clip of 81 frames"),
        (
            "t2v",
            {"dit": miniature.MODEL, "t5": miniature.TEXT_ENCODER},
            "trains on still images, and the dataset has clips",
        ),
        ("t2v", {"dit": miniature.MODEL, "task": "t2v-14B"}, "the model is of the anima family"),
        ("i2v", {"clip": None}, "needs CLIP vision"),
        ("i2v", {"sample_prompts": "lost.txt"}, "Cannot read the image lost.png"),
    ],
)
def test_a_mistake_is_named_before_anything_is_cached(anima, wan_run, tmp_path, kind, changes, message):
    (tmp_path / "lost.txt").write_text("a cat --i lost.png")
    assert message in anima("train", wan_run(kind, **changes), status=2).err
    assert not (tmp_path / "out/cache/latents").exists()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("t2v", ["--frames", 30], "such as 29 or 33, not 30"),
        ("t2v", ["--frames", 5, "--out", "x.png"], "an .mp4 file as --out"),
        ("t2v", ["--image", "a.png"], "takes no start image"),
        ("i2v", ["--clip", "CLIP"], "needs an image"),
        ("i2v", ["--image", "a.png"], "needs CLIP vision"),
    ],
)
def test_a_mistake_in_sampling_is_named(anima, wan_files, tmp_path, kind, options, message):
    put(tmp_path / "a.png")
    files = ["--model", wan_files.model(kind), "--text-encoder", wan_files.umt5, "--vae", wan_files.toy_vae]
    options = [wan_files.clip if option == "CLIP" else option for option in options]
    out = [] if "--out" in options else ["--out", "x.mp4"]
    assert message in anima("sample", *files, "--prompt", "a", *out, *options, status=2).err


def test_an_exported_run_takes_its_videos_and_start_images_along(wan_run, tmp_path, observer):
    (tmp_path / "prompts.txt").write_text(f"a cat --i {put(tmp_path / 'start.png')}")
    run = read_run_file(wan_run("i2v", sample_prompts=tmp_path / "prompts.txt"), observer.note)
    write_bundle(tmp_path / "here", run, scan(run.sources), family=WAN)
    (tmp_path / "here").rename(tmp_path / "there")
    moved = read_run_file(tmp_path / "there/mine.run.toml", observer.note)
    assert len(scan(moved.sources).items) == 7
    assert Path(moved.settings.previews.prompts[0].image_path) == tmp_path / "there/previews/1.png"
    assert moved.files.image_encoder.as_posix() == "models/clip_vision/clip_vision_small.safetensors"


@pytest.mark.parametrize(("processes", "free", "home"), [(1, 10**9, "cpu"), (2, 10**9, "meta"), (2, 10**6, "cpu")])
def test_several_processes_load_past_ram_if_their_gpus_have_room(wan_files, monkeypatch, processes, free, home):
    monkeypatch.setattr("anima_core.training.loading.has_own_memory", lambda device: True)
    monkeypatch.setattr("anima_core.training.loading.free_memory", lambda device: free)
    weights = open_model(wan_files.model("t2v"))[1]
    assert str(loading_device(WAN, weights, torch.device("meta"), processes)) == home


@pytest.mark.skipif(sys.platform != "linux", reason="torchrun is tested on Linux")
@pytest.mark.slow
def test_two_processes_match_one(anima, wan_run):
    anima("train", wan_run("i2v", train_batch_size=2, output_name="one", cache_dir="cache"))
    file = wan_run("i2v", output_name="two", cache_dir="cache")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    env = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*command, "--nproc-per-node", "2", "-m", "anima_core", "train", file], env=env, check=True)
    assert error(flat(Path("out/two.safetensors")), flat(Path("out/one.safetensors"))) < 0.01


def test_weights_and_biases_gets_the_videos(anima, wan_run, tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    (tmp_path / "prompts.txt").write_text("a fox --s 1")
    told = anima("train", wan_run(sample_prompts="prompts.txt", log_with="wandb", wandb_offline=True)).err
    assert "failed" not in told and list((tmp_path / "out/logs").rglob("*.mp4"))


def test_the_manuals_run_file_is_read_without_a_note(tmp_path, observer):
    (example,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/wan.md").read_text(encoding="utf-8"), re.DOTALL)
    (tmp_path / "run.toml").write_text(example)
    assert read_run_file(tmp_path / "run.toml", observer.note).sources[0].clips.samples == 3 and not observer.notes

"""Previews, validation, logs and metadata."""

import gc
import hashlib
import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from anima_core.base.errors import AnimaError
from anima_core.data.media.buckets import Buckets
from anima_core.data.sources.captions import CaptionSettings
from anima_core.data.sources.dataset import Source
from anima_core.data.sources.scan import scan
from anima_core.demo import miniature
from anima_core.families.anima.family import Anima
from anima_core.methods.finetune.settings import FineTuneSettings
from anima_core.methods.lora.settings import LoraSettings
from anima_core.pipeline.prompts import Prompt
from anima_core.sampling.flow import NoiseSettings
from anima_core.training.optim.settings import OptimizerSettings
from anima_core.training.settings import (
    OutputSettings,
    PreviewSettings,
    SaveSettings,
    TrackerSettings,
    ValidationSettings,
)
from anima_core.weights.metadata import About
from anima_core.weights.tensor_file import open_weights

from ..helpers import ROOT, draw_pictures
from .kit import DROPOUTS, logged, optimizer, out_of_memory, same

PROMPTS = (Prompt("a (red:1.2) star", "blue", seed=7, sample_steps=2),)
EACH_STEP = PreviewSettings(1, prompts=PROMPTS)


def previews_in(folder):
    return sorted(path.name for path in folder.glob("sample/*"))


def validations(trained):
    return {entry["step"]: entry["validation_loss"] for entry in logged(trained) if "loss" not in entry}


@pytest.mark.parametrize("kind", ["adamw", "adamwschedulefree", "full"])
def test_previews_validation_and_checkpoints_leave_the_run_bit_for_bit_unchanged(run, cache_of, pictures, kind):
    settings = {
        "lora": LoraSettings(4, 4, **DROPOUTS),
        "optimizer": optimizer(kind.replace("full", "adamw"), ema_decay=0.9),
    }
    if kind == "adamwschedulefree":
        settings["optimizer"] = replace(settings["optimizer"], ema_decay=0)
    if kind == "full":
        settings |= {"lora": None, "fine_tune": FineTuneSettings(bf16_weights=True)}
    data, state = cache_of(pictures, validation_split=0.25), torch.get_rng_state()
    busy = run(data=data, previews=EACH_STEP, validation=ValidationSettings(1), saving=SaveSettings(1), **settings)
    assert torch.equal(torch.get_rng_state(), state)
    trained_only = replace(data, items=tuple(cached for cached in data.items if not cached.item.held_out))
    trained_only = replace(trained_only, dataset=replace(data.dataset, items=tuple(c.item for c in trained_only.items)))
    plain = run("plain", data=trained_only, **settings)
    assert same(busy, plain) and busy.losses == plain.losses and len(validations(busy)) == 4


def test_previews_come_at_the_start_each_interval_and_the_end(run, tmp_path, observer):
    run(steps=9, previews=PreviewSettings(3, 2, (*PROMPTS, Prompt("b", width=100, height=32, sample_steps=1))))
    assert previews_in(tmp_path) == [
        f"a-step{n:06}-{end}.png" for n in (0, 3, 6, 8, 9) for end in ("01-seed7", "02-seed0")
    ]
    assert [Image.open(tmp_path / "sample" / name).size for name in previews_in(tmp_path)[:2]] == [(64, 64), (96, 32)]
    assert "100x32 will be 96x32" in observer.text


def test_a_resumed_run_makes_up_for_the_previews_and_the_validation_that_its_stop_cut(
    run, cache_of, pictures, tmp_path
):
    settings = {"previews": replace(EACH_STEP, at_start=False), "validation": ValidationSettings(1)}
    settings["data"] = cache_of(pictures, validation_split=0.25)
    run(stop_at=2, **settings)
    assert len(previews_in(tmp_path)) == 1
    assert list(validations(run(**settings))) == [0, 1, 2, 3] and len(previews_in(tmp_path)) == 3


def test_a_preview_is_the_picture_that_the_saved_file_gives(anima, run_file, tmp_path):
    (tmp_path / "prompts.txt").write_text("a (red:1.3) star --d 5 --s 3 --l 2.5 --fs 2 --w 48 --n blue")
    anima("train", run_file("sample_prompts = 'prompts.txt'\nema_decay = 0.9\nnetwork_dropout = 0.5"))
    files = ["--model", miniature.MODEL, "--text-encoder", miniature.TEXT_ENCODER, "--vae", miniature.VAE]
    options = [
        "--seed",
        5,
        "--steps",
        3,
        "--cfg",
        2.5,
        "--shift",
        2,
        "--width",
        48,
        "--height",
        64,
        "--negative",
        "blue",
    ]
    anima(
        "sample", *files, *options, "--prompt", "a (red:1.3) star", "--lora", "out/mine.safetensors", "--out", "x.png"
    )
    want, got, before = (
        np.asarray(Image.open(path), int)
        for path in ("x.png", *(f"out/sample/mine-step00000{n}-01-seed5.png" for n in (3, 0)))
    )
    assert np.abs(got - want).max() <= 1 < np.abs(before - want).max()
    assert "already finished" in anima("train", "out/mine.run.toml").err


def test_a_preview_that_runs_out_of_memory_is_left_out_and_memory_stays_flat(run, tmp_path, observer, codec):
    class Cramped(Anima):
        def velocity(self, model, noisy, *args):
            velocity = super().velocity(model, noisy, *args)
            return out_of_memory() if noisy.shape[-1] == 16 else velocity

    def decode(latents):
        alive.append(sum(type(thing) in (torch.Tensor, torch.nn.Parameter) for thing in gc.get_objects()))
        return out_of_memory() if len(alive) == 2 else codec.decode(latents)

    alive, previews = [], PreviewSettings(1, prompts=(Prompt("large", width=128), *PROMPTS))
    result = run(steps=12, family=Cramped(), previews=previews, decode=decode)
    assert observer.text.count("At 128x64 it ran out of memory") == observer.text.count("At 64x64 it ran out") == 1
    assert len(previews_in(tmp_path)) == 12 and same(result, run("plain", steps=12))
    assert max(alive[6:]) <= max(alive[1:6]) + 20  # batches are read ahead


def test_held_out_pictures_are_chosen_by_content_and_never_trained(tmp_path):
    def held(*sources):
        items = scan(sources).items
        assert all(item.held_out == (item.repeats == 0) for item in items)
        return sorted(item.path.name for item in items if item.held_out)

    source = Source(draw_pictures(tmp_path / "a", 20), Buckets((64, 64)), validation_split=0.2)
    chosen = held(source)
    assert len(chosen) == 4 and held(replace(source, validation_seed=1)) != chosen
    assert held(source, replace(source, buckets=Buckets((128, 128)), validation_split=0)) == sorted(chosen * 2)
    assert (
        len(held(replace(source, validation_split=0.001))) == 1
        and len(held(replace(source, validation_split=0.999))) == 19
    )

    others = replace(source, folder=draw_pictures(tmp_path / "reg", 4, seed=9), is_reg=True)
    dataset = scan([source, others])
    assert sum(item.repeats for item in dataset.items if item.source.is_reg) == 16 and held(source, others) == chosen
    assert "Held out for validation: 4" in dataset.report() and "Steps per epoch: 32 at" in dataset.report(1)
    with pytest.raises(AnimaError, match="none is left to train"):
        scan([replace(source, validation_split=1)]).require_items()


def test_the_validation_loss_is_fixed_and_its_best_checkpoint_is_marked(run, cache_of, pictures, tmp_path, observer):
    data, fast = cache_of(pictures, validation_split=0.5, caption_dropout=0.5), OptimizerSettings(0.02)
    result = run(data=data, steps=7, optimizer=fast, saving=SaveSettings(3))
    losses = validations(result)
    assert list(losses) == [0, 2, 3, 4, 6, 7]
    other = run("b", data=data, steps=1, seed=5, batch_size=2, noise=NoiseSettings("uniform", loss_type="l1"))
    assert validations(other)[0] == pytest.approx(losses[0], rel=1e-5)

    best = min(list(losses)[1:], key=losses.get)
    metadata = open_weights(tmp_path / "a-best.safetensors").metadata
    assert (int(metadata["ss_steps"]), float(metadata["anima_validation_loss"])) == (best, losses[best]) and best < 7
    assert same(tmp_path / "a-best.safetensors", run("c", data=data, steps=best, optimizer=fast))
    assert f"never under {losses[best]:.5f}" in observer.text
    gentle = validations(run("d", data=data, steps=4))
    assert f"lowest at step {min(list(gentle)[1:], key=gentle.get)}" in observer.text
    assert float(open_weights(tmp_path / "a-step000003.safetensors").metadata["anima_validation_loss"]) == losses[3]


def test_validation_can_be_limited_and_says_when_it_has_no_pictures(run, cache_of, pictures, observer):
    data = cache_of(pictures, validation_split=0.5)
    every, one = (run(f"{n}", data=data, steps=1, validation=ValidationSettings(most_batches=n)) for n in (None, 1))
    assert validations(every)[0] != validations(one)[0]
    assert not validations(run(validation=ValidationSettings(1))) and "No image is held out" in observer.text


def test_tensorboard_gets_numbers_and_previews_across_a_resume(run, cache_of, pictures, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    settings = {"data": cache_of(pictures, validation_split=0.25), "previews": PreviewSettings(prompts=PROMPTS)}
    run(stop_at=2, tracking=TrackerSettings("tensorboard"), **settings)
    result = run(tracking=TrackerSettings("tensorboard"), **settings)
    board = events.EventAccumulator(str(tmp_path / "logs/a")).Reload()
    assert set(board.Tags()["scalars"]) == {"loss", "learning_rate", "grad_norm", "validation_loss"}
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(result.losses)
    assert [event.step for event in board.Images("preview/1")] == [0, 3]


def test_weights_and_biases_offline(run_file, tmp_path):
    pytest.importorskip("wandb")
    (tmp_path / "prompts.txt").write_text("a star --s 1")
    file = run_file(
        "log_with = 'wandb'\nwandb_offline = true\nlog_tracker_name = 'my_project'\nsample_prompts = 'prompts.txt'"
    )
    homes = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CACHE", "CONFIG", "DATA")}
    env = os.environ | homes | {"WANDB_ERROR_REPORTING": "false"}
    done = subprocess.run(
        [sys.executable, "-m", "anima_core", "train", file], cwd=ROOT, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0 and "has failed" not in done.stderr, done.stderr
    (folder,) = (tmp_path / "out/logs/wandb").glob("offline-run-*")
    record = next(folder.glob("*.wandb")).read_bytes()
    assert all(word in record for word in (b"my_project", b"grad_norm", b"learning_rate", b"preview/1"))
    assert str(logged(tmp_path / "out/mine.safetensors")[-1]["loss"])[:8].encode() in record
    assert len(list(folder.rglob("*.png"))) == 2
    uploaded = record + b"".join(path.read_bytes() for path in (folder / "files").rglob("*") if path.is_file())
    assert not [path for path in (tmp_path, ROOT, sys.prefix) if str(path).encode() in uploaded]


def test_a_tracker_that_is_missing_is_named_and_one_that_fails_is_dropped(run, monkeypatch, observer):
    writer = pytest.importorskip("torch.utils.tensorboard").SummaryWriter
    monkeypatch.setattr(writer, "add_scalar", out_of_memory)
    assert len(run(tracking=TrackerSettings("tensorboard")).losses) == 3 and "goes on without it" in observer.text
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(AnimaError, match="pip install wandb"):
        run(tracking=TrackerSettings("wandb"))


def test_metadata_for_lora_managers(run, cache_of, pictures, tmp_path):
    result = run(data=cache_of(pictures, repeats=2, captions=CaptionSettings("zxq")), steps=9)
    metadata, content = open_weights(result.path).metadata, result.path.read_bytes()
    want = {
        "ss_base_model_version": "anima",
        "ss_output_name": "a",
        "ss_sd_model_name": miniature.MODEL.name,
        "ss_network_module": "networks.lora_anima",
        "ss_network_dim": "4",
        "ss_network_alpha": "4",
        "ss_resolution": "(64, 64)",
        "ss_num_train_images": "8",
        "ss_steps": "9",
        "ss_epoch": "2",
        "sshs_model_hash": hashlib.sha256(content[8 + int.from_bytes(content[:8], "little") :]).hexdigest(),
        "modelspec.trigger_phrase": "zxq",
        "modelspec.resolution": "64x64",
    }
    assert want.items() <= metadata.items()
    assert all(
        metadata[f"modelspec.{k}"] for k in ("sai_model_spec", "architecture", "implementation", "title", "date")
    )
    assert {"zxq": 4, "picture a": 1}.items() <= json.loads(metadata["ss_tag_frequency"])["dataset"].items()
    assert not any(part in value for value in metadata.values() for part in (tmp_path.name, str(miniature.FOLDER)))


@pytest.mark.parametrize("about", [About(caption_words=False, author="me"), About(minimal=True)])
def test_a_switch_leaves_the_captions_words_out(run, cache_of, pictures, tmp_path, about):
    settings = {
        "data": cache_of(pictures, captions=CaptionSettings("zxq")),
        "output": OutputSettings(tmp_path, "a", about=about),
    }
    metadata = open_weights(run(**settings).path).metadata
    assert not any(word in value for value in metadata.values() for word in ("background", "picture a"))
    assert ("zxq" in str(metadata)) == (metadata.get("modelspec.trigger_phrase") == "zxq") == (not about.minimal)
    assert metadata.get("modelspec.author", "") == about.author and run(**settings).reused

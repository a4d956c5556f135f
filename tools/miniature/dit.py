"""Trains the miniature's DiT from scratch, through the same cache and loop as any user's run."""

from __future__ import annotations

import random
from pathlib import Path

import torch
from torch import nn

from anima_core.base.callbacks import Observer
from anima_core.data.media.buckets import Buckets
from anima_core.data.sources.dataset import Source
from anima_core.demo import drawings
from anima_core.families.anima.config import AdapterConfig, AnimaConfig
from anima_core.families.anima.dit import AnimaDiT
from anima_core.jobs.training import train_run
from anima_core.pipeline.model_files import ModelFiles
from anima_core.sampling.flow import NoiseSettings
from anima_core.training.optim.settings import OptimizerSettings
from anima_core.training.run import Run
from anima_core.training.settings import OutputSettings, TrainSettings
from anima_core.weights.lazy import Weights
from anima_core.weights.tensor_file import write_weights

from . import text

PICTURES = 16000


def untrained(t5_vocabulary: int) -> AnimaDiT:
    torch.manual_seed(2)
    adapter = AdapterConfig(t5_vocabulary, text.WIDTH, width=64, head_width=32, mlp_width=128, depth=2)
    config = AnimaConfig(
        width=128, head_width=32, mlp_width=512, modulation_rank=16, context_width=64, depth=6, adapter=adapter
    )
    model = AnimaDiT(config)
    nn.init.zeros_(model.get_parameter("final_layer.linear.weight"))
    for name, parameter in model.named_parameters():
        if name.startswith("blocks") and name.endswith(("cross_attn.q_norm.weight", "cross_attn.k_norm.weight")):
            nn.init.constant_(parameter, 1.5)  # a few words must be able to outbid 500 rows of padding
    return model


def draw_dataset(folder: Path) -> None:
    rng = random.Random(2)
    folder.mkdir(parents=True, exist_ok=True)
    captions: dict[tuple[str, str | None, str], list[str]] = {}
    for index in range(PICTURES):
        scene = drawings.random_scene(rng)
        kind = scene.subject, scene.colour, scene.background
        if kind not in captions:
            captions[kind] = [text.caption(scene, rng) for _ in range(40)]
        scene.draw().save(folder / f"{index:05}.png")
        (folder / f"{index:05}.txt").write_text(rng.choice(captions[kind]), encoding="utf-8")


def train_dit(work: Path, text_encoder: Path, vae: Path, t5_vocabulary: int, steps: int, observer: Observer) -> Path:
    start = work / "untrained.safetensors"
    write_weights(start, Weights.of(untrained(t5_vocabulary).state_dict()), {})
    draw_dataset(work / "drawings")
    source = Source(work / "drawings", Buckets((drawings.SIZE, drawings.SIZE)), caption_dropout=0.1)
    settings = TrainSettings(
        steps=steps,
        batch_size=32,
        lora=None,
        optimizer=OptimizerSettings(2e-3, betas=(0.9, 0.98), schedule="cosine", warmup=200),
        noise=NoiseSettings("shift", sigmoid_scale=1.4, discrete_flow_shift=2.0),
        output=OutputSettings(work, "trained", precision="fp16"),
    )
    files = ModelFiles(model=start, text_encoder=text_encoder, vae=vae)
    return train_run(Run(files, (source,), settings, work / "cache"), observer).path

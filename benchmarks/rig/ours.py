"""Our jobs, through the code that a run uses."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from anima_core.base.callbacks import QUIET
from anima_core.base.encoders import EncodedText
from anima_core.data.batches import Batch
from anima_core.families.anima.config import AdapterConfig, AnimaConfig
from anima_core.families.anima.context import HIDDEN, IDS, WEIGHTS
from anima_core.families.anima.dit import AnimaDiT
from anima_core.families.anima.family import ANIMA
from anima_core.families.anima.text_encoder import build_qwen3, hidden_states
from anima_core.families.contract import Family
from anima_core.families.generate import generate
from anima_core.families.wan_vae.codec import WanCodec
from anima_core.families.wan_vae.network import WanVAE
from anima_core.methods.lora.settings import LoraSettings
from anima_core.pipeline.denoiser import Denoiser
from anima_core.runtime.attention import choose_kernel, use_kernel
from anima_core.sampling.euler import SampleSettings
from anima_core.training.memory.planner import Planner
from anima_core.training.memory.settings import MemorySettings
from anima_core.training.settings import TrainSettings
from anima_core.training.setup import planned_trainer
from anima_core.training.trainer import Trainer

from .setup import CAPTION_TOKENS, CAPTIONS, CFG, QWEN3, THIN, Job, Setup, state_of

_RESIDENT = partial(MemorySettings, compile=False, offload_activations=False, streamed_blocks=0, retry=False)
PLANS = {
    "whole": _RESIDENT(gradient_checkpointing=False, lean_activations=False),
    "lean": _RESIDENT(gradient_checkpointing=False, lean_activations=True),
    "compiled": _RESIDENT(gradient_checkpointing=False, compile=True),
    "checkpointed": _RESIDENT(gradient_checkpointing=True),
}


def dit(setup: Setup, adapter_blocks: int | None = None) -> AnimaDiT:
    adapter = AdapterConfig(depth=setup.adapter_blocks if adapter_blocks is None else adapter_blocks)
    config = AnimaConfig(16, THIN, THIN, 4 * THIN, 2, THIN) if setup.is_thin else AnimaConfig()
    with torch.device("meta"):
        model = AnimaDiT(replace(config, depth=setup.blocks, adapter=adapter))
    return setup.filled(model)


def caption() -> EncodedText:
    ids = torch.randint(32000, [CAPTION_TOKENS])
    return {HIDDEN: torch.randn(CAPTION_TOKENS, 1024), IDS: ids, WEIGHTS: torch.ones(CAPTION_TOKENS)}


def batch(setup: Setup) -> Batch:
    text = {key: values[: 2 if setup.is_thin else None] for key, values in caption().items()}
    return Batch(setup.latents(), [text], setup.latents(), torch.tensor([0.5]), seeds=(0,))


@contextmanager
def training(
    model: Any,
    example: Batch,
    settings: TrainSettings,
    device: torch.device,
    dtype: torch.dtype,
    family: Family[Any] = ANIMA,
) -> Iterator[tuple[Planner, Trainer]]:
    with planned_trainer(Denoiser(family, model, device, dtype), settings, example) as trainer:
        assert trainer.planner
        yield trainer.planner, trainer


@contextmanager
def step_of(family: Family[Any], model: Any, example: Batch, setup: Setup, way: str) -> Iterator[Job]:
    settings = TrainSettings(lora=LoraSettings(setup.rank, setup.rank), memory=PLANS[way])
    with training(model, example, settings, setup.where, setup.dtype, family) as (planner, trainer):

        def run() -> None:
            result, compiler = planner.step(trainer, [example], 1e-4), planner.arrangement.compiler
            if result.skipped or (compiler and not compiler.is_on):
                raise RuntimeError("the step was not finite" if result.skipped else "no working compiler")

        def held() -> list[torch.Tensor]:
            return [*model.parameters(), *state_of(trainer.updater.chunks[0][0])]

        yield Job(run, held, list(model.blocks), lambda: trainer.losses(example).sum().backward())


def step(setup: Setup, way: str) -> AbstractContextManager[Job]:
    return step_of(ANIMA, dit(setup), batch(setup), setup, way)


@contextmanager
def sample(setup: Setup, way: str) -> Iterator[Job]:
    model, settings = dit(setup), SampleSettings(setup.sampling_steps, CFG)
    use_kernel(model.blocks, choose_kernel("auto", setup.where, setup.dtype, False, QUIET.note))
    run = partial(generate, ANIMA, model, [caption()], [caption()], setup.latents(), settings, setup.dtype)
    yield Job(run, model.parameters)


def codec(setup: Setup) -> WanCodec:
    return WanCodec(setup.filled(WanVAE(96)))


@contextmanager
def encode(setup: Setup, way: str) -> Iterator[Job]:
    vae = codec(setup)
    yield Job(partial(vae.encode, setup.picture()), vae.network.parameters)


@contextmanager
def decode(setup: Setup, way: str) -> Iterator[Job]:
    vae = codec(setup)
    yield Job(partial(vae.decode, setup.latents()), vae.network.parameters)


@contextmanager
def text(setup: Setup, way: str) -> Iterator[Job]:
    with torch.device("meta"):
        model = build_qwen3(**QWEN3, num_hidden_layers=setup.blocks)
    rows = torch.randint(QWEN3["vocab_size"], [CAPTIONS, CAPTION_TOKENS]).tolist()
    yield Job(torch.no_grad()(partial(hidden_states, setup.filled(model), rows)), model.parameters)

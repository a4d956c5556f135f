"""Parity and a short run on a CUDA GPU. Nothing here needs a download or a real tokenizer."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from anima_core.base.errors import Cancelled
from anima_core.demo.drawings import CONCEPT
from anima_core.demo.recognise import recognise
from anima_core.demo.run import PROMPTS, demo_run, draw
from anima_core.families.anima.family import ANIMA
from anima_core.families.anima.text_encoder import hidden_states, load_qwen3
from anima_core.families.generate import empty_latents, generate
from anima_core.families.wan_vae.codec import WanCodec
from anima_core.families.wan_vae.loading import load_vae
from anima_core.jobs.training import train_run
from anima_core.methods.finetune.settings import FineTuneSettings
from anima_core.methods.lllite.settings import LLLiteSettings
from anima_core.pipeline.prompts import Prompt
from anima_core.runtime.devices import backend_of
from anima_core.runtime.memory import capped
from anima_core.runtime.precision import DTYPES
from anima_core.sampling.euler import SampleSettings
from anima_core.training.memory.settings import MemorySettings
from anima_core.training.objectives.slider import Slider
from anima_core.training.optim.kinds import KINDS
from anima_core.training.settings import PreviewSettings
from anima_core.training.text_encoder import TextEncoderTraining
from anima_core.weights.lazy import Weights
from anima_core.weights.tensor_file import open_weights

from ..conformance.kit import TOKENS, Case, error, expected
from ..helpers import REHEARSED_ON, Recorder, overflowing
from ..training.kit import ADAPTERS, DROPOUTS, flat, optimizer

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
TOLERANCES = {"fp32": 1e-3, "bf16": 3e-2, "fp16": 4e-3}
PURPOSES = {
    "text_encoder": {"text_encoder": TextEncoderTraining(beside=True)},
    "slider": {"slider": Slider("on a white background", "on a black background", ("a red star",))},
    "lllite": {"lora": None, "lllite": LLLiteSettings("edges", channels=4)},
}


@pytest.fixture(params=TOLERANCES)
def precision(request, gpu):
    auto = backend_of(DEVICE).auto_dtype()
    if request.param == "bf16" and auto != torch.bfloat16:
        pytest.skip("this GPU has no bf16")
    if request.param == "fp16" and auto == torch.float32:
        pytest.skip("fp16 is slow or broken on this GPU")
    return request.param


@pytest.fixture
def case(stand_in, precision):
    return Case(stand_in, device=DEVICE, dtype=DTYPES[precision])


def test_velocity_and_euler(case, precision):
    assert error(case.velocity(), case.want["velocity"]) < TOLERANCES[precision]
    start, settings = empty_latents(ANIMA, 160, 96), SampleSettings(steps=4, seed=42)
    got = generate(ANIMA, case.model, case.texts[:1], case.texts[1:], start, settings, case.dtype)
    assert error(got, case.want["euler"]) < 3 * TOLERANCES[precision]


def test_gradients_and_losses(case, precision):
    with case.with_lora() as layers:
        trainer = case.trainer(layers)
        trainer.backward([case.batch])
        assert max(case.gradient_errors(layers)) < 5 * TOLERANCES[precision]
        losses = [trainer.train_step([case.batch], 1e-3).loss for _ in range(3)]
    assert error(torch.tensor(losses), case.want["losses"]) < TOLERANCES[precision]


def test_fp16_with_activations_past_its_range(stand_in, small):
    weights, half = Weights.of(overflowing(small.model.state_dict())), Case(stand_in, device=DEVICE, dtype=torch.half)
    got = half.velocity(ANIMA.load(weights.cast(torch.half), DEVICE))
    assert error(got, small.velocity(ANIMA.load(weights))) < 1e-2


def test_qwen3(stand_in, small):
    got = hidden_states(load_qwen3(stand_in("qwen3_small"), DEVICE)[0], [row["prompt"]["qwen3"] for row in TOKENS[:2]])
    assert max(error(g, text["qwen_hidden"]) for g, text in zip(got, small.texts, strict=True)) < TOLERANCES["fp32"]


@pytest.mark.parametrize("kind", ["image", "video"])
def test_vae(stand_in, precision, kind):
    want, codec = (
        expected("vae_small"),
        WanCodec(load_vae(open_weights(stand_in("vae_small")), DEVICE, DTYPES[precision])),
    )
    tolerance = max(2 * TOLERANCES[precision], 1e-2)  # cuDNN's fp32 convolutions round to TF32
    assert error(codec.encode(want[f"{kind}.pixels"]), want[f"{kind}.latents"]) < tolerance
    assert error(codec.decode(want[f"{kind}.latents"]), want[f"{kind}.decoded"]) < tolerance


def test_a_short_run_learns(tmp_path, precision):
    steps, prompts, least = (2, PROMPTS[:1], 0) if REHEARSED_ON else (400, PROMPTS, 20)
    trained = train_run(demo_run(tmp_path, steps, MemorySettings(precision, gradient_checkpointing=True)))
    assert len(trained.losses) == steps and all(tensor.any() for tensor in load_file(trained.path).values())
    assert sum(recognise(picture).subject == CONCEPT for picture in draw(prompts, trained.path)) >= least


def test_the_vae_falls_back_to_strips_on_a_full_card(stand_in, observer):
    file, side, limit = ("vae_small", 256, 2e7) if REHEARSED_ON else ("vae", 1024, 1e9)
    vae, pixels = load_vae(open_weights(stand_in(file)), DEVICE), torch.rand(2, 3, 1, side, side) * 2 - 1
    want = WanCodec(vae).encode(pixels)
    with capped(torch.device(DEVICE), limit):
        assert error(WanCodec(vae, observer=observer).encode(pixels), want) < 1e-2 and "short" in observer.text


@pytest.mark.parametrize("kind", [*ADAPTERS, *KINDS, "bf16", "stochastic", *PURPOSES])
def test_a_stopped_run_gives_the_card_back_and_resumes(tmp_path, kind):
    if REHEARSED_ON and kind == "adamw8bit":
        pytest.skip("bitsandbytes has CUDA kernels of its own")
    changes = {"optimizer": optimizer(kind if kind in KINDS else "adamw", ema_decay=0.9)}
    changes["lora"] = replace(ADAPTERS.get(kind, ADAPTERS["lora"]), **DROPOUTS)
    if kind in ("bf16", "stochastic"):
        changes |= {"lora": None, "fine_tune": FineTuneSettings(bf16_weights=True, stochastic_rounding=kind != "bf16")}
    changes |= PURPOSES.get(kind, {})
    changes["previews"] = PreviewSettings(2, prompts=(Prompt("a star", sample_steps=2),))
    whole, parts = (demo_run(tmp_path / name, 6, MemorySettings()) for name in ("whole", "parts"))
    whole, parts = (replace(run, settings=replace(run.settings, **changes)) for run in (whole, parts))
    want, allocated = train_run(whole), torch.cuda.memory_allocated()
    with pytest.raises(Cancelled):
        train_run(parts, Recorder(("Training", 3)))
    assert torch.cuda.memory_allocated() <= allocated
    got = train_run(parts)
    assert got.losses == pytest.approx(want.losses, rel=2e-2) and error(flat(got), flat(want)) < 0.1
    assert len(list((tmp_path / "parts/sample").iterdir())) == 4

"""Wan on a GPU. It needs no tokenizer, and no file but the recorded results."""

import pytest
import torch

from anima_core.base.callbacks import QUIET
from anima_core.data.batches import Batch
from anima_core.families.wan.family import WAN
from anima_core.families.wan_vae.codec import WanCodec
from anima_core.families.wan_vae.loading import load_vae
from anima_core.methods.lora.settings import LoraSettings
from anima_core.runtime import streaming
from anima_core.runtime.fitting import fitted_to
from anima_core.runtime.precision import compute_dtype
from anima_core.training.settings import TrainSettings
from anima_core.weights.lazy import Weights
from benchmarks.rig import ours

from ..conformance.kit import PLANS, error, expected, plan, tensors_of
from ..wan.kit import CPU, WanCase

pytestmark = pytest.mark.gpu
CARD = torch.device("cuda:0")


@pytest.mark.parametrize("kind", ["t2v", "i2v"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-3), ("fp16", 5e-3), ("auto", 2e-2)])
def test_velocity(stand_in, kind, precision, tolerance):
    case = WanCase(stand_in, kind, CARD, compute_dtype(precision, CARD))
    assert error(case.velocity()[0], case.want["velocity"]) < tolerance


@pytest.mark.parametrize("most_pinned", [0, streaming.MAX_PINNED_BYTES])
@pytest.mark.parametrize("name", PLANS)
def test_each_plan_takes_the_cpus_steps(stand_in, name, most_pinned, monkeypatch):
    monkeypatch.setattr(streaming, "MAX_PINNED_BYTES", most_pinned)

    def losses(device):
        case, settings = WanCase(stand_in, "i2v"), TrainSettings(lora=LoraSettings(4, 4), memory=plan(name, 2))
        noise, latents = case.want["noise"][None], case.want["unipc"][None]
        batch = Batch(latents, [case.text()], noise, torch.tensor([0.6]), seeds=(0,), controls=case.controls)
        with ours.training(case.model, batch, settings, device, torch.float32, WAN) as (planner, trainer):
            return [planner.step(trainer, [batch], 1e-3).loss for _ in range(3)]

    assert losses(CARD) == pytest.approx(losses(CPU), rel=5e-3)


def test_a_model_that_does_not_fit_is_streamed(stand_in):
    case, model = WanCase(stand_in, "t2v", CARD), WanCase(stand_in, "t2v").model
    with torch.no_grad(), fitted_to(CARD, model, WAN.blocks(model), 10**12) as arrangement:
        streamed = arrangement.plan.streamed
        assert streamed == 2 and error(case.velocity(model=model)[0], case.want["velocity"]) < 2e-3


def test_the_encoders_give_the_cpus_results(wan_files):
    def results(device):
        (text,) = WAN.load_text_encoder(wan_files.umt5, device, {}, QUIET).encode(["a red square"], literal=True)
        return *text.values(), WAN.load_image_encoder(wan_files.clip, device, QUIET).encode(torch.zeros(3, 32, 32))

    assert max(map(error, results(CARD), results(CPU))) < 5e-3


@pytest.mark.parametrize("history_in_ram", [False, True])
def test_the_vae_streams_a_clip(history_in_ram):
    want, network = expected("vae_small"), load_vae(Weights.of(tensors_of("vae_small")), CARD)
    pixels, latents = (want[key].reshape(-1, *want[key].shape[-3:]) for key in ("video.pixels", "video.latents"))
    assert error(WanCodec(network, history_in_ram=history_in_ram).encode_frames(pixels.unbind(1)), latents) < 5e-3

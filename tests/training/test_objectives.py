"""An objective may run the model several times, with the adapter at any strength."""

from dataclasses import dataclass, field, replace

import pytest
import torch

from anima_core.base.errors import AnimaError
from anima_core.data.batches import Batch
from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.families.anima.family import ANIMA
from anima_core.methods.lora.settings import LoraSettings
from anima_core.pipeline.denoiser import Denoiser
from anima_core.runtime.counting import ByteCounter
from anima_core.training.callbacks.base import Callback
from anima_core.training.memory.settings import MemorySettings
from anima_core.training.objectives.base import Objective
from anima_core.training.settings import TrainSettings
from anima_core.training.setup import planned_trainer

CPU = torch.device("cpu")
KEEP_ALL = MemorySettings(gradient_checkpointing=False, lean_activations=False)


@dataclass(frozen=True)
class Opposite(Objective):
    """Three passes: the adapter at -1 should do the opposite of what it does at 1."""

    weight: float = 0

    def losses(self, denoiser, batch):
        noise, sigma = batch.noise.to(denoiser.device), batch.sigma.to(denoiser.device)

        def velocity(strength):
            return denoiser.velocity(noise, sigma, denoiser.condition(batch.texts), strength)

        with torch.no_grad():
            frozen = velocity(0)
        return self.weight * (velocity(0.5) + 3 * velocity(-1) - frozen).square().flatten(1).mean(1)


@dataclass(frozen=True)
class Settings(TrainSettings):
    opposite: Opposite = field(default_factory=Opposite)


@pytest.fixture
def batch(encoder):
    latents, noise = torch.randn(2, 1, 16, 1, 32, 32, generator=torch.Generator().manual_seed(0))
    return Batch(latents, encoder.encode(["a star"], literal=True), noise, torch.tensor([0.5]), seeds=(0,))


def trainer_for(batch, memory=KEEP_ALL, weight=1, lora=LoraSettings(4, 4)):  # noqa: B008
    denoiser = Denoiser(ANIMA, ANIMA.load(open_model(miniature.MODEL)[1]), CPU, torch.float32)
    return planned_trainer(denoiser, Settings(lora=lora, memory=memory, opposite=Opposite(weight)), batch)


def gradients(batch, **options):
    with trainer_for(batch, **options) as trainer:
        for index, parameter in enumerate(trainer.parameters):
            parameter.data += torch.randn(parameter.shape, generator=torch.Generator().manual_seed(index)) / 20
        trainer.backward([batch])
        return torch.cat([parameter.grad.flatten() for parameter in trainer.parameters])


@pytest.mark.parametrize("lora", [LoraSettings(4, 4), LoraSettings(4, 4, dora=True)], ids=["lora", "dora"])
def test_each_pass_is_recomputed_at_its_own_strength(card, batch, lora):
    want = gradients(batch, lora=lora)
    smallest = MemorySettings(gradient_checkpointing=True, offload_activations=True, streamed_blocks=4)
    for memory in (replace(KEEP_ALL, lean_activations=True), smallest):
        assert torch.equal(gradients(batch, memory=memory, lora=lora), want)
    assert not torch.allclose(gradients(batch, weight=0, lora=lora), want)


def test_the_planner_counts_every_pass(batch):
    estimates = []
    for weight in (0, 1):
        with trainer_for(batch, weight=weight) as trainer, ByteCounter() as counter:
            trainer.backward([batch])
            costs, plan = trainer.planner.costs, trainer.planner.plan
        estimates.append(costs.peak(plan) - costs.held(plan))
        assert counter.peak <= estimates[-1] < 1.35 * counter.peak
    assert estimates[1] > 2 * estimates[0]


def test_a_strength_needs_an_adapter(batch):
    with pytest.raises(AnimaError, match="needs an adapter"), trainer_for(batch, lora=None):
        pass


def test_one_callback_follows_and_steers_a_run(run, tmp_path):
    class Mine(Callback):
        def __init__(self):
            self.losses, self.steps, self.saved = {}, [], None

        def on_log(self, step, values):
            self.losses[step] = values["loss"]

        def on_step_end(self, trainer):
            self.steps.append(trainer.step)

        def requests(self):
            return {1: ["save"], 2: ["finish"]}[self.steps[-1]]

        def on_request_done(self, request, path):
            self.saved = path

    trained = run(steps=9, callbacks=[mine := Mine()])
    assert mine.steps == [1, 2] and list(mine.losses.values()) == trained.losses
    assert mine.saved == tmp_path / "a-step000001.safetensors" and mine.saved.exists()

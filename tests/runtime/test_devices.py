"""Mixed-up devices, found without a GPU: the meta device stands in for a GPU."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from anima_core.base.errors import AnimaError
from anima_core.families import open_model
from anima_core.families.anima.family import ANIMA
from anima_core.families.wan_vae.loading import load_vae
from anima_core.families.wan_vae.network import run
from anima_core.methods.finetune.settings import FineTuneSettings
from anima_core.methods.lora.layers import attached, fresh_lora
from anima_core.methods.lora.settings import LoraSettings
from anima_core.pipeline.denoiser import Denoiser
from anima_core.runtime.activations.checkpointing import checkpointed
from anima_core.runtime.devices import pick_device
from anima_core.runtime.precision import compute_dtype
from anima_core.sampling.euler import SampleSettings, euler
from anima_core.sampling.flow import NoiseSettings
from anima_core.training.objectives.flow import FlowLoss
from anima_core.training.optim.settings import OptimizerSettings
from anima_core.training.settings import TrainSettings
from anima_core.training.setup import trainable_for
from anima_core.training.trainer import Trainer
from anima_core.weights.tensor_file import open_weights

from ..training.kit import ADAPTERS, DROPOUTS

META = torch.device("meta")


class OneDevice(TorchDispatchMode):
    """Refuses operands on different devices, as a GPU does. The meta device alone lets many of them pass."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        devices = {x.device for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.ndim}
        assert len(devices) <= 1, operation
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_training_step_and_sampling_stay_on_the_device(small, stand_in, dtype):
    model, batch = ANIMA.load(open_model(stand_in("anima_small"))[1].cast(dtype), META), small.batch
    batch = replace(batch, loss_weights=torch.rand_like(batch.latents[:, :1]))
    lora = fresh_lora(model, ANIMA.default_targets(model), LoraSettings(), 0)
    blocks = model.blocks if torch.__version__ >= "2.7" else []  # older ones cannot recompute on the meta device
    with attached(model, lora) as layers, checkpointed(blocks), OneDevice():
        FlowLoss(NoiseSettings(weighting_scheme="cosmap")).losses(
            Denoiser(ANIMA, model, META, dtype), batch
        ).sum().backward()
        condition = ANIMA.condition(model, batch.texts, META, dtype)
        result = euler(
            lambda x, sigma: ANIMA.velocity(model, x.to(dtype), sigma, condition).float(),
            batch.noise.to(META),
            SampleSettings(2).sigmas(),
        )
    assert result.is_meta and result.shape == batch.noise.shape
    assert all(layer.up.grad.is_meta and layer.up.grad.dtype == torch.float32 for layer in layers.values())


@pytest.mark.skipif(torch.__version__ < "2.7", reason="older versions cannot recompute on the meta device")
@pytest.mark.parametrize("kind", [*ADAPTERS, "full"])
def test_every_trainee_and_its_update_stay_on_the_device(small, stand_in, kind):
    model, batch = ANIMA.load(open_model(stand_in("anima_small"))[1], META), small.batch
    settings = TrainSettings(
        lora=None if kind == "full" else replace(ADAPTERS[kind], max_norm=1, **DROPOUTS),
        fine_tune=FineTuneSettings(bf16_weights=kind == "full"),
        optimizer=OptimizerSettings(ema_decay=0.9),
        noise=NoiseSettings(loss_type="huber"),
    )
    with trainable_for(ANIMA, model, settings) as trainable:
        trainer = Trainer(Denoiser(ANIMA, model, META, torch.bfloat16), trainable, settings)
        with OneDevice():
            trainer.losses(replace(batch, seeds=(1, 2), input_noise=batch.noise)).sum().backward()
            trainer.updater.step(1e-3)
            trainable.constrain(trainer.updater.companions)
            trainer.updater.update_ema()
    assert all(trainer.updater.result(p).is_meta and trainer.updater.state_of(p) for p in trainer.parameters)


@pytest.mark.parametrize("frames", [1, 5])
def test_the_vae_stays_on_the_device(stand_in, frames):
    vae, history = load_vae(open_weights(stand_in("vae_small")), META, torch.bfloat16), {} if frames > 1 else None
    with OneDevice():
        for count in [1, 4][: 1 + frames // 4]:
            x = torch.empty(1, 3, count, 16, 16, device=META, dtype=torch.bfloat16)
            x = run([layer for part in vae.encoding_layers() for layer in part], x, history)[:, :16]
            x = run([layer for part in vae.decoding_layers() for layer in part], x, history)
            assert x.shape == (1, 3, count, 16, 16)


def test_the_check_itself_notices_a_stray_tensor():
    with pytest.raises(AssertionError), OneDevice():
        torch.zeros(2, 2, device=META) @ torch.zeros(2, 2)


def test_a_device_that_is_not_there_is_a_clear_error():
    with pytest.raises(AnimaError, match="cannot use the device 'cuda:99'"):
        pick_device("cuda:99")
    assert compute_dtype("auto", pick_device("cpu")) == torch.float32

"""Stand-in checkpoints in the real layouts, and the results that independent implementations give for them."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from anima_core.data.batches import Batch
from anima_core.families import open_model
from anima_core.families.anima.context import HIDDEN, IDS, WEIGHTS
from anima_core.families.anima.family import ANIMA
from anima_core.methods.lora.keys import read_lora
from anima_core.methods.lora.layers import attached
from anima_core.methods.lora.parameters import AdapterParameters
from anima_core.pipeline.denoiser import Denoiser
from anima_core.runtime.precision import storage_dtype
from anima_core.sampling.flow import noised
from anima_core.training.distributed.context import SINGLE_PROCESS
from anima_core.training.memory.planner import Planner
from anima_core.training.memory.settings import MemorySettings
from anima_core.training.optim.settings import OptimizerSettings
from anima_core.training.settings import TrainSettings
from anima_core.training.trainer import Trainer
from anima_core.weights.tensor_file import open_weights

from . import synth

HERE = Path(__file__).parent
TOKENS = json.loads((HERE / "expected/tokens.json").read_text(encoding="utf-8"))
RECORDED_OPTIMIZER = OptimizerSettings(1e-3, (0.9, 0.999), 1e-8, 0.01, max_grad_norm=0)


PLANS = {
    "whole": ({"gradient_checkpointing": False, "lean_activations": False}, "all activations kept."),
    "lean": ({"gradient_checkpointing": False, "lean_activations": True}, "lean activations."),
    "partly_checkpointed": ({"checkpointed_blocks": 1, "lean_activations": True}, "lean activations, 1 of"),
    "checkpointed": ({"gradient_checkpointing": True}, "blocks checkpointed."),
    "offloaded": ({"offload_activations": True}, "their inputs in RAM."),
    "lean_streamed": ({"gradient_checkpointing": False, "lean_activations": True}, "lean activations, all"),
    "smallest": ({"offload_activations": True}, "their inputs in RAM, all"),
}
"""The settings that fix each kind of plan, and what a run then says of it."""


def plan(name, depth, **more):
    streamed = depth if name in ("lean_streamed", "smallest") else 0
    return MemorySettings(**PLANS[name][0], streamed_blocks=streamed, **more)


def layout(name):
    return json.loads((HERE / f"layouts/{name}.json").read_text(encoding="utf-8"))


def tensors_of(name):
    return synth.state_dict(HERE / f"layouts/{name}.json")


def expected(name):
    return load_file(HERE / f"expected/{name}.safetensors")


def error(got, want):
    assert got.shape == want.shape
    got, want = got.detach().cpu().double(), want.cpu().double()
    return float((got - want).norm() / want.norm())


def encoded(hidden, tokens):
    return {HIDDEN: hidden, IDS: torch.tensor(tokens["t5"]), WEIGHTS: torch.tensor(tokens["t5_weights"])}


class StandIns:
    """Writes each layout's file when it is first asked for."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, name):
        path = self.folder / f"{name}.safetensors"
        if not path.exists():
            save_file(tensors_of(name), path, metadata={"format": "pt"})
        return path


@dataclass
class Case:
    """One recorded Anima model, on a device and in a precision."""

    files: StandIns
    name: str = "anima_small"
    device: str = "cpu"
    dtype: torch.dtype = torch.float32

    @cached_property
    def want(self):
        return expected(self.name)

    @cached_property
    def model(self):
        return ANIMA.load(open_model(self.files(self.name))[1].cast(storage_dtype(self.dtype)), self.device)

    @cached_property
    def texts(self):
        hidden = [self.want[f"qwen_hidden.{i}"] for i in range(2)]
        return [encoded(h.reshape(-1, h.shape[-1]), row["prompt"]) for h, row in zip(hidden, TOKENS, strict=False)]

    @property
    def batch(self):
        return Batch(self.want["latents"], self.texts, self.want["noise"], self.want["sigma"])

    def with_lora(self):
        return attached(self.model, read_lora(open_weights(self.files(f"{self.name}_lora")), ANIMA, self.model))

    @torch.no_grad()
    def velocity(self, model=None, texts=None):
        model, batch = model or self.model, self.batch
        condition = ANIMA.condition(model, texts or self.texts, torch.device(self.device), self.dtype)
        noisy = noised(batch.latents, batch.noise, batch.sigma).to(self.device, self.dtype)
        return ANIMA.velocity(model, noisy, batch.sigma.to(self.device), condition).float().cpu()

    @property
    def denoiser(self):
        return Denoiser(ANIMA, self.model, torch.zeros(1, device=self.device).device, self.dtype)

    def trainer(self, layers):
        settings = TrainSettings(optimizer=RECORDED_OPTIMIZER)
        rates = dict.fromkeys(layers, RECORDED_OPTIMIZER.learning_rate)
        return Trainer(self.denoiser, AdapterParameters(ANIMA, layers, settings.lora, rates), settings)

    def planned_errors(self, memory, note):
        """The errors of the LoRA's gradients, under the plan that these settings fix."""
        settings = TrainSettings(memory=memory)
        with self.with_lora() as layers:
            planner = Planner(self.denoiser, settings, SINGLE_PROCESS, note)
            with planner.planned(self.batch):
                trainer = self.trainer(layers)
                trainer.backward([self.batch])
            return self.gradient_errors(layers)

    def gradient_errors(self, layers):
        got = {
            f"grad.lora_unet_{path.replace('.', '_')}.lora_{part}.weight": getattr(layer, part).grad
            for path, layer in layers.items()
            for part in ("down", "up")
        }
        return [error(got[key], want) for key, want in self.want.items() if key.startswith("grad.")]

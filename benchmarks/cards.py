"""What the planner chooses for GPUs of each size.

    python benchmarks/cards.py [--pixels 1024] [--batch-size 1]

It counts on the meta device, so it needs no GPU and takes seconds.
"""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch

from anima_core.data.batches import Batch
from anima_core.families.anima.dit import AnimaDiT
from anima_core.families.anima.family import ANIMA
from anima_core.methods.finetune.settings import FineTuneSettings
from anima_core.methods.lora.settings import LoraSettings
from anima_core.runtime.plans import Costs
from anima_core.training.memory.planner import USABLE
from anima_core.training.memory.settings import MemorySettings
from anima_core.training.memory.survey import survey
from anima_core.training.optim.settings import OptimizerSettings
from anima_core.training.settings import TrainSettings
from anima_core.training.setup import trainable_for
from benchmarks.rig import ours
from benchmarks.rig.setup import FULL_DEPTH, RANK, Setup

CARDS_GIB, TAKEN = (4, 6, 8, 12, 16, 24), 1.2e9
"""The desktop and CUDA itself take some of a GPU."""
_FULL = TrainSettings(
    lora=None,
    fine_tune=FineTuneSettings(llm_adapter=0, bf16_weights=True),
    optimizer=OptimizerSettings(kind="adafactor", max_grad_norm=0),
)
RUNS = {
    "LoRA": TrainSettings(lora=LoraSettings(RANK, RANK)),
    "LoRA, int8": TrainSettings(lora=LoraSettings(RANK, RANK), memory=MemorySettings(quantize="int8")),
    "Fine-tune": _FULL,
    "Fine-tune, fused and stochastic": replace(
        _FULL, memory=MemorySettings(fused_backward=True), fine_tune=replace(_FULL.fine_tune, stochastic_rounding=True)
    ),
}


def _narrowed(model: AnimaDiT) -> None:
    for layer in map(model.get_submodule, ANIMA.quantizable(model)):
        weight = layer.get_parameter("weight")
        layer.weight_scale = torch.nn.Parameter(weight[:, :1].float(), requires_grad=False)
        layer.weight = torch.nn.Parameter(weight.to(torch.int8), requires_grad=False)


def _costs(setup: Setup, settings: TrainSettings, size: int) -> Costs:
    model, latents = ours.dit(setup), setup.latents().repeat(size, 1, 1, 1, 1)
    if settings.memory.quantize == "int8":
        _narrowed(model)
    batch = Batch(latents, [ours.caption()] * size, latents, torch.zeros(size))
    with trainable_for(ANIMA, model, settings):
        return survey(ANIMA, model, batch, settings, setup.dtype, ANIMA.text_parts(model) if settings.lora else ())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pixels", type=int, default=1024)
    parser.add_argument("--batch-size", type=int, default=1)
    args = parser.parse_args()
    for name, settings in RUNS.items():
        costs = _costs(Setup(FULL_DEPTH, args.pixels, "meta"), settings, args.batch_size)
        plans = settings.memory.plans(FULL_DEPTH, can_stream=bool(settings.lora))
        for card in CARDS_GIB:
            room = (card * 2**30 - TAKEN) * USABLE
            plan = costs.first_within(plans, room)
            choice = plan.describe(FULL_DEPTH) if costs.peak(plan) <= room else "does not fit"
            print(f"| {name} | {card} GB | {choice} | {costs.peak(plan) / 1e9:.1f} GB |")


if __name__ == "__main__":
    main()

"""The planner's estimates beside the bytes that are counted, for training, previews and caching.

    python benchmarks/memory.py [--blocks 28] [--pixels 1024] [--plans lean smallest] [--json]

A CPU follows the plans as a GPU would, and what a GPU would keep in RAM is left out of its count.
"""

from __future__ import annotations

import argparse
import gc
import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from anima_core.families.anima.family import ANIMA
from anima_core.families.generate import generate, sampling_memory
from anima_core.families.wan_vae.codec import WanCodec
from anima_core.families.wan_vae.network import SPACE_FACTOR
from anima_core.methods.lora.settings import LoraSettings
from anima_core.runtime.counting import bytes_of
from anima_core.runtime.quantizing import fill_quantized
from anima_core.sampling.euler import SampleSettings
from anima_core.training.memory.settings import MemorySettings
from anima_core.training.settings import TrainSettings
from anima_core.weights.lazy import Weights
from benchmarks.rig import meters, ours
from benchmarks.rig.counted import as_a_card, counted_peak
from benchmarks.rig.setup import RANK, Setup, state_of

Figures = tuple[str, int, int]
"""What was run, the estimate and the count."""
_STRIP = 128


def _plans(depth: int) -> dict[str, MemorySettings]:
    return {name: ours.PLANS[name] for name in ("whole", "lean", "checkpointed")} | {
        "int8": MemorySettings(gradient_checkpointing=True, streamed_blocks=0, quantize="int8"),
        "smallest": MemorySettings(offload_activations=True, streamed_blocks=depth),
    }


def _training(setup: Setup, name: str) -> Iterator[Figures]:
    """The optimizer's state comes from a step on a tiny image. The smallest plan also draws a preview."""
    model, batch, memory = ours.dit(setup).cpu(), ours.batch(setup), _plans(setup.blocks)[name]
    fill_quantized(model, Weights.of(model.state_dict()), ANIMA.quantizable(model), memory.quantize)
    settings, where, dtype = TrainSettings(lora=LoraSettings(RANK, RANK), memory=memory), setup.where, setup.dtype
    with as_a_card(), ours.training(model, batch, settings, where, dtype) as (planner, trainer):
        assert planner.costs
        planner.step(trainer, [ours.batch(Setup(setup.blocks, 16))], 1e-4)
        unseen = bytes_of(state_of(trainer.updater.chunks[0][0])) * (where.type == "cpu")
        peak = counted_peak(lambda: planner.step(trainer, [batch], 1e-4), model, where, dtype)
        yield f"Training, {name}", planner.costs.peak(planner.plan), peak + unseen
        if name == "smallest":
            texts, start, how = [ours.caption()], setup.latents(), SampleSettings(1)
            need = planner.costs.held(planner.plan) + sampling_memory(ANIMA, model, start.shape, dtype, True)
            peak = counted_peak(lambda: generate(ANIMA, model, texts, texts, start, how, dtype), model, where, dtype)
            yield "A preview's sampling, smallest", need, peak + unseen


def _vae(setup: Setup, strip: int) -> Iterator[Figures]:
    codec = WanCodec(ours.codec(setup).network, strip)
    weights, how = bytes_of(codec.network.parameters()), f"strips of {strip} rows" if strip else "whole"
    tasks = (
        ("Caching an image", codec.encode, setup.picture(), 1),
        ("Decoding", codec.decode, setup.latents(), SPACE_FACTOR),
    )
    for task, convert, x, scale in tasks:
        peak = counted_peak(partial(convert, x), codec.network, setup.where, setup.dtype)
        yield f"{task}, {how}", weights + codec.working_memory(x, scale, 1, strip, setup.backend.is_gpu), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    Setup.add_options(parser)
    parser.add_argument("--plans", nargs="*", choices=_plans(1), default=list(_plans(1)))
    args = parser.parse_args()
    setup, rows = Setup.of(parser, args), []
    print(f"{setup.blocks} blocks, {setup.pixels} px, {setup.precision}. {meters.hardware(setup)}.", file=sys.stderr)
    for part in (*(_vae(setup, strip) for strip in (0, _STRIP)), *(_training(setup, name) for name in args.plans)):
        for what, estimate, count in part:
            rows.append({"what": what, "estimate_gb": estimate / 1e9, "counted_gb": count / 1e9})
            if not args.json:
                print(
                    f"| {what} | {estimate / 1e9:.2f} GB | {count / 1e9:.2f} GB | {estimate / count - 1:+.1%} |",
                    flush=True,
                )
        gc.collect()
    if args.json:
        print(json.dumps(rows))


if __name__ == "__main__":
    main()

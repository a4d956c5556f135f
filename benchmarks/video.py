"""One LoRA step of Wan 2.1 T2V 1.3B on a clip, in turns with musubi-tuner.

    python benchmarks/video.py [--musubi-tuner DIR] [--model FILE] [--pixels N] [--frames N]

Without a model, the stand-in is written to a temporary folder (2.8 GB), so nothing is downloaded. A checkout runs in
its own `venv` or `.venv`, if it has one.
"""

from __future__ import annotations

import argparse
import json
import math
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from anima_core.families import open_model
from anima_core.families.latent_space import whole_clip
from anima_core.families.wan.config import WanConfig
from anima_core.runtime.devices import backend_of, pick_device
from anima_core.runtime.precision import DTYPES
from benchmarks.rig.contest import Worker, table, task_rows
from benchmarks.rig.setup import CAPTION_TOKENS, Setup

WAYS = {"ours": ("whole", "lean", "checkpointed"), "musubi-tuner": ("whole", "checkpointed")}
_KIT = Path(__file__).parents[1] / "tests/conformance"


def flops(c: WanConfig, tokens: int) -> float:
    """The frozen products forwards and backwards, and attention, whose backward pass takes 2.5 forward ones."""
    linear = 2 * tokens * c.width * (6 * c.width + 2 * c.mlp_width)
    return c.depth * (2 * linear + 4 * CAPTION_TOKENS * c.width**2 + 14 * tokens * (tokens + CAPTION_TOKENS) * c.width)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--musubi-tuner", type=Path, metavar="DIR")
    parser.add_argument("--model", type=Path, metavar="FILE", help="text-to-video; for musubi-tuner, the 1.3B model")
    parser.add_argument("--pixels", type=int, help="a square clip's side; default: 480 on a GPU, else 192")
    parser.add_argument("--frames", type=int, help="default: 33 on a GPU, else 9")
    parser.add_argument("--device", default="auto", help="cpu, cuda or xpu")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--rounds", type=int, default=3, help="a time is their median")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="show what the libraries print")
    args = parser.parse_args()
    device, peer = pick_device(args.device), args.musubi_tuner and args.musubi_tuner.resolve()
    usual = (480, 33) if backend_of(device).is_gpu else (192, 9)
    setup = Setup(0, args.pixels or usual[0], str(device), args.dtype, frames=args.frames or usual[1])
    if setup.pixels < 16 or setup.pixels % 16 or setup.frames != whole_clip(max(setup.frames, 1)):
        parser.error("it needs pixels in multiples of 16, and 4n + 1 frames")
    if peer and not (peer / "src/musubi_tuner").is_dir():
        parser.error(f"{peer} is no checkout of musubi-tuner: it lacks src/musubi_tuner")

    with tempfile.TemporaryDirectory() as folder:
        model = args.model or Path(folder, "wan_t2v_1_3b.safetensors")
        if not args.model:
            subprocess.run([sys.executable, _KIT / "synth.py", _KIT / "layouts/wan_t2v_1_3b.json", model], check=True)
        config = WanConfig.of(open_model(model)[1])
        setup = replace(setup, blocks=config.depth, model=str(model))
        workers = {"ours": Worker("ours_video", setup, None, args.verbose)}
        workers |= {"musubi-tuner": Worker("with_musubi", setup, peer, args.verbose)} if peer else {}
        try:
            machine = workers["ours"].ask(task="rate")
            rows = list(task_rows("step", WAYS, workers, flops(config, setup.tokens), max(args.rounds, 1), math.inf))
        finally:
            for worker in workers.values():
                worker.process.kill()
                worker.process.wait()
    if args.json:
        print(json.dumps({**asdict(setup), **machine, "rows": rows}))
    else:
        print(f"{setup.frames} frames of {setup.pixels} px, {setup.precision}. {machine.get('hardware')}.\n")
        print(*table(rows), sep="\n")


if __name__ == "__main__":
    main()

"""How checking a dataset, checking its cache and training's memory grow with the number of images.

    python benchmarks/data.py [--sizes 1000 10000] [--json]

It uses the toy model and small generated images: only the first pass depends on a model's or an image's size.
Memory is measured on Linux only.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from PIL import Image, ImageFile

from anima_core.base.callbacks import LogObserver
from anima_core.data.cache.building import build_cache
from anima_core.data.sources.scan import scan
from anima_core.demo import miniature
from anima_core.families.anima.text_encoder import Qwen3Encoder
from anima_core.interop.run_file import read_run_file
from anima_core.jobs.training import train_run
from anima_core.pipeline.file_models import load_codec

WORDS = "red blue green yellow white black star circle square cross triangle background image on a".split()
TRAINING_STEPS, BATCH_SIZE, SETTLED_STEP = 340, 32, 20
"""More than one epoch of 10,000 images."""


def make_run(folder: Path, count: int) -> Path:
    """Folders of 500 images in many shapes, each with its own caption of 25 tags."""
    rng = random.Random(count)
    for number in range(count):
        path = folder / f"pictures/part {number // 500}/{number:05}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.frombytes("RGB", (4, 4), rng.randbytes(48)).resize((rng.randint(64, 160), rng.randint(64, 160))).save(
            path
        )
        path.with_suffix(".txt").write_text(", ".join(rng.choices(WORDS, k=25)), encoding="utf-8")
    (folder / "run.toml").write_text(
        f"pretrained_model_name_or_path = '{miniature.MODEL}'\nqwen3 = '{miniature.TEXT_ENCODER}'\n"
        f"vae = '{miniature.VAE}'\ntrain_data_dir = '{folder / 'pictures'}'\nresolution = 64\nnetwork_dim = 4\n"
        f"network_train_unet_only = true\nmax_train_steps = {TRAINING_STEPS}\ntrain_batch_size = {BATCH_SIZE}\n"
        f"output_dir = '{folder / 'out'}'\ndevice = 'cpu'\n",
        encoding="utf-8",
    )
    time.sleep(2.5)  # a file that is younger than the clock's grain is hashed on every check
    return folder / "run.toml"


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return round(statistics.median(times), 2)


class MemoryWatch(LogObserver):
    def __init__(self) -> None:
        self.resident: list[float] = []

    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None:
        if stage == "Training" and (match := re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())):
            self.resident.append(int(match[1]) / 1024)


def training_memory(run_file: Path) -> dict[str, float]:
    watch = MemoryWatch()
    train_run(read_run_file(run_file, print), watch)
    early, late = watch.resident[SETTLED_STEP : 3 * SETTLED_STEP], watch.resident[-2 * SETTLED_STEP :]
    return {"training_early_mib": round(statistics.median(early)), "training_late_mib": round(statistics.median(late))}


def measure(folder: Path, count: int) -> dict[str, float]:
    run_file = make_run(folder, count)
    run = read_run_file(run_file, print)
    encoder, codec = Qwen3Encoder.load(miniature.TEXT_ENCODER), load_codec(miniature.VAE, torch.device("cpu"))
    environment = os.environ | {"ANIMA_INDEX_DIR": str(run.cache_folder)}

    def command() -> None:
        arguments = [sys.executable, "-m", "anima_core", "check", str(folder / "pictures")]
        subprocess.run(arguments, env=environment, check=True, capture_output=True)

    def check_and_cache() -> int:
        return build_cache(scan(run.sources, cache=run.cache_folder), encoder, codec, run.cache_folder).disk_bytes

    figures = {"first_check_s": seconds(command), "first_caching_s": seconds(check_and_cache)}
    figures |= {"check_command_s": seconds(command, 3), "check_with_cache_s": seconds(check_and_cache, 3)}
    with mock.patch.object(ImageFile.ImageFile, "load", autospec=True, side_effect=ImageFile.ImageFile.load) as load:
        figures["cache_mib"] = round(check_and_cache() / 2**20)
    figures["pictures_decoded"] = load.call_count
    if sys.platform == "linux":  # in a new process, which the work above has not left its mark on
        arguments = [sys.executable, __file__, "--train", str(run_file)]
        figures |= json.loads(subprocess.run(arguments, check=True, stdout=subprocess.PIPE).stdout)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 3000, 10000])
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        return print(json.dumps(training_memory(args.train)))
    results = {}
    for count in args.sizes:
        with tempfile.TemporaryDirectory() as folder:
            results[count] = measure(Path(folder), count)
    if args.json:
        return print(json.dumps(results))
    print(f"{'pictures':22}", *(f"{count:>9}" for count in results))
    for name in results[args.sizes[0]]:
        print(f"{name:22}", *(f"{figures[name]:>9}" for figures in results.values()))


if __name__ == "__main__":
    main()

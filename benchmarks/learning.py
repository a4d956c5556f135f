"""Whether every kind of adapter and every optimizer teaches the toy model the demo's concept.

    python benchmarks/learning.py [--steps N] [NAME ...]

It prints a Markdown table. Each row is a run file, trained as `anima train` would.
"""

from __future__ import annotations

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from anima_core.base.errors import amount_of
from anima_core.base.toml_file import toml_lines
from anima_core.data.media.images import to_image
from anima_core.demo import miniature
from anima_core.demo.dataset import draw_dataset
from anima_core.demo.drawings import SIZE
from anima_core.demo.recognise import recognise
from anima_core.demo.run import PROMPTS
from anima_core.interop.run_file import read_run_file
from anima_core.jobs.sampling import sample_files
from anima_core.jobs.training import train_run
from anima_core.runs.log import LOG_SUFFIX, read_log
from anima_core.sampling.euler import SampleSettings

SHARED = {
    "pretrained_model_name_or_path": miniature.MODEL,
    "qwen3": miniature.TEXT_ENCODER,
    "vae": miniature.VAE,
    "resolution": SIZE,
    "validation_split": 1 / 6,
    "validate_every_n_steps": 1_000_000,
    "train_batch_size": 8,
    "lr_scheduler": "cosine",
    "lr_warmup_steps": 0.03,
    "timestep_sampling": "shift",
    "discrete_flow_shift": 2,
    "mixed_precision": "no",
    "keep_state": False,
}
LORA: dict[str, object] = {"network_dim": 16, "network_alpha": 16, "learning_rate": 2e-3}
FULL: dict[str, object] = {"learning_rate": 3e-4, "llm_adapter_lr": 0}
RUNS = {
    "LoRA": LORA,
    "DoRA": LORA | {"network_args": ["dora_wd=True"]},
    "LoKr": LORA | {"network_args": ["algo=lokr", "factor=4"], "learning_rate": 4e-3},
    "LoHa": LORA | {"network_args": ["algo=loha"], "learning_rate": 4e-3},
    "LoRA+": LORA | {"network_args": ["loraplus_lr_ratio=8"], "learning_rate": 5e-4},
    "LoRA, dropouts and EMA": LORA
    | {"network_args": ["dropout=0.1", "rank_dropout=0.1", "module_dropout=0.1"], "ema_decay": 0.98},
    "Full, fp32": FULL,
    "Full, bf16": FULL | {"full_bf16": True},
    "Full, bf16 stochastic": FULL | {"full_bf16": True, "stochastic_rounding": True},
    "Adafactor": LORA
    | {"optimizer_type": "Adafactor", "optimizer_args": ["relative_step=False", "scale_parameter=False"]},
    "AdamW8bit": LORA | {"optimizer_type": "AdamW8bit", "optimizer_args": ["min_8bit_size=256"]},
    "Prodigy": LORA | {"optimizer_type": "Prodigy", "learning_rate": 1},
    "AdamWScheduleFree": LORA
    | {"optimizer_type": "AdamWScheduleFree", "lr_scheduler": "constant", "learning_rate": 4e-3},
    "Lion": LORA | {"optimizer_type": "Lion", "learning_rate": 4e-4},
    "CAME": LORA | {"optimizer_type": "CAME", "learning_rate": 1e-3},
}


def right_pictures(model: Path, lora: Path | None) -> int:
    """Those that show the concept on the background that was asked for."""
    files, settings = replace(miniature.FILES, model=model), SampleSettings(steps=20, cfg=2.0, seed=1)
    _, pixels = sample_files(files, PROMPTS, "", (SIZE, SIZE), settings, lora=lora)
    return sum(recognise(to_image(one)).caption == prompt for one, prompt in zip(pixels, PROMPTS, strict=True))


def measure(name: str, steps: int, work: Path) -> tuple[float, str]:
    """The validation loss before training, and the table's row."""
    values = {**SHARED, **RUNS[name], "max_train_steps": steps, "train_data_dir": work / "dataset", "output_dir": work}
    (work / "run.toml").write_text("\n".join(toml_lines(values | {"output_name": name})), encoding="utf-8")
    run = read_run_file(work / "run.toml", lambda note: None)
    result = train_run(run).path
    first, *_, last = (e["validation_loss"] for e in read_log(result.with_suffix(LOG_SUFFIX)) if "loss" not in e)
    right = right_pictures(miniature.MODEL, result) if run.settings.lora else right_pictures(result, None)
    return (
        first,
        f"| {name} | {RUNS[name]['learning_rate']:g} | {right} | {last:.3f} | {amount_of(result.stat().st_size)} |",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of: {'; '.join(RUNS)}")
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_args()
    if unknown := set(args.names) - RUNS.keys():
        parser.error(f"there is no run called {min(unknown)}")
    print(f"| Run | Learning rate | Right, of {len(PROMPTS)} | Validation loss | File |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        draw_dataset(Path(folder) / "dataset")
        for number, name in enumerate(args.names or RUNS):
            before, row = measure(name, args.steps, Path(folder))
            if not number:
                print(f"| Untrained | | {right_pictures(miniature.MODEL, None)} | {before:.3f} | |")
            print(row, flush=True)


if __name__ == "__main__":
    main()

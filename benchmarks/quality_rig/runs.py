"""Training a task as `anima train` would, and drawing the images that the judge scores."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anima_core import FileModels, Places, Request, auto_lora
from anima_core.base.files import write_if_missing
from anima_core.base.hashing import key_of
from anima_core.base.toml_file import toml_lines
from anima_core.demo import miniature
from anima_core.demo.drawings import SIZE
from anima_core.interop.run_file import read_run_file
from anima_core.jobs.sampling import sample_files
from anima_core.jobs.training import train_run
from anima_core.runs.log import LOG_SUFFIX, read_log
from anima_core.sampling.euler import SampleSettings
from anima_core.training.run import Run

from .judge import Scores, judged, scenes_of
from .tasks import Task

PLAIN: dict[str, object] = {
    "pretrained_model_name_or_path": miniature.MODEL,
    "qwen3": miniature.TEXT_ENCODER,
    "vae": miniature.VAE,
    "mixed_precision": "no",
    "keep_state": False,
    "network_dim": 16,
    "network_alpha": 16,
    "train_batch_size": 4,
    "max_train_steps": 300,
}
"""All else is at its default, which is sd-scripts': AdamW at a constant rate, and `sigmoid` timesteps."""
SAMPLING = SampleSettings(steps=10, cfg=2.0, seed=977)


def dataset_of(task: Task, work: Path) -> Path:
    """Write a task's images and their dataset file."""
    folder = work / task.name
    task.write(folder)
    lines = ["[general]", f"resolution = {SIZE}"]
    for trigger, concept in task.concepts.items():
        subset = toml_lines({"image_dir": folder / concept, "trigger_word": trigger})
        lines += ["[[datasets]]", "[[datasets.subsets]]", *subset]
    write_if_missing(folder / "dataset.toml", "\n".join(lines).encode())
    return folder / "dataset.toml"


def run_of(task: Task, work: Path, name: str, values: Mapping[str, object]) -> Run:
    """Write a task's run file, and read that."""
    dataset = dataset_of(task, work)
    file = dataset.with_name(f"{name}.toml")
    own = {"dataset_config": dataset, "output_dir": file.with_name("runs"), "cache_dir": work / "cache"}
    file.write_text("\n".join(toml_lines(PLAIN | own | {"output_name": name, **values})), encoding="utf-8")
    return read_run_file(file, lambda note: None)


def scores_of(task: Task, lora: Path | None) -> Scores:
    prompts = [scene.prompt for scene in scenes_of(task)]
    _, pixels = sample_files(miniature.FILES, prompts, "", (SIZE, SIZE), SAMPLING, lora=lora)
    return judged(task, (pixels[:, :, 0].clamp(-1, 1) + 1) / 2)


Measure = Callable[[Task, Path, str, Mapping[str, object]], dict[str, Any]]


def result_scores(task: Task, work: Path, name: str, values: Mapping[str, object]) -> dict[str, Any]:
    """Train, and judge the result."""
    result = train_run(run_of(task, work, name, values)).path
    rate = max(entry.get("learning_rate", 0) for entry in read_log(result.with_suffix(LOG_SUFFIX)))
    return {"scores": scores_of(task, result), "rate": rate}


def automatic_scores(task: Task, work: Path, name: str, values: Mapping[str, object]) -> dict[str, Any]:
    """Run the automatic job, and judge its LoRA. Unless it is given a rate, judge its run's checkpoints too."""
    dataset = dataset_of(task, work)
    keys = {"dataset_config": str(dataset), "mixed_precision": "no", **values}
    request = Request(dataset.parent, task.kind, next(iter(task.concepts)), name, force=True, keys=keys)
    places = Places(work / "automatic" / name, work / "cache", work / "automatic" / name)
    result = auto_lora(request, FileModels(miniature.FILES), places)
    assert result
    report = result.report
    judged_too = [] if "learning_rate" in values else report.checkpoints
    return {
        "scores": scores_of(task, report.recommended),
        "step": report.best.step,
        "steps": report.checkpoints[-1].step,
        "rate": float(result.lora.metadata["ss_learning_rate"]),
        "checkpoints": [(one.step, scores_of(task, one.path).overall) for one in judged_too],
    }


@dataclass(frozen=True)
class Bench:
    """Measures each run once, and keeps the figures in `work`. After a change of code, use another folder."""

    work: Path
    seeds: int

    def measured(self, task: Task, values: Mapping[str, object], how: Measure = result_scores) -> list[dict[str, Any]]:
        """The figures of each seed."""
        found = []
        for seeded in ({**values, "seed": seed} for seed in range(self.seeds)):
            name = key_of(task.name, how.__name__, sorted(seeded.items()))[:16]
            if not (file := self.work / f"{name}.json").exists():
                file.write_text(json.dumps(how(task, self.work, name, seeded)), encoding="utf-8")
            found.append(json.loads(file.read_bytes()))
        return found

    def scores(self, task: Task, values: Mapping[str, object], how: Measure = result_scores) -> list[Scores]:
        return [Scores(*one["scores"]) for one in self.measured(task, values, how)]

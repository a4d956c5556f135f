"""Training a task as `anima train` would, and drawing the images that the judge scores."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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


def run_of(task: Task, work: Path, name: str, values: Mapping[str, object], validated: int = 0) -> Run:
    """Write a task's dataset and run file, and read that. `validated` further images are held out for each trigger."""
    folder = work / f"{task.name} {validated}"
    lines = ["[general]", f"resolution = {SIZE}"]
    task.write(folder, validated)
    for trigger in task.concepts:
        for place, split in ((folder / trigger, 0), (folder / f"{trigger} held out", 1))[: 1 + bool(validated)]:
            subset = toml_lines({"image_dir": place, "trigger_word": trigger, "validation_group_duplicates": False})
            lines += ["[[datasets]]", f"validation_split = {split}", "[[datasets.subsets]]", *subset]
    write_if_missing(dataset := folder / "dataset.toml", "\n".join(lines).encode())
    own = {"dataset_config": dataset, "output_dir": folder / "runs", "cache_dir": work / "cache", "output_name": name}
    (file := folder / f"{name}.toml").write_text("\n".join(toml_lines(PLAIN | own | dict(values))), encoding="utf-8")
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

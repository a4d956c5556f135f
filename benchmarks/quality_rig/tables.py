"""The quality benchmark's four comparisons, each as the rows of a table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from anima_core.jobs.evaluating import evaluate_run
from anima_core.jobs.training import train_run
from anima_core.training.checkpoints.saved import checkpoints_of_run

from .judge import Scores
from .rates import SETUPS, USUAL, best_of, by_rate
from .runs import Bench, run_of, scores_of
from .tasks import IN_VOCABULARY, UNRELATED, Task

Rows = Iterator[Sequence[object]]

PRESERVED = USUAL.values("auto") | {"preservation_weight": 1}
AUTO_RECIPE: dict[str, object] = {
    "learning_rate": "auto",
    "preservation_weight": 0.5,
    "lr_scheduler": "constant_with_warmup",
    "lr_warmup_steps": 0.05,
    "ema_decay": 0.99,
}
"""What the `train_auto` template sets, apart from the run's size."""
_CHECKPOINTS = {"save_every_n_steps": 50, "validate_every_n_steps": 50}
_OVERTRAINING_RATE, _VALIDATED_IMAGES = 2e-3, 3


def _spread(values: Sequence[float]) -> str:
    return f"{mean(values):.3f}" + (f" ± {stdev(values):.3f}" if len(values) > 1 else "")


def _overall(runs: Sequence[Scores]) -> list[float]:
    return [scores.overall for scores in runs]


def _columns(runs: Sequence[Scores]) -> list[str]:
    concept, obedience, unrelated, copying = zip(*runs, strict=True)
    errors = mean(1 - share for share in unrelated) * len(UNRELATED)
    return [
        _spread(concept),
        f"{mean(obedience):.2f}",
        f"{errors:.1f}",
        f"{mean(copying):.2f}",
        _spread(_overall(runs)),
    ]


_HEADS = ["Task", "Run", "Concept", "Obedience", f"Unrelated errors, of {len(UNRELATED)}", "Copying", "Overall"]


def _beside_the_best_rate(bench: Bench, task: Task, others: Mapping[str, Sequence[Scores]]) -> Rows:
    plain = by_rate(bench, task)
    for name, runs in {f"Plain, {best_of(plain):g}": plain[best_of(plain)], **others}.items():
        yield [task.name, name, *_columns(runs)]


def preservation(bench: Bench, tasks: Sequence[Task]) -> Rows:
    """Preservation at the automatic rate, against the best of five plain rates."""
    yield _HEADS
    kinds = {"Preserved": PRESERVED, "Preserved, given prompts": PRESERVED | {"preservation_prompts": IN_VOCABULARY}}
    for task in tasks:
        yield from _beside_the_best_rate(bench, task, {name: bench.scores(task, one) for name, one in kinds.items()})


def rate(bench: Bench, tasks: Sequence[Task]) -> Rows:
    """The automatic rate and Prodigy, against the best of five rates. The setups take the tasks in turn."""
    yield ["Rank/alpha", "Batch", "Task", "Best rate", "Overall", "Chosen rates", "Overall", "Prodigy's overall"]
    for number, setup in enumerate(SETUPS):
        task = tasks[number % len(tasks)]
        plain, auto = by_rate(bench, task, setup), setup.values("auto")
        chosen = ", ".join(f"{one['rate']:g}" for one in bench.measured(task, auto))
        prodigy = bench.scores(task, setup.values(1) | {"optimizer_type": "Prodigy"})
        best, automatic = (_spread(_overall(runs)) for runs in (plain[best_of(plain)], bench.scores(task, auto)))
        place = [f"{setup.rank}/{setup.alpha}", setup.batch_size, task.name]
        yield [*place, f"{best_of(plain):g}", best, chosen, automatic, _spread(_overall(prodigy))]


def all_checkpoints(task: Task, work: Path, name: str, values: Mapping[str, object]) -> dict[str, Any]:
    """Train with a validation set, and judge every checkpoint."""
    run = run_of(task, work, name, values, _VALIDATED_IMAGES)
    result = train_run(run).path
    found, recommended = checkpoints_of_run(result), evaluate_run(run, result=result).best.step
    return {
        "overall": [scores_of(task, one.path).overall for one in found],
        "recommended": [one.step for one in found].index(recommended),
        "lowest loss": min(range(len(found)), key=lambda index: found[index].validation_loss or 0),
    }


def checkpoint(bench: Bench, tasks: Sequence[Task]) -> Rows:
    """The recommended one of six checkpoints of a plain run, against the last and the lowest validation loss."""
    yield ["Task", "Among the best two", "Recommended", "Last", "Lowest validation loss", "Best"]
    values = USUAL.values(_OVERTRAINING_RATE) | _CHECKPOINTS
    by_task = {task.name: bench.measured(task, values, all_checkpoints) for task in tasks}
    for name, runs in {**by_task, "All": [run for own in by_task.values() for run in own]}.items():
        picked = [
            (*(run["overall"][at] for at in (run["recommended"], -1, run["lowest loss"])), max(run["overall"]))
            for run in runs
        ]
        hits = sum(sum(other > own[0] for other in run["overall"]) < 2 for run, own in zip(runs, picked, strict=True))
        yield [name, f"{hits} of {len(runs)}", *map(_spread, zip(*picked, strict=True))]


def recommended_scores(task: Task, work: Path, name: str, values: Mapping[str, object]) -> dict[str, Any]:
    """Train, and judge the recommended checkpoint."""
    run = run_of(task, work, name, values)
    return {"scores": scores_of(task, evaluate_run(run, result=train_run(run).path).recommended)}


def recipe(bench: Bench, tasks: Sequence[Task]) -> Rows:
    """The `train_auto` recipe, against sd-scripts' method at the best of five rates."""
    yield _HEADS
    values = USUAL.values("auto") | AUTO_RECIPE | {"save_every_n_steps": 75}
    for task in tasks:
        yield from _beside_the_best_rate(bench, task, {"`train_auto`": bench.scores(task, values, recommended_scores)})


TABLES = {table.__name__: table for table in (preservation, rate, checkpoint, recipe)}

"""The quality benchmark's comparisons, each as the rows of a table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import mean, stdev

from .judge import Scores
from .rates import SETUPS, USUAL, best_of, by_rate
from .runs import Bench, automatic_scores
from .tasks import UNRELATED, Task

Rows = Iterator[Sequence[object]]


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
    """A plain run at its best rate, without and with preservation."""
    yield _HEADS
    for task in (task for task in tasks if task.unrelated()):
        values = USUAL.values(best_of(by_rate(bench, task))) | {"preservation_weight": 0.25}
        yield from _beside_the_best_rate(bench, task, {"Preserved": bench.scores(task, values)})


def rate(bench: Bench, tasks: Sequence[Task]) -> Rows:
    """The automatic rate and Prodigy, against the best of five rates. The setups take the first four tasks in turn."""
    yield ["Rank/alpha", "Batch", "Task", "Best rate", "Overall", "Chosen rates", "Overall", "Prodigy's overall"]
    for number, setup in enumerate(SETUPS):
        task = tasks[number % 4]
        plain, auto = by_rate(bench, task, setup), setup.values("auto")
        chosen = ", ".join(f"{one['rate']:g}" for one in bench.measured(task, auto))
        prodigy = bench.scores(task, setup.values(1) | {"optimizer_type": "Prodigy"})
        best, automatic = (_spread(_overall(runs)) for runs in (plain[best_of(plain)], bench.scores(task, auto)))
        place = [f"{setup.rank}/{setup.alpha}", setup.batch_size, task.name]
        yield [*place, f"{best_of(plain):g}", best, chosen, automatic, _spread(_overall(prodigy))]


def automatic(bench: Bench, tasks: Sequence[Task]) -> Rows:
    """The automatic job, against sd-scripts' method at the best of five rates."""
    yield _HEADS
    for task in tasks:
        yield from _beside_the_best_rate(bench, task, {"Automatic": bench.scores(task, {}, automatic_scores)})


def choice(bench: Bench, tasks: Sequence[Task]) -> Rows:
    """The automatic job's checkpoint, against the last one and the judge's best."""
    yield ["Task", "Among the best two", "Chosen", "At its chosen strength", "Last", "Best"]
    by_task = {task.name: bench.measured(task, {}, automatic_scores) for task in tasks}
    for name, runs in {**by_task, "All": [run for own in by_task.values() for run in own]}.items():
        hits = 0
        picked = []
        for run in runs:
            overall = dict(run["checkpoints"])
            chosen = overall[run["step"]]
            hits += sum(other > chosen for other in overall.values()) < 2
            picked.append((chosen, Scores(*run["scores"]).overall, overall[run["steps"]], max(overall.values())))
        yield [name, f"{hits} of {len(runs)}", *(f"{mean(column):.3f}" for column in zip(*picked, strict=True))]


def correction(bench: Bench, tasks: Sequence[Task]) -> Rows:
    """The automatic job with its first seed, when its first rate is ten times its measured one, or a tenth."""
    yield ["Task", "Measured rate", "Overall", "Too high: last rate", "Overall", "Too low: last rate", "Overall"]
    once = replace(bench, seeds=1)
    for task in tasks:
        (usual,) = once.measured(task, {}, automatic_scores)
        wrong = ({"learning_rate": float(f"{usual['rate'] * factor:.2g}")} for factor in (10, 0.1))
        runs = [usual, *(once.measured(task, values, automatic_scores)[0] for values in wrong)]
        yield [
            task.name,
            *(text for run in runs for text in (f"{run['rate']:g}", f"{Scores(*run['scores']).overall:.3f}")),
        ]


TABLES = {table.__name__: table for table in (automatic, choice, correction, preservation, rate)}

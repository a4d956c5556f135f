"""From the values to try to a sweep's runs. All are read and checked before any is trained."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations as pairs_of
from pathlib import Path
from typing import TypeVar

from ...base.errors import Problems, some_of
from ...base.keys import note_merged
from ...base.notes import Kind, as_note
from ...data.cache.building import CachedDataset
from ...data.sources.dataset import Dataset
from ...interop.tries import Choice, Try, combinations
from ...runtime.devices import pick_device
from ...runtime.precision import compute_dtype
from ...training.identity import identify
from ...training.run import Run
from ...training.schedule import Schedule
from .names import run_name, sweep_stem

Choices = tuple[Choice, ...]
Read = Callable[[Choices, Callable[[str], None]], Run]
"""Makes the run that has these values, under the sweep's own name."""
Result = TypeVar("Result")

_NO_DATA = CachedDataset(Dataset(), Path(), (), Path(), (0, 0))


@dataclass(frozen=True)
class Trial:
    choices: Choices
    run: Run

    @property
    def name(self) -> str:
        return self.run.settings.output.name


@dataclass(frozen=True)
class Sweep:
    name: str
    tries: Sequence[Try]
    trials: Sequence[Trial]

    @property
    def stem(self) -> Path:
        """The path of its table and its grid, without their suffixes."""
        first = self.trials[0]
        return first.run.settings.output.folder / sweep_stem(self.name, first.choices)

    def differing(self, choices: Choices) -> dict[str, str]:
        return {c.label: c.text or "''" for c, values in zip(choices, self.tries, strict=True) if len(values) > 1}

    def label(self, trial: Trial) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.differing(trial.choices).items())


def for_each(every: Sequence[Choices], make: Callable[[Choices], Result]) -> dict[Choices, Result]:
    """Call `make` for all combinations, and raise all their problems together, each with the values that cause it."""
    results = {}
    failing = defaultdict[str, list[Choices]](list)
    for choices in every:
        with (own := Problems()).collecting():
            results[choices] = make(choices)
        for problem in own.found:
            failing[problem].append(choices)
    problems = Problems()
    for problem, cases in failing.items():
        causes = [str(c) for c in cases[0] if all(c in case for case in cases) and not all(c in one for one in every)]
        problems.add(f"With {', '.join(causes)}: {problem}" if causes else problem)
    problems.raise_any()
    return results


def signature(run: Run, data: CachedDataset | None = None) -> Hashable:
    """All that decides a run's result. Without the cached dataset, all settings of the dataset count."""
    settings = run.settings
    files = run.files
    dtype = compute_dtype(settings.memory.precision, pick_device(run.device))
    if data:
        steps = Schedule(data.dataset.items, settings).total_steps()
        inputs: object = files.model, files.high_noise_model, files.llm_adapter, files.merged, steps
    else:
        inputs = files, run.sources, replace(run.caching, vae_batch_size=0), settings.epochs or -settings.steps
    saved = settings.output.precision, settings.output.key_style
    stopping = settings.evaluation.patience and (settings.evaluation, settings.saving)
    return identify("", data or _NO_DATA, settings, dtype).key, inputs, saved, stopping


def require_effects(tries: Sequence[Try], signatures: dict[Choices, Hashable]) -> None:
    """Refuse values that give the same run, whatever the other keys' values are."""
    problems = Problems()
    for place, values in enumerate(tries):
        runs = {value: [one for choices, one in signatures.items() if choices[place] == value] for value in values}
        for first, second in pairs_of(values, 2):
            if runs[first] == runs[second]:
                texts = some_of(value.text or "''" for value in values if runs[value] == runs[first])
                problems.add(
                    f"{first.label}={texts} would give identical runs. Either it does not change what is learned, or "
                    "it needs another setting to have an effect."
                )
    problems.raise_any()


def _why_idle(key: str, notes: Sequence[str]) -> str:
    for note in map(as_note, notes):
        if note.kind is Kind.NO_EFFECT and {key, f"--{key}"} & set(note.keys):
            return note.cause
    return ""


def _require_read(tries: Sequence[Try], notes: Sequence[Sequence[str]]) -> None:
    """Refuse a key of which the reader says that it has no effect, for each of its values."""
    problems = Problems()
    for values in tries:
        key = values[0].key.rpartition(".")[2]
        reasons = [_why_idle(key, own) for own in notes]
        if reasons.count("") <= len(notes) // len(values) * (len(values) > 1):  # one value may be what wins
            problems.add(f"Trying {values[0].label} would have no effect: {max(reasons)}.")
    problems.raise_any()


def plan_sweep(tries: Sequence[Try], read: Read, note: Callable[[str], None]) -> Sweep:
    """Read and name the run of each combination. Nothing is loaded or written."""
    notes = {choices: list[str]() for choices in combinations(tries)}
    runs = for_each(list(notes), lambda choices: read(choices, notes[choices].append))
    _require_read(tries, list(notes.values()))
    require_effects(tries, for_each(list(runs), lambda choices: signature(runs[choices])))
    note_merged((message for own in notes.values() for message in own), note)
    name = next(iter(runs.values())).settings.output.name

    def named(choices: Choices, run: Run) -> Trial:
        output = replace(run.settings.output, name=run_name(name, choices))
        tracking = run.settings.tracking
        tracking = replace(tracking, run_name=tracking.run_name and run_name(tracking.run_name, choices))
        return Trial(choices, replace(run, settings=replace(run.settings, output=output, tracking=tracking)))

    return Sweep(name, tries, [named(*pair) for pair in runs.items()])

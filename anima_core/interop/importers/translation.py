"""A run file's values, as a translator collects them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ...base.errors import AnimaError
from ...base.notes import Kind, Note, with_advice
from ...base.toml_file import toml_lines
from ...base.values import Parser
from ...data.media.buckets import Size
from ...families import likely_family
from ...families.contract import Family
from ...families.wan.family import Wan
from ...training.run import Run
from ..dataset_file import Locate
from ..literals import spelled
from ..run_file import run_from_document
from ..run_keys import FORMAT_VERSION
from .documents import read_document
from .report import Imported
from .subsets import Subset, epochs_in_one
from .table import Ledger, Leftovers, Table

NO_FOLDER = Path("path/to/images")
"""Stands in for a dataset that the config does not name."""
_EPOCH_KEYS = ("max_train_epochs", "save_every_n_epochs", "sample_every_n_epochs", "validate_every_n_epochs")


def _shown(values: dict[str, Any]) -> str:
    rounded = {key: float(f"{value:.6g}") if isinstance(value, float) else value for key, value in values.items()}
    return ", ".join(toml_lines(rounded, Path.as_posix))


def missing_file(named: Path, key: str, config: Path) -> Note:
    cause = f"{named.as_posix()} ({key}) was not found, so none of it is in the run."
    return with_advice(cause, f"Put it beside {config.name} and import again.", Kind.MISSING_FILE)


class Translation(Ledger):
    def __init__(self, tool: str, path: Path, locate: Locate) -> None:
        super().__init__(tool)
        self.path = path
        self._locate = locate
        self.family: Family[Any] = likely_family(None)
        self.values: dict[str, Any] = {}
        self.network_args: dict[str, Any] = {}
        self.subsets: list[Subset] = []
        self.prompts: list[dict[str, Any]] = []
        self._origins: dict[str, str] = {}
        self._defaults: dict[str, Any] = {}

    @property
    def is_wan(self) -> bool:
        return isinstance(self.family, Wan)

    @property
    def is_adapter(self) -> bool:
        return "network_module" in self.values

    def _record(self, into: dict[str, Any], table: Table, keys: str, values: dict[str, Any]) -> None:
        if not (values := {key: value for key, value in values.items() if value is not None}):
            return
        labels = table.labels(keys)
        self.named.update(labels.split(", "))
        into |= values
        if labels:
            self._origins |= dict.fromkeys(values, labels)
            self.carried.append(f"{labels} -> {_shown(values)}")
        else:
            self._defaults |= values

    def set(self, table: Table, keys: str, **values: Any) -> None:
        """Set run-file keys, and report the table's space-separated `keys` as their origin. None sets nothing."""
        self._record(self.values, table, keys, values)

    def set_network_args(self, table: Table, keys: str, **values: Any) -> None:
        self._record(self.network_args, table, keys, values)

    def carry(self, table: Table, key: str, ours: str, parser: Parser, default: Any = None) -> Any:
        value = table.get(key, parser, default)
        self.set(table, key, **{ours: value})
        return value

    def carry_if_on(self, table: Table, key: str, ours: str, parser: Parser, default: Any = None) -> Any:
        value = table.get(key, parser, default)
        self.set(table, key, **{ours: value or None})
        return value

    def start_adapter(self, table: Table, keys: str, rank: int, alpha: float) -> None:
        self.values |= {
            "network_module": self.family.adapter_metadata["ss_network_module"],
            "network_train_unet_only": True,
        }
        self.set(table, keys, network_dim=rank, network_alpha=alpha)

    def existing(self, *places: Path) -> Path | None:
        """Return the first of these paths that `locate` allows and that exists."""
        for place in places:
            try:
                if os.path.exists(found := self._locate(place, self.path)):
                    return found
            except AnimaError:
                continue
        return None

    def _places(self, named: Path) -> list[Path]:
        """A relative path starts from the tool's own folder, which is usually one or two above its configs."""
        above = () if named.is_absolute() else self.path.absolute().parents[1:3]
        return [named, *(folder / named for folder in above)]

    def find_file(self, named: Path) -> Path | None:
        """Find a file that the config names. One from another machine may have been put beside the config."""
        beside = self.path.absolute().parent
        found = self.existing(*self._places(named), beside / named.parent.name / named.name, beside / named.name)
        return found if found and os.path.isfile(found) else None

    def _plain(self, values: dict[str, Any]) -> dict[str, Any]:
        """Turn paths into text, as a run file has them."""

        def plain(key: str, named: Path) -> str:
            is_elsewhere = key != "output_dir" and not self.existing(named)
            return ((is_elsewhere and self.existing(*self._places(named)[1:])) or named).as_posix()

        return {key: plain(key, value) if isinstance(value, Path) else value for key, value in values.items()}

    def read_file(self, named: Path, label: str) -> Any:
        """Read a further file of the config. If it is missing, the report says so and the result is None."""
        if not (found := self.find_file(named)):
            self.to_do.append(missing_file(named, label, self.path))
            return None
        self.carried.append(f"{label} -> the contents of {os.path.normpath(found)}")
        with self.problems.collecting():
            return read_document(found, self.differs.append)
        return None

    def add_stand_in(self, sizes: list[Size], values: dict[str, Any], repeats: float = 1) -> None:
        advice = f"Replace {NO_FOLDER.as_posix()} with yours."
        self.to_do.append(with_advice("No folder to train on is known.", advice, Kind.STAND_IN))
        self.subsets.append(Subset("A stand-in for the dataset", {"image_dir": NO_FOLDER, **values}, sizes, repeats))

    def _datasets(self) -> list[dict[str, Any]]:
        if not any(subset.is_trained for subset in self.subsets):
            self.add_stand_in(*(([(832, 480)], {"target_frames": [33]}) if self.is_wan else ([(1024, 1024)], {})))
        merged = epochs_in_one(self.subsets, self.values.get("max_train_epochs"))
        if merged > 1:
            fewer = {key: max(round(self.values[key] / merged), 1) for key in _EPOCH_KEYS if key in self.values}
            self.values |= fewer
            self.differs.append(
                f"Repeats are whole numbers here, and count for each resolution. So one epoch is {merged} of "
                f"{self.tool}'s{(': ' if fewer else '')}{_shown(fewer)}."
            )
        tables = [
            (one.name, one.as_table(merged, self.family.size_multiple, self.differs.append)) for one in self.subsets
        ]
        self.carried += [f"{name} -> {_shown(table)}" for name, table in tables]
        return [{"subsets": [self._plain(table)]} for _, table in tables]

    def _with_origin(self, problem: Note) -> str:
        """Add the config's own key to a problem that names ours."""
        text = problem.removeprefix(f"{self.path}: ")
        key = next((key for key in problem.keys if key in self._origins), None)
        return f"{text} It comes from {self._origins[key]}." if key else text

    def _run(self, document: dict[str, Any]) -> Run | None:
        try:
            return run_from_document(document, self.path, self.differs.append, self._locate)
        except AnimaError as error:
            for problem in error.notes:
                self.problems.add(self._with_origin(problem))
        return None

    def finish(self, leftovers: Leftovers) -> Imported:
        """Make the run, or raise all problems."""
        self.carried += [f"{self.tool}'s defaults -> {_shown(self._defaults)}"] if self._defaults else []
        datasets = self._datasets()
        document = self._plain(self.values)
        document |= {"network_args": spelled(self.network_args)} if self.is_adapter else {}
        document |= {"sample_prompts": self.prompts} if self.prompts else {}
        self.carried += [f"The samples -> sample_prompts, a list of {len(self.prompts)}"] if self.prompts else []
        no_counterpart = self.account(leftovers)
        run = self._run(document | {"run_file_version": FORMAT_VERSION, "datasets": datasets})
        self.problems.raise_any()
        assert run
        lists = (self.carried, self.differs, no_counterpart, self.to_do)
        return Imported(run, self.tool, *(list(dict.fromkeys(lines)) for lines in lists))

"""Listing a run's checkpoints."""

from pathlib import Path

from ...runs.folder import Checkpoint, RunFolder


def checkpoints_of_run(result: Path) -> list[Checkpoint]:
    """In the order of their steps. The result is last, if it exists."""
    return RunFolder(result).checkpoints()

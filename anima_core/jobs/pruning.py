"""The job behind `anima prune`."""

from pathlib import Path

from ..base.callbacks import QUIET, Observer
from ..base.errors import require
from ..data.cache.prune import prune
from ..data.cache.usage import records_of
from ..interop.run_file import read_run_file


def prune_cache(path: Path, days: float, dry_run: bool, observer: Observer = QUIET) -> str:
    """Prune a cache folder, or a run file's cache while keeping that run's entries. Returns the report."""
    folder = path
    keep = []
    if path.is_file():
        run = read_run_file(path, lambda message: None)
        folder = run.cache_folder
        keep = records_of(run.cache_folder, run.sources)
        require(bool(keep), f"{folder} has no record of this run's dataset. Run `anima cache {path}` first.")
    return prune(folder, days, keep, dry_run, observer).report()

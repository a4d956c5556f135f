"""Disk space for a run's files: checked before the first step, and found or waited for after the last."""

from __future__ import annotations

import math
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from ...base.callbacks import Observer, stop_if_asked
from ...base.errors import AnimaError, amount_of, require
from ...base.files import WriteError
from ...base.messages import say
from ...base.paths import user_cache_folder
from ..distributed.context import DistributedContext
from ..schedule import Schedule

_STATE_BYTES = 12
"""For each trained parameter: itself and Adam's two averages."""
_SECONDS_BETWEEN_LOOKS = 2.0


def free_room(folder: Path) -> float:
    """Free bytes. Infinite where the file system does not say, as on some network shares and cloud drives."""
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        return math.inf
    return usage.free if usage.total else math.inf


def check_room(
    schedule: Schedule, first_step: int, result_bytes: int, parameters: int, note: Callable[[str], None]
) -> None:
    saving = schedule.settings.saving
    total = schedule.total_steps()
    folder = schedule.settings.output.folder
    free = free_room(folder)
    require(
        free >= result_bytes,
        say(
            "The disk of {folder} has {size} free, and the result needs {result_bytes}. Make room, or "
            "choose another output folder.",
            folder=folder,
            size=amount_of(free),
            result_bytes=amount_of(result_bytes),
        ),
    )
    epochs = (saving.every_epochs or 0) * schedule.per_epoch
    rules = (saving.every_steps, saving.keep_steps), (epochs, (saving.keep_epochs or 0) * epochs)
    checkpoints = sum(min(total - first_step - 1, kept or total) // every for every, kept in rules if every)
    needed = (1 + max(min(checkpoints, saving.keep_last or checkpoints), 0)) * result_bytes + parameters * _STATE_BYTES
    if free < needed:
        note(
            say(
                "The disk of {folder} has {size} free, and the result, the checkpoints and the training state "
                "need about {needed}. Make room, or keep fewer checkpoints.",
                folder=folder,
                size=amount_of(free),
                needed=amount_of(needed),
            )
        )


def save_somewhere(
    save: Callable[[Path], Path], path: Path, size: int, observer: Observer, distributed: DistributedContext
) -> Path:
    """If `path` cannot be written, the weights go to the user's cache folder. If that fails too, it waits for room."""
    while True:
        try:
            return save(path)
        except WriteError as error:
            failure = error
        try:
            rescued = save(user_cache_folder() / "rescued" / path.name)
        except WriteError:
            if not _waited_for_room(path.parent, size, failure, observer, distributed):
                raise failure from None
        else:
            raise AnimaError(
                say(
                    "{failure} The finished weights are in {rescued}. Move them from there.",
                    failure=failure,
                    rescued=rescued,
                )
            )


def _waited_for_room(
    folder: Path, size: int, failure: WriteError, observer: Observer, distributed: DistributedContext
) -> bool:
    def is_full() -> bool:
        return distributed.broadcast(lambda: free_room(folder) < size)

    if not is_full():
        return False
    observer.note(
        say(
            "{failure} The run is finished, and waits until {size} are free there.",
            failure=failure,
            size=amount_of(size),
        )
    )
    while is_full():
        stop_if_asked(observer)
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return True

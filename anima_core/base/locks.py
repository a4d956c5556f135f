"""Locks between processes. The system frees them when a process dies, so none is ever left behind."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from .callbacks import Observer, stop_if_asked
from .errors import cleaning_up
from .messages import say


def _acquire(lock: FileLock, observer: Observer, waiting_for: str) -> None:
    for seconds in range(1 << 62):
        try:
            lock.acquire(timeout=1)
            return
        except Timeout:
            stop_if_asked(observer)
            if seconds == 5:
                observer.note(say("Waiting for another process, which is {waiting_for}.", waiting_for=waiting_for))


@contextmanager
def locked(path: Path, observer: Observer, waiting_for: str) -> Iterator[bool]:
    """Hold a file lock. Yields False if the disk is read-only or full, or does not support locks."""
    lock = FileLock(path, thread_local=False)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _acquire(lock, observer, waiting_for)
    except (OSError, NotImplementedError):
        pass
    try:
        yield lock.is_locked
    finally:
        with cleaning_up(f"Unlocking {path.name}"):
            lock.release()


def is_held(path: Path) -> bool:
    try:
        with FileLock(path, timeout=0):
            return False
    except (Timeout, OSError):
        return True

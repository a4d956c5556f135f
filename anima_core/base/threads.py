"""Prefetches on threads, because worker processes crash inside ComfyUI."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


def in_threads(
    work: Callable[[Job], Result], jobs: Iterable[Job], ahead: int | None = None
) -> Generator[Result, None, None]:
    """Like `map`, with at most `ahead` results made before they are asked for."""
    ahead = ahead or min(os.cpu_count() or 1, 8)
    waiting: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(ahead, "anima") as pool:
        for job in jobs:
            waiting.append(pool.submit(work, job))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

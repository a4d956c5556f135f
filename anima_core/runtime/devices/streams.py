"""A side stream for copies between RAM and a GPU, so that they overlap with compute."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .backend import Backend
from .pinned import POOL

_STAGED_TRANSFERS = 2
"""The number of staging buffers. With two, the next block is staged while the GPU still works on the last."""


def _is_pageable(tensor: Tensor) -> bool:
    return tensor.is_cpu and not tensor.is_pinned()


class CopyStream:
    """Queues copies on a side stream. While `is_on` is false, they block instead.

    VRAM is allocated and freed on the main stream, which must `wait` before it uses or frees a copy's source or target.
    That makes `record_stream` unnecessary, under both of CUDA's allocators.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.device = backend.device
        self.is_on = backend.has_streams
        self._stream: Any = None
        self._ring: deque[tuple[Any, list[Tensor]]] = deque()
        """Pinned copies of pageable sources, with the event after which they may be reused."""

    def start(self, copies: Iterable[tuple[Tensor, Tensor]]) -> Any:
        """Copy each `(target, source)` after all that is queued so far. Returns an event for `wait`."""
        copies = list(copies)
        if self.is_on:
            try:
                return self._queue(copies)
            except RuntimeError as error:
                self._give_up(error)
        for target, source in copies:
            target.copy_(source)
        return None

    def wait(self, event: Any) -> None:
        """Make the main stream wait for a copy, without blocking the CPU."""
        if event is not None and self.is_on:
            try:
                self.backend.streams.current_stream(self.device).wait_event(event)
            except RuntimeError as error:
                self._give_up(error)

    def turn(self, on: bool) -> None:
        self.backend.synchronize()
        self._ring.clear()
        self.is_on = on and self.backend.has_streams

    def _give_up(self, error: RuntimeError) -> None:
        """Fall back to blocking copies. If the whole device has failed, synchronizing raises again."""
        self.turn(False)

    def _staged(self, source: Tensor) -> Tensor:
        buffer = POOL.empty_like(source, self.backend) if _is_pageable(source) else None
        return source if buffer is None else buffer.copy_(source)

    def _queue(self, copies: list[tuple[Tensor, Tensor]]) -> Any:
        streams = self.backend.streams
        pageable = any(_is_pageable(source) for _, source in copies)
        if pageable and len(self._ring) == _STAGED_TRANSFERS:
            self._ring[0][0].synchronize()
            self._ring.popleft()
        sources = [self._staged(source) for _, source in copies]
        self._stream = self._stream or streams.Stream(self.device)
        self._stream.wait_stream(streams.current_stream(self.device))
        with streams.stream(self._stream):
            for (target, _), source in zip(copies, sources, strict=True):
                target.copy_(source, non_blocking=not (_is_pageable(source) or _is_pageable(target)))
        event = self._stream.record_event()
        if pageable:
            self._ring.append((event, sources))
        return event

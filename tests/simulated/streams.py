"""Streams at their slowest: a copy on a side stream lands only when something waits for it.

The rules are those of "CUDA streams" in docs/source/notes/cuda.rst.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes


class Event:
    def __init__(self, stream):
        self.stream, self.position = stream, stream.queued

    def synchronize(self):
        self.stream.run_until(self.position)


class Stream:
    def __init__(self, streams):
        self.streams, self.copies, self.queued, self.done, self.follows = streams, [], 0, 0, -1

    def is_capturing(self):
        return False

    def wait_stream(self, other):
        other.synchronize()
        self.follows = self.streams.main_operations

    def wait_event(self, event):
        event.synchronize()

    def record_event(self):
        return Event(self)

    def synchronize(self):
        self.run_until(self.queued)

    def run_until(self, position):
        with _disable_current_modes(), torch.no_grad():
            while self.done < position:
                target, source = self.copies.pop(0)
                assert target.untyped_storage().nbytes() >= target.nbytes, "its target was freed under a copy"
                target.data.copy_(source)
                self.done += 1


class Streams:
    def __init__(self):
        self.main = self.current = Stream(self)
        self.side, self.main_operations = [], 0
        self.overlapped = self.blocking = 0
        """Bytes that were copied on side streams."""

    def new(self):
        self.side.append(Stream(self))
        return self.side[-1]

    @contextmanager
    def using(self, stream):
        earlier, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = earlier

    def synchronize(self, *device):
        for stream in self.side:
            stream.synchronize()

    def copy(self, target, source, is_async):
        """aten/src/ATen/native/cuda/Copy.cu: only a non-blocking copy with pinned RAM leaves the program free."""
        stream = self.current
        assert stream.follows == self.main_operations, "a side stream has not waited for the main one"
        if not is_async:
            stream.synchronize()
            self.blocking += target.nbytes
            return target.copy_(source)
        self.overlapped += target.nbytes
        stream.copies.append((target, source))
        stream.queued += 1
        return target.fill_(float("nan") if target.is_floating_point() else 99)

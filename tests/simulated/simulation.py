"""One machine, for as long as it is entered."""

import time
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch

from .allocators import PinnedRam, Vram
from .attention import attend
from .modules import module_patches
from .streams import Streams
from .tensors import Operations, Placement, tensor_patches


@contextmanager
def _applied(patches):
    with ExitStack() as stack:
        for owner, name, replacement in list(patches):
            stack.enter_context(mock.patch.object(owner, name, replacement, create=True))
        yield


class Simulation:
    def __init__(self, machine):
        self.machine, self.device = machine, torch.device(machine.kind, 0)
        self.vram, self.pinned = Vram(machine), PinnedRam(machine)
        self.streams, self.placement = Streams(), Placement()
        self.attention_calls = []
        """Each kernel that ran, with the shapes of its queries and keys."""
        self.kernel_faults = {}
        """By an attention kernel's name, a function of `(result, q, k)` that spoils its result."""
        self.operation_faults = {}
        """By an operator's name, a function that is called in its place, with a function that runs it."""
        self.clock, self.attention_lag = 0.0, 0.0
        """Time passes only for matmuls, at the GPU's rate, and by this lag for each attention."""
        self.fatal_error = ""
        self.sync_debug_mode = "default"

    def wait_for_gpu(self):
        """`warn_or_error_on_sync` in c10/cuda/CUDAFunctions.cpp."""
        if self.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")

    def lose_device(self, reason):
        """Such an error comes back at every later call (c10/cuda/CUDAException.cpp)."""
        self.fatal_error = f"CUDA error: {reason}"
        self.require_alive()

    def require_alive(self):
        if self.fatal_error:
            raise RuntimeError(self.fatal_error)

    def place(self, tensor):
        """Make it the GPU's."""
        if tensor.is_meta:
            return tensor
        # getMPSDataType in aten/src/ATen/native/mps/OperationUtils.mm
        if self.machine.kind == "mps" and tensor.dtype in (torch.float64, torch.float8_e4m3fn, torch.float8_e5m2):
            raise TypeError(f"Trying to convert {tensor.dtype} to the MPS backend, which does not support it.")
        if not hasattr(storage := tensor.untyped_storage(), "vram"):
            vars(storage).pop("is_unplaced", None)
            self.vram.adopt(storage)
        return tensor

    def answering(self):
        """PyTorch and the system describe the machine."""
        return _applied(module_patches(self))

    @contextmanager
    def computing(self):
        """This thread can put tensors on its GPU, and steps take the GPU's time."""
        sdpa = torch.nn.functional, "scaled_dot_product_attention", partial(attend, self)
        clock = time, "perf_counter", lambda: self.clock
        with _applied([*tensor_patches(self), sdpa, clock]), Operations(self):
            yield

    @contextmanager
    def entered(self):
        import torch._dynamo  # noqa: F401  (optimizers import it, and it must see the real functions)

        with self.answering(), self.computing():
            yield self

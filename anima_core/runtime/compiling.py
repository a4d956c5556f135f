"""`torch.compile` for one block at a time. Equal blocks share a graph, which serves every bucket."""

from __future__ import annotations

import os
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import first_line
from ..base.messages import say
from ..base.paths import user_cache_folder
from .activations.recomputing import Work

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_MAX_GRAPHS = 64
"""Shared by all runs in a process. Each kind of block needs one graph for batch size 1, and one for larger ones."""
_LEAN = {f"ban_recompute_{ban}": False for ban in ("used_far_apart", "long_fusible_chains", "materialized_backward")}
"""Recompute all pointwise operations and norms. `aggressive_recomputation` would repeat some attention kernels too."""
_NO_CUDA_GRAPHS = {"triton.cudagraphs": False}
"""Another node may have turned them on. cudaMallocAsync refuses them, and streamed weights change their address."""


def missing_on_windows() -> list[str]:
    """List what compiling lacks there besides Triton. Finding that out by trying takes minutes."""
    if sys.platform != "win32":
        return []
    missing = []
    if not shutil.which(os.environ.get("CXX", "cl")):
        missing.append(say("Visual Studio's cl.exe on the PATH, for buckets of several sizes"))
    if not (Path(sysconfig.get_paths()["include"]) / "Python.h").exists():
        missing.append(say("Python's include and libs folders, which the portable ComfyUI lacks"))
    return missing


def _mark_dynamic(value: object) -> None:
    """Mark all axes as dynamic but the channels, which a 2-D mask lacks. PyTorch treats a size of 1 as static."""
    if isinstance(value, Tensor):
        for axis in range(value.ndim - (value.ndim > 2)):
            if value.shape[axis] > 1:
                torch._dynamo.maybe_mark_dynamic(value, axis)
    elif isinstance(value, tuple):
        for part in value:
            _mark_dynamic(part)


@contextmanager
def lasting_cache() -> Iterator[None]:
    """Keep compiled kernels in the user's cache folder, unless another is set. PyTorch's own is a temporary folder.

    PyTorch writes its own choice into the environment when it is first asked, so that counts as not set.
    """
    earlier = os.environ.get(_CACHE_VARIABLE)
    if earlier is None or Path(earlier).name.startswith("torchinductor_"):
        os.environ[_CACHE_VARIABLE] = str(user_cache_folder() / "compiled")
    try:
        yield
    finally:
        del os.environ[_CACHE_VARIABLE]
        os.environ.update({} if earlier is None else {_CACHE_VARIABLE: earlier})


class Compiler:
    def __init__(self, note: Callable[[str], None]) -> None:
        self.is_on = True
        self._note = note
        self._compiled: dict[nn.Module, Work] = {}

    def turn(self, on: bool) -> None:
        self.is_on = on

    def give_up(self, error: BaseException | str) -> None:
        self.is_on = False
        cause = error if isinstance(error, str) else first_line(getattr(error, "inner_exception", error))
        self._note(
            say(
                "Compiling failed, so the run goes on without it: {cause}. It needs Triton on a GPU (on "
                "Windows the package triton-windows), and a C++ compiler on a CPU.",
                cause=cause,
            )
        )

    def work_for(self, block: nn.Module, forward: Work) -> Work:
        """Compile a block's forward pass. It saves the tensors of lean activations, and cross-attention's output."""
        if block not in self._compiled:
            self._compiled[block] = torch.compile(forward, fullgraph=True)
        compiled = self._compiled[block]
        from torch._functorch import config as autograd
        from torch._inductor import config as inductor

        # Otherwise it would choose the order of a sum by timing, and so its rounding.
        options = _NO_CUDA_GRAPHS | ({"deterministic": True} if hasattr(inductor, "deterministic") else {})

        def work(x: Tensor, *rest: Any) -> Tensor:
            if not x.requires_grad:  # an unused input gradient in the first block is cheaper than a second graph
                x = x.detach().requires_grad_()
            _mark_dynamic((x, *rest))
            graphs = torch._dynamo.config.patch(cache_size_limit=_MAX_GRAPHS)
            with autograd.patch(_LEAN), inductor.patch(options), graphs:
                return compiled(x, *rest)

        return work

"""This process's rank under `torchrun`, and joining the process group."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from ...base.errors import AnimaError, Cancelled, cleaning_up, require
from ...data.cache.settings import Share
from ...runtime.devices import backend_of, default_backend
from .context import SINGLE_PROCESS, DistributedContext

_PATIENCE_MINUTES = 120
"""One process may be caching or drawing previews while the others wait."""


def _number(name: str, default: int) -> int:
    try:
        return int(os.environ.get(name) or default)
    except ValueError:
        raise AnimaError(f"The environment variable {name} must be a whole number.") from None


def own_share() -> Share:
    """The rank and world size. Clusters often set WORLD_SIZE for every program, so LOCAL_RANK must be set too."""
    share = Share(_number("RANK", 0), _number("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else Share()
    require(0 <= share.rank < share.processes, f"RANK is {share.rank}, but WORLD_SIZE is {share.processes}.")
    return share


def own_device(name: str) -> str:
    """A GPU for each process, unless the run file names one."""
    backend = default_backend()
    if name in ("auto", backend.device.type) and own_share().processes > 1 and backend.device_count():
        return f"{backend.device.type}:{_number('LOCAL_RANK', 0) % backend.device_count()}"
    return name


def local_share() -> Share:
    """The rank and world size within this machine."""
    return Share(_number("LOCAL_RANK", 0), _number("LOCAL_WORLD_SIZE", 1)) if own_share().processes > 1 else Share()


def _is_lost_contact(error: BaseException) -> bool:
    said = re.search(r"Connection (closed|reset)|Broken pipe|\bgloo\b|NCCL.*(remote|abort)", str(error), re.IGNORECASE)
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and bool(said))


@contextmanager
def joined_processes(device: torch.device, patience_minutes: float | None = None) -> Iterator[DistributedContext]:
    """Join the other processes, if there are any. A failure is handed to torchrun, which ends the rest and shows it."""
    share = own_share()
    if share.processes == 1:
        yield SINGLE_PROCESS
        return
    require(dist.is_available(), "This PyTorch was built without torch.distributed, so it trains in one process only.")
    is_ours = not dist.is_initialized()
    try:
        if is_ours:
            backend = backend_of(device)
            collectives = backend.collectives()
            gpus = backend.device_count()
            processes = local_share().processes
            require(not collectives or processes <= gpus, f"This machine has {processes} processes for {gpus} GPUs.")
            backend.make_current()
            patience = timedelta(minutes=patience_minutes or _PATIENCE_MINUTES)
            dist.init_process_group(
                f"cpu:gloo,{device.type}:{collectives}" if collectives else "gloo", timeout=patience
            )
        yield DistributedContext(*share)
    except Cancelled:
        raise
    except Exception as error:
        own = f"Process {share.rank + 1} of {share.processes}"
        if _is_lost_contact(error):
            cause = str(error).strip().splitlines()[0][:300]
            raise AnimaError(
                f"{own} has lost the others. If one has failed, its own error says why. ({cause})"
            ) from None
        from torch.distributed.elastic.multiprocessing.errors import get_error_handler

        get_error_handler().record_exception(error)
        if isinstance(error, AnimaError):
            raise AnimaError(f"{own}: {error}") from error
        raise
    if is_ours:  # after a failure this would wait for the others
        with cleaning_up("Leaving the process group"):
            dist.barrier()
            dist.destroy_process_group()

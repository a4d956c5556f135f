"""Spreading a step over several processes with PyTorch's own engines: DDP for adapters, FSDP2 for full weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import nn

from ...base.errors import require
from ...pipeline.denoiser import Denoiser

Result = TypeVar("Result")


class _Root(nn.Module):
    """A module to hook DDP and FSDP into, since a family may call a model's parts directly."""

    def __init__(self, held: nn.Module) -> None:
        super().__init__()
        self.held = held

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class Engine:
    """Runs the model in one process."""

    shards = False

    def forward(self, work: Callable[[], Result]) -> Result:
        """Run the model, for a backward pass."""
        return work()

    def infer(self, work: Callable[[], Result]) -> Result:
        """Run the model without gradients. With shards, all processes must."""
        with torch.no_grad():
            return work()

    def no_sync(self) -> AbstractContextManager[None]:
        """Skip the all-reduce of gradients, for every batch of a step but the last."""
        return nullcontext()


class DDPEngine(Engine):
    """DDP sees the trained parameters alone, so the frozen model is never sent."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.root = nn.parallel.DistributedDataParallel(_Root(nn.ParameterList(parameters)))

    def forward(self, work: Callable[[], Result]) -> Result:
        return self.root(work)

    def no_sync(self) -> AbstractContextManager[None]:
        return self.root.no_sync()


class FSDPEngine(Engine):
    """Shards the model's parameters, and moves them to the device a block at a time."""

    shards = True

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module], device: torch.device, world_size: int) -> None:
        require(torch.__version__ >= "2.6", "A full fine-tune in several processes needs PyTorch 2.6 or later.")
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(device.type, (world_size,))
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
        if any(parameter.requires_grad and parameter.dtype == torch.float32 for parameter in model.parameters()):
            model.float()  # older versions want one type, also for frozen parameters
        self.root: Any = _Root(model)
        for module in (*blocks, self.root):
            fully_shard(module, mesh=mesh, mp_policy=policy)

    def forward(self, work: Callable[[], Result]) -> Result:
        return self.root(work)

    def infer(self, work: Callable[[], Result]) -> Result:
        with torch.no_grad():
            result = self.root(work)
        self.root.reshard()  # the root stays whole for a backward pass, and would miss the next change of the shards
        return result


def engine_for(denoiser: Denoiser, adapter: Sequence[nn.Parameter] | None, world_size: int) -> Engine:
    if world_size == 1:
        return Engine()
    if adapter is not None:
        return DDPEngine(adapter)
    return FSDPEngine(denoiser.model, denoiser.family.blocks(denoiser.model), denoiser.device, world_size)

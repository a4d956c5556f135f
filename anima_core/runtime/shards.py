"""A parameter that FSDP has split by rows. For any other tensor, these change nothing."""

from __future__ import annotations

from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This process's rows, in the tensor's own memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def gathered(rows: Tensor, like: Any) -> Tensor:
    """All-gather a tensor that is sharded as `like` is."""
    if not is_sharded(like):
        return rows
    parts = type(like.data).from_local(rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
    return parts.full_tensor().contiguous()


def own_rows(whole: Tensor, like: Any) -> Tensor:
    if not is_sharded(like):
        return whole
    count = -(-len(whole) // like.device_mesh.size())
    return whole[like.device_mesh.get_local_rank() * count :][:count]

"""Tests an attention kernel on a shape, against an fp32 reference on the CPU.

The kernel runs at the full shape. The reference covers some queries of the last head, which keeps it cheap at any size.
"""

from __future__ import annotations

import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ...base.errors import first_line
from ..memory import is_out_of_memory
from ..precision import name_of
from .kernels import AttentionFunction

_TOLERANCE = 0.1
"""Wide enough for SageAttention's 8 bits. A broken kernel is far outside it."""
_CHECKED_QUERIES = 64


class Shape(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    width: int

    @classmethod
    def of(cls, q: Tensor, k: Tensor) -> Shape:
        return cls(len(q), q.shape[1], k.shape[1], *q.shape[2:])

    def __str__(self) -> str:
        return f"{self.queries} queries and {self.keys} keys"


FIRST_SHAPE = Shape(1, 200, 136, 2, 128)
"""Tested before the real shapes are known. Neither length is a multiple of a kernel's tile size."""


class Fault(NamedTuple):
    reason: str
    is_wrong: bool = False
    """True if the kernel ran and gave wrong results, and false if it is just not available."""


def _checked_rows(queries: int) -> Tensor:
    """Pick the queries to check. They include the last, since kernels tend to fail on a partly filled tile."""
    return torch.linspace(0, queries - 1, min(_CHECKED_QUERIES, queries), device="cpu").round().long()


def _last_head(x: Tensor) -> Tensor:
    return x.detach()[-1, :, -1].float().cpu()


def _reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.T * q.shape[-1] ** -0.5).softmax(-1) @ v


def _differs(got: Tensor, want: Tensor, floor: float = 0.0) -> bool:
    return not (got - want).norm() <= _TOLERANCE * want.norm() + floor


def is_wrong(result: Tensor, q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Compare a forward pass with the reference. A kernel is not blamed if its inputs are not finite."""
    rows = _checked_rows(q.shape[1])
    values = _last_head(v)
    want = _reference(_last_head(q)[rows], _last_head(k), values)
    floor = 1e-2 * float(values.square().mean().sqrt())  # all of the weight can lie on zero padding
    if result.shape == q.shape and result.isfinite().all() and not _differs(_last_head(result)[rows], want, floor):
        return False
    return all(bool(x.isfinite().all()) for x in (q, k, v))


def _wrong_gradients(result: Tensor, inputs: list[Tensor]) -> bool:
    """Compare a backward pass. Only the checked queries get a gradient, so the reference's key gradients are whole."""
    rows = _checked_rows(result.shape[1])
    grad_out = torch.zeros_like(result)
    grad_out[:, rows.to(result.device)] = inputs[0].detach()[:, rows.flip(0).to(result.device)]
    grads = torch.autograd.grad(result, inputs, grad_out)
    q, k, v = (_last_head(x).requires_grad_() for x in inputs)
    wanted = torch.autograd.grad(_reference(q[rows], k, v), (q, k, v), _last_head(grad_out)[rows])
    return any(not g.isfinite().all() or _differs(_last_head(g), w, 1e-3) for g, w in zip(grads, wanted, strict=True))


def _run(
    attention: AttentionFunction, shape: Shape, device: torch.device, dtype: torch.dtype, training: bool
) -> Fault | None:
    generator = torch.Generator().manual_seed(0)
    saved = list[torch.Size]()

    def random(tokens: int) -> Tensor:
        one_head = torch.randn(1, tokens + shape.heads - 1, shape.width, generator=generator, device="cpu")
        heads = one_head.to(device, dtype).unfold(1, shape.heads, 1).mT  # each is the last one, shifted by a token
        return heads.repeat(shape.batch, 1, 1, 1).requires_grad_(training)

    def record(tensor: Tensor) -> Tensor:
        saved.append(tensor.shape)
        return tensor.detach()

    inputs = [random(tokens) for tokens in (shape.queries, shape.keys, shape.keys)]
    with saved_tensors_hooks(record, lambda tensor: tensor):
        result = attention(*inputs)
    if shape == FIRST_SHAPE and any(size[-2:] == (shape.queries, shape.keys) for size in saved):
        return Fault("it is not fused here, and would keep all the scores in VRAM")
    if is_wrong(result, *inputs) or (training and _wrong_gradients(result, inputs)):
        return Fault(f"it gives wrong results for {shape}", is_wrong=True)
    return None


def trial(
    attention: AttentionFunction, shape: Shape, device: torch.device, dtype: torch.dtype, training: bool
) -> Fault | None:
    """Test a kernel, and return its fault if any. Out-of-memory errors are raised, since they say nothing of it."""
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(training), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _run(attention, shape, device, dtype, training)
    except Exception as error:  # each library raises its own types
        if is_out_of_memory(error):
            raise
        return Fault(f"it does not run on {device} in {name_of(dtype)} ({first_line(error)})")

"""Attention from plain fp32 matmuls, a chunk of the scores at a time. It needs no kernel, so it runs anywhere."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

SCORES_AT_ONCE = 1 << 25


def _chunks(q: Tensor, k: Tensor) -> Iterator[tuple[int, slice, list[slice]]]:
    """Yield a batch index, some heads, and slices of queries. On meta, two of each are enough to find the peak."""
    count, queries, heads, _ = q.shape
    limit = 2 if q.is_meta else None
    rows = min(max(SCORES_AT_ONCE // k.shape[1], 1), queries)
    group = max(SCORES_AT_ONCE // (rows * k.shape[1]), 1)
    parts = [slice(start, start + rows) for start in range(0, queries, rows)][:limit]
    for item, head in itertools.islice(itertools.product(range(count), range(0, heads, group)), limit):
        yield item, slice(head, head + group), parts


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format)


def _weights(q: Tensor, k: Tensor, bias: Tensor | None, item: int) -> Tensor:
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    return (scores if bias is None else scores.add_(bias[item])).softmax(-1)


def _forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    result = q.new_empty(q.shape)
    for item, heads, parts in _chunks(q, k):
        keys = _heads_first(k[item, :, heads])
        values = _heads_first(v[item, :, heads])
        for rows in parts:
            queries = _heads_first(q[item, rows, heads])
            result[item, rows, heads] = (_weights(queries, keys, bias, item) @ values).transpose(0, 1)
    return result


def _backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    grad_q, grad_k, grad_v = (x.new_empty(x.shape) for x in (q, k, v))
    scale = q.shape[-1] ** -0.5
    for item, heads, parts in _chunks(q, k):
        keys = _heads_first(k[item, :, heads])
        values = _heads_first(v[item, :, heads])
        key_grads = torch.zeros_like(keys)
        value_grads = torch.zeros_like(values)
        for rows in parts:
            queries = _heads_first(q[item, rows, heads])
            grad_out = _heads_first(grad[item, rows, heads])
            weights = _weights(queries, keys, bias, item)
            value_grads += weights.mT @ grad_out
            mean = (grad_out * (weights @ values)).sum(-1, keepdim=True)
            score_grads = (grad_out @ values.mT).sub_(mean).mul_(weights)
            grad_q[item, rows, heads] = (score_grads @ keys * scale).transpose(0, 1)
            key_grads += score_grads.mT @ queries
            del weights, score_grads
        grad_k[item, :, heads] = (key_grads * scale).transpose(0, 1)
        grad_v[item, :, heads] = value_grads.transpose(0, 1)
    return grad_q, grad_k, grad_v


_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? bias"
_compiled_forward = torch.library.custom_op(
    "anima::chunked_attention", _forward, mutates_args=(), schema=f"({_INPUTS}) -> Tensor"
)
_compiled_backward = torch.library.custom_op(
    "anima::chunked_attention_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor grad, {_INPUTS}) -> (Tensor, Tensor, Tensor)",
)
"""Custom ops, because `torch.compile` would unroll the loops for each bucket, and save every chunk."""
_compiled_forward.register_fake(lambda q, k, v, bias: q.new_empty(q.shape))
_compiled_backward.register_fake(lambda grad, q, k, v, bias: tuple(x.new_empty(x.shape) for x in (q, k, v)))
_compiled_forward.register_autograd(
    lambda ctx, grad: (*_compiled_backward(grad, *ctx.saved_tensors), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class _Chunked(torch.autograd.Function):
    """Saves only its inputs, and recomputes the scores in the backward pass."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs)
        return _forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(grad, *ctx.saved_tensors), None


def chunked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Attend over `[B, tokens, heads, head_dim]` inputs. `mask` is `[B, keys]`: true to attend, or an additive bias."""
    bias = mask if mask is None or mask.is_floating_point() else mask.float().log()
    return (_compiled_forward if torch.compiler.is_compiling() else _Chunked.apply)(q, k, v, bias)

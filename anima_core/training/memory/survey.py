"""Estimating a step's memory under each plan, by running a copy of the model on the meta device.

It runs the real code, so the estimate holds for any family, adapter, objective and dtype. Blocks that are alike are run
once.
"""

from __future__ import annotations

import copy
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ...data.batches import Batch, Sample, load_batch
from ...data.cache.building import CachedDataset
from ...families.contract import Family
from ...pipeline.denoiser import Denoiser
from ...runtime.activations.checkpointing import wrapped
from ...runtime.activations.recomputing import Work, lean
from ...runtime.arrangement import keeping
from ...runtime.attention.layer import attention_layers
from ...runtime.attention.trial import Shape
from ...runtime.counting import ByteCounter, bytes_of
from ...runtime.plans import CHECKPOINTED, LEAN, OFFLOADED, WHOLE, Costs, Passes
from ...runtime.streaming import streamable
from ..objectives.selection import objective_for
from ..optim.trial import state_bytes, tried_kind
from ..optim.updater import VALUES_AT_ONCE
from ..settings import TrainSettings

_META = torch.device("meta")
_CPU = torch.device("cpu")


def largest_batch(data: CachedDataset, settings: TrainSettings, token_side: int) -> Batch:
    """The batch with the most tokens, made of copies of one item."""
    items = data.dataset.items
    counts = Counter[tuple[object, int]]()
    first = dict[Any, int]()
    for index, item in enumerate(items):
        kind = item.shape, item.source.batch_size or settings.batch_size
        counts[kind] += item.repeats
        first.setdefault(kind, index)
    shape, size = max(counts, key=lambda kind: items[first[kind]].volume * min(kind[1], counts[kind]))
    samples = [Sample(first[shape, size], 0)] * min(size, counts[shape, size])
    return objective_for(settings).batches_from(data, load_batch(data, samples, settings.noise, token_side))[0]


def _trained(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def meta_twin(model: nn.Module) -> nn.Module:
    empties: dict[int, Any] = {id(buffer): buffer.to(_META) for buffer in model.buffers()}
    empties |= {id(p): nn.Parameter(torch.empty_like(p, device=_META), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, empties)


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


class _Call(NamedTuple):
    """One of a block's forward passes. An objective may make several."""

    args: tuple[Any, ...]
    has_grad: bool


class _Joined(torch.autograd.Function):
    """Stands in for a block: the tokens pass through, and gradients reach all else that it is given."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *others: Tensor) -> Tensor:
        ctx.others = others
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, *map(torch.empty_like, ctx.others)


def _passes_of_block(block: nn.Module, args: Sequence[Any], how: str, is_compiled: bool) -> Passes:
    """Measure one block's forward and backward pass. Its input counts for it, and its output for the next block."""
    size = bytes_of(args[:1])
    with ByteCounter() as counter:
        run = partial(lean, keeps_attention=True) if is_compiled and how == LEAN else partial(keeping, how)
        result = run(block, (args[0].clone(), *args[1:]))
        kept = counter.live - size
        if not result.requires_grad:
            return Passes(0, counter.peak)
        total = result.sum()
        del result
        total.backward()
    block.zero_grad()
    return Passes(kept, counter.peak + size)


@torch.no_grad()
def attention_shapes(
    family: Family[Any], twin: nn.Module, batch: Batch, settings: TrainSettings, dtype: torch.dtype
) -> list[Shape]:
    """The shapes of one block's attention, in a `meta_twin`."""
    blocks = family.blocks(twin)
    shapes = list[Shape]()

    def record(index: int, forward: Work, q: Tensor, k: Tensor, *rest: Any, **named: Any) -> Tensor:
        shapes.extend([Shape.of(q[:1], k)] * len(q) if settings.memory.split_attention else [Shape.of(q, k)])
        return torch.empty_like(q)

    with wrapped(attention_layers(blocks[:1]), record), wrapped(blocks[1:], lambda _, work, x, *rest, **named: x):
        objective_for(settings).losses(Denoiser(family, twin, _META, dtype), batch)
    return shapes


def optimizer_bytes(
    parameters: Sequence[nn.Parameter], settings: TrainSettings, device: torch.device = _CPU
) -> tuple[int, int]:
    """The bytes of the optimizer's state, and of its step's temporary tensors."""
    kind = tried_kind(settings, device)
    given = dict(settings.optimizer.arguments)
    values = sum(map(Tensor.numel, parameters))
    is_bf16 = settings.fine_tune.bf16_weights
    each = 4 * bool(settings.optimizer.ema_decay) + 2 * (is_bf16 and not settings.fine_tune.stochastic_rounding)
    is_chunked = not kind.all_at_once and (is_bf16 or settings.memory.fused_backward)
    at_once = min(values, VALUES_AT_ONCE) if is_chunked else values
    stepping = 8 * at_once * is_bf16 + 12 * max(map(Tensor.numel, parameters))
    if kind.is_listed:
        return values * (each + kind.state_bytes + 4 * (bool(given.get("amsgrad")) + ("beta1" in given))), stepping
    for_foreach = 8 * at_once  # many classes compute all their updates before they apply the first
    return values * each + state_bytes(settings.optimizer, kind, parameters), stepping + for_foreach


def survey(
    family: Family[Any],
    model: nn.Module,
    batch: Batch,
    settings: TrainSettings,
    dtype: torch.dtype,
    text_parts: Sequence[nn.Module] = (),
    shards: int = 1,
    device: torch.device = _CPU,
) -> Costs:
    """Measure a step of `model`, whose trainable parameters are set. `text_parts` may be streamed."""
    twin = meta_twin(model)
    calls = defaultdict[int, list[_Call]](list)
    blocks = family.blocks(twin)
    parameters = _trained(twin)
    if not (settings.text_encoder.is_in_use or any(map(_trained, family.text_parts(twin)))):
        batch = replace(batch, texts=[family.prepare_text(twin, batch.texts[0], _META, dtype)] * len(batch.texts))

    def pass_by(index: int, forward: Work, x: Tensor, *rest: Any) -> Tensor:
        calls[index].append(_Call(tree_map_only(Tensor, _leaf, (x, *rest)), torch.is_grad_enabled()))
        sources = [t for t in (*rest, *_trained(blocks[index])[:1]) if isinstance(t, Tensor) and t.requires_grad]
        return _Joined.apply(x, *sources)

    with torch.enable_grad(), wrapped(blocks, pass_by), ByteCounter() as counter:
        loss = objective_for(settings).losses(Denoiser(family, twin, _META, dtype), batch).sum()
        kept = counter.live
        loss.backward()
    twin.zero_grad()
    kinds = [
        [
            *((call.has_grad, call.args[0].shape, call.args[0].requires_grad) for call in calls[index]),
            *((name, p.shape, p.dtype, p.requires_grad) for name, p in one.named_parameters()),
        ]
        for index, one in enumerate(blocks)
    ]
    alike = [kinds.index(kind) for kind in kinds]

    @cache
    def counted(index: int, number: int, how: str) -> Passes:
        args, has_grad = calls[index][number]
        if has_grad and how == OFFLOADED:
            size = bytes_of(args[:1])
            held, peak = counted(index, number, CHECKPOINTED)
            return Passes(max(held - size, 0), peak + size)
        with torch.set_grad_enabled(has_grad):
            return _passes_of_block(blocks[index], args, how if has_grad else WHOLE, bool(settings.memory.compile))

    def block(index: int, how: str) -> Passes:
        """All passes keep their activations at once, and one at a time is at its peak."""
        passes = [counted(alike[index], number, how) for number in range(len(calls[index]))]
        kept = sum(one.kept for one in passes)
        return Passes(kept, kept + max(one.peak - one.kept for one in passes))

    gradients = bytes_of(parameters) // shards
    state, stepping = optimizer_bytes(parameters, settings, device)
    resident = (bytes_of(twin.parameters()) + state) // shards
    resident += 2 * max(bytes_of(one.parameters()) for one in blocks) * (shards > 1)
    left = [bytes_of(_trained(one)) // shards for one in blocks]
    if settings.memory.fused_backward:  # its steps come in the middle of the backward pass
        resident += stepping + min(gradients, VALUES_AT_ONCE * parameters[0].element_size())
        left = []
        gradients = 0
        stepping = 0
    elif settings.accumulation > 1 or settings.slider.pairs or objective_for(settings).auxiliary:
        resident = resident + gradients
        left = []
        gradients = 0
    return Costs(
        resident,
        [bytes_of(streamable(one)) for one in blocks],
        sum(bytes_of(streamable(part)) for part in text_parts),
        left,
        block,
        Passes(kept, counter.peak),
        gradients + stepping,
    )

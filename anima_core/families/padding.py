"""Texts that are padded with zero rows to 512, for networks that were trained to attend to that padding.

Each text must see exactly the padding that it would have alone, whatever else is in its batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.transfer import send

CONTEXT_ROWS = 512


class Context(NamedTuple):
    rows: Tensor
    mask: Tensor | None


def within(lengths: Sequence[int], device: torch.device) -> Tensor | None:
    if len(set(lengths)) == 1:
        return None
    return send(torch.arange(max(lengths)) < torch.tensor(lengths)[:, None], device)


def padded(rows: Tensor) -> Tensor:
    return F.pad(rows, (0, 0, 0, max(CONTEXT_ROWS - rows.shape[1], 0)))


def batch_context(rows: Tensor, lengths: Sequence[int]) -> Context:
    """Pad a batch of texts, each as if alone. `rows` is `[B, longest, width]`, with zeros after each text's end."""
    if not rows.is_cpu or rows.dtype not in (torch.float32, torch.bfloat16):
        return Context(padded(rows), within([max(length, CONTEXT_ROWS) for length in lengths], rows.device))
    # Zero rows have equal keys and values, so n of them are one with log(n) added to its score. A GPU
    # would lose more than this saves, because the added score rules out its fastest attention kernels.
    # In fp16 that one row's gradient would overflow.
    length = torch.tensor(lengths)[:, None]
    position = torch.arange(rows.shape[1] + 1)
    counts = (position < length) + (position == length) * (CONTEXT_ROWS - length).clamp(min=0)
    return Context(F.pad(rows, (0, 0, 0, 1)), counts.float().log())

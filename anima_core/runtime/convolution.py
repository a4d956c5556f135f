"""Convolutions that run in strips where the backend would unfold (im2col) their whole input, and exhaust VRAM."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .devices import backend_of

_UNFOLDED_VALUES = 1 << 25
"""The most elements that one call may unfold."""


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1, padding: int = 0) -> Tensor:
    """`F.conv2d`, on strips of rows if need be."""
    if not backend_of(x.device).unfolds_convolution(2, x.dtype):
        return F.conv2d(x, weight, bias, stride, padding)
    side = weight.shape[-1]
    count, _, height, width = x.shape
    rows, columns = ((length + 2 * padding - side) // stride + 1 for length in (height, width))
    result = x.new_empty(count, len(weight), rows, columns)
    step = max(_UNFOLDED_VALUES // (count * weight[0].numel() * columns), 1)
    for start in range(0, rows, step):
        first, last = start * stride - padding, (min(start + step, rows) - 1) * stride - padding + side
        margins = padding, padding, max(-first, 0), max(last - height, 0)
        strip = F.pad(x[:, :, max(first, 0) : last], margins)
        result[:, :, start : start + step] = F.conv2d(strip, weight, bias, stride)
    return result


class Conv2d(nn.Conv2d):
    """`nn.Conv2d` through `conv2d`. The kernel must be square."""

    def forward(self, x: Tensor) -> Tensor:
        layer: Any = self
        return conv2d(x, self.weight, self.bias, self.stride[0], layer.padding[0])


class Conv3d(nn.Conv3d):
    """`nn.Conv3d` for square kernels with no padding in time.

    If need be, each frame of the result is a 2-D convolution, with its input frames side by side as channels.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not backend_of(x.device).unfolds_convolution(3, x.dtype):
            return super().forward(x)
        layer: Any = self
        length = self.kernel_size[0]
        weight = self.weight.flatten(1, 2)
        windows = (x[:, :, start : start + length] for start in range(0, x.shape[2] - length + 1, self.stride[0]))
        frames = [conv2d(one.flatten(1, 2), weight, self.bias, self.stride[1], layer.padding[1]) for one in windows]
        return torch.stack(frames, dim=2)

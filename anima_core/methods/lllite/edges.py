"""Canny edge maps, with the thresholds of ComfyUI's Canny node."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_NEIGHBOURS = ((0, 1), (1, 1), (1, 0), (1, -1))
"""The step along the gradient, in rows and columns, for each eighth of a turn."""


def _filtered(image: Tensor, kernel: Tensor, padding: str) -> Tensor:
    reach = len(kernel) // 2
    return F.conv2d(F.pad(image[None], (reach,) * 4, padding), kernel[None, None])[0]


def canny(pixels: Tensor, low: float, high: float) -> Tensor:
    """Find the edges of a `[3, H, W]` image in 0..1, as `[H, W]` booleans."""
    bell = torch.exp(-(torch.arange(-2.0, 3) ** 2) / 2)
    grey = torch.tensordot(torch.tensor([0.299, 0.587, 0.114]), pixels, dims=1)
    blurred = _filtered(grey, torch.outer(bell, bell) / bell.sum() ** 2, "reflect")
    sobel = torch.outer(torch.tensor([1.0, 2, 1]), torch.tensor([-1.0, 0, 1]))
    across, down = (_filtered(blurred, kernel, "replicate") for kernel in (sobel, sobel.T))
    strength = torch.hypot(across, down)
    turn = (torch.atan2(down, across) * 4 / math.pi).round().long() % 4

    padded = F.pad(strength, (1,) * 4)
    is_peak = torch.zeros_like(turn, dtype=torch.bool)
    for index, (rows, columns) in enumerate(_NEIGHBOURS):
        ahead, behind = (padded.roll((way * rows, way * columns), (0, 1))[1:-1, 1:-1] for way in (1, -1))
        is_peak |= (turn == index) & (strength > ahead) & (strength >= behind)

    weak = is_peak & (strength > low)
    edges = is_peak & (strength > high)
    while not torch.equal(grown := weak & _with_neighbours(edges), edges):
        edges = grown
    return edges


def _with_neighbours(marked: Tensor) -> Tensor:
    padded = F.pad(marked, (1,) * 4)
    rows = padded[:-2] | padded[1:-1] | padded[2:]
    return rows[:, :-2] | rows[:, 1:-1] | rows[:, 2:]

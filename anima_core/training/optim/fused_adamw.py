"""Checking PyTorch's fused AdamW on a GPU before the first step, since a wrong update cannot be undone."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ...base.errors import first_line


def _stepped(device: torch.device | str, fused: bool) -> Tensor:
    """Two steps. The fused kernel must also skip one between them by itself."""
    values = torch.linspace(-1, 1, 1001, device="cpu")
    parameter = nn.Parameter(values.to(device, copy=True))
    optimizer: Any = torch.optim.AdamW([parameter], 0.1, fused=fused)
    for step in (1, 2, 3) if fused else (1, 3):
        parameter.grad = (values * step).cos().to(device)
        if fused:
            optimizer.grad_scale = None
            optimizer.found_inf = torch.full((), float(step == 2), device=device)
        optimizer.step()
    return parameter.detach().cpu()


def fused_adamw_fault(device: torch.device) -> str:
    """Why fused AdamW cannot be used on this device, or nothing."""
    try:
        is_right = torch.allclose(_stepped(device, fused=True), _stepped("cpu", fused=False), atol=1e-4)
    except RuntimeError as error:
        return first_line(error)
    return "" if is_right else "it gives wrong results"

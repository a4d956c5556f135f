"""Everything that differs between PyTorch's device backends. No other module asks what kind of device it has."""

from __future__ import annotations

import torch

from ...base.errors import AnimaError, first_line
from .backend import Backend, Cpu, Meta
from .cuda import Cuda, Rocm
from .host import Host, use_host
from .mps import Mps
from .xpu import Xpu

__all__ = ["Backend", "Host", "backend_of", "default_backend", "pick_device", "use_host"]


def backend_of(device: torch.device | str) -> Backend:
    """Return a device's `Backend`. ROCm builds of PyTorch call their GPUs `cuda` too."""
    device = torch.device(device)
    backends = {"cuda": Rocm if torch.version.hip else Cuda, "xpu": Xpu, "mps": Mps, "cpu": Cpu, "meta": Meta}
    return backends.get(device.type, Backend)(device)


def default_backend() -> Backend:
    available = {"cuda": torch.cuda, "xpu": torch.xpu, "mps": torch.backends.mps}
    return backend_of(next((name for name, module in available.items() if module.is_available()), "cpu"))


def pick_device(name: str = "auto") -> torch.device:
    """Return the named device with its index, after running a kernel on it. `auto` is the first GPU, or the CPU."""
    name = default_backend().device.type if name == "auto" else name
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise AnimaError(f"PyTorch cannot use the device {name!r} here: {first_line(error)}.") from error

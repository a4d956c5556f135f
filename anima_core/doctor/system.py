"""The versions and the hardware that a bug report needs."""

from __future__ import annotations

import platform
from contextlib import suppress
from importlib import metadata

import psutil
import torch

from .. import __version__
from ..runtime.devices import Backend, default_backend

_PACKAGES = ("transformers", "triton", "triton-windows", "flash-attn", "xformers", "sageattention", "bitsandbytes")


def software() -> dict[str, str]:
    installed = []
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            installed.append(f"{package} {metadata.version(package)}")
    ram = psutil.virtual_memory()
    return {
        "anima-nodes": __version__,
        "system": f"{platform.system()} {platform.release().partition('-')[0]}, Python {platform.python_version()}",
        "ram": f"{ram.total / 2**30:.1f} GiB, {ram.available / 2**30:.1f} available",
        "pytorch": str(torch.__version__),
        "packages": ", ".join(installed),
    }


def hardware(backend: Backend) -> dict[str, str]:
    facts = backend.describe()
    if not default_backend().is_gpu:
        is_built = (
            torch.version.cuda or torch.version.hip or torch.backends.mps.is_built() or "xpu" in torch.__version__
        )
        facts["gpu"] = (
            "none that PyTorch can use; check the driver" if is_built else "none: this PyTorch is a CPU build"
        )
    return facts

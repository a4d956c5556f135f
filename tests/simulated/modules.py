"""What `torch.cuda`, `torch.xpu`, `torch.mps` and the system say of the machine.

Where a function checks its arguments in Python, the real one runs and only the C++ beneath it is replaced.
"""

import platform
import sys
from types import SimpleNamespace

import psutil
import torch

from .machines import GIB


def _always(value):
    return lambda *args, **options: value


def _but_for_packages(value, true):
    """Installed packages would load the other system's libraries."""
    return lambda: true if "site-packages" in sys._getframe(1).f_code.co_filename else value


def _discrete(simulation):
    machine, vram, streams = simulation.machine, simulation.vram, simulation.streams
    module, kind, (major, minor) = getattr(torch, machine.kind), machine.kind, machine.capability
    properties = SimpleNamespace(name=machine.gpu, total_memory=machine.total, major=major, minor=minor)
    vars(properties).update(gcnArchName=f"{machine.gfx}:xnack-", driver_version="1.6", has_fp16=True)

    def synchronize(*device):
        simulation.require_alive()
        streams.synchronize()

    def empty_cache():
        simulation.require_alive()
        vram.empty_cache()

    def set_fraction(fraction, device):
        simulation.require_alive()
        vram.set_fraction(fraction)

    functions = {
        "_initialized": True,
        "is_available": _always(True),
        "device_count": _always(1),
        "current_device": _always(0),
        "set_device": _always(None),
        "_exchange_device": _always(0),
        "_maybe_exchange_device": _always(0),
        "manual_seed_all": _always(None),
        "is_current_stream_capturing": _always(False),
        "get_device_properties": _always(properties),
        "Stream": type("Stream", (), {"__new__": lambda cls, *args, **options: streams.new()}),  # annotations name it
        "stream": streams.using,
        "current_stream": lambda *device: streams.current,
        "synchronize": synchronize,
        "ipc_collect": _always(None),
    }
    yield from ((module, name, function) for name, function in functions.items())
    yield torch._C, f"_{kind}_getMemoryFraction", lambda device: vram.fraction()
    yield torch._C, f"_{kind}_setMemoryFraction", set_fraction
    yield torch._C, f"_{kind}_memoryStats", lambda device: vram.stats()
    yield torch._C, f"_{kind}_resetPeakMemoryStats", lambda device: vram.reset_peak()
    yield torch._C, f"_{kind}_emptyCache", empty_cache
    yield torch._C, "_host_emptyCache", simulation.pinned.empty_cache
    yield torch.accelerator, "current_stream", functions["current_stream"]
    yield torch.accelerator, "empty_host_cache", simulation.pinned.empty_cache


def _cuda(simulation):
    machine = simulation.machine
    yield torch.cuda, "mem_get_info", lambda *device: simulation.vram.free_and_total()
    yield torch.cuda, "set_sync_debug_mode", lambda mode: setattr(simulation, "sync_debug_mode", mode)
    yield torch._C, "_cuda_getAllocatorBackend", _always(machine.allocator)
    yield torch.version, "cuda", None if machine.gfx else torch.version.cuda or "13.0"
    yield torch.version, "hip", "7.1.0" if machine.gfx else None  # with it, torch/cuda/__init__.py always reports bf16
    yield torch.backends.cudnn, "version", _always(machine.cudnn)


def _xpu(simulation):
    """The free memory leaves out what this process holds: PyTorch's issue 161381."""
    machine = simulation.machine
    yield (
        torch._C,
        "_xpu_getMemoryInfo",
        _always((int(machine.total - machine.taken + machine.unreported), machine.total)),
    )


def _mps(simulation):
    vram = simulation.vram
    yield torch.backends.mps, "is_available", _always(True)
    yield torch.backends.mps, "is_macos_or_newer", _always(True)
    yield torch.mps, "recommended_max_memory", _always(simulation.machine.total)
    yield torch.mps, "current_allocated_memory", lambda: vram.allocated
    yield torch.mps, "driver_allocated_memory", lambda: vram.reserved
    yield torch.mps, "empty_cache", vram.empty_cache
    yield torch.mps, "synchronize", _always(None)


def module_patches(simulation):
    """Each `(owner, name, replacement)`."""
    machine = simulation.machine
    total, real = int(machine.ram_gib * GIB), psutil.virtual_memory()
    yield psutil, "virtual_memory", _always(real._replace(total=total, available=total - 6 * GIB))
    yield platform, "system", _but_for_packages(machine.system, platform.system())
    yield platform, "release", _always("1")
    yield platform, "win32_ver", _always(("11" * machine.is_windows, "", "", ""))
    for kind, module in {"cuda": torch.cuda, "xpu": torch.xpu, "mps": torch.backends.mps}.items():
        if kind != machine.kind:
            yield module, "is_available", _always(False)
    if machine.kind != "mps":
        yield from _discrete(simulation)
    yield from {"cuda": _cuda, "xpu": _xpu, "mps": _mps}[machine.kind](simulation)

"""Cache, train and sample Anima models in plain PyTorch. Names are imported on first use, and PyTorch with them."""

from typing import Any

from .base import moved

__version__ = "0.1.0"

_API = {
    "AnimaError": "base.errors",
    "Cancelled": "base.errors",
    "Callback": "training.callbacks.base",
    "LoraSettings": "adapters.settings",
    "Targets": "adapters.settings",
    "Buckets": "data.media.buckets",
    "ClipSettings": "data.media.clips",
    "to_image": "data.media.images",
    "Source": "data.sources.dataset",
    "scan": "data.sources.scan",
    "open_model": "families",
    "register": "families",
    "Family": "families.contract",
    "read_run_file": "interop.run_file",
    "cache_run": "jobs.caching",
    "train_run": "jobs.runs",
    "sample_files": "jobs.sampling",
    "SampleSettings": "sampling.euler",
    "NoiseSettings": "sampling.flow",
    "LiveRun": "training.callbacks.live",
    "MemorySettings": "training.memory.settings",
    "OptimizerSettings": "training.optim.settings",
    "ModelFiles": "training.run",
    "Run": "training.run",
    "OutputSettings": "training.settings",
    "TrainSettings": "training.settings",
}
__all__ = [*_API]  # noqa: PLE0604

moved.install()


def __getattr__(name: str) -> Any:
    if name not in _API:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return moved.resolve(f"{_API[name]}.{name}")

"""Cache, train and sample Anima models in plain PyTorch. Names are imported on first use, and PyTorch with them."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .base.errors import AnimaError, Cancelled
    from .data.media.buckets import Buckets
    from .data.media.clips import ClipSettings
    from .data.media.images import to_image
    from .data.media.video_output import write_sample
    from .data.sources.dataset import Source
    from .data.sources.scan import scan
    from .evaluation.settings import EvaluationSettings
    from .families import open_model, register
    from .families.contract import Family
    from .families.latent_space import LatentSpace
    from .interop.run_file import read_run_file
    from .jobs.auto.job import auto_lora
    from .jobs.auto.request import Places, Request
    from .jobs.caching import cache_run
    from .jobs.evaluating import evaluate_run, likeness
    from .jobs.sampling import sample_files
    from .jobs.sweeps.comparing_runs import compare_runs
    from .jobs.sweeps.running import sweep_run_file
    from .jobs.training import train, train_run
    from .methods.lora.settings import LoraSettings, Targets
    from .pipeline.file_models import FileModels
    from .pipeline.model_files import LoadOptions, ModelFiles
    from .pipeline.models import Models
    from .pipeline.pipeline import Pipeline
    from .pipeline.prompts import Prompt
    from .runs.folder import RunFolder
    from .runs.lora_file import LoraFile
    from .sampling.euler import SampleSettings
    from .sampling.flow import NoiseSettings
    from .training.callbacks.base import Callback
    from .training.callbacks.live import LiveRun
    from .training.checkpoints.saved import checkpoints_of_run
    from .training.memory.settings import MemorySettings
    from .training.optim.settings import OptimizerSettings
    from .training.run import Run
    from .training.settings import OutputSettings, TrainSettings

__version__ = "0.1.0"

_MODULES = {
    "base.errors": "AnimaError Cancelled",
    "data.media.buckets": "Buckets",
    "data.media.clips": "ClipSettings",
    "data.media.images": "to_image",
    "data.media.video_output": "write_sample",
    "data.sources.dataset": "Source",
    "data.sources.scan": "scan",
    "evaluation.settings": "EvaluationSettings",
    "families": "open_model register",
    "families.contract": "Family",
    "families.latent_space": "LatentSpace",
    "interop.run_file": "read_run_file",
    "jobs.caching": "cache_run",
    "jobs.auto.job": "auto_lora",
    "jobs.auto.request": "Places Request",
    "jobs.evaluating": "evaluate_run likeness",
    "jobs.sampling": "sample_files",
    "jobs.sweeps.comparing_runs": "compare_runs",
    "jobs.sweeps.running": "sweep_run_file",
    "jobs.training": "train train_run",
    "methods.lora.settings": "LoraSettings Targets",
    "pipeline.file_models": "FileModels",
    "pipeline.model_files": "LoadOptions ModelFiles",
    "pipeline.models": "Models",
    "pipeline.pipeline": "Pipeline",
    "pipeline.prompts": "Prompt",
    "runs.folder": "RunFolder",
    "runs.lora_file": "LoraFile",
    "sampling.euler": "SampleSettings",
    "sampling.flow": "NoiseSettings",
    "training.callbacks.base": "Callback",
    "training.callbacks.live": "LiveRun",
    "training.checkpoints.saved": "checkpoints_of_run",
    "training.memory.settings": "MemorySettings",
    "training.optim.settings": "OptimizerSettings",
    "training.run": "Run",
    "training.settings": "OutputSettings TrainSettings",
}
_API = {name: module for module, names in _MODULES.items() for name in names.split()}
__all__ = [*_API]  # noqa: PLE0604


def __getattr__(name: str) -> object:
    if name not in _API:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_API[name]}", __name__), name)

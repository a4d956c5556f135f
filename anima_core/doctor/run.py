"""Running the checks in order. One that raises has failed, and the others still run."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..base.callbacks import QUIET, Observer, stop_if_asked
from ..base.errors import AnimaError, Cancelled, first_line
from ..base.files import unused
from ..base.marks import SAMPLE
from ..data.media.video_output import write_sample
from ..jobs.sampling import prompt_for
from ..pipeline.file_models import FileModels
from ..pipeline.model_files import ModelFiles
from ..pipeline.pipeline import Pipeline
from ..runtime.devices import backend_of, pick_device
from ..runtime.memory import claimed, free_device_memory, is_out_of_memory
from ..runtime.precision import name_of
from ..sampling.euler import SampleSettings
from . import synthetic, system
from .device_checks import device_checks
from .file_checks import NEGATIVE, PROMPT, file_checks, stand_ins
from .report import Check, Report, anonymous
from .target import Checks, Finding, Target
from .training_checks import training_checks


@dataclass(frozen=True)
class _StopsOnly:
    """The checks' own progress and notes would bury the doctor's."""

    observer: Observer

    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None:
        return None

    def note(self, message: str) -> None:
        return None

    def should_stop(self) -> bool:
        return self.observer.should_stop()


def _finding(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except Cancelled:
        raise
    except AnimaError as error:
        return False, str(error)
    except Exception as error:
        if is_out_of_memory(error):
            return False, "it ran out of memory"
        return False, f"{type(error).__name__}: {first_line(error)}"


def diagnose(
    device: str = "auto",
    observer: Observer = QUIET,
    more: Callable[[Target], Checks] = lambda target: {},
    private: Mapping[str, str] | None = None,
) -> Report:
    """Check this machine. `more` gives further checks, and `private` the texts that they must not show."""
    report = Report(system.software())
    started = time.monotonic()
    targets = list[Target]()

    def record(name: str, check: Callable[[], Finding]) -> None:
        ok, detail = _finding(check)
        report.checks.append(Check(name, ok, anonymous(detail, private)))
        gc.collect()
        free_device_memory()

    def reach_device() -> Finding:
        backend = backend_of(pick_device(device))
        dtype = backend.auto_dtype()
        sizes = synthetic.ON_A_GPU if backend.is_gpu else synthetic.ON_A_CPU
        report.system |= system.hardware(backend) | {"dtype": name_of(dtype)}
        report.has_gpu = backend.is_gpu
        targets.append(Target(backend, dtype, sizes, report, _StopsOnly(observer)))
        return True, f"PyTorch computes on {backend.device}"

    def as_in_training(check: Callable[[], Finding]) -> Finding:
        with torch.inference_mode(False), torch.enable_grad(), claimed(targets[0].device):
            return check()

    record("device", reach_device)
    for target in targets:
        own = device_checks(target) | training_checks(target)
        checks = {name: partial(as_in_training, check) for name, check in own.items()} | more(target)
        for done, (name, check) in enumerate(checks.items()):
            observer.progress("Checking", done, len(checks), name)
            stop_if_asked(observer)
            record(name, check)
        observer.progress("Checking", len(checks), len(checks))
    report.figures["doctor_s"] = round(time.monotonic() - started, 1)
    return report


def diagnose_with_files(files: ModelFiles, folder: Path, device: str = "auto", observer: Observer = QUIET) -> Report:
    """Also check those model files that are given. With all three, an image is drawn into `folder`."""

    def draw(side: int, settings: SampleSettings) -> Tensor:
        quiet = _StopsOnly(observer)
        prompt = replace(prompt_for(NEGATIVE, (side, side), settings), prompt=PROMPT)
        return next(Pipeline(FileModels(files, device, quiet)).draw([prompt], quiet))

    def keep(pixels: Tensor) -> str:
        path = unused(folder, "anima_doctor", ".png")
        write_sample(path, pixels, 0, mark=SAMPLE)
        return f"Look at {path.name}: it should show a red star"

    return diagnose(device, observer, partial(file_checks, files, draw, keep), stand_ins(files))

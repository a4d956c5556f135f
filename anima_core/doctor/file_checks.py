"""Checks of the user's own model files."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

from torch import Tensor

from ..data.sources.index import digest_of
from ..families.anima.family import ANIMA
from ..jobs.download import PUBLISHED
from ..pipeline.model_files import ModelFiles
from ..sampling.euler import SampleSettings
from ..weights.pretrained import open_pretrained
from .target import Checks, Finding, Target

PROMPT = f"{ANIMA.prompts.prefix}, a red star on a white background"
NEGATIVE = ANIMA.prompts.negative
Draw = Callable[[int, SampleSettings], Tensor]
"""From a side in pixels to `[3, 1, H, W]` in -1..1, for `PROMPT`."""


def named_files(files: ModelFiles) -> dict[str, Path]:
    named = {"model file": files.model, "text encoder file": files.text_encoder, "VAE file": files.vae}
    return {role: path for role, path in named.items() if path}


def stand_ins(files: ModelFiles) -> dict[str, str]:
    """What a report says for each file, whose name may be private too."""
    return {text: f"the {role}" for role, path in named_files(files).items() for text in (str(path), path.name) if text}


def _file(path: Path, target: Target) -> Finding:
    """Any other file that opens may be a fine-tune. One with a published name must be that file."""
    count = len(open_pretrained(path)[0].entries)
    if path.is_dir():
        return True, f"a folder with {count} tensors"
    digest = digest_of(path, target.observer)
    names = {file.sha256: Path(file.path) for file in PUBLISHED}
    if digest in names:
        return True, f"it is the published {names[digest].stem}"
    if path.name in (name.name for name in names.values()):
        return False, f"it has the name of {path.stem}, but another SHA-256 ({digest[:16]}). Download it again"
    return True, f"not a published file; it has {count} tensors, and the SHA-256 {digest[:16]}"


def _image(draw: Draw, keep: Callable[[Tensor], str], target: Target) -> Finding:
    side = target.sizes.sample_side
    steps = target.sizes.sample_steps
    pixels = draw(side, SampleSettings(steps))
    if not pixels.isfinite().all():
        return False, "it has NaN values"
    is_blank = float(pixels.flatten(1).std(1).max()) < 0.01
    return not is_blank, f"{'it is blank' if is_blank else 'drawn'} at {side} px in {steps} steps. {keep(pixels)}"


def file_checks(files: ModelFiles, draw: Draw, keep: Callable[[Tensor], str], target: Target) -> Checks:
    """With all three files it draws an image. `keep` takes that, and says where to look at it."""
    named = named_files(files)
    checks: Checks = {role: partial(_file, path, target) for role, path in named.items()}
    return checks | ({"image": partial(_image, draw, keep, target)} if len(named) == 3 else {})

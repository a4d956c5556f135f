"""Running the automatic job with Anima's recipe on the toy model's encoders, and noting each call to a network."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor

from anima_core import Callback, FileModels, Places, Request, auto_lora, open_model
from anima_core.demo import miniature
from anima_core.evaluation.scoring.report import Report
from anima_core.families.anima.config import AnimaConfig
from anima_core.families.anima.dit import AnimaDiT
from anima_core.families.anima.family import Anima
from anima_core.families.anima.profile import PROFILE
from anima_core.families.wan_vae.codec import WanCodec
from anima_core.jobs import fitting
from anima_core.jobs.auto import correcting
from anima_core.pipeline.models import Decoder
from anima_core.pipeline.pipeline import Pipeline
from anima_core.training import trainer
from anima_core.training.callbacks.evaluation import EvaluationCallback
from anima_core.training.objectives.preservation import Preservation
from benchmarks.rig.setup import Setup

from .costs import REAL, Call

STEPS = 1500
_IMAGES = 30
_TOY = AnimaConfig.of(open_model(miniature.MODEL)[1])
TIMED = replace(REAL, depth=1, context_width=_TOY.context_width, adapter=_TOY.adapter)
_STAGES = {"caption": "caching", "train": "caching", "choose": "choosing", "pack": "published samples"}


class Log(Callback):
    def __init__(self) -> None:
        self.stage = "caching"
        self.calls = defaultdict[str, Counter[Call]](Counter)
        self.seconds = defaultdict[str, float](float)
        self.forecasts: list[tuple[int, float, float]] = []
        """The step, the time, and the seconds that it said were left: at the start, and at a tenth of the steps."""
        self.end = time.monotonic()
        self._step = 0
        self._total = 0

    def enter(self, stage: str) -> str:
        """Returns the stage that it leaves."""
        now = time.monotonic()
        left = self.stage
        self.seconds[left] += now - self.end
        self.stage = stage
        self.end = now
        return left

    def add(self, kind: str, latents: Tensor | None = None) -> None:
        self.calls[self.stage][Call(kind, () if latents is None else (len(latents), *latents.shape[-2:]))] += 1

    def on_stage(self, stage: str) -> None:
        self.enter(_STAGES[stage])

    def on_train_begin(self, trainer: Any) -> None:
        self._total = trainer.total_steps
        self.enter("training")

    def on_log(self, step: int, values: Mapping[str, float]) -> None:
        self._step = step

    def on_time_left(self, seconds: float) -> None:
        if self._step in (0, self._total // 10):
            self.forecasts.append((self._step, time.monotonic(), seconds))


def _dataset(folder: Path) -> Path:
    folder.mkdir(parents=True)
    for number in range(_IMAGES):
        grain = Image.effect_noise((16, 16), 60).convert("RGB")
        grain.resize((1024, 1024)).save(folder / f"{number}.jpg")
        (folder / f"{number}.txt").write_text(f"safe, no humans, shape {number}")
    return folder


def _model(path: Path, config: AnimaConfig) -> Path:
    with torch.device("meta"):
        model = AnimaDiT(config)
    save_file(Setup(1, 16, precision="fp32").filled(model).state_dict(), path)
    return path


def _watch(stack: ExitStack, log: Log, is_timed: bool) -> None:
    def patch(owner: Any, name: str, around: Callable[..., Any]) -> None:
        usual = getattr(owner, name)
        stack.enter_context(mock.patch.object(owner, name, lambda *args, **more: around(usual, *args, **more)))

    def staged(stage: str) -> Callable[..., Any]:
        def around(usual: Any, *args: Any) -> Any:
            outer = log.enter(stage if stage != "preservation" or not is_timed else log.stage)
            try:
                return usual(*args)
            finally:
                log.enter(outer)

        return around

    def noted(kind: str) -> Callable[..., Any]:
        def around(usual: Any, *args: Any, **more: Any) -> Any:
            log.add(kind)
            return usual(*args, **more)

        return around

    def velocity(usual: Any, family: Anima, model: AnimaDiT, noisy: Tensor, sigma: Tensor, condition: Any) -> Tensor:
        if not noisy.is_meta:
            log.add("step" if torch.is_grad_enabled() else "pass", noisy)
        if is_timed or noisy.is_meta:
            return usual(family, model, noisy, sigma, condition)
        return usual(family, model, noisy[..., :2, :2], sigma, condition)[..., :1, :1].expand_as(noisy)

    def encode(usual: Any, codec: WanCodec, pieces: Any, shape: Any, chunk_size: int) -> Tensor:
        log.add("encode", latents := torch.randn(shape[0], 16, 1, shape[3] // 8, shape[4] // 8))
        return latents

    def decode(usual: Any, codec: WanCodec, raw: Tensor, chunk_size: int) -> Tensor:
        log.add("decode", raw)
        return raw[:, :3].repeat_interleave(8, -1).repeat_interleave(8, -2).clamp(-1, 1)

    patch(Anima, "profile", lambda *unused: replace(PROFILE, tagger=""))
    patch(Anima, "velocity", velocity)
    patch(WanCodec, "_encode", encode)
    patch(WanCodec, "_decode", decode)
    patch(trainer, "measure_rate", staged("rate test"))
    patch(Preservation, "losses", staged("preservation"))
    patch(EvaluationCallback, "_draw", staged("scoring"))
    patch(fitting, "load_denoiser", noted("move denoiser"))
    patch(Pipeline, "_loaded", noted("move denoiser"))
    patch(FileModels, "_load_text_encoder", noted("move text encoder"))
    patch(Decoder, "_on_device", noted("move VAE"))
    patch(correcting, "may_correct", lambda *unused: False)
    stack.enter_context(mock.patch.object(Report, "has_learned", True))


def record(work: Path, kind: str, keys: Mapping[str, Any], is_timed: bool = False) -> Log:
    from transformers import Dinov2Config, Dinov2Model

    folder = _dataset(work / "images")
    Dinov2Model(Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1)).save_pretrained(work / "dino")
    model = _model(work / "model.safetensors", TIMED if is_timed else replace(_TOY, depth=1))
    keys = {"max_train_steps": STEPS, "evaluation_encoder": str(work / "dino"), **keys}
    request = Request(folder, kind, "zorbo", force=True, keys=keys)
    log = Log()
    with ExitStack() as stack:
        _watch(stack, log, is_timed)
        auto_lora(
            request, FileModels(replace(miniature.FILES, model=model), "cpu"), Places(work, work / "cache", work), log
        )
    log.enter("")
    return log

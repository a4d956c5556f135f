"""Scoring and drawing the runs of a comparison with the workflow's own models."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ...anima_core import EvaluationSettings, Family
from ...anima_core.base.callbacks import QUIET, stop_if_asked
from ...anima_core.base.encoders import ControlEncoder
from ...anima_core.data.sources.dataset import Dataset
from ...anima_core.evaluation.preview_prompts import control_key, encode_controls
from ...anima_core.evaluation.prompts import Prompt
from ...anima_core.evaluation.scoring.report import Report
from ...anima_core.evaluation.settings import FastSampling
from ...anima_core.jobs.comparing import start_controls
from ...anima_core.jobs.evaluating import require_likeness
from ...anima_core.jobs.sweeps.comparing import ComparedRun
from ...anima_core.training.checkpoints.saved import checkpoints_of_run
from ..host.encoders import codec_of
from ..host.progress import NodeObserver
from ..host.runs import FoundRun
from ..settings.evaluation import EvaluationOptions
from .drawing import CheckpointSampler
from .evaluating import evaluation_of


class _Drawing(NamedTuple):
    prompts: Sequence[Prompt]
    total_steps: int


@dataclass(frozen=True)
class HostStudio:
    family: Family[Any]
    model: Any
    text_encoder: Any
    vae: Any
    control: ControlEncoder | None
    kinds: Mapping[str, str]
    """By the run's name: `loras` or `diffusion_models`."""
    observer: NodeObserver
    fast: FastSampling | None = None
    """For scoring."""

    def _sampler(
        self, compared: ComparedRun, job: Any, controls: Any, fast: FastSampling | None = None
    ) -> CheckpointSampler:
        models, is_adapter = (self.model, self.text_encoder), self.kinds[compared.row.name] == "loras"
        return CheckpointSampler(self.family, *models, is_adapter, job, controls, self.observer, fast=fast)

    def _decode(self, latents: Tensor) -> Tensor:
        stop_if_asked(self.observer)
        return codec_of(self.vae, 0, QUIET, space=self.family.latent_space).decode_raw(latents)

    def score(self, compared: ComparedRun, dataset: Dataset, settings: EvaluationSettings) -> Report:
        result = compared.row.path
        assert result
        if compared.run:
            require_likeness(compared.run.settings)
        found = FoundRun(self.kinds[compared.row.name], result, checkpoints_of_run(result))
        models, options = (self.model, self.text_encoder, self.vae), EvaluationOptions(settings)
        job = evaluation_of(found, models, dataset, options, settings.max_checkpoints, self.observer, self.fast)
        return job.run(self._sampler(compared, job, {}, self.fast), self._decode, self.observer)

    def draw(
        self, compared: ComparedRun, weights: Path | None, prompts: Sequence[Prompt], dataset: Dataset | None
    ) -> Iterator[Tensor]:
        controls = {}
        if self.control and dataset:
            encoded = encode_controls(prompts, dataset, self.control, self.observer.note)
            controls = {prompt: encoded[control_key(prompt)] for prompt in prompts}
        elif self.control:
            controls = start_controls(prompts, self.control, None)
        sample = self._sampler(compared, _Drawing(prompts, sum(p.sample_steps for p in prompts)), controls)
        return (self._decode(latents)[0] for latents in sample(weights, 1))

"""Sampling a list of prompts with a stock MODEL, and with each checkpoint of a run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from ...anima_core import Family, SampleSettings
from ...anima_core.base.callbacks import QUIET
from ...anima_core.base.encoders import Control
from ...anima_core.evaluation.prompts import Prompt
from ...anima_core.evaluation.settings import FastSampling
from ...anima_core.families.generate import empty_latents
from ...anima_core.methods.lora.files import open_adapter
from ...anima_core.methods.lora.strengths import Strengths
from ..host.encoders import Conditioning, text_encoder_of
from ..host.loras import model_with_adapter, text_encoder_with_adapter
from ..host.progress import NodeObserver
from ..host.sampling import sample, with_control
from ..host.weights import load_checkpoint


class Sampled(Protocol):
    """A job that has images to be sampled."""

    @property
    def prompts(self) -> Sequence[Prompt]: ...

    @property
    def total_steps(self) -> int: ...


@dataclass
class CheckpointSampler:
    """The `sample` of `Comparison.draw`. One progress bar covers all calls."""

    family: Family[Any]
    model: Any
    text_encoder: Any
    is_adapter: bool
    comparison: Sampled
    controls: Mapping[Prompt, Control]
    observer: NodeObserver
    done: int = 0
    fast: FastSampling | None = None

    def _encoded(self, text_encoder: Any) -> dict[str, Conditioning]:
        encoder = text_encoder_of(text_encoder, self.family)
        texts = {text for p in self.comparison.prompts for text in (p.prompt, p.negative_prompt)}
        return {text: encoder.conditioning(text) for text in texts}

    @cached_property
    def _base_texts(self) -> dict[str, Conditioning]:
        return self._encoded(self.text_encoder)

    def _note_once(self, message: str) -> None:
        if message not in self.observer.notes:
            self.observer.note(message)

    def _on_step(self, step: int) -> None:
        self.observer.progress("Drawing", self.done + step, self.comparison.total_steps)

    def __call__(self, checkpoint: Path | None, strength: float) -> list[Tensor]:
        family, model, text_encoder, results = self.family, self.model, self.text_encoder, []
        if checkpoint and self.is_adapter:
            file = open_adapter(checkpoint, family)
            model = model_with_adapter(model, file, Strengths(strength), self._note_once)
            text_encoder = text_encoder_with_adapter(text_encoder, file, Strengths(strength))
        elif checkpoint:
            model = load_checkpoint(family, checkpoint, QUIET)
        if self.fast and self.fast.lora:
            few_step = open_adapter(self.fast.lora, family)
            model = model_with_adapter(model, few_step, Strengths(self.fast.strength), self._note_once)
        texts = self._base_texts if text_encoder is self.text_encoder else self._encoded(text_encoder)
        for p in self.comparison.prompts:
            start = {"samples": empty_latents(family, p.width, p.height, frames=p.frame_count)}
            settings = SampleSettings(p.sample_steps, p.scale, p.flow_shift, seed=p.seed)
            positive, negative = texts[p.prompt], texts[p.negative_prompt]
            if p in self.controls:
                positive, negative = (with_control(family, text, self.controls[p]) for text in (positive, negative))
            results.append(sample(model, positive, negative, start, settings, self._on_step, family)["samples"])
            self.done += p.sample_steps
        return results

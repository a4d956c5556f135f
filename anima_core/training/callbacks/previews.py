"""Images and videos of how the training is going. They leave the run as it would be, even when they fail."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...base.callbacks import Observer
from ...base.encoders import Control, EncodedText, TextEncoder
from ...base.errors import AnimaError
from ...base.marks import preview_mark
from ...data.media.video_output import suffix_for, write_sample
from ...data.sources.outputs import PREVIEW_FOLDER
from ...evaluation.preview_prompts import ControlKey, control_key
from ...evaluation.prompts import Prompt
from ...families.contract import Family
from ...families.generate import empty_latents, generate, sampling_memory
from ...runtime.memory import free_device_memory, is_out_of_memory
from ...sampling.euler import SampleSettings
from ..distributed.engines import Engine

FOLDER = PREVIEW_FOLDER


@dataclass(frozen=True)
class PreviewKit:
    """What previews need of the encoders, so that the text encoder is gone before training starts."""

    texts: Mapping[str, EncodedText]
    decode: Callable[[Tensor], Tensor]
    decoding_memory: Callable[[Tensor], int] = lambda latents: 0
    """The least that `decode` can do with, in bytes on the device."""
    controls: Mapping[ControlKey, Control] = field(default_factory=dict)
    """From `encode_controls`, for a model that takes them."""

    def least_memory(self, family: Family[Any], model: nn.Module, prompts: Iterable[Prompt], dtype: torch.dtype) -> int:
        sizes = [empty_latents(family, p.width, p.height, frames=p.frame_count or 1) for p in prompts]
        sampling = (sampling_memory(family, model, latents.shape, dtype, together=False) for latents in sizes)
        return max([0, *sampling, *map(self.decoding_memory, sizes)])


def encode_prompts(prompts: Iterable[Prompt], encoder: TextEncoder) -> dict[str, EncodedText]:
    """One at a time, as a sampler's graph does."""
    texts = dict.fromkeys(text for prompt in prompts for text in (prompt.prompt, prompt.negative_prompt))
    return {text: encoder.encode([text], literal=False)[0] for text in texts}


@dataclass
class Previewer:
    family: Family[Any]
    model: nn.Module
    engine: Engine
    dtype: torch.dtype
    prompts: list[Prompt]
    kit: PreviewKit
    result: Path
    writes: bool = True
    run_id: str = ""
    _complaints: set[str] = field(default_factory=set)

    def paths(self, step: int) -> list[Path]:
        names = (f"{n:02}-seed{p.seed}{suffix_for(p.frame_count)}" for n, p in enumerate(self.prompts, 1))
        return [self.result.parent / FOLDER / f"{self.result.stem}-step{step:06}-{name}" for name in names]

    def _latents(self, prompt: Prompt, observer: Observer) -> Tensor | AnimaError:
        """An error is handed back, because sharded modules must see their forward pass end."""
        positive, negative = ([self.kit.texts[text]] for text in (prompt.prompt, prompt.negative_prompt))
        settings = SampleSettings(prompt.sample_steps, prompt.scale, prompt.flow_shift, seed=prompt.seed)
        start = empty_latents(self.family, prompt.width, prompt.height, frames=prompt.frame_count or 1)
        controls = [control for key, control in self.kit.controls.items() if key == control_key(prompt)]
        try:
            together = False if self.engine.shards else None  # all processes must make the same calls
            return generate(
                self.family, self.model, positive, negative, start, settings, self.dtype, observer, together, controls
            )
        except AnimaError as error:
            return error

    def _draw(self, prompt: Prompt, path: Path, observer: Observer) -> str:
        """Returns what went wrong, if anything did."""
        in_step_with_others = self.engine.shards
        try:
            latents = self.engine.look(lambda: self._latents(prompt, observer))
            in_step_with_others = False
            if isinstance(latents, AnimaError):
                return str(latents)
            if self.writes:
                write_sample(path, self.kit.decode(latents)[0], self.family.frame_rate, mark=preview_mark(self.run_id))
        except (AnimaError, RuntimeError, MemoryError) as error:
            if in_step_with_others:
                raise
            size = f"{prompt.width}x{prompt.height}" + f" and {prompt.frame_count} frames" * (prompt.frame_count > 1)
            return f"At {size} it ran out of memory; make it smaller." if is_out_of_memory(error) else str(error)
        return ""

    def draw(self, step: int, observer: Observer) -> Iterator[tuple[int, Path]]:
        """Yields each prompt's index with its image."""
        for index, (prompt, path) in enumerate(zip(self.prompts, self.paths(step), strict=True)):
            complaint = self._draw(prompt, path, observer)
            free_device_memory()
            if not complaint:
                yield index, path
            elif complaint not in self._complaints:
                self._complaints.add(complaint)
                observer.note(f"Preview {index + 1} was left out at step {step}, and the run goes on. {complaint}")

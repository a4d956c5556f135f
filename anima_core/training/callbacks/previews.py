"""Sample images and videos during training. They never change the run, even when they fail."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...base.callbacks import Observer
from ...base.encoders import PIXELS, REPAINT, Control, EncodedText, TextEncoder
from ...base.errors import AnimaError, Cancelled, first_line
from ...base.marks import preview_mark
from ...data.media.video_output import suffix_for, write_sample
from ...data.sources.outputs import PREVIEW_FOLDER
from ...evaluation.preview_prompts import ControlKey, control_key
from ...evaluation.prompts import Prompt
from ...families.contract import Family
from ...families.generate import empty_latents, generate, sampling_memory
from ...methods.lora.updates import LowRank, tensors_of
from ...runtime.memory import free_device_memory, is_out_of_memory
from ...sampling.euler import SampleSettings
from ..checkpoints.run_record import RunRecord
from ..distributed.context import DistributedObserver
from ..objectives.slider import PREVIEW_STRENGTHS
from ..trainer import Trainer
from .base import PREVIEW, Callback
from .preview_lora import applied
from .progress import BetweenSteps

FOLDER = PREVIEW_FOLDER


@dataclass(frozen=True)
class PreviewKit:
    """What previews need of the encoders, so that the text encoder is gone before training starts."""

    texts: Mapping[str, EncodedText]
    decode: Callable[[Tensor], Tensor]
    decoding_memory: Callable[[Tensor], int] = lambda latents: 0
    """The least VRAM that `decode` needs, in bytes."""
    controls: Mapping[ControlKey, Control] = field(default_factory=dict)
    """From `encode_controls`, for a model that takes them."""
    fast_lora: dict[str, LowRank] = field(default_factory=dict)
    """From `open_preview_lora`."""

    def least_memory(self, family: Family[Any], model: nn.Module, prompts: Iterable[Prompt], dtype: torch.dtype) -> int:
        sizes = [empty_latents(family, p.width, p.height, frames=p.frame_count or 1) for p in prompts]
        sampling = (sampling_memory(family, model, latents.shape, dtype, together=False) for latents in sizes)
        held = (
            sum(t.numel() for update in self.fast_lora.values() for t in tensors_of(update).values()) * dtype.itemsize
        )
        return max([0, *(size + held for size in sampling), *map(self.decoding_memory, sizes)])

    def sample(self, trainer: Trainer, prompt: Prompt, observer: Observer) -> Tensor | AnimaError:
        """Sample a prompt's latents. An error is returned, because sharded modules must see their forward pass end."""
        family, model, dtype = trainer.denoiser.family, trainer.denoiser.model, trainer.denoiser.dtype

        def latents() -> Tensor | AnimaError:
            positive, negative = ([self.texts[text]] for text in (prompt.prompt, prompt.negative_prompt))
            settings = SampleSettings(prompt.sample_steps, prompt.scale, prompt.flow_shift, seed=prompt.seed)
            start = empty_latents(family, prompt.width, prompt.height, frames=prompt.frame_count or 1)
            controls = [control for key, control in self.controls.items() if key == control_key(prompt)]
            try:
                together = False if trainer.engine.shards else None  # all processes must make the same calls
                options = observer, together, controls, trainer.denoiser.experts
                return generate(family, model, positive, negative, start, settings, dtype, *options)
            except AnimaError as error:
                return error

        with applied(self.fast_lora, model, trainer.denoiser.device, dtype):
            return trainer.engine.infer(latents)

    def beside_control(self, prompt: Prompt, pixels: Tensor) -> Tensor:
        """Put a ControlNet's input on the left of `[3, 1, H, W]` pixels. What is to be repainted is grey."""
        if PIXELS not in (control := self.controls.get(control_key(prompt), {})):
            return pixels
        shown = (control[PIXELS] / 127.5 - 1) * ~control.get(REPAINT, torch.tensor(False))
        return torch.cat([shown[:, None], pixels], dim=-1)


def encode_prompts(prompts: Iterable[Prompt], encoder: TextEncoder) -> dict[str, EncodedText]:
    """Encode the prompts one at a time, as a sampling workflow does."""
    texts = dict.fromkeys(text for prompt in prompts for text in (prompt.prompt, prompt.negative_prompt))
    return {text: encoder.encode([text], literal=False)[0] for text in texts}


@dataclass
class PreviewCallback(Callback):
    prompts: list[Prompt]
    kit: PreviewKit
    record: RunRecord
    _drawn_step: int = -1
    _failures: set[str] = field(default_factory=set)

    def paths(self, step: int) -> list[Path]:
        result, names = self.record.result, (f"seed{p.seed}{suffix_for(p.frame_count)}" for p in self.prompts)
        return [
            result.parent / FOLDER / f"{result.stem}-step{step:06}-{n:02}-{name}" for n, name in enumerate(names, 1)
        ]

    def _are_drawn(self, step: int) -> bool:
        return step > 0 and all(map(Path.exists, self.paths(step)))

    def record_prompts(self, step: int) -> None:
        """Note in the run's record from which step on previews have these prompts."""
        self.record.set_prompts([prompt.prompt for prompt in self.prompts], step + self._are_drawn(step))

    def on_train_begin(self, trainer: Trainer) -> None:
        if not trainer.distributed.broadcast(lambda: self._are_drawn(trainer.step)):
            self.on_step_end(trainer)

    def on_step_end(self, trainer: Trainer) -> None:
        step, settings = trainer.step, trainer.settings.previews
        is_due = settings.is_due(step, trainer.schedule.per_epoch) or (step == 0 and settings.at_start)
        if is_due and not trainer.may_be_diverging and step not in (trainer.total_steps, trainer.stop_at):
            self._draw_all(trainer)

    def on_request(self, trainer: Trainer, request: str) -> None:
        if request == PREVIEW:
            self._draw_all(trainer)

    def on_result_saved(self, trainer: Trainer) -> None:
        try:
            self._draw_all(trainer)
        except Exception as error:  # the result is saved, and only a stop may keep it from being returned
            if isinstance(error, Cancelled):
                raise
            trainer.observer.note(f"The last preview was left out: {first_line(error)}.")

    def _draw_all(self, trainer: Trainer) -> None:
        step, distributed = trainer.step, trainer.distributed
        if self._drawn_step == step or not (distributed.is_main_process or trainer.engine.shards):
            return
        self._drawn_step = step
        observer = BetweenSteps(DistributedObserver(trainer.callbacks, distributed).unsynced(), trainer)
        with trainer.evaluating():
            for index, (prompt, path) in enumerate(zip(self.prompts, self.paths(step), strict=True)):
                failure = self._draw(trainer, prompt, path, observer)
                free_device_memory()
                if not failure:
                    trainer.callbacks.on_preview(step, index, path)
                elif failure not in self._failures:
                    self._failures.add(failure)
                    observer.note(f"Preview {index + 1} was left out at step {step}, and the run goes on. {failure}")

    def _draw(self, trainer: Trainer, prompt: Prompt, path: Path, observer: Observer) -> str:
        """Returns what went wrong, if anything did."""
        is_collective = trainer.engine.shards
        try:
            row = []
            for strength in PREVIEW_STRENGTHS if trainer.settings.slider.is_in_use else (1,):
                trainer.denoiser.set_strength(strength)
                if isinstance(latents := self.kit.sample(trainer, prompt, observer), AnimaError):
                    return str(latents)
                row.append(latents)
            is_collective = False
            if trainer.distributed.is_main_process:
                pixels = self.kit.beside_control(prompt, torch.cat([self.kit.decode(one)[0] for one in row], dim=-1))
                write_sample(path, pixels, trainer.denoiser.family.frame_rate, mark=preview_mark(self.record.id))
        except (AnimaError, RuntimeError, MemoryError) as error:
            if is_collective:
                raise
            size = f"{prompt.width}x{prompt.height}" + f" and {prompt.frame_count} frames" * (prompt.frame_count > 1)
            return f"At {size} it ran out of memory; make it smaller." if is_out_of_memory(error) else str(error)
        return ""

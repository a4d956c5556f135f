"""Sample images and videos during training. They never change the run, even when they fail."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from ...base.callbacks import Observer
from ...base.encoders import PIXELS, REPAINT
from ...base.errors import AnimaError, Cancelled, first_line
from ...base.marks import preview_mark
from ...data.media.video_output import suffix_for, write_sample
from ...data.sources.outputs import PREVIEW_FOLDER
from ...families.generate import sampling_memory
from ...methods.lora.updates import LowRank, tensors_of
from ...pipeline.controls import control_key
from ...pipeline.denoiser import Denoiser, EncodedPrompts, latents_for
from ...pipeline.models import Decoder
from ...pipeline.prompts import Prompt
from ...runs.record import RunRecord
from ...runs.usage import PREVIEW_STRENGTHS
from ...runtime.memory import free_device_memory, is_out_of_memory
from ..distributed.context import DistributedObserver
from ..trainer import Trainer
from .base import PREVIEW, Callback
from .forecast import Meter, times_due
from .preview_lora import applied
from .progress import BetweenSteps


@dataclass(frozen=True)
class PreviewKit:
    """What drawing during training needs besides the model."""

    prompts: Sequence[Prompt]
    encoded: EncodedPrompts
    decoder: Decoder
    fast_lora: dict[str, LowRank]
    """From `open_preview_lora`."""

    def least_memory(self, denoiser: Denoiser) -> int:
        held = sum(tensor.numel() for update in self.fast_lora.values() for tensor in tensors_of(update).values())
        needs = []
        for latents in (latents_for(denoiser.family, [prompt]) for prompt in self.prompts):
            sampling = sampling_memory(denoiser.family, denoiser.model, latents.shape, denoiser.dtype, together=False)
            needs += [sampling + held * denoiser.dtype.itemsize, self.decoder.codec.least_decoding_memory(latents)]
        return max(needs)

    def sample(self, trainer: Trainer, prompt: Prompt, observer: Observer) -> Tensor | AnimaError:
        """Sample a prompt's latents. An error is returned, because sharded modules must see their forward pass end."""
        denoiser = trainer.denoiser
        together = False if trainer.engine.shards else None  # all processes must make the same calls

        def latents() -> Tensor | AnimaError:
            try:
                return self.encoded.sample(denoiser, [prompt], observer, together)
            except AnimaError as error:
                return error

        with applied(self.fast_lora, denoiser.model, denoiser.device, denoiser.dtype):
            return trainer.engine.infer(latents)

    def beside_control(self, prompt: Prompt, pixels: Tensor) -> Tensor:
        """Put a ControlNet's input on the left of `[3, 1, H, W]` pixels. What is to be repainted is grey."""
        if PIXELS not in (control := self.encoded.controls.get(control_key(prompt), {})):
            return pixels
        shown = (control[PIXELS] / 127.5 - 1) * ~control.get(REPAINT, torch.tensor(False))
        return torch.cat([shown[:, None], pixels], dim=-1)


def _strengths(trainer: Trainer) -> Sequence[float]:
    return PREVIEW_STRENGTHS if trainer.settings.slider.is_in_use else (1,)


@dataclass
class PreviewCallback(Callback):
    kit: PreviewKit
    record: RunRecord
    meter: Meter
    _drawn_step: int = -1
    _failures: set[str] = field(default_factory=set)

    def paths(self, step: int) -> list[Path]:
        folder = self.record.result.parent / PREVIEW_FOLDER
        stem = f"{self.record.result.stem}-step{step:06}"
        numbered = enumerate(self.kit.prompts, 1)
        return [folder / f"{stem}-{n:02}-seed{prompt.seed}{suffix_for(prompt.frame_count)}" for n, prompt in numbered]

    def _are_drawn(self, step: int) -> bool:
        return step > 0 and all(map(Path.exists, self.paths(step)))

    def record_prompts(self, step: int) -> None:
        """Note in the run's record from which step on previews have these prompts."""
        self.record.set_prompts([prompt.prompt for prompt in self.kit.prompts], step + self._are_drawn(step))

    def work_left(self, trainer: Trainer) -> int:
        return times_due(trainer.settings.previews, trainer) * self._work(trainer)

    def _work(self, trainer: Trainer) -> int:
        return sum(prompt.work for prompt in self.kit.prompts) * len(_strengths(trainer))

    def keep(self, trainer: Trainer, step: int, index: int, pixels: Tensor) -> None:
        """Save the image of one of its prompts, which was drawn for another purpose."""
        path = self.paths(step)[index]
        with suppress(AnimaError):  # it is on the sheet too
            write_sample(path, pixels, 0, mark=preview_mark(self.record.id))
            trainer.callbacks.on_preview(step, index, path)

    def on_train_begin(self, trainer: Trainer) -> None:
        if not trainer.distributed.broadcast(lambda: self._are_drawn(trainer.step)):
            self.on_step_end(trainer)

    def on_step_end(self, trainer: Trainer) -> None:
        step = trainer.step
        settings = trainer.settings.previews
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
        step = trainer.step
        distributed = trainer.distributed
        if self._drawn_step == step or not (distributed.is_main_process or trainer.engine.shards):
            return
        self._drawn_step = step
        observer = BetweenSteps(DistributedObserver(trainer.callbacks, distributed).unsynced(), trainer)
        with self.meter.timing(self._work(trainer)), trainer.evaluating():
            for index, (prompt, path) in enumerate(zip(self.kit.prompts, self.paths(step), strict=True)):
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
            for strength in _strengths(trainer):
                trainer.denoiser.set_strength(strength)
                if isinstance(latents := self.kit.sample(trainer, prompt, observer), AnimaError):
                    return str(latents)
                row.append(latents)
            is_collective = False
            if trainer.distributed.is_main_process:
                pixels = self.kit.beside_control(prompt, torch.cat([self.kit.decoder(one) for one in row], dim=-1))
                write_sample(path, pixels, trainer.denoiser.family.frame_rate, mark=preview_mark(self.record.id))
        except (AnimaError, RuntimeError, MemoryError) as error:
            if is_collective:
                raise
            size = f"{prompt.width}x{prompt.height}" + (
                f" and {prompt.frame_count} frames" if prompt.frame_count > 1 else ""
            )
            return f"At {size} it ran out of memory; make it smaller." if is_out_of_memory(error) else str(error)
        return ""

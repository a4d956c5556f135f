"""Drawing a prompt that the user asks for during training. It never changes the run, even when it fails."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ...base.errors import AnimaError, first_line
from ...base.messages import say
from ...data.media.images import to_image
from ...runtime.memory import free_device_memory, is_out_of_memory
from ..trainer import Trainer
from .base import Callback, Tried
from .forecast import Meter
from .previews import PreviewKit
from .progress import BetweenSteps


@dataclass
class TrialCallback(Callback):
    kit_for: Callable[[str, int], PreviewKit]
    """Encodes a prompt, with its seed."""
    meter: Meter

    def on_step_end(self, trainer: Trainer) -> None:
        if not (asked := trainer.callbacks.prompt_to_try()):
            return
        try:
            tried = self._draw(trainer, *asked)
        except (AnimaError, RuntimeError, MemoryError) as error:
            tried = Tried(*asked, trainer.step, ())
            why = say("It does not fit in memory beside the run") if is_out_of_memory(error) else first_line(error)
            trainer.observer.note(say("The prompt could not be drawn, and the run goes on. {why}.", why=why))
        free_device_memory()
        trainer.callbacks.on_tried(tried)

    def _draw(self, trainer: Trainer, text: str, seed: int) -> Tried:
        observer = BetweenSteps(trainer.observer, trainer)
        images = []
        with self.meter.timing(0), trainer.evaluating():
            kit = self.kit_for(text, seed)
            try:
                for strength in (0, 1) if trainer.denoiser.has_adapter else (1,):
                    trainer.denoiser.set_strength(strength)
                    if isinstance(latents := kit.sample(trainer, kit.prompts[0], observer), AnimaError):
                        raise latents
                    images.append(to_image(kit.decoder(latents)))
            finally:
                trainer.denoiser.set_strength(1)
        return Tried(text, seed, trainer.step, images)

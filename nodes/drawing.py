"""Drawing a list of prompts on one MODEL after another."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from ..anima_core.base.encoders import Control, ControlEncoder
from ..anima_core.base.errors import require
from ..anima_core.data.media.images import batch_to_pixels, fit, to_image, to_pixels
from ..anima_core.evaluation.preview_prompts import read_image, sized
from ..anima_core.evaluation.prompts import Prompt, located, sampler_defaults
from ..anima_core.families.contract import Family
from ..anima_core.families.generate import empty_latents
from ..anima_core.families.latent_space import whole_clip
from ..anima_core.sampling.euler import SampleSettings
from . import prompting
from .host import paths
from .host.encoders import Conditioning, text_encoder_of
from .host.progress import NodeObserver
from .host.sampling import sample, sample_video, with_start_image


def prompts_for(family: Family[Any], frames: int, note: Callable[[str], None], **inputs: Any) -> list[Prompt]:
    """From a node's inputs, with sizes and lengths that the family can make."""
    usual = sampler_defaults(family.sampler)
    inputs |= {"negative": inputs["negative"] or usual["negative_prompt"], "flow_shift": usual["flow_shift"]}
    size = inputs["width"], inputs["height"]
    prompts = sized(prompting.prompts_of(note, **inputs), size, family.size_multiple, note)
    if family.frame_rate:
        return [replace(p, frame_count=whole_clip(p.frame_count or frames)) for p in located(prompts, paths.approved)]
    if any(prompt.frame_count > 1 or prompt.image_path for prompt in prompts):
        note("No effect from --f and --i: Anima draws stills from text.")
    return [replace(prompt, frame_count=1, image_path="") for prompt in prompts]


def start_images(prompts: Sequence[Prompt], encoder: ControlEncoder, given: Tensor | None) -> dict[Prompt, Control]:
    def image_of(prompt: Prompt) -> Image.Image:
        if prompt.image_path:
            return read_image(Path(prompt.image_path))
        require(given is not None, "This is an image-to-video model. Connect start_image, or give each line --i.")
        assert given is not None
        return to_image(batch_to_pixels(given[:1].cpu())[0])

    return {p: encoder.encode(to_pixels(fit(image_of(p), (p.width, p.height)))[:, 0], p.frame_count) for p in prompts}


@dataclass
class PromptSampler:
    """One progress bar covers all models."""

    family: Family[Any]
    prompts: Sequence[Prompt]
    controls: Mapping[Prompt, Control]
    text_encoder: Any
    models: int
    observer: NodeObserver
    done: int = 0
    texts: dict[str, Conditioning] = field(init=False)

    def __post_init__(self) -> None:
        self.texts = self._encoded(self.text_encoder)

    def _encoded(self, text_encoder: Any) -> dict[str, Conditioning]:
        encoder = text_encoder_of(text_encoder, self.family)
        texts = {text for p in self.prompts for text in (p.prompt, p.negative_prompt)}
        return {text: encoder.conditioning(text) for text in texts}

    def latents(self, model: Any, text_encoder: Any) -> list[Tensor]:
        texts = self.texts if text_encoder is self.text_encoder else self._encoded(text_encoder)
        total, results = self.models * sum(prompt.sample_steps for prompt in self.prompts), []
        draw = sample_video if self.family.frame_rate else sample

        def on_step(step: int) -> None:
            self.observer.progress("Drawing", self.done + step, total)

        for p in self.prompts:
            start = {"samples": empty_latents(self.family, p.width, p.height, frames=p.frame_count)}
            settings = SampleSettings(p.sample_steps, p.scale, p.flow_shift, seed=p.seed)
            positive, negative = texts[p.prompt], texts[p.negative_prompt]
            if p in self.controls:
                positive, negative = (with_start_image(text, self.controls[p]) for text in (positive, negative))
            results.append(draw(model, positive, negative, start, settings, on_step)["samples"])
            self.done += p.sample_steps
        return results

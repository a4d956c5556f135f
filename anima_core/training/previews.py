"""Pictures of how the training is going. They leave the run as it would be without them, even when they fail."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..data.images import png_bytes, to_image
from ..errors import AnimaError
from ..families.contract import Family
from ..formats.files import write_bytes
from ..formats.prompt_file import Prompt
from ..protocols import EncodedText, Observer, TextEncoder
from ..runtime.memory import is_out_of_memory
from ..runtime.precision import free_device_memory
from ..sampling.euler import SampleSettings
from ..sampling.generate import empty_latents, generate, sampling_memory
from .parallel import Engine

FOLDER = "sample"


@dataclass(frozen=True)
class PreviewKit:
    """What previews need of the encoders, so that the text encoder is gone before training starts."""

    texts: Mapping[str, EncodedText]
    decode: Callable[[Tensor], Tensor]
    decoding_memory: Callable[[Tensor], int] = lambda latents: 0
    """The least that `decode` can do with, in bytes on the device."""

    def least_memory(self, family: Family[Any], model: nn.Module, prompts: Iterable[Prompt], dtype: torch.dtype) -> int:
        sizes = [empty_latents(family, prompt.width, prompt.height) for prompt in prompts]
        sampling = (sampling_memory(family, model, latents.shape, dtype, together=False) for latents in sizes)
        return max([0, *sampling, *map(self.decoding_memory, sizes)])


def encode_prompts(prompts: Iterable[Prompt], encoder: TextEncoder) -> dict[str, EncodedText]:
    """One at a time, as a sampler's graph does."""
    texts = dict.fromkeys(text for prompt in prompts for text in (prompt.prompt, prompt.negative_prompt))
    return {text: encoder.encode([text], literal=False)[0] for text in texts}


def sized(
    prompts: Iterable[Prompt], usual: tuple[int, int], multiple: int, note: Callable[[str], None]
) -> list[Prompt]:
    fitted = []
    for prompt in prompts:
        asked = prompt.width or usual[0], prompt.height or usual[1]
        width, height = (max(side // multiple, 1) * multiple for side in asked)
        if (width, height) != asked:
            note("A preview of {}x{} will be {}x{}, in multiples of {}.".format(*asked, width, height, multiple))
        fitted.append(replace(prompt, width=width, height=height))
    return fitted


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
    _complaints: set[str] = field(default_factory=set)

    def paths(self, step: int) -> list[Path]:
        names = (f"{self.result.stem}-step{step:06}-{n:02}-seed{p.seed}.png" for n, p in enumerate(self.prompts, 1))
        return [self.result.parent / FOLDER / name for name in names]

    def _latents(self, prompt: Prompt, observer: Observer) -> Tensor | AnimaError:
        """An error is handed back, because sharded modules must see their forward pass end."""
        positive, negative = ([self.kit.texts[text]] for text in (prompt.prompt, prompt.negative_prompt))
        settings = SampleSettings(prompt.sample_steps, prompt.scale, prompt.flow_shift, seed=prompt.seed)
        start = empty_latents(self.family, prompt.width, prompt.height)
        try:
            together = False if self.engine.shards else None  # all processes must make the same calls
            return generate(
                self.family, self.model, positive, negative, start, settings, self.dtype, observer, together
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
                write_bytes(path, png_bytes(to_image(self.kit.decode(latents)[0])))
        except (AnimaError, RuntimeError, MemoryError) as error:
            if in_step_with_others:
                raise
            size = f"{prompt.width}x{prompt.height}"
            return f"At {size} it ran out of memory; make it smaller." if is_out_of_memory(error) else str(error)
        return ""

    def draw(self, step: int, observer: Observer) -> Iterator[tuple[int, Path]]:
        """Yields each prompt's index with its picture."""
        for index, (prompt, path) in enumerate(zip(self.prompts, self.paths(step), strict=True)):
            complaint = self._draw(prompt, path, observer)
            free_device_memory()
            if not complaint:
                yield index, path
            elif complaint not in self._complaints:
                self._complaints.add(complaint)
                observer.note(f"Preview {index + 1} was left out at step {step}, and the run goes on. {complaint}")

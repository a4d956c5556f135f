"""Choosing among a run's checkpoints."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from comfy_api.latest import io
from PIL import Image
from torch import Tensor

from ..anima_core.adapters.strengths import Strengths
from ..anima_core.data.images import to_image
from ..anima_core.errors import AnimaError, require
from ..anima_core.families.anima.family import ANIMA
from ..anima_core.formats.lora_files import open_adapter
from ..anima_core.formats.prompt_file import LONGEST_SIDE, Prompt
from ..anima_core.protocols import QUIET
from ..anima_core.sampling.euler import SampleSettings
from ..anima_core.sampling.generate import empty_latents
from ..anima_core.sampling.grid import Heading, Row, cell_of, labelled_grid, parse_strengths, require_room
from ..anima_core.training.preview_prompts import sized
from ..anima_core.training.saved import Checkpoint, spread
from . import prompting, sockets
from .host import fingerprints
from .host.encoders import Conditioning, codec_of, text_encoder_of
from .host.loras import model_with_adapter, text_encoder_with_adapter
from .host.model import load_model
from .host.progress import NodeObserver
from .host.queueing import insist, refusal
from .host.runs import find_run
from .host.sampling import sample
from .host.weights import require_anima
from .widgets import whole, words


@dataclass
class _Sampler:
    """Draws every prompt on one model after another, under one bar."""

    prompts: Sequence[Prompt]
    text_encoder: Any
    models: int
    observer: NodeObserver
    done: int = 0
    texts: dict[str, Conditioning] = field(init=False)

    def __post_init__(self) -> None:
        self.texts = self._encoded(self.text_encoder)

    def _encoded(self, text_encoder: Any) -> dict[str, Conditioning]:
        encoder, texts = (
            text_encoder_of(text_encoder, ANIMA),
            {t for p in self.prompts for t in (p.prompt, p.negative_prompt)},
        )
        return {text: encoder.conditioning(text) for text in texts}

    def latents(self, model: Any, text_encoder: Any) -> list[Tensor]:
        texts = self.texts if text_encoder is self.text_encoder else self._encoded(text_encoder)
        total, results = self.models * sum(prompt.sample_steps for prompt in self.prompts), []

        def on_step(step: int) -> None:
            self.observer.progress("Drawing", self.done + step, total)

        for p in self.prompts:
            start = {"samples": empty_latents(ANIMA, p.width, p.height)}
            settings = SampleSettings(p.sample_steps, p.scale, p.flow_shift, seed=p.seed)
            results.append(
                sample(model, texts[p.prompt], texts[p.negative_prompt], start, settings, on_step)["samples"]
            )
            self.done += p.sample_steps
        return results


def _adapted(
    model: Any, text_encoder: Any, checkpoint: Checkpoint, strengths: Sequence[float], observer: NodeObserver
) -> Iterator[tuple[Any, Any]]:
    def note_once(message: str) -> None:
        if message not in observer.notes:
            observer.note(message)

    file = open_adapter(checkpoint.path, ANIMA)
    for strength in map(Strengths, strengths):
        yield (
            model_with_adapter(model, file, strength, note_once),
            text_encoder_with_adapter(text_encoder, file, strength),
        )


def _heading(checkpoint: Checkpoint) -> Heading:
    loss = checkpoint.validation_loss
    return Heading(checkpoint.label, "" if loss is None else f"validation {loss:.4f}")


class AnimaCompareCheckpoints(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaCompareCheckpoints",
            display_name="Compare Anima Checkpoints",
            category="Anima/training",
            description="Draws a labelled grid of a run's checkpoints and the base model, for prompts and strengths.",
            search_aliases=["xy plot", "grid", "epochs", "choose checkpoint", "test lora", "lora strength"],
            inputs=[
                io.Model.Input("model", tooltip="The base model, without the LoRA. It draws the first column."),
                sockets.text_encoder_input(),
                sockets.vae_input(),
                words(
                    "run",
                    "The name that it was trained under, or any of its files. Or connect the trainer's file_name.",
                ),
                *prompting.text_inputs(),
                prompting.trigger_input(),
                words("strengths", "Such as 0.6, 0.8, 1. Each prompt gets a row for each.", "1"),
                whole("checkpoints", 6, 1, 100, "At most so many: the last, the best, and an even choice of the rest."),
                *prompting.picture_inputs(1024, "For lines without their own."),
                whole("cell_size", 512, 0, LONGEST_SIDE, "A picture's longer side in the grid. 0 is its full size."),
            ],
            outputs=[
                io.Image.Output(display_name="grid", tooltip="For Save Image."),
                io.String.Output(display_name="report", tooltip="Which file each column shows."),
                io.String.Output(display_name="grid_name", tooltip="Named after the run, for Save Image's prefix."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, run: str | None = None, **_: Any) -> str | float:
        """A name that comes over a link is not known here. Then this runs again when the training node does."""
        try:
            return fingerprints.of_files(c.path for c in find_run(run).checkpoints) if run else ""
        except AnimaError:
            return float("nan")

    @classmethod
    def validate_inputs(cls, run: str | None = None) -> bool | str:
        insist(lambda node: parse_strengths(node.value("strengths")))
        insist(prompting.check)
        return refusal(lambda node: find_run(node.value("run")))

    @classmethod
    def execute(
        cls,
        model: Any,
        text_encoder: Any,
        vae: Any,
        run: str,
        strengths: str,
        checkpoints: int,
        cell_size: int,
        **inputs: Any,
    ) -> io.NodeOutput:
        require_anima(model)
        observer = NodeObserver()
        found, factors = find_run(run, observer.note), parse_strengths(strengths)
        is_adapter, shown = found.kind == "loras", spread(found.checkpoints, checkpoints)
        require(is_adapter or factors == [1], f"{found.result.stem} is a whole model, not a LoRA. Set strengths to 1.")
        usual = inputs["width"], inputs["height"]
        prompts = sized(prompting.prompts_of(observer.note, **inputs), usual, ANIMA.size_multiple, observer.note)
        if any(prompt.frame_count > 1 or prompt.image_path for prompt in prompts):
            observer.note("No effect from --f and --i: Anima draws stills from text.")
        require_room([cell_of((p.width, p.height), cell_size) for p in prompts for _ in factors], 1 + len(shown))
        if len(found.checkpoints) == 1 and len(factors) == 1:
            observer.note(
                "This run has one file: no checkpoint was due before it ended, or none is left. Anima Save Settings "
                "sets how often one is saved."
            )

        sampler = _Sampler(prompts, text_encoder, 1 + len(shown) * len(factors), observer)
        base = sampler.latents(model, text_encoder)
        columns = [
            [sampler.latents(*pair) for pair in _adapted(model, text_encoder, checkpoint, factors, observer)]
            if is_adapter
            else [sampler.latents(load_model(checkpoint.path, None, "auto"), text_encoder)]
            for checkpoint in shown
        ]

        codec, rows = codec_of(vae, 0, QUIET), []

        def picture(latents: Tensor) -> Image.Image:
            observer.should_stop()
            image = to_image(codec.decode_raw(latents)[0])
            return image.resize(cell_of(image.size, cell_size), Image.Resampling.LANCZOS)

        for index, prompt in enumerate(prompts):
            first = picture(base[index])
            for place, factor in enumerate(factors):
                label = f"strength {factor:g}: " * (factors != [1]) + prompt.prompt
                rows.append(Row(label, [first, *(picture(column[place][index]) for column in columns)]))
                observer.progress("Decoding", len(rows), len(prompts) * len(factors))
        grid = labelled_grid(found.result.stem, [Heading("base model"), *map(_heading, shown)], rows)
        left_out = [f"{len(shown)} of {len(found.checkpoints)} checkpoints"] * (shown != found.checkpoints)
        report = "\n".join([*(f"{c.label}: {c.path.name}" for c in shown), *left_out])
        image, grid_name = torch.from_numpy(np.array(grid))[None] / 255, f"{found.result.stem}_checkpoints"
        return io.NodeOutput(image, report, grid_name, ui=observer.report(report))

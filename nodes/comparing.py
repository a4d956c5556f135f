"""Choosing among a run's checkpoints."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from comfy_api.latest import InputImpl, Types, io
from PIL import Image
from torch import Tensor

from ..anima_core.adapters.files import open_adapter
from ..anima_core.adapters.strengths import Strengths
from ..anima_core.base.callbacks import QUIET
from ..anima_core.base.errors import AnimaError, require
from ..anima_core.data.media.clips import MAX_FRAMES
from ..anima_core.data.media.images import to_image
from ..anima_core.evaluation.grid import ClipRow, Heading, cell_of, grid_frames, parse_strengths, require_room
from ..anima_core.evaluation.prompts import LONGEST_SIDE
from ..anima_core.families.contract import Family
from ..anima_core.training.checkpoints.saved import Checkpoint, spread
from . import prompting, sockets
from .drawing import PromptSampler, prompts_for, start_images
from .host import fingerprints
from .host.encoders import StockImageEncoder, codec_of
from .host.loras import model_with_adapter, text_encoder_with_adapter
from .host.progress import NodeObserver
from .host.queueing import insist, refusal
from .host.runs import find_run
from .host.weights import load_checkpoint, opened_model
from .widgets import added, whole, words

_FRAMES = 33


def _family_of(model: Any) -> tuple[Family[Any], bool]:
    """And whether the model takes a start image."""
    family, weights = opened_model(model)
    return family, family.takes_control(family.skeleton(weights))


def _as_batch(frames: Iterator[Image.Image], length: int) -> Tensor:
    first = torch.from_numpy(np.array(next(frames)))
    batch = first.float().repeat(length, 1, 1, 1)
    for index, frame in enumerate(frames, 1):
        batch[index] = torch.from_numpy(np.array(frame))
    return batch.div_(255)


def _adapted(
    family: Family[Any],
    model: Any,
    text_encoder: Any,
    checkpoint: Checkpoint,
    strengths: Sequence[float],
    observer: NodeObserver,
) -> Iterator[tuple[Any, Any]]:
    def note_once(message: str) -> None:
        if message not in observer.notes:
            observer.note(message)

    file = open_adapter(checkpoint.path, family)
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
                sockets.text_encoder_input(or_wan=True),
                sockets.vae_input(),
                words(
                    "run",
                    "The name that it was trained under, or any of its files. Or connect the trainer's file_name.",
                ),
                *prompting.text_inputs(for_video=True),
                prompting.trigger_input(),
                words("strengths", "Such as 0.6, 0.8, 1. Each prompt gets a row for each.", "1"),
                whole("checkpoints", 6, 1, 100, "At most so many: the last, the best, and an even choice of the rest."),
                *prompting.picture_inputs(1024, "For lines without their own."),
                whole("cell_size", 512, 0, LONGEST_SIDE, "An image's longer side in the grid. 0 is its full size."),
                *added(
                    whole("frames", _FRAMES, 1, MAX_FRAMES, "For a video model's lines without --f."),
                    io.Image.Input("start_image", tooltip="For an image-to-video model's lines without --i."),
                    sockets.clip_vision_input(),
                ),
            ],
            outputs=[
                io.Image.Output(display_name="grid", tooltip="For Save Image. For clips, it is all their frames."),
                io.String.Output(display_name="report", tooltip="Which file each column shows."),
                io.String.Output(display_name="grid_name", tooltip="Named after the run, for Save Image's prefix."),
                io.Video.Output(display_name="video", tooltip="A video model's clips side by side, for Save Video."),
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
        frames: int = _FRAMES,
        start_image: Tensor | None = None,
        clip_vision: Any = None,
        **inputs: Any,
    ) -> io.NodeOutput:
        observer, (family, takes_start) = NodeObserver(), _family_of(model)
        found, factors = find_run(run, observer.note), parse_strengths(strengths)
        is_adapter, shown = found.kind == "loras", spread(found.checkpoints, checkpoints)
        require(is_adapter or factors == [1], f"{found.result.stem} is a whole model, not a LoRA. Set strengths to 1.")
        prompts = prompts_for(family, frames, observer.note, **inputs)
        length = max(prompt.frame_count for prompt in prompts)
        require_room(
            [cell_of((p.width, p.height), cell_size) for p in prompts for _ in factors], 1 + len(shown), length
        )
        if len(found.checkpoints) == 1 and len(factors) == 1:
            observer.note(
                "This run has one file: no checkpoint was due before it ended, or none is left. Anima Save Settings "
                "sets how often one is saved."
            )

        codec, controls, rows = codec_of(vae, 0, QUIET), {}, []
        if takes_start:
            encoder = family.control_encoder(codec, clip_vision and StockImageEncoder(clip_vision))
            controls = start_images(prompts, encoder, start_image)
        sampler = PromptSampler(family, prompts, controls, text_encoder, 1 + len(shown) * len(factors), observer)
        base = sampler.latents(model, text_encoder)
        columns = [
            [sampler.latents(*pair) for pair in _adapted(family, model, text_encoder, checkpoint, factors, observer)]
            if is_adapter
            else [sampler.latents(load_checkpoint(family, checkpoint.path, QUIET), text_encoder)]
            for checkpoint in shown
        ]

        def clip(latents: Tensor) -> list[Image.Image]:
            observer.should_stop()
            images = map(to_image, codec.decode_raw(latents)[0].split(1, dim=1))
            return [image.resize(cell_of(image.size, cell_size), Image.Resampling.LANCZOS) for image in images]

        for index, prompt in enumerate(prompts):
            first = clip(base[index])
            for place, factor in enumerate(factors):
                label = f"strength {factor:g}: " * (factors != [1]) + prompt.prompt
                rows.append(ClipRow(label, [first, *(clip(column[place][index]) for column in columns)]))
                observer.progress("Decoding", len(rows), len(prompts) * len(factors))
        grid = _as_batch(grid_frames(found.result.stem, [Heading("base model"), *map(_heading, shown)], rows), length)
        left_out = [f"{len(shown)} of {len(found.checkpoints)} checkpoints"] * (shown != found.checkpoints)
        report = "\n".join([*(f"{c.label}: {c.path.name}" for c in shown), *left_out])
        even = grid[:, : grid.shape[1] // 2 * 2, : grid.shape[2] // 2 * 2]  # as H.264 needs
        video = InputImpl.VideoFromComponents(Types.VideoComponents(even, Fraction(family.frame_rate or 1)))
        return io.NodeOutput(grid, report, f"{found.result.stem}_checkpoints", video, ui=observer.report(report))

"""Choosing among a run's checkpoints."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

from comfy_api.latest import InputImpl, Types, io
from torch import Tensor

from ...anima_core import AnimaError, Family
from ...anima_core.base.callbacks import QUIET
from ...anima_core.base.errors import require
from ...anima_core.data.media.clips import MAX_FRAMES, USUAL_FRAMES
from ...anima_core.evaluation.grid import parse_strengths
from ...anima_core.evaluation.prompts import LONGEST_SIDE, Prompt, located
from ...anima_core.jobs.comparing import Comparison, fitted_prompts, start_controls
from ...anima_core.training.checkpoints.saved import spread
from .. import prompting, sockets
from ..host import fingerprints, paths
from ..host.encoders import StockImageEncoder, codec_of
from ..host.progress import NodeObserver
from ..host.queueing import refusal, validate_or_raise
from ..host.runs import find_run
from ..host.weights import opened_model
from ..widgets import added, int_input, text_input
from .drawing import CheckpointSampler


def family_of(model: Any) -> tuple[Family[Any], bool]:
    """Return the model's family, and whether it takes a start image. No weights outlive the call."""
    family, weights = opened_model(model)
    return family, family.takes_control(family.skeleton(weights))


def own_prompts(family: Family[Any], observer: NodeObserver, negative: str, **inputs: Any) -> tuple[Prompt, ...]:
    inputs |= {"negative": negative or family.sampler.negative, "flow_shift": family.sampler.usual.shift}
    return located(prompting.prompts_of(observer.note, **inputs), paths.approved)


class AnimaCompareCheckpoints(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaCompareCheckpoints",
            display_name="Compare Anima Checkpoints",
            category="Anima/training",
            description="Samples a labelled grid of a run's checkpoints and the base model, for prompts and strengths.",
            search_aliases=["xy plot", "grid", "epochs", "choose checkpoint", "test lora", "lora strength"],
            inputs=[
                *sockets.base_model_inputs("The base model, without the LoRA. It makes the first column."),
                text_input(
                    "run",
                    "The name that it was trained under, or any of its files. Or connect the trainer's file_name.",
                ),
                *prompting.text_inputs(for_video=True),
                prompting.trigger_input(),
                text_input("strengths", "Such as 0.6, 0.8, 1. Each prompt gets a row for each.", "1"),
                int_input("checkpoints", 6, 1, 100, "The most to show: the last, the best, and others evenly spaced."),
                *prompting.picture_inputs(1024, "For prompts without --w and --h."),
                int_input("cell_size", 512, 0, LONGEST_SIDE, "An image's longer side in the grid. 0 is its full size."),
                *added(
                    int_input("frames", USUAL_FRAMES, 1, MAX_FRAMES, "For a video model's lines without --f."),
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
        """Hash the run's files. A linked name is unknown here, so the node then reruns with the training node."""
        try:
            return fingerprints.of_files(c.path for c in find_run(run).checkpoints) if run else ""
        except AnimaError:
            return float("nan")

    @classmethod
    def validate_inputs(cls, run: str | None = None) -> bool | str:
        validate_or_raise(lambda node: parse_strengths(node.value("strengths")))
        validate_or_raise(prompting.check)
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
        frames: int = USUAL_FRAMES,
        start_image: Tensor | None = None,
        clip_vision: Any = None,
        **inputs: Any,
    ) -> io.NodeOutput:
        observer, (family, takes_start) = NodeObserver(), family_of(model)
        found, factors = find_run(run, observer.note), parse_strengths(strengths)
        is_adapter, shown = found.kind == "loras", spread(found.checkpoints, checkpoints)
        require(is_adapter or factors == [1], f"{found.result.stem} is a whole model, not a LoRA. Set strengths to 1.")
        prompts = fitted_prompts(family, own_prompts(family, observer, **inputs), frames, takes_start, observer.note)
        comparison = Comparison(found.result.stem, shown, prompts, factors, cell_size)
        if len(found.checkpoints) == 1 and len(factors) == 1:
            observer.note(
                "This run has one file: no checkpoint was due before it ended, or none is left. Anima Save Settings "
                "sets how often one is saved."
            )
        codec, controls = codec_of(vae, 0, QUIET, space=family.latent_space), {}
        if takes_start:
            family.require_image_encoder(family.skeleton(opened_model(model)[1]), clip_vision is not None)
            encoder = family.control_encoder(codec, clip_vision and StockImageEncoder(clip_vision))
            controls = start_controls(prompts, encoder, start_image)
        sampler = CheckpointSampler(family, model, text_encoder, is_adapter, comparison, controls, observer)
        grid = comparison.draw(sampler, codec.decode_raw, observer)
        left_out = [f"{len(shown)} of {len(found.checkpoints)} checkpoints"] * (shown != found.checkpoints)
        report = "\n".join([*(f"{c.label}: {c.path.name}" for c in shown), *left_out])
        even = grid[:, : grid.shape[1] // 2 * 2, : grid.shape[2] // 2 * 2]  # as H.264 needs
        video = InputImpl.VideoFromComponents(Types.VideoComponents(even, Fraction(family.frame_rate or 1)))
        return io.NodeOutput(grid, report, f"{found.result.stem}_checkpoints", video, ui=observer.report(report))

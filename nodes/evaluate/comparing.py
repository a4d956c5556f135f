"""Choosing among a run's checkpoints."""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction
from typing import Any

from comfy_api.latest import InputImpl, Types, io
from torch import Tensor

from ...anima_core.data.media.clips import MAX_FRAMES, USUAL_FRAMES
from ...anima_core.evaluation.grid import parse_strengths
from ...anima_core.jobs.comparing import compare_checkpoints
from ...anima_core.pipeline.controls import first_image
from ...anima_core.pipeline.pipeline import Pipeline
from ...anima_core.pipeline.prompts import LONGEST_SIDE
from ...anima_core.pipeline.shaping import shaped
from ...anima_core.runs.folder import spread
from .. import prompting, sockets
from ..host import age
from ..host.models import HostModels, Sockets
from ..host.progress import NodeObserver
from ..host.queueing import refusal, validate_or_raise
from ..host.runs import find_run, run_fingerprint
from ..host.scoring import known_dataset
from ..widgets import added, int_input, text_input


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
                    io.Image.Input(
                        "start_image",
                        tooltip="For lines without --i, with image-to-video or an LLLite. By default, the dataset's.",
                    ),
                    sockets.clip_vision_input(),
                    sockets.high_noise_input(),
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
        return run_fingerprint(run) if run else ""

    @classmethod
    def validate_inputs(cls, run: str | None = None) -> bool | str:
        validate_or_raise(lambda node: parse_strengths(node.value("strengths")))
        validate_or_raise(prompting.check)
        return refusal(lambda node: find_run(node.value("run")))

    @classmethod
    def execute(
        cls,
        run: str,
        strengths: str,
        checkpoints: int,
        cell_size: int,
        start_image: Tensor | None = None,
        **inputs: Any,
    ) -> io.NodeOutput:
        observer = NodeObserver()
        found = find_run(run, observer.note)
        models = HostModels(Sockets.among(inputs), observer)
        family = models.family
        factors = parse_strengths(strengths)
        every = found.require_checkpoints()
        shown = spread(every, checkpoints)
        frames = inputs.pop("frames", USUAL_FRAMES)
        prompts = shaped(prompting.prompts_of(family, inputs, observer.note), family, None, observer.note, frames)
        if len(every) == 1 and len(factors) == 1:
            observer.note(
                "This run has one file: no checkpoint was due before it ended, or none is left. Anima Save Settings "
                "sets how often one is saved."
            )
        pipeline = Pipeline(models, default_image=None if start_image is None else first_image(start_image))
        if start_image is None and pipeline.with_result(shown[-1].path).needs_image:
            pipeline = replace(pipeline, default_image=known_dataset(found, NodeObserver()))
        grid = compare_checkpoints(found.name, shown, pipeline, prompts, factors, cell_size, observer)
        lines = [f"{checkpoint.label}: {checkpoint.path.name}" for checkpoint in shown]
        if shown != every:
            lines.append(f"{len(shown)} of {len(every)} checkpoints")
        report = "\n".join(lines)
        even = grid[:, : grid.shape[1] // 2 * 2, : grid.shape[2] // 2 * 2]  # as H.264 needs
        age.VIDEOS.require()
        video = InputImpl.VideoFromComponents(Types.VideoComponents(even, Fraction(family.frame_rate or 1)))
        return io.NodeOutput(grid, report, f"{found.name}_checkpoints", video, ui=observer.report(report))

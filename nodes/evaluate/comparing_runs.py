"""Comparing finished runs in one table and one grid."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from comfy_api.latest import io

from ...anima_core.base.callbacks import ignore
from ...anima_core.base.hashing import key_of
from ...anima_core.base.values import listed_lines
from ...anima_core.data.sources.dataset import Dataset
from ...anima_core.jobs.comparing import as_batch
from ...anima_core.jobs.sweeps.comparing import ComparedRun, RunComparison, finished_rows
from ...anima_core.jobs.sweeps.names import comparison_name
from ...anima_core.pipeline.pipeline import Pipeline
from ...anima_core.pipeline.prompts import LONGEST_SIDE
from ...anima_core.runs.folder import RunFolder
from ...anima_core.runs.lora_file import LoraFile
from .. import prompting, sockets
from ..host import panel, paths
from ..host.models import HostModels, Sockets
from ..host.progress import NodeObserver, nothing_further
from ..host.queueing import refusal, validate_or_raise
from ..host.results import name_for_loaders
from ..host.runs import find_run, require_base_model, run_fingerprint
from ..host.scoring import known_dataset, recorded
from ..host.tables import view_of
from ..settings.groups import AnimaEvaluationSettings
from ..widgets import int_input, text_input


def _found(runs: str, note: Callable[[str], None] = ignore) -> list[RunFolder]:
    return [find_run(name, note) for name in listed_lines(runs)]


class AnimaCompareRuns(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaCompareRuns",
            display_name="Compare Anima Runs",
            category="Anima/training",
            description="Scores finished runs on the same prompts and seeds, and shows them in a table and a grid.",
            search_aliases=["compare loras", "xy plot", "grid", "best run", "sweep", "ab test"],
            inputs=[
                *sockets.base_model_inputs("The base model, without a LoRA. It makes the first column."),
                text_input("runs", "Two or more, one on each line: a run's name, or any of its files.", multiline=True),
                *prompting.text_inputs(for_video=True),
                prompting.trigger_input(),
                *prompting.picture_inputs(0, "For prompts without --w and --h. 0 is the dataset's."),
                int_input("cell_size", 512, 0, LONGEST_SIDE, "An image's longer side in the grid. 0 is its full size."),
                sockets.Dataset.Input(
                    "dataset", optional=True, tooltip="The images to score against. By default, the first run's."
                ),
                AnimaEvaluationSettings.socket_input("How the runs are scored. By default, as the first was."),
                sockets.clip_vision_input(),
                sockets.high_noise_input(),
            ],
            outputs=[
                io.Image.Output(display_name="grid", tooltip="For Save Image. For clips, it is all their frames."),
                io.String.Output(display_name="table", tooltip="The settings that differ, the losses and the scores."),
                sockets.file_name_output("The best run's recommended file. It also connects to a loader."),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, runs: str | None = None, **_: Any) -> str | float:
        """Linked names are unknown here, so the node then reruns with the nodes that give them."""
        marks = list(map(run_fingerprint, listed_lines(runs or "")))
        return key_of(marks) if all(isinstance(mark, str) for mark in marks) else float("nan")

    @classmethod
    def validate_inputs(cls, runs: str | None = None) -> bool | str:
        validate_or_raise(lambda node: prompting.check(node) if listed_lines(node.value("prompts")) else None)
        return refusal(lambda node: finished_rows(_found(node.value("runs"))))

    @classmethod
    def execute(
        cls, runs: str, cell_size: int, dataset: Dataset | None = None, evaluation: Any = None, **inputs: Any
    ) -> io.NodeOutput:
        observer = NodeObserver()
        found = _found(runs, observer.note)
        models = HostModels(Sockets.among(inputs), observer)
        compared = []
        for row, run in zip(finished_rows(found), found, strict=True):
            require_base_model(inputs["model"], run)
            pipeline = Pipeline(models, recorded(run, observer.note).options)
            compared.append(ComparedRun(row, dataset or known_dataset(run, observer), pipeline))
        if not listed_lines(inputs["prompts"]):
            inputs["prompts"] = "\n".join(found[0].preview_prompts())
        prompts = prompting.prompts_of(models.family, inputs, observer.note) if inputs["prompts"] else ()
        settings = evaluation.fields["evaluation"] if evaluation else recorded(found[0], observer.note).settings
        kind = LoraFile(found[0].final).method.folder
        job = RunComparison(comparison_name(found), compared, settings, prompts, observer, cell_size)
        table = job.run(paths.output_folder(kind) / job.name)
        panel.refresh()

        grid, best = nothing_further(2)
        if job.frames:
            grid = as_batch(iter(job.frames), len(job.frames))
        if table.best and table.best.recommended:
            best = name_for_loaders(LoraFile(table.best.recommended), observer.note)
        view = view_of(table, kind)
        view["remarks"] += dict.fromkeys(observer.notes)
        return io.NodeOutput(grid, table.as_text(), best, ui={"text": [table.as_text()], "anima_table": [view]})

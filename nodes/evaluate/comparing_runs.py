"""Comparing finished runs in one table and one grid."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ...anima_core import AnimaError
from ...anima_core.base.callbacks import QUIET
from ...anima_core.base.errors import require
from ...anima_core.base.hashing import key_of
from ...anima_core.base.values import listed_lines
from ...anima_core.data.sources.dataset import Dataset
from ...anima_core.evaluation.prompts import LONGEST_SIDE
from ...anima_core.jobs.comparing import as_batch
from ...anima_core.jobs.sweeps.comparing import ComparedRun, RunComparison, finished_rows
from ...anima_core.jobs.sweeps.names import comparison_name
from .. import prompting, sockets
from ..host import panel, paths
from ..host.encoders import StockImageEncoder, codec_of
from ..host.progress import NodeObserver, nothing_further
from ..host.queueing import refusal, validate_or_raise
from ..host.results import name_for_loaders
from ..host.runs import FoundRun, find_run, has_lora_of, run_fingerprint
from ..host.scoring import dataset_of, recorded
from ..host.tables import view_of
from ..settings.evaluation import EvaluationOptions
from ..widgets import int_input, text_input
from .comparing import family_of, own_prompts
from .studio import HostStudio


def _found(runs: str, observer: Any = QUIET) -> list[FoundRun]:
    return [find_run(name, observer.note) for name in listed_lines(runs)]


def _own_dataset(result: Path, observer: NodeObserver) -> Dataset | None:
    try:
        return dataset_of(result, observer)
    except AnimaError as error:
        observer.note(str(error))
        return None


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
                sockets.EvaluationOptions.Input(
                    "evaluation", optional=True, tooltip="How the runs are scored. By default, as the first was."
                ),
                sockets.clip_vision_input(),
            ],
            outputs=[
                io.Image.Output(display_name="grid", tooltip="For Save Image. For clips, it is all their frames."),
                io.String.Output(display_name="table", tooltip="The settings that differ, the losses and the scores."),
                io.AnyType.Output(
                    display_name="file_name",
                    tooltip="The best run's recommended file. It also connects to a stock loader's lora_name.",
                ),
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
        return refusal(lambda node: finished_rows([run.result for run in _found(node.value("runs"))]))

    @classmethod
    def execute(
        cls,
        model: Any,
        text_encoder: Any,
        vae: Any,
        runs: str,
        cell_size: int,
        dataset: Dataset | None = None,
        evaluation: EvaluationOptions | None = None,
        clip_vision: Any = None,
        **inputs: Any,
    ) -> io.NodeOutput:
        observer, (family, takes_start), control = NodeObserver(), family_of(model), None
        found = _found(runs, observer)
        results, kinds = [run.result for run in found], {run.result.stem: run.kind for run in found}
        rows, name = finished_rows(results), comparison_name(results)
        for run in found:
            message = f"The connected model has the LoRA {run.result.stem} already. Connect the loader's model."
            require(not has_lora_of(model, run), message)
        compared_runs = [
            ComparedRun(row, dataset or _own_dataset(result, observer))
            for row, result in zip(rows, results, strict=True)
        ]
        prompts = own_prompts(family, observer, **inputs) if listed_lines(inputs["prompts"]) else ()
        if takes_start:
            codec = codec_of(vae, 0, QUIET, space=family.latent_space)
            control = family.control_encoder(codec, clip_vision and StockImageEncoder(clip_vision))
        settings = (evaluation or recorded(results[0], observer.note)).settings
        studio = HostStudio(family, model, text_encoder, vae, control, kinds, observer)
        job = RunComparison(name, compared_runs, family, settings, prompts, studio, observer, cell_size)
        table = job.run(paths.output_folder(found[0].kind) / name)
        panel.refresh()

        grid, best = nothing_further(2)
        if job.frames:
            grid = as_batch(iter(job.frames), len(job.frames))
        if table.best and table.best.recommended:
            best = name_for_loaders(kinds[table.best.name], table.best.recommended, observer.note)
        view = view_of(table, found[0].kind)
        view["remarks"] += dict.fromkeys(observer.notes)
        return io.NodeOutput(grid, table.as_text(), best, ui={"text": [table.as_text()], "anima_table": [view]})

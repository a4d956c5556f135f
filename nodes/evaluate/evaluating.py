"""Scoring a run's checkpoints, and handing on the one that the scores recommend."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from ...anima_core.base.callbacks import ignore
from ...anima_core.data.sources.dataset import Dataset
from ...anima_core.evaluation.scoring.sheet import score_sheet
from ...anima_core.evaluation.settings import EvaluationSettings, FastSampling
from ...anima_core.jobs.evaluating import evaluate
from ...anima_core.methods.lora.files import open_adapter
from ...anima_core.methods.lora.strengths import Strengths
from ...anima_core.pipeline.pipeline import Pipeline
from ...anima_core.runs.lora_file import LoraFile
from .. import sockets
from ..host import fingerprints, panel
from ..host.loras import model_with_adapter
from ..host.models import HostModels, Sockets
from ..host.progress import NodeObserver
from ..host.queueing import refusal
from ..host.results import name_for_loaders
from ..host.runs import find_run, require_base_model, run_fingerprint
from ..host.scoring import dataset_of, recorded
from ..host.sheets import shown_image
from ..host.weights import load_checkpoint
from ..settings.groups import AnimaEvaluationSettings, AnimaFastPreviewSettings
from ..widgets import declared_input, text_input

_recommended = fingerprints.Ledger()


class AnimaEvaluateCheckpoints(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        run = "The name that it was trained under, or any of its files. Or connect the trainer's file_name."
        return io.Schema(
            node_id="AnimaEvaluateCheckpoints",
            display_name="Evaluate Anima Checkpoints",
            category="Anima/training",
            description="Scores a run's checkpoints for likeness, drift and copying, and recommends one.",
            search_aliases=["best checkpoint", "choose checkpoint", "score lora", "likeness", "overfitting", "dinov2"],
            inputs=[
                *sockets.base_model_inputs("The base model, without the LoRA."),
                text_input("run", run),
                declared_input(EvaluationSettings, "max_checkpoints"),
                sockets.Dataset.Input(
                    "dataset", optional=True, tooltip="The images to compare with. By default, the run's own."
                ),
                AnimaEvaluationSettings.socket_input("The prompts and the image encoder. By default, the run's own."),
                AnimaFastPreviewSettings.socket_input("A few-step LoRA to draw the images with."),
                sockets.high_noise_input(),
            ],
            outputs=[
                io.Model.Output(display_name="model", tooltip="The model with the recommended checkpoint."),
                sockets.file_name_output("The recommended file's name, as text. It also connects to a loader."),
                io.Image.Output(display_name="sheet", tooltip="The curves, beside the images that were scored."),
                io.String.Output(display_name="report", tooltip="The scores, the reason, and what they cannot see."),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, run: str | None = None, **_: Any) -> str | float:
        return run_fingerprint(run) if run else _recommended.fingerprint()

    @classmethod
    def validate_inputs(cls, run: str | None = None) -> bool | str:
        return refusal(lambda node: find_run(node.value("run")))

    @classmethod
    def execute(
        cls,
        run: str,
        max_checkpoints: int,
        dataset: Dataset | None = None,
        evaluation: Any = None,
        fast_previews: Any = None,
        **inputs: Any,
    ) -> io.NodeOutput:
        observer = NodeObserver()
        found = find_run(run, observer.note)
        require_base_model(inputs["model"], found)
        models = HostModels(Sockets.among(inputs), observer)
        own, options = recorded(found, observer.note)
        settings = replace(evaluation.fields["evaluation"] if evaluation else own, max_checkpoints=max_checkpoints)
        fast = fast_previews.fields["fast_sampling"] if fast_previews else FastSampling()
        dataset = dataset or dataset_of(found, observer)
        try:
            report, board = evaluate(found, Pipeline(models, options), dataset, settings, fast, observer)
        finally:
            panel.refresh()
        file = LoraFile(report.recommended, report.best.digest)
        _recommended.record([file.path])
        if file.method.freezes_model:
            best = model_with_adapter(inputs["model"], open_adapter(file.path, models.family), Strengths(), ignore)
        else:
            best = load_checkpoint(models.family, file.path, observer)
        name = name_for_loaders(file, observer.note)
        sheet, shown = shown_image(score_sheet(report, board.scorer.suite, board.samples))
        text = replace(report, sheet=None).as_text()
        ui = observer.report(f"{'Recommended' if report.has_learned else 'The last checkpoint'}: {name}", "", text)
        return io.NodeOutput(best, name, sheet, text, ui=ui.as_dict() | {"images": [shown], "anima_run": [found.name]})

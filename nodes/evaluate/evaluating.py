"""Scoring a run's checkpoints, and handing on the one that the scores recommend."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from ...anima_core.base.callbacks import QUIET
from ...anima_core.base.errors import require
from ...anima_core.data.sources.dataset import Dataset
from ...anima_core.evaluation.scoring.sheet import score_sheet
from ...anima_core.evaluation.settings import EvaluationSettings, FastSampling
from ...anima_core.jobs.evaluating import Evaluation, require_scorable, scorer_for
from ...anima_core.methods.lora.files import open_adapter
from ...anima_core.methods.lora.strengths import Strengths
from ...anima_core.runtime.quantizing import OFF
from .. import sockets
from ..host import fingerprints, panel
from ..host.encoders import codec_of, text_encoder_of
from ..host.loras import model_with_adapter
from ..host.progress import NodeObserver
from ..host.queueing import refusal
from ..host.results import name_for_loaders
from ..host.runs import FoundRun, find_run, has_lora_of, run_fingerprint
from ..host.scoring import dataset_of, embedder_of, recorded
from ..host.sheets import shown_image
from ..host.weights import load_checkpoint, opened_model
from ..settings.evaluation import EvaluationOptions
from ..widgets import added, declared_input, text_input
from .drawing import CheckpointSampler

_recommended = fingerprints.Ledger()


def evaluation_of(
    found: FoundRun,
    models: tuple[Any, Any, Any],
    dataset: Dataset | None,
    options: EvaluationOptions | None,
    max_checkpoints: int,
    observer: NodeObserver,
    fast: FastSampling | None = None,
) -> Evaluation:
    """Find what is scored already. No weights outlive the call."""
    (model, text_encoder, vae), (settings, quantize) = models, recorded(found.result, observer.note)
    settings, (family, base) = options.settings if options else settings, opened_model(model)
    require_scorable(family, base)
    encoders = text_encoder_of(text_encoder, family), codec_of(vae, 0, QUIET, space=family.latent_space)
    dataset, embedder = dataset or dataset_of(found.result, observer), embedder_of(settings, observer)

    def on_model(stored_as: str) -> Evaluation:
        scorer = scorer_for(family, base, dataset, settings, embedder, *encoders, observer, stored_as, fast)
        return Evaluation(found.result, scorer, max_checkpoints, observer)

    # The host samples unquantized, so a quantized run's own images count only if they leave nothing to sample.
    evaluation = on_model(quantize)
    return on_model(OFF) if quantize != OFF and evaluation.missing else evaluation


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
                sockets.EvaluationOptions.Input(
                    "evaluation", optional=True, tooltip="The prompts and the image encoder. By default, the run's own."
                ),
                *added(sockets.FastPreviews.Input("fast_previews", tooltip="A few-step LoRA to draw the images with.")),
            ],
            outputs=[
                io.Model.Output(display_name="model", tooltip="The model with the recommended checkpoint."),
                io.AnyType.Output(
                    display_name="file_name",
                    tooltip="The recommended file's name, as text. It also connects to a stock loader's lora_name.",
                ),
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
        model: Any,
        text_encoder: Any,
        vae: Any,
        run: str,
        max_checkpoints: int,
        dataset: Dataset | None = None,
        evaluation: EvaluationOptions | None = None,
        fast_previews: FastSampling | None = None,
    ) -> io.NodeOutput:
        observer = NodeObserver()
        found, family = find_run(run, observer.note), opened_model(model)[0]
        require(
            not has_lora_of(model, found),
            f"The connected model has the LoRA {found.result.stem} already. Connect the loader's model, not the "
            "trainer's.",
        )
        models = model, text_encoder, vae
        job = evaluation_of(found, models, dataset, evaluation, max_checkpoints, observer, fast_previews)
        is_adapter = found.kind == "loras"
        sampler = CheckpointSampler(family, model, text_encoder, is_adapter, job, {}, observer, fast=fast_previews)
        try:
            report = job.run(sampler, codec_of(vae, 0, QUIET).decode_raw, observer)
        finally:
            panel.refresh()
        path = report.recommended
        _recommended.record([path])
        if is_adapter:
            best = model_with_adapter(model, open_adapter(path, family), Strengths(1), QUIET.note)
        else:
            best = load_checkpoint(family, path, observer)
        name = name_for_loaders(found.kind, path, observer.note, report.best.digest)
        sheet, shown = shown_image(score_sheet(report, job.board.scorer.suite, job.board.samples))
        text = replace(report, sheet=None).as_text()
        ui = observer.report(f"{'Recommended' if report.has_learned else 'The last checkpoint'}: {name}", "", text)
        return io.NodeOutput(best, name, sheet, text, ui=ui.as_dict() | {"images": [shown]})

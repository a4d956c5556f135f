"""The inputs that the training nodes share, and the settings that follow from them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from ...anima_core import MemorySettings, NoiseSettings
from ...anima_core.base.errors import require
from ...anima_core.evaluation.settings import FastSampling
from ...anima_core.training.checks import MIN_PRODIGY_RATE
from ...anima_core.training.objectives.experts import ExpertSettings
from ...anima_core.training.objectives.start_frame import StartFrame
from ...anima_core.training.optim.kinds import KINDS
from ...anima_core.training.settings import OutputSettings, TrackerSettings, TrainSettings, ValidationSettings
from .. import sockets
from ..settings.evaluation import EvaluationOptions
from ..settings.optimizer import OptimizerOptions
from ..settings.preservation import PreservationOptions
from ..settings.run import PreviewOptions, SaveOptions
from ..settings.slider import SliderOptions
from ..settings.text_training import TextTrainingOptions
from ..widgets import added, declared_inputs, field_values, int_input, text_input


def first_inputs(name: str, folder: str) -> list[Any]:
    return [
        sockets.model_input(),
        sockets.Cache.Input("cache", tooltip="From Cache Anima Dataset."),
        text_input(
            "name", f"The file's name in output/{folder}. A different run under a used name gets a number.", name
        ),
        int_input("steps", 1500, 1, 10_000_000, "The number of optimizer steps. Raising it later extends the run."),
    ]


def batch_inputs() -> list[Any]:
    return [
        int_input("batch_size", 1, 1, 1024, "Images or clips that are trained at once."),
        sockets.seed_input("Fixes the whole run. Changing it trains again.", io.ControlAfterGenerate.fixed),
    ]


def last_inputs(*later: Any) -> list[Any]:
    """`later` has a node's own further inputs. Saved workflows depend on their order."""
    return added(
        sockets.OptimizerOptions.Input("optimizer", tooltip="The optimizer, its schedule, accumulation and EMA."),
        sockets.NoiseOptions.Input("noise", tooltip="Timestep sampling and the loss."),
        sockets.MemoryOptions.Input(
            "memory", tooltip="Precision, compiling, 8-bit weights, and a memory plan set by hand."
        ),
        sockets.SaveOptions.Input("saving", tooltip="Checkpoints and metadata."),
        sockets.PreviewOptions.Input("previews", tooltip="Images during the run."),
        sockets.ValidationOptions.Input("validation", tooltip="When to take the loss on held-out images."),
        sockets.TrackerOptions.Input("tracking", tooltip="TensorBoard or Weights & Biases."),
        sockets.ExportOptions.Input("export", tooltip="From Export Anima Run, to train on another machine."),
        int_input("epochs", 0, 0, 1_000_000, "Above 0, train for so many epochs in place of the steps."),
        sockets.EvaluationOptions.Input("evaluation", tooltip="Scores each checkpoint, and recommends one."),
        *later,
        sockets.SweepOptions.Input("sweep", tooltip="Trains every combination of some settings, and compares them."),
        sockets.FastPreviews.Input("fast_previews", tooltip="A few-step LoRA for previews and scoring."),
        *declared_inputs(TrainSettings),
    )


def train_settings(
    output: OutputSettings,
    trainable: dict[str, Any],
    *,
    learning_rate: float,
    auto_learning_rate: bool = False,
    epochs: int = 0,
    optimizer: OptimizerOptions | None = None,
    noise: NoiseSettings | None = None,
    memory: MemorySettings | None = None,
    saving: SaveOptions | None = None,
    previews: PreviewOptions | None = None,
    validation: ValidationSettings | None = None,
    tracking: TrackerSettings | None = None,
    preservation: PreservationOptions | None = None,
    evaluation: EvaluationOptions | None = None,
    text_training: TextTrainingOptions | None = None,
    slider: SliderOptions | None = None,
    fast_previews: FastSampling | None = None,
    steps: int,
    batch_size: int,
    seed: int,
    **declared: Any,
) -> TrainSettings:
    """`trainable` has the settings that say what is trained."""
    optimizer, saving = optimizer or OptimizerOptions(), saving or SaveOptions()
    title, finds_rate = KINDS[optimizer.settings.kind].title, optimizer.settings.estimates_rate
    require(
        not (auto_learning_rate and (finds_rate or optimizer.settings.sets_own_rate)),
        f"{title} finds its own learning rate. Turn auto_learning_rate off, or choose AdamW.",
    )
    require(
        not finds_rate or learning_rate >= MIN_PRODIGY_RATE,
        f"{title} finds its own learning rate, and multiplies it by this node's. Set that to 1, not {learning_rate:g}.",
    )
    return TrainSettings(
        **field_values(TrainSettings, declared),
        steps=steps,
        batch_size=batch_size,
        seed=seed,
        **trainable,
        epochs=epochs or None,
        accumulation=optimizer.accumulation,
        optimizer=replace(optimizer.settings, learning_rate=learning_rate, auto_rate=auto_learning_rate),
        noise=noise or NoiseSettings(),
        memory=memory or MemorySettings(),
        output=replace(output, about=saving.about),
        saving=saving.settings,
        previews=(previews or PreviewOptions()).settings,
        validation=validation or ValidationSettings(),
        tracking=tracking or TrackerSettings(),
        preservation=(preservation or PreservationOptions()).settings,
        evaluation=(evaluation or EvaluationOptions()).settings,
        text_encoder=(text_training or TextTrainingOptions()).settings,
        slider=(slider or SliderOptions()).settings,
        fast_sampling=fast_previews or FastSampling(),
        experts=ExpertSettings(**field_values(ExpertSettings, declared)),
        start_frame=StartFrame(**field_values(StartFrame, declared)),
    )

"""The settings nodes that need little besides their row."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...anima_core.base.errors import require
from ...anima_core.training.settings import TrainSettings
from ...anima_core.weights.metadata import About
from ..host import paths
from ..host.scoring import DOWNLOADED, KIND, encoder_choice, encoder_folder, encoder_folders
from ..models.loras import lora_fingerprint
from ..widgets import NONE, bool_input, combo_input, declared_inputs, field_values, interval, widget_values
from .base import GroupNode


class AnimaNoiseSettings(GroupNode):
    FIELD = "noise"
    TITLE = "Noise"
    TOOLTIP = "Timestep sampling and the loss."
    DESCRIPTION = "Which noise levels are trained, and how the loss is computed."
    ALIASES = "timestep sampling, flow shift, huber loss"
    REQUIRED = "timestep_sampling sigmoid_scale discrete_flow_shift weighting_scheme logit_mean logit_std mode_scale"
    OPTIONAL = """min_timestep max_timestep ip_noise_gamma ip_noise_gamma_random_strength loss_type huber_schedule
        huber_c huber_scale"""


class AnimaPreservationSettings(GroupNode):
    FIELD = "preservation"
    TITLE = "Preservation"
    TOOLTIP = "Keeps other prompts as they were."
    DESCRIPTION = "Keeps a LoRA from changing what prompts without its trigger word draw. It needs no extra images."
    ALIASES = "bleeding, regularization, prior preservation, differential output preservation, dop, forgetting"
    HANDED_ON = ("text_encoder",)
    REQUIRED = "weight ratio prompts"


class AnimaTextEncoderSettings(GroupNode):
    FIELD = "text_encoder"
    TITLE = "Text Encoder"
    SOCKET = "text_training"
    TOOLTIP = "Trains Qwen3 too, or alone."
    DESCRIPTION = "Trains a LoRA on Qwen3, beside the diffusion model's or alone. Both go into one file."
    ALIASES = "train text encoder, qwen3 lora, te lr, text_encoder_lr"
    HANDED_ON = ("text_encoder",)
    REQUIRED = "learning_rate only"

    @classmethod
    def fields(cls, **widgets: Any) -> dict[str, Any]:
        return {cls.FIELD: replace(super().fields(**widgets)[cls.FIELD], beside=not widgets["only"])}


class AnimaSliderSettings(GroupNode):
    FIELD = "slider"
    TITLE = "Slider"
    TOOLTIP = "Makes the LoRA a concept slider."
    DESCRIPTION = "Trains the LoRA as a slider between two ends, from a pair of prompts or from pairs of images."
    ALIASES = "concept slider, leco, expression slider, detail slider, image pairs"
    HANDED_ON = ("text_encoder",)
    REQUIRED = "positive negative prompts guidance sampling_steps pairs"

    @classmethod
    def fields(cls, **widgets: Any) -> dict[str, Any]:
        fields = super().fields(**widgets)
        message = "The slider has no ends. Type words for positive and negative, or turn pairs on."
        require(fields[cls.FIELD].is_in_use, message)
        return fields


class AnimaMemorySettings(GroupNode):
    FIELD = "memory"
    TITLE = "Memory"
    TOOLTIP = "Precision, compiling, 8-bit weights, and a memory plan set by hand."
    DESCRIPTION = "Training picks the fastest memory plan that fits the VRAM. This overrides parts of it."
    ALIASES = "low vram, gradient checkpointing, block swap, fp8, torch compile"

    @classmethod
    def widget_inputs(cls) -> list[Any]:
        always = "Always use torch.compile: faster steps after a slow first one. On a GPU it needs Triton."
        optional = [
            "memory_limit_gb",
            bool_input("compile", False, always),
            "quantize attention split_attention lean_activations blocks_to_checkpoint",
            "offload_activations blocks_to_swap retry_out_of_memory fused_backward_pass",
            bool_input("auto_compile", True, "Compile where Triton works, if the run is long enough to repay it."),
        ]
        return declared_inputs(cls.group(), required=["precision gradient_checkpointing"], optional=optional)

    @classmethod
    def fields(cls, compile: bool = False, auto_compile: bool = True, **widgets: Any) -> dict[str, Any]:
        memory = super().fields(**widgets)[cls.FIELD]
        return {cls.FIELD: replace(memory, compile=compile) if compile or not auto_compile else memory}

    @classmethod
    def widgets_for(cls, settings: TrainSettings) -> dict[str, Any]:
        compile = settings.memory.compile
        return super().widgets_for(settings) | {"compile": bool(compile), "auto_compile": compile is None}


class AnimaSaveSettings(GroupNode):
    FIELD = "saving"
    TITLE = "Save"
    TOOLTIP = "Checkpoints and metadata."
    DESCRIPTION = "Checkpoints, the state for resuming, and the files' metadata."
    ALIASES = "save every n steps, checkpoints, metadata"

    @classmethod
    def widget_inputs(cls) -> list[Any]:
        every = interval(0, "steps", "Save a checkpoint beside the result this often, such as 250. 0 saves none.")
        names = "keep_last state_minutes keep_state caption_words title author description license"
        return declared_inputs(cls.group(), About, required=[*every, names])

    @classmethod
    def fields(cls, **widgets: Any) -> dict[str, Any]:
        return super().fields(**widgets) | {"about": About(**field_values(About, widgets))}

    @classmethod
    def widgets_for(cls, settings: TrainSettings) -> dict[str, Any]:
        return super().widgets_for(settings) | widget_values(settings.output.about)


class AnimaValidationSettings(GroupNode):
    FIELD = "validation"
    TITLE = "Validation"
    TOOLTIP = "When to take the loss on held-out images."
    DESCRIPTION = "When to compute the loss on the images that a dataset's validation_split holds out."
    ALIASES = "validation loss, overfitting"

    @classmethod
    def widget_inputs(cls) -> list[Any]:
        every = interval(0, "epochs", "How often, besides the start, each checkpoint and the end. 0 is each epoch.")
        return declared_inputs(cls.group(), required=[*every, "max_batches"])


class AnimaTrackerSettings(GroupNode):
    FIELD = "tracking"
    TITLE = "Tracker"
    TOOLTIP = "TensorBoard or Weights & Biases."
    DESCRIPTION = "Sends the loss, the learning rate and the previews to TensorBoard or Weights & Biases."
    ALIASES = "tensorboard, wandb, logging"
    REQUIRED = "log_with project offline"


class AnimaFastPreviewSettings(GroupNode):
    FIELD = "fast_sampling"
    TITLE = "Fast Preview"
    SOCKET = "fast_previews"
    TOOLTIP = "A few-step LoRA for previews and scoring."
    DESCRIPTION = "Draws previews and scores checkpoints with a few-step LoRA, which training never sees."
    ALIASES = "turbo lora, faster previews, lightning, preview lora"

    @classmethod
    def widget_inputs(cls) -> list[Any]:
        lora = combo_input("lora_name", [NONE, *paths.model_names("loras")], "A few-step LoRA, such as the turbo LoRA.")
        return declared_inputs(cls.group(), required=[lora, "strength steps cfg"])

    @classmethod
    def fingerprint_inputs(cls, lora_name: str | None = None, **_: Any) -> str:
        return lora_fingerprint(None if lora_name == NONE else lora_name)

    @classmethod
    def fields(cls, **widgets: Any) -> dict[str, Any]:
        lora = None if widgets["lora_name"] == NONE else paths.model_path("loras", widgets["lora_name"])
        return {cls.FIELD: replace(super().fields(**widgets)[cls.FIELD], lora=lora)}

    @classmethod
    def widgets_for(cls, settings: TrainSettings) -> dict[str, Any]:
        return super().widgets_for(settings) | {"lora_name": NONE}


class AnimaEvaluationSettings(GroupNode):
    FIELD = "evaluation"
    TITLE = "Evaluation"
    TOOLTIP = "Scores each checkpoint, and recommends one."
    DESCRIPTION = "Scores each checkpoint while it trains, and can finish the run once likeness no longer rises."
    ALIASES = "score checkpoints, early stopping, likeness, dinov2, best checkpoint, overtraining"
    HANDED_ON = ("text_encoder", "vae")

    @classmethod
    def widget_inputs(cls) -> list[Any]:
        tooltip = (
            "The model that compares the images. The first is downloaded on first use (88 MB). The others are the "
            f"folders in models/{KIND} that have a DINOv2 model's config.json and model.safetensors."
        )
        encoder = combo_input("encoder", [DOWNLOADED, *encoder_folders()], tooltip)
        return declared_inputs(cls.group(), required=["during_training patience prompts", encoder])

    @classmethod
    def fields(cls, **widgets: Any) -> dict[str, Any]:
        return {cls.FIELD: replace(super().fields(**widgets)[cls.FIELD], encoder=encoder_folder(widgets["encoder"]))}

    @classmethod
    def widgets_for(cls, settings: TrainSettings) -> dict[str, Any]:
        return super().widgets_for(settings) | {"encoder": encoder_choice(settings.evaluation.encoder)}

    @classmethod
    def is_needed(cls, settings: TrainSettings) -> bool:
        return settings.evaluation != TrainSettings().evaluation and not settings.subjectless_kind

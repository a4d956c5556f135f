"""The optional node that says how checkpoints are scored, and has them scored during training."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from comfy_api.latest import io

from ...anima_core import TrainSettings
from ...anima_core.base.callbacks import QUIET
from ...anima_core.base.values import listed_lines
from ...anima_core.evaluation.settings import EvaluationSettings
from ...anima_core.jobs.evaluating import require_scorable, scorer_for
from ...anima_core.training.callbacks.evaluation import EvaluationKit
from ...anima_core.training.callbacks.previews import encode_prompts
from .. import sockets
from ..data.caching import CacheHandle
from ..host.encoders import codec_of
from ..host.previews import preview_kit
from ..host.progress import NodeObserver
from ..host.queueing import SettingsNode
from ..host.scoring import DOWNLOADED, KIND, embedder_of, encoder_folder, encoder_folders
from ..host.weights import opened_model
from ..widgets import combo_input, declared_inputs, field_values, settings_schema, text_input

_PROMPTS = (
    "Empty uses built-in prompts. Otherwise one on each line: those with [trigger] or a trigger word measure likeness, "
    "and the others drift."
)
_ENCODER = (
    f"The model that compares the images. The first is downloaded on first use (88 MB). The others are the folders in "
    f"models/{KIND} that have a DINOv2 model's config.json and model.safetensors."
)


@dataclass(frozen=True)
class EvaluationOptions:
    settings: EvaluationSettings = field(default_factory=EvaluationSettings)
    text_encoder: Any = None
    vae: Any = None

    def kit_for(
        self, model: Any, cache: CacheHandle, settings: TrainSettings, observer: NodeObserver
    ) -> EvaluationKit | None:
        """Prepare scoring during training. A download that fails stops the run before its first step."""
        if not (scoring := settings.evaluation).in_training:
            return None
        encoder, (family, base) = cache.own_encoder(self.text_encoder, "Anima Evaluation Settings"), opened_model(model)
        require_scorable(family, base)
        codec, embedder = codec_of(self.vae, 0, QUIET, space=family.latent_space), embedder_of(scoring, observer)
        scorer = scorer_for(
            family,
            base,
            cache.data.dataset,
            scoring,
            embedder,
            encoder,
            codec,
            observer,
            settings.memory.quantize,
            settings.fast_sampling,
        )
        with observer.one_step("Encoding"):
            return EvaluationKit(scorer, preview_kit(encode_prompts(scorer.suite.prompts, encoder), self.vae))


class AnimaEvaluationSettings(SettingsNode):
    HANDED_ON = ("text_encoder", "vae")

    @classmethod
    def define_schema(cls) -> io.Schema:
        required = [
            sockets.text_encoder_input(or_wan=True),
            sockets.vae_input(),
            "during_training patience",
            text_input("prompts", _PROMPTS, multiline=True),
            combo_input("encoder", [DOWNLOADED, *encoder_folders()], _ENCODER),
        ]
        inputs = declared_inputs(EvaluationSettings, required=required)
        description = "Scores each checkpoint while it trains, and can finish the run once likeness no longer rises."
        aliases = "score checkpoints, early stopping, likeness, dinov2, best checkpoint, overtraining"
        return settings_schema("Evaluation", description, sockets.EvaluationOptions, inputs, aliases=aliases)

    @classmethod
    def execute(cls, text_encoder: Any, vae: Any, prompts: str, encoder: str, **inputs: Any) -> io.NodeOutput:
        values = field_values(EvaluationSettings, inputs)
        settings = EvaluationSettings(prompts=listed_lines(prompts), encoder=encoder_folder(encoder), **values)
        return io.NodeOutput(EvaluationOptions(settings, text_encoder, vae))

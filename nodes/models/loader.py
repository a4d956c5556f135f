"""Loading and saving models."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ...anima_core import open_model
from ...anima_core.base.errors import require
from ...anima_core.base.files import require_file_name
from ...anima_core.families.anima.family import ANIMA
from ...anima_core.families.checkpoint import checkpoint_metadata, checkpoint_weights
from ...anima_core.runtime.attention import KERNELS
from ...anima_core.runtime.precision import DTYPES, PRECISIONS
from ...anima_core.runtime.quantizing import OFF, QUANTIZATIONS
from ...anima_core.weights.tensor_file import write_weights
from .. import sockets
from ..host import fingerprints, paths
from ..host.encoders import OwnTextEncoder, OwnVae
from ..host.model import load_model
from ..host.progress import NodeObserver
from ..host.queueing import refusal
from ..host.results import ResultName
from ..host.weights import opened_model
from ..widgets import NONE, added, combo_input

_KINDS = {"model": "diffusion_models", "text_encoder": "text_encoders", "vae": "vae", "llm_adapter": "diffusion_models"}
_ALL_IN_ONE = "checkpoints"
_saved = fingerprints.Ledger()


def file_names(kind: str) -> list[str]:
    """List a folder's files, and then the all-in-one checkpoints, which hold a part of every kind."""
    return list(dict.fromkeys([*paths.model_names(kind), *paths.model_names(_ALL_IN_ONE)]))


def file_path(kind: str, name: str) -> Path:
    is_checkpoint = not paths.model_copies(kind, name) and name in paths.model_names(_ALL_IN_ONE)
    return paths.model_path(_ALL_IN_ONE if is_checkpoint else kind, name)


class AnimaLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        names = {name: file_names(kind) for name, kind in _KINDS.items()}
        return io.Schema(
            node_id="AnimaLoader",
            display_name="Load Anima",
            category="Anima",
            search_aliases=["anima checkpoint", "diffusion model", "qwen3", "load model"],
            description="Loads an Anima model of any depth, with its text encoder and VAE. Each input also takes its "
            "part of an all-in-one file in models/checkpoints.",
            inputs=[
                io.Combo.Input("model", names["model"], tooltip="Such as anima-base-v1.0, in models/diffusion_models."),
                io.Combo.Input("text_encoder", names["text_encoder"], tooltip="Qwen3 0.6B, in models/text_encoders."),
                io.Combo.Input("vae", names["vae"], tooltip="The Qwen-Image or Wan 2.1 VAE, in models/vae."),
                io.Combo.Input(
                    "llm_adapter",
                    [NONE, *names["llm_adapter"]],
                    default=NONE,
                    optional=True,
                    tooltip="Only for a model whose LLM adapter is a separate file, in models/diffusion_models.",
                ),
                io.Combo.Input(
                    "precision",
                    list(PRECISIONS),
                    default="auto",
                    optional=True,
                    tooltip="For sampling. auto is the first of bf16, fp16 and fp32 that ComfyUI supports on this GPU.",
                ),
                *added(
                    combo_input(
                        "attention",
                        KERNELS,
                        "For sampling. auto takes the first that works of flash, cudnn and efficient. flash_attn, "
                        "xformers and sage need their packages, and sage is not exact.",
                    ),
                    combo_input(
                        "quantize_text_encoder",
                        QUANTIZATIONS,
                        "Store it in 8 bits, which saves 0.4 GB and changes its results a little. int8 is more exact.",
                    ),
                ),
            ],
            outputs=[
                io.Model.Output(display_name="model", tooltip="Works with stock samplers and LoRA loaders too."),
                sockets.TextEncoder.Output(display_name="text_encoder", tooltip="Qwen3 and both tokenizers."),
                sockets.Vae.Output(display_name="vae", tooltip="For the Wan VAE nodes and the dataset cache."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> str:
        named = ((kind, inputs.get(name)) for name, kind in _KINDS.items())
        return fingerprints.of_files(file_path(kind, name) for kind, name in named if name not in (None, NONE))

    @classmethod
    def execute(
        cls,
        model: str,
        text_encoder: str,
        vae: str,
        llm_adapter: str = NONE,
        precision: str = "auto",
        attention: str = "auto",
        quantize_text_encoder: str = OFF,
    ) -> io.NodeOutput:
        observer = NodeObserver()
        vae_path = file_path("vae", vae)
        adapter = None if llm_adapter == NONE else file_path("diffusion_models", llm_adapter)
        model_path = file_path("diffusion_models", model)
        family = open_model(model_path, adapter)[0]
        require(
            family.reads_texts_of(ANIMA),
            f"{model} is a model of the {family.name} family, and Load Anima is for Anima's. Load it with the stock "
            "Load Diffusion Model, Load CLIP and Load VAE, as the Wan templates do.",
        )
        own_vae = OwnVae(None, vae_path, observer)
        encoder = OwnTextEncoder(file_path("text_encoders", text_encoder), observer, quantize_text_encoder)
        patcher = load_model(model_path, adapter, precision, observer, attention)
        return io.NodeOutput(patcher, encoder, own_vae, ui=observer.report() if observer.notes else None)


class AnimaSaveCheckpoint(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaSaveCheckpoint",
            display_name="Save Anima Checkpoint",
            category="Anima",
            search_aliases=["bake lora", "export model", "save model"],
            description="Saves a model, with its LoRAs merged in, as a file that either loader takes.",
            inputs=[
                sockets.model_input(),
                io.String.Input(
                    "name",
                    default="anima_merged",
                    tooltip="The file's name in output/diffusion_models. A name that is taken gets a number.",
                ),
                io.Combo.Input("precision", list(DTYPES), default="bf16", tooltip="The published models are bf16."),
            ],
            outputs=[io.String.Output(display_name="file_name", tooltip="The name that the loaders list.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, name: str | None = None, **_: Any) -> int:
        return _saved.fingerprint(name)

    @classmethod
    def validate_inputs(cls, name: str | None = None) -> bool | str:
        return refusal(lambda node: require_file_name("The name", node.value("name")))

    @classmethod
    def execute(cls, model: Any, name: str, precision: str) -> io.NodeOutput:
        require_file_name("The name", name)
        observer = NodeObserver()
        family, weights = opened_model(model, DTYPES[precision])
        family.skeleton(weights)
        path = ResultName("diffusion_models", name, "").path
        metadata = checkpoint_metadata(family, path.stem)
        write_weights(path, checkpoint_weights(family, weights, None), metadata, observer, overwrite=False)
        _saved.record([path], name)
        return io.NodeOutput(path.name, ui=observer.report(f"Saved output/diffusion_models/{path.name}"))

"""What the pack uses of ComfyUI, and whether this one has it. This file must import in any version.

Only `ESSENTIALS` may be imported by name when the pack loads. A `Feature` imports its own modules when it is required,
so that a ComfyUI which lacks one still runs the nodes that do without it.
"""

from __future__ import annotations

import inspect
import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from typing import Any

from ...anima_core.base.errors import AnimaError, some_of

OLDEST = (0, 29)
_NEED = re.compile(r"([\w.]+)(?:\((\d+)([\w,]*)\))?")


def host_version() -> str:
    with suppress(ImportError, AttributeError):
        return str(import_module("comfyui_version").__version__)
    return "of an unknown version"


def _advice() -> str:
    version = tuple(map(int, re.findall(r"\d+", host_version())))
    if version < OLDEST:
        return f"It is too old. Update it to {OLDEST[0]}.{OLDEST[1]} or later."
    return "Update Anima Nodes, or go back to an earlier ComfyUI."


def _attribute(owner: Any, name: str) -> Any:
    """Like `getattr`, but a class also has the attributes that its constructors set, which are None here."""
    for base in getattr(owner, "__mro__", ()):
        if inspect.isfunction(base.__init__) and name in base.__init__.__code__.co_names:
            return getattr(owner, name, None)
    return getattr(owner, name)


def _is_met(module: str, name: str, positional: str, keywords: str) -> bool:
    try:
        found: Any = import_module(module)
        for part in name.split("."):
            found = _attribute(found, part)
        if positional:
            inspect.signature(found).bind(*range(int(positional)), **dict.fromkeys(re.findall(r"\w+", keywords)))
    except (ImportError, AttributeError, TypeError):
        return False
    return True


@dataclass
class Feature:
    title: str
    needs: dict[str, str]
    """The names in each module. `name(2,seed)` must take two arguments, counting `self`, and the keyword `seed`."""

    @cached_property
    def faults(self) -> list[str]:
        wanted = ((module, *need) for module, names in self.needs.items() for need in _NEED.findall(names))
        return [f"{module}.{name}" for module, name, *call in wanted if not _is_met(module, name, *call)]

    @property
    def problem(self) -> str:
        changes = f"{some_of(self.faults)} is missing or has changed"
        return f"{self.title} does not work in ComfyUI {host_version()}, where {changes}. {_advice()}"

    def require(self) -> None:
        if self.faults:
            raise AnimaError(self.problem)


ESSENTIALS = Feature(
    "Anima Nodes",
    {
        "comfy.cli_args": "args.max_upload_size",
        "comfy.model_management": """get_torch_device(0) InterruptProcessingException
            throw_exception_if_processing_interrupted(0)""",
        "comfy.model_patcher": "ModelPatcher",
        "comfy.utils": "ProgressBar(1) ProgressBar.update_absolute(2)",
        "comfy_api.latest": """ComfyExtension.on_load io.ControlAfterGenerate io.MatchType io.Schema.search_aliases
            ui.PreviewText(1) ui.SavedResult(3) InputImpl Types""",
        "comfy_execution.graph_utils": "ExecutionBlocker(1) is_link(1)",
        "comfy_execution.utils": "get_executing_context(0)",
        "folder_paths": """add_model_folder_path(2) get_filename_list(1) get_folder_paths(1) get_full_path(2)
            get_input_directory(0) get_output_directory(0) get_system_user_directory(1) get_temp_directory(0)
            get_user_directory(0) models_dir""",
        "nodes": "NODE_CLASS_MAPPINGS",
        "server": """PromptServer.add_on_prompt_handler(2) PromptServer.client_id PromptServer.loop PromptServer.routes
            PromptServer.send_progress_text(4) PromptServer.send_sync(4)""",
    },
)
DEVICE = Feature(
    "Using the GPU",
    {
        "comfy.model_management": """MAX_PINNED_MEMORY TOTAL_PINNED_MEMORY device_supports_non_blocking(1)
            extra_reserved_memory(0) pytorch_attention_enabled(0) should_use_bf16(1) should_use_fp16(1)
            soft_empty_cache(0) unet_offload_device(0) unload_all_models(0)"""
    },
)
OWN_MODEL = Feature(
    "Making a MODEL from an Anima file",
    {
        "comfy.ldm.common_dit": "pad_to_patch_size(2)",
        "comfy.model_base": "Anima(1)",
        "comfy.model_management": "unet_offload_device(0)",
        "comfy.model_patcher": """ModelPatcher(1,load_device,offload_device) ModelPatcher.add_patches(3)
            ModelPatcher.attachments ModelPatcher.cached_patcher_init ModelPatcher.cleanup(1) ModelPatcher.hook_patches
            ModelPatcher.pre_run(1) ModelPatcher.set_attachments(3)""",
        "comfy.ops": "manual_cast.Embedding manual_cast.Linear manual_cast.RMSNorm",
        "comfy.patcher_extension": """WrapperExecutor.new_class_executor(3) WrappersMP.DIFFUSION_MODEL
            get_all_wrappers(2)""",
        "comfy.supported_models": "Anima(1) Anima.set_inference_dtype(3)",
        "comfy.weight_adapter": "WeightAdapterBase",
    },
)
OWN_ENCODERS = Feature(
    "Running a text encoder or a VAE",
    {
        "comfy.model_management": """load_models_gpu(1,memory_required,force_full_load) text_encoder_device(0)
            text_encoder_offload_device(0) vae_device(0) vae_offload_device(0)""",
        "comfy.model_patcher": "ModelPatcher(1,load_device,offload_device)",
    },
)
STOCK_CLIP = Feature(
    "Using a stock CLIP",
    {
        "comfy.sd": """CLIP.cond_stage_model CLIP.encode_from_tokens_scheduled(2) CLIP.layer_idx CLIP.patcher
            CLIP.tokenize(2,disable_weights) CLIP.tokenizer_options"""
    },
)
CAPTIONING = Feature(
    "Captioning with a stock CLIP",
    {"comfy.sd": "CLIP.decode(2) CLIP.generate(2,do_sample,max_length) CLIP.tokenize(2,image)"},
)
WEIGHTS = Feature(
    "Reading a model's weights",
    {
        "comfy.lora": "calculate_weight(3,original_weights)",
        "comfy.model_base": "Anima",
        "comfy.model_patcher": """ModelPatcher.attachments ModelPatcher.get_attachment(2)
            ModelPatcher.get_key_patches(2) ModelPatcher.hook_patches ModelPatcher.injections
            ModelPatcher.model_state_dict(1) ModelPatcher.patches ModelPatcher.patches_uuid""",
        "comfy.weight_adapter": "LoRAAdapter.weights WeightAdapterBase",
    },
)
LORAS = Feature(
    "Applying a LoRA",
    {
        "comfy.lora": "load_lora(2)",
        "comfy.model_patcher": "ModelPatcher.add_patches(3) ModelPatcher.clone(1) ModelPatcher.set_attachments(3)",
        "comfy.sd": "load_lora_for_models(5)",
    },
)
SAMPLING = Feature(
    "Sampling from a MODEL",
    {
        "comfy.sample": """fix_empty_latent_channels(2,downscale_ratio_spacial,downscale_ratio_temporal)
            prepare_noise(3) sample_custom(8,noise_mask,callback,seed)""",
        "comfy.samplers": "KSAMPLER(2)",
        "latent_preview": "prepare_callback(2)",
    },
)
LLM_ADAPTER = Feature(
    "Running the LLM adapter",
    {
        "comfy.model_base": "Anima.get_dtype_inference(1)",
        "comfy.model_management": "intermediate_device(0) load_models_gpu(1)",
    },
)
STOCK_MODEL = Feature(
    "Loading a file as a stock MODEL",
    {
        "comfy.model_base": "BaseModel.apply_model(3) BaseModel.extra_conds(1)",
        "comfy.model_management": "load_models_gpu(2)",
        "comfy.sd": "load_diffusion_model(1)",
    },
)
WAN_MODELS = Feature(
    "Using a Wan model",
    {"comfy.clip_vision": "ClipVisionModel.encode_image(2,crop) Output(0)", "comfy.model_base": "WAN21"},
)
IMAGE_VAES = Feature(
    "Writing SD, SDXL and FLUX latents",
    {"comfy.latent_formats": "Flux(0) LatentFormat(0)", "comfy.sd": "VAE.decode(2) VAE.encode(2)"},
)
QUEUE = Feature(
    "Finding a run in the queue",
    {"execution": "PromptQueue.get_current_queue_volatile(1)", "server": "PromptServer.prompt_queue"},
)
VIDEOS = Feature(
    "Making a VIDEO",
    {"comfy_api.latest": "InputImpl.VideoFromComponents(1) Types.VideoComponents(2)"},
)
FEATURES = [value for value in list(globals().values()) if isinstance(value, Feature)]


@cache
def is_unusable() -> bool:
    """Log one error if this ComfyUI lacks something that the pack cannot load without."""
    if ESSENTIALS.faults:
        logging.error(ESSENTIALS.problem)
    return bool(ESSENTIALS.faults)

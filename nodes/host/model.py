"""Our Anima DiT as a stock MODEL."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch
from torch import Tensor

from ...anima_core import open_model
from ...anima_core.base.callbacks import QUIET, Observer
from ...anima_core.base.errors import require, some_of
from ...anima_core.families.anima.context import padded_context, require_matching
from ...anima_core.families.anima.dit import AnimaDiT, Memos
from ...anima_core.families.anima.family import ANIMA
from ...anima_core.families.padding import padded
from ...anima_core.families.tokens import PATCH
from ...anima_core.runtime.attention import choose_kernel, use_kernel
from ...anima_core.runtime.layers import Layers
from ...anima_core.runtime.precision import compute_dtype, storage_dtype
from ...anima_core.weights.lazy import Weights
from . import age

PREFIX = "diffusion_model."
_LORAS, _LORA_METADATA = "anima_loras", "lora_metadata"
_FOREIGN_OPTIONS = ("patches", "patches_replace", "optimized_attention_override")
_MAX_CACHED_PROMPTS = 4
"""The most prompts whose keys and values are cached, at 118 MB each. ComfyUI leaves that much VRAM free."""


class HostedDiT(AnimaDiT):
    """The same parameters, behind the interface of ComfyUI's own Anima module."""

    dtype: torch.dtype
    known: list[tuple[Tensor, Memos]] | None = None
    """The contexts seen so far in this sampling, with their cached keys and values."""

    def _memos(self, context: Tensor) -> Memos | None:
        """Find a context's key-value cache by value, since ComfyUI concatenates its contexts anew for each step."""
        if self.known is None or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return None
        for earlier, memos in self.known:
            if (earlier.device, earlier.dtype) == (context.device, context.dtype) and torch.equal(earlier, context):
                return memos
        if sum(len(earlier) for earlier, _ in self.known) + len(context) > _MAX_CACHED_PROMPTS:
            return None
        self.known.append((context.clone(), {}))
        return self.known[-1][1]

    def preprocess_text_embeds(self, embeds: Tensor, ids: Tensor | None, t5xxl_weights: Tensor | None = None) -> Tensor:
        if ids is None:
            return embeds
        require_matching(self.config.adapter, embeds, ids)
        rows = self.llm_adapter(ids, embeds)
        return padded(rows if t5xxl_weights is None else rows * t5xxl_weights)

    def forward(self, x: Tensor, timesteps: Tensor, context: Tensor, **options: Any) -> Tensor:  # type: ignore[override]
        extension = comfy.patcher_extension
        wrappers = extension.get_all_wrappers(
            extension.WrappersMP.DIFFUSION_MODEL, options.get("transformer_options", {})
        )
        context = self.preprocess_text_embeds(
            context, options.pop("t5xxl_ids", None), options.pop("t5xxl_weights", None)
        )
        executor = extension.WrapperExecutor.new_class_executor(self._velocity, self, wrappers)
        return executor.execute(x, timesteps, context, None, None, **options)

    def _velocity(self, x: Tensor, timesteps: Tensor, context: Tensor, *unused: None, **options: Any) -> Tensor:
        foreign = [name for name in _FOREIGN_OPTIONS if options.get("transformer_options", {}).get(name)]
        foreign += ["a ControlNet"] if options.get("control") else []
        require(
            not foreign,
            f"Another node has patched this model's internals ({some_of(foreign)}), which only ComfyUI's own Anima "
            "module supports. Load the model with the stock Load Diffusion Model node; the Anima nodes take it too.",
        )
        height, width = x.shape[-2:]
        whole_patches = comfy.ldm.common_dit.pad_to_patch_size(x, (1, PATCH, PATCH))
        return super().forward(whole_patches, timesteps, *padded_context(context), self._memos(context))[
            ..., :height, :width
        ]


def _adapted_paths(patches: dict[Any, Any]) -> list[str]:
    is_adapter = comfy.weight_adapter.WeightAdapterBase
    return [str(key).removeprefix(PREFIX) for key, patch in patches.items() if isinstance(patch, is_adapter)]


def require_fitting_loras(model: Any) -> None:
    """Refuse LoRAs that were made for another depth. On a stock MODEL they can only be judged all together."""
    loras = model.attachments.get(_LORAS)
    if loras is None:
        paths = _adapted_paths({key: patches[-1][1] for key, patches in model.patches.items()})
        loras = [(paths, model.attachments.get(_LORA_METADATA) or {})]
    for paths, metadata in loras:
        name = f"The LoRA {metadata['ss_output_name']}" if "ss_output_name" in metadata else "A LoRA on this model"
        ANIMA.require_adapter_depth(paths, metadata, len(model.model.diffusion_model.blocks), name)


class AnimaPatcher(comfy.model_patcher.ModelPatcher):
    """Remembers each LoRA that the stock loader adds, and then its metadata, to check them before sampling."""

    def add_patches(self, patches: dict[Any, Any], *args: Any, **kwargs: Any) -> Any:
        self.attachments[_LORAS] = (*self.attachments.get(_LORAS, ()), (_adapted_paths(patches), {}))
        return super().add_patches(patches, *args, **kwargs)

    def set_attachments(self, key: str, attachment: Any) -> None:
        super().set_attachments(key, attachment)
        if key == _LORA_METADATA and self.attachments.get(_LORAS):
            *earlier, (paths, _) = self.attachments[_LORAS]
            self.attachments[_LORAS] = (*earlier, (paths, attachment))

    def pre_run(self) -> None:
        require_fitting_loras(self)
        self.model.diffusion_model.known = None if self.hook_patches else []  # hooks change weights between passes
        super().pre_run()

    def cleanup(self) -> None:
        self.model.diffusion_model.known = None
        super().cleanup()


def load_model(
    path: Path,
    adapter: Path | None,
    precision: str,
    observer: Observer = QUIET,
    attention: str = "auto",
    disable_dynamic: bool = False,
) -> Any:
    """Load an Anima file as a MODEL. ComfyUI passes `disable_dynamic` when it reloads one; ours is never dynamic."""
    patcher = hosted(open_model(path, adapter)[1], precision, observer, attention)
    patcher.cached_patcher_init = (load_model, (path, adapter, precision, QUIET, attention))
    return patcher


def hosted(weights: Weights, precision: str, observer: Observer = QUIET, attention: str = "auto") -> Any:
    age.OWN_MODEL.require()
    device = comfy.model_management.get_torch_device()
    offload = comfy.model_management.unet_offload_device()
    config = ANIMA.skeleton(weights).config
    compute = compute_dtype(precision, device)
    stored = compute if precision == "fp32" else storage_dtype(compute)

    # Built from ComfyUI's layers, because only they keep working when it loads a model partly.
    ops = comfy.ops.manual_cast
    with torch.device("meta"):
        dit = HostedDiT(config, Layers(ops.Linear, ops.RMSNorm, ops.Embedding))
    weights.cast(stored).fill(dit, offload, observer)
    dit.dtype = dit.get_parameter("blocks.0.mlp.layer1.weight").dtype
    use_kernel(dit.blocks, choose_kernel(attention, device, compute, False, observer.note))

    host_config = comfy.supported_models.Anima(
        {"image_model": "anima", "disable_unet_model_creation": True, "model_channels": config.width}
    )
    host_config.set_inference_dtype(dit.dtype, None if compute == dit.dtype else compute)
    base = comfy.model_base.Anima(host_config)
    base.diffusion_model = dit
    return AnimaPatcher(base, load_device=device, offload_device=offload)

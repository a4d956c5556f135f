"""The pack's nodes. Saved workflows hold widget values by position, so a new widget goes last in its node."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension, io

from .adapter_settings import AnimaAdapterSettings, AnimaLayerSettings
from .caching import AnimaCacheDataset, AnimaPruneCache
from .dataset_settings import AnimaCaptionSettings, AnimaPictureSettings
from .datasets import AnimaDataset, AnimaImageDataset
from .lora_tools import AnimaConvertLoRA, AnimaExtractLoRA, AnimaMergeLoRA, AnimaRemapLoRA, AnimaResizeLoRA
from .loras import AnimaApplyLoRA, AnimaInspectLoRA
from .memory_settings import AnimaMemorySettings
from .models import AnimaLoader, AnimaSaveCheckpoint
from .run_settings import (
    AnimaExportRun,
    AnimaPreviewSettings,
    AnimaSaveSettings,
    AnimaTrackerSettings,
    AnimaValidationSettings,
)
from .sampling import AnimaEulerSampler
from .settings import AnimaNoiseSettings, AnimaOptimizerSettings
from .text import AnimaLLMAdapter, Qwen3T5Encode
from .training import AnimaFineTune, AnimaTrainLoRA
from .vae import WanVAEDecode, WanVAEEncode


class AnimaExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            AnimaLoader,
            AnimaSaveCheckpoint,
            Qwen3T5Encode,
            AnimaLLMAdapter,
            AnimaEulerSampler,
            WanVAEEncode,
            WanVAEDecode,
            AnimaDataset,
            AnimaImageDataset,
            AnimaCaptionSettings,
            AnimaPictureSettings,
            AnimaCacheDataset,
            AnimaPruneCache,
            AnimaTrainLoRA,
            AnimaFineTune,
            AnimaExportRun,
            AnimaAdapterSettings,
            AnimaLayerSettings,
            AnimaOptimizerSettings,
            AnimaNoiseSettings,
            AnimaMemorySettings,
            AnimaSaveSettings,
            AnimaPreviewSettings,
            AnimaValidationSettings,
            AnimaTrackerSettings,
            AnimaInspectLoRA,
            AnimaApplyLoRA,
            AnimaConvertLoRA,
            AnimaRemapLoRA,
            AnimaResizeLoRA,
            AnimaMergeLoRA,
            AnimaExtractLoRA,
        ]

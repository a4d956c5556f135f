"""Registers the pack's nodes and routes with ComfyUI."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension, io

from .adapter_settings import AnimaAdapterSettings, AnimaLayerSettings
from .caching import AnimaCacheDataset, AnimaPruneCache
from .captioning import AnimaCaptionDataset
from .comparing import AnimaCompareCheckpoints
from .comparing_runs import AnimaCompareRuns
from .dataset_settings import AnimaCaptionSettings, AnimaPictureSettings, AnimaVideoSettings
from .datasets import AnimaDataset, AnimaImageDataset, sources_to_edit
from .demo import AnimaToyModel
from .doctor import AnimaDoctor
from .evaluating import AnimaEvaluateCheckpoints
from .evaluation_settings import AnimaEvaluationSettings
from .fast_previews import AnimaFastPreviewSettings
from .host import captioners, config_route, device, editor_routes, panel_routes, paths, queueing, tables, uploads
from .lllite import AnimaRemapLLLite, AnimaTrainLLLite
from .lora_tools import AnimaConvertLoRA, AnimaExtractLoRA, AnimaMergeLoRA, AnimaRemapLoRA, AnimaResizeLoRA
from .loras import AnimaApplyLoRA, AnimaInspectLoRA
from .memory_settings import AnimaMemorySettings
from .models import AnimaLoader, AnimaSaveCheckpoint
from .preservation import AnimaPreservationSettings
from .publishing import AnimaPublishLoRA
from .run_settings import (
    AnimaExportRun,
    AnimaPreviewSettings,
    AnimaSaveSettings,
    AnimaTrackerSettings,
    AnimaValidationSettings,
)
from .sampling import AnimaEulerSampler, WanUniPCSampler
from .settings import AnimaNoiseSettings, AnimaOptimizerSettings
from .slider import AnimaBlankDataset, AnimaSliderSettings
from .sweep_settings import AnimaSweepSettings
from .text import AnimaLLMAdapter, Qwen3T5Encode
from .text_training import AnimaTextEncoderSettings
from .training import AnimaFineTune, AnimaTrainLoRA
from .vae import WanVAEDecode, WanVAEEncode
from .video_prompt import WanVideoPrompt


class AnimaExtension(ComfyExtension):
    async def on_load(self) -> None:
        device.share_knowledge()
        panel_routes.add_routes()
        tables.add_routes()
        uploads.add_routes()
        config_route.add_routes()
        editor_routes.add_routes(sources_to_edit)
        captioners.add_folder()
        paths.list_trained_patches()
        queueing.watch_prompts()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            AnimaLoader,
            AnimaSaveCheckpoint,
            Qwen3T5Encode,
            AnimaLLMAdapter,
            AnimaEulerSampler,
            WanVideoPrompt,
            WanUniPCSampler,
            WanVAEEncode,
            WanVAEDecode,
            AnimaDataset,
            AnimaImageDataset,
            AnimaBlankDataset,
            AnimaCaptionDataset,
            AnimaCaptionSettings,
            AnimaPictureSettings,
            AnimaVideoSettings,
            AnimaCacheDataset,
            AnimaPruneCache,
            AnimaTrainLoRA,
            AnimaFineTune,
            AnimaTrainLLLite,
            AnimaCompareCheckpoints,
            AnimaEvaluateCheckpoints,
            AnimaCompareRuns,
            AnimaPublishLoRA,
            AnimaExportRun,
            AnimaAdapterSettings,
            AnimaLayerSettings,
            AnimaOptimizerSettings,
            AnimaNoiseSettings,
            AnimaPreservationSettings,
            AnimaTextEncoderSettings,
            AnimaSliderSettings,
            AnimaMemorySettings,
            AnimaSaveSettings,
            AnimaPreviewSettings,
            AnimaFastPreviewSettings,
            AnimaValidationSettings,
            AnimaEvaluationSettings,
            AnimaTrackerSettings,
            AnimaSweepSettings,
            AnimaInspectLoRA,
            AnimaApplyLoRA,
            AnimaConvertLoRA,
            AnimaRemapLoRA,
            AnimaRemapLLLite,
            AnimaResizeLoRA,
            AnimaMergeLoRA,
            AnimaExtractLoRA,
            AnimaToyModel,
            AnimaDoctor,
        ]

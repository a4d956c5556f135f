"""Registers the pack's nodes and routes with ComfyUI."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension, io

from .data.blank import AnimaBlankDataset
from .data.caching import AnimaCacheDataset, AnimaPruneCache
from .data.captioning import AnimaCaptionDataset
from .data.dataset_settings import AnimaCaptionSettings, AnimaPictureSettings, AnimaVideoSettings
from .data.datasets import AnimaDataset, AnimaImageDataset, sources_to_edit
from .evaluate.comparing import AnimaCompareCheckpoints
from .evaluate.comparing_runs import AnimaCompareRuns
from .evaluate.evaluating import AnimaEvaluateCheckpoints
from .evaluate.publishing import AnimaPublishLoRA
from .host import captioners, device, paths, queueing, tables
from .models.blocks import AnimaProfileLoRA, AnimaTuneLoRA
from .models.demo import AnimaToyModel
from .models.doctor import AnimaDoctor
from .models.loader import AnimaLoader, AnimaSaveCheckpoint
from .models.lora_tools import (
    AnimaBlendLoRA,
    AnimaConvertLoRA,
    AnimaExtractLoRA,
    AnimaMergeLoRA,
    AnimaRemapLoRA,
    AnimaResizeLoRA,
)
from .models.loras import AnimaApplyLoRA, AnimaInspectLoRA
from .models.sampling import AnimaEulerSampler, WanUniPCSampler
from .models.text import AnimaLLMAdapter, Qwen3T5Encode
from .models.vae import WanVAEDecode, WanVAEEncode
from .models.video_prompt import WanVideoPrompt
from .routes import config as config_route
from .routes import editor as editor_routes
from .routes import overview, uploads
from .routes import panel as panel_routes
from .settings.adapter import AnimaAdapterSettings, AnimaLayerSettings
from .settings.export import AnimaExportRun
from .settings.registry import GROUP_NODES
from .settings.sweep import AnimaSweepSettings
from .train.auto import AnimaAutoLoRA
from .train.lllite import AnimaRemapLLLite, AnimaTrainLLLite
from .train.training import AnimaFineTune, AnimaTrainLoRA


class AnimaExtension(ComfyExtension):
    async def on_load(self) -> None:
        device.share_knowledge()
        panel_routes.add_routes()
        overview.add_routes()
        tables.add_routes()
        uploads.add_routes()
        config_route.add_routes()
        editor_routes.add_routes(sources_to_edit)
        captioners.add_folder()
        paths.list_trained_patches()
        queueing.watch_prompts()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            AnimaAutoLoRA,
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
            *GROUP_NODES.values(),
            AnimaSweepSettings,
            AnimaInspectLoRA,
            AnimaApplyLoRA,
            AnimaConvertLoRA,
            AnimaRemapLoRA,
            AnimaRemapLLLite,
            AnimaResizeLoRA,
            AnimaBlendLoRA,
            AnimaTuneLoRA,
            AnimaProfileLoRA,
            AnimaMergeLoRA,
            AnimaExtractLoRA,
            AnimaToyModel,
            AnimaDoctor,
        ]

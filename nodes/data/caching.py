"""Caching a dataset, and pruning the cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

from comfy_api.latest import io

from ...anima_core import AnimaError, ModelFiles
from ...anima_core.base.errors import require
from ...anima_core.data.cache.building import CachedDataset
from ...anima_core.data.cache.prune import DAYS, prune
from ...anima_core.data.cache.settings import SD_SCRIPTS_MODES, CacheSettings
from ...anima_core.data.cache.usage import records_of
from ...anima_core.data.sources.dataset import Dataset
from ...anima_core.interop.sd_scripts.export import write_sd_scripts_cache
from ...anima_core.interop.sd_scripts.files import SD, SDXL, latents_file, text_file
from ...anima_core.jobs.caching import cache_dataset
from ...anima_core.pipeline.model_files import VaeOptions
from .. import sockets
from ..host import fingerprints, paths
from ..host.encoders import text_encoder_of
from ..host.image_vaes import StockImageCodec, is_family_vae, is_image_vae
from ..host.models import HostModels, Sockets
from ..host.progress import NodeObserver
from ..host.queueing import Queued, clip_vision_file, validate_or_raise
from ..widgets import added, bool_input, declared_inputs, field_values, int_input

_WRITE_FOR = {"write": None, "write_sd": SD, "write_sdxl": SDXL}
_NO_VAE = "Connect the loader's vae to the cache node."
_NO_TEXT_ENCODER = (
    "Connect the loader's text_encoder to the cache node. Or, if you only want the latent files of an SD, SDXL or "
    "FLUX VAE, set sd_scripts_cache to write."
)
_cached = fingerprints.Ledger()


@dataclass(frozen=True)
class CacheHandle:
    data: CachedDataset
    encoders: ModelFiles
    sockets: Sockets
    """Without the text encoder, which would otherwise stay in RAM throughout every run."""
    vae_options: VaeOptions
    text_identity: str

    def require_same_encoder(self, text_encoder: Any, node: str) -> None:
        """The run file names the cache's text encoder, so no other may encode for the run."""
        require(
            text_encoder_of(text_encoder).identity == self.text_identity,
            f"{node} has another text encoder than Cache Anima Dataset. Connect the same one to both.",
        )


@dataclass(frozen=True)
class OtherModelsCache:
    """Stands in for a `CacheHandle` of SD, SDXL or FLUX latents, and fails any node that tries to train on it."""

    model: str

    def __getattr__(self, name: str) -> NoReturn:
        if name not in (*CacheHandle.__dataclass_fields__, "require_same_encoder"):
            raise AttributeError(name)
        raise AnimaError(f"These latents are for {self.model}. To train Anima, cache with the Qwen-Image VAE.")


def _token_limit(name: str, tokenizer: str) -> Any:
    return int_input(name, 0, 0, 100_000, f"Truncate captions after this many {tokenizer} tokens. 0 is no limit.")


def _for_another_model(dataset: Dataset, vae: Any, mode: str, batch_size: int) -> io.NodeOutput:
    require(
        mode in _WRITE_FOR,
        "This is an SD, SDXL or FLUX VAE. To train Anima, connect the Qwen-Image VAE. To write sd-scripts' latent "
        "files for that model beside the images, set sd_scripts_cache to write.",
    )
    observer = NodeObserver()
    codec = StockImageCodec(vae, _WRITE_FOR[mode])
    settings = CacheSettings(vae_batch_size=batch_size)
    write_sd_scripts_cache(dataset, None, codec, paths.cache_folder(), codec.model, observer, settings)
    _cached.record(latents_file(item, codec.model) for item in dataset.items)
    return io.NodeOutput(OtherModelsCache(codec.model), ui=observer.report())


def _check_links(node: Queued) -> None:
    require("vae" in node.inputs, _NO_VAE)
    require("text_encoder" in node.inputs or node.value("sd_scripts_cache") in _WRITE_FOR, _NO_TEXT_ENCODER)


class AnimaCacheDataset(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaCacheDataset",
            display_name="Cache Anima Dataset",
            category="Anima/training",
            search_aliases=["cache latents", "text encoder outputs", "npz", "encode dataset", "wan"],
            description="Encodes images, clips and captions into ComfyUI's user folder. Only changes are redone.",
            inputs=[
                sockets.Dataset.Input("dataset", tooltip="From Anima Dataset."),
                # An SD or FLUX VAE needs no text encoder. Optional inputs are listed last, so to keep the order,
                # all that follow it are optional too.
                sockets.text_encoder_input(optional=True, or_wan=True),
                sockets.vae_input(optional=True),
                sockets.chunk_size_input(optional=True),
                io.Combo.Input(
                    "sd_scripts_cache",
                    list(dict.fromkeys([*SD_SCRIPTS_MODES, *_WRITE_FOR])),
                    optional=True,
                    tooltip="reuse trains from sd-scripts' .npz files, which cannot be checked against the images. "
                    "write puts such files beside the images, for Anima or for a connected SD, SDXL or FLUX VAE. "
                    "Use write_sd or write_sdxl if the VAE's file does not tell which it is.",
                ),
                *added(
                    _token_limit("qwen3_max_tokens", "Qwen3"),
                    _token_limit("t5_max_tokens", "T5"),
                    int_input(
                        "vae_batch_size", 0, 0, 256, "How many images are encoded at once. 0 chooses by their size."
                    ),
                    bool_input("no_half_vae", False, "Run the VAE in fp32 on a GPU too."),
                ),
                sockets.clip_vision_input(),
                *declared_inputs(CacheSettings),
            ],
            outputs=[sockets.Cache.Output(display_name="cache", tooltip="For the training node.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> int:
        return _cached.fingerprint()

    @classmethod
    def validate_inputs(cls) -> bool:
        return validate_or_raise(_check_links)

    @classmethod
    def execute(
        cls,
        dataset: Dataset,
        text_encoder: Any = None,
        vae: Any = None,
        chunk_size: int = 0,
        sd_scripts_cache: str = "off",
        qwen3_max_tokens: int = 0,
        t5_max_tokens: int = 0,
        vae_batch_size: int = 0,
        no_half_vae: bool = False,
        clip_vision: Any = None,
        **declared: Any,
    ) -> io.NodeOutput:
        require(vae is not None, _NO_VAE)
        if is_image_vae(vae) and (text_encoder is None or not is_family_vae(vae)):
            return _for_another_model(dataset, vae, sd_scripts_cache, vae_batch_size)
        require(
            sd_scripts_cache in SD_SCRIPTS_MODES, f"{sd_scripts_cache} needs that model's VAE. For Anima, choose write."
        )
        require(text_encoder is not None, _NO_TEXT_ENCODER)
        observer = NodeObserver()
        settings = CacheSettings(
            vae_batch_size,
            no_half_vae,
            qwen3_max_tokens,
            t5_max_tokens,
            sd_scripts_cache,
            **field_values(CacheSettings, declared),
        )
        given = Sockets(None, text_encoder, vae, clip_vision=clip_vision)
        files = ModelFiles(image_encoder=None if clip_vision is None else clip_vision_file(cls.hidden.prompt))
        models = HostModels(given, observer, VaeOptions(chunk_size, no_half_vae), files)
        control = None if clip_vision is None else models.control_encoder()
        data = cache_dataset(dataset, models, paths.cache_folder(), settings, observer, control=control)
        _cached.record(data.files())
        if sd_scripts_cache == "write":
            _cached.record(file for item in dataset.items for file in (latents_file(item), text_file(item)))
        identity = models.text_encoder().identity
        handle = CacheHandle(data, models.files, given._replace(text_encoder=None), models.vae, identity)
        return io.NodeOutput(handle, ui=observer.report(data.report()))


class AnimaPruneCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaPruneCache",
            display_name="Prune Anima Cache",
            category="Anima/training",
            search_aliases=["clear cache", "free disk space", "clean up"],
            description="Frees disk space by deleting cache entries that no recent dataset and no running job needs.",
            inputs=[
                int_input(
                    "days", DAYS, 0, 10_000, "Keep the entries of datasets cached in this many days. 0 keeps none."
                ),
                bool_input("dry_run", False, "Only say what would be deleted."),
                sockets.Cache.Input("keep", optional=True, tooltip="A cached dataset that is always kept."),
            ],
            outputs=[io.String.Output(display_name="report", tooltip="What was deleted, and what stays.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> float:
        return float("nan")

    @classmethod
    def execute(cls, days: int, dry_run: bool, keep: CacheHandle | None = None) -> io.NodeOutput:
        observer = NodeObserver()
        folder = paths.cache_folder()
        if folder.exists():
            kept = records_of(folder, keep.data.dataset.sources) if keep else []
            report = prune(folder, days, kept, dry_run, observer).report()
        else:
            report = "The cache is empty."
        return io.NodeOutput(report, ui=observer.report(report))

"""A run's description: its model files, its dataset and its settings."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ..data.cache.settings import CacheSettings
from ..data.sources.dataset import Source
from ..pipeline.model_files import ModelFiles, VaeOptions
from .settings import TrainSettings

if TYPE_CHECKING:
    from ..data.cache.building import CachedDataset


@dataclass(frozen=True)
class Run:
    files: ModelFiles
    sources: tuple[Source, ...]
    settings: TrainSettings
    cache_folder: Path
    vae_chunk_size: int = 0
    device: str = "auto"
    caching: CacheSettings = field(default_factory=CacheSettings)
    patience_minutes: float | None = None
    """How long one of several processes waits for the others."""
    vae_history_in_ram: bool = False
    family: str = ""
    """The family's name, or empty for the default. Caching uses it when the model's file is missing."""

    @classmethod
    def on_cache(cls, data: CachedDataset, files: ModelFiles, settings: TrainSettings) -> Run:
        """Describe a run whose dataset is cached already."""
        return cls(files, data.dataset.sources, settings, data.folder, caching=data.settings)

    @property
    def vae_options(self) -> VaeOptions:
        return VaeOptions(self.vae_chunk_size, self.caching.no_half_vae, self.vae_history_in_ram)

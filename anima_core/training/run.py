"""A run's description: its model files, its dataset and its settings."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from ..data.cache.settings import CacheSettings
from ..data.sources.dataset import Source
from .settings import TrainSettings


@dataclass(frozen=True)
class ModelFiles:
    model: Path | None = None
    llm_adapter: Path | None = None
    text_encoder: Path | None = None
    vae: Path | None = None
    qwen3_tokenizer: Path | None = None
    t5_tokenizer: Path | None = None
    remark: str = ""
    """Facts about the models that a run file has no key for. They are written as a comment."""
    merged: tuple[tuple[Path, float], ...] = ()
    """Adapters that are merged into the model before it is trained, with their strengths."""
    text_quantization: str | None = None
    """The text encoder's 8-bit format."""
    image_encoder: Path | None = None
    task: str | None = None
    """The run file's `task`, which is checked against the model."""
    high_noise_model: Path | None = None
    """The second expert, if the family has two. `model` is then the low-noise one."""

    @property
    def tokenizers(self) -> dict[str, Path | None]:
        return {"qwen3": self.qwen3_tokenizer, "t5": self.t5_tokenizer}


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

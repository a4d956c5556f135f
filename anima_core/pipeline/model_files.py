"""Which files a job's models come from, and how they are loaded."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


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


class VaeOptions(NamedTuple):
    chunk_size: int = 0
    no_half: bool = False
    history_in_ram: bool = False


class LoadOptions(NamedTuple):
    """How a `Pipeline` holds the diffusion model. The fields are those of a run's settings."""

    precision: str = "auto"
    attention: str = "auto"
    quantize: str = "off"
    limit: float | None = None
    boundary: float | None = None
    """The sigma from which the high-noise expert runs. None is the family's."""

"""Everything that a run can be told. The defaults are sd-scripts', so that a run file means the same here."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from ..adapters.lora import LoraSettings
from ..errors import require, require_choice
from ..flow import NoiseSettings
from ..formats.files import require_file_name
from ..formats.lora_keys import KEY_STYLES
from ..runtime.precision import DTYPES, PRECISIONS
from .optimizer import OptimizerSettings


@dataclass(frozen=True)
class MemorySettings:
    precision: str = "auto"
    gradient_checkpointing: bool = False

    def __post_init__(self) -> None:
        require_choice("The precision", self.precision, PRECISIONS)


@dataclass(frozen=True)
class OutputSettings:
    folder: Path = Path("output")
    name: str = "last"
    key_style: str = "comfyui"
    precision: str = "fp32"

    def __post_init__(self) -> None:
        require_file_name("The output name", self.name)
        require_choice("The key style", self.key_style, KEY_STYLES)
        require_choice("The precision to save in", self.precision, DTYPES)


@dataclass(frozen=True)
class TrainSettings:
    steps: int = 1600
    epochs: int | None = None
    """Replaces `steps`."""
    batch_size: int = 1
    accumulation: int = 1
    seed: int = 0
    lora: LoraSettings | None = field(default_factory=LoraSettings)
    """None trains the model's own weights."""
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    noise: NoiseSettings = field(default_factory=NoiseSettings)
    memory: MemorySettings = field(default_factory=MemorySettings)
    output: OutputSettings = field(default_factory=OutputSettings)

    def __post_init__(self) -> None:
        counts = {
            "The number of steps": self.steps,
            "The number of epochs": self.epochs,
            "The batch size": self.batch_size,
            "The number of accumulation steps": self.accumulation,
        }
        for name, count in counts.items():
            require(count is None or count >= 1, f"{name} must be at least 1, not {count}.")

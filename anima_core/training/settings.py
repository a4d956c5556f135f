"""Everything that a run can be told. The defaults are sd-scripts', so that a run file means the same here."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

from ..adapters.keys import KEY_STYLES
from ..adapters.settings import LoraSettings
from ..base.errors import AnimaError, require, require_choice
from ..base.files import require_file_name
from ..evaluation.prompts import Prompt
from ..runtime.precision import DTYPES
from ..runtime.quantizing import OFF
from ..sampling.flow import NoiseSettings
from ..weights.metadata import About
from .memory.settings import MemorySettings
from .optim.kinds import KINDS
from .optim.settings import OptimizerSettings

TRACKERS = {"none": (), "tensorboard": ("tensorboard",), "wandb": ("wandb",), "all": ("tensorboard", "wandb")}


@dataclass(frozen=True)
class OutputSettings:
    folder: Path = Path("output")
    name: str = "last"
    key_style: str = "comfyui"
    precision: str = "fp32"
    about: About = field(default_factory=About)

    def __post_init__(self) -> None:
        require_file_name("The output name", self.name)
        require_choice("The key style", self.key_style, KEY_STYLES)
        require_choice("The precision to save in", self.precision, DTYPES)


@dataclass(frozen=True)
class FineTuneSettings:
    """A learning rate for each group of layers. None is the base rate, and 0 freezes the group."""

    self_attn: float | None = None
    cross_attn: float | None = None
    mlp: float | None = None
    modulation: float | None = None
    llm_adapter: float | None = None
    bf16_weights: bool = False
    """The bits that bf16 lacks are kept beside it, so no update is lost."""
    stochastic_rounding: bool = False
    """In place of those bits: two bytes less for each weight, and updates that are right on average."""

    @property
    def rates(self) -> dict[str, float]:
        names = ("self_attn", "cross_attn", "mlp", "modulation", "llm_adapter")
        return {name: rate for name in names if (rate := getattr(self, name)) is not None}

    def __post_init__(self) -> None:
        for name, rate in self.rates.items():
            require(rate >= 0, f"The learning rate for {name} must be 0 or more, not {rate}.")
        require(self.bf16_weights or not self.stochastic_rounding, "stochastic_rounding needs full_bf16.")


@dataclass(frozen=True)
class Every:
    """None is never."""

    every_steps: int | None = None
    every_epochs: int | None = None

    def __post_init__(self) -> None:
        for name, value in ((f.name, getattr(self, f.name)) for f in fields(self)):
            if type(value) in (int, float):
                require(value > 0, f"{name.replace('_', ' ')} must be above 0, not {value}.")

    def is_due(self, step: int, per_epoch: int) -> bool:
        intervals = (self.every_steps, (self.every_epochs or 0) * per_epoch)
        return step > 0 and any(step % interval == 0 for interval in intervals if interval)


@dataclass(frozen=True)
class SaveSettings(Every):
    keep_last: int | None = None
    """So many checkpoints in all."""
    keep_steps: int | None = None
    """Of those by steps, the ones that are no older than this."""
    keep_epochs: int | None = None
    """Of those by epochs, so many."""
    state_minutes: float | None = None
    """None is every five minutes, or less often where saving is slow."""
    keep_state: bool = True
    """Also when the run is finished, so that it can be extended."""


@dataclass(frozen=True)
class PreviewSettings(Every):
    prompts: tuple[Prompt, ...] = ()
    at_start: bool = True


@dataclass(frozen=True)
class ValidationSettings(Every):
    """With no interval, it is each epoch."""

    most_batches: int | None = None

    def is_due(self, step: int, per_epoch: int) -> bool:
        return super().is_due(step, per_epoch) if self.every_steps or self.every_epochs else step % per_epoch == 0


@dataclass(frozen=True)
class TrackerSettings:
    trackers: str = "none"
    folder: Path | None = None
    """None is `logs` in the output folder."""
    prefix: str = ""
    project: str = "anima"
    run_name: str = ""
    offline: bool = False

    def __post_init__(self) -> None:
        require_choice("log_with", self.trackers, TRACKERS)
        require_file_name("log_prefix", f"{self.prefix}run")


_LIMITS = ("max_grad_norm", "max_norm", "limit_gb", "state_minutes")
"""They may be infinite."""


def _require_finite(name: str, value: Any) -> None:
    """A run file could not hold any other. An optimizer's own arguments are its own matter."""
    if is_dataclass(value):
        for part in fields(value):
            _require_finite(part.name, getattr(value, part.name))
    elif isinstance(value, tuple) and name != "arguments":
        for one in value:
            _require_finite(name, one)
    elif isinstance(value, float) and not (name in _LIMITS and value == math.inf):
        require(math.isfinite(value), f"{name} must be a finite number, not {value}.")


@dataclass(frozen=True)
class TrainSettings:
    steps: int = 1600
    epochs: int | None = None
    """Replaces `steps`."""
    batch_size: int = 1
    """For each process."""
    accumulation: int = 1
    seed: int = 0
    lora: LoraSettings | None = field(default_factory=LoraSettings)
    """None trains the model's own weights."""
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    noise: NoiseSettings = field(default_factory=NoiseSettings)
    memory: MemorySettings = field(default_factory=MemorySettings)
    output: OutputSettings = field(default_factory=OutputSettings)
    fine_tune: FineTuneSettings = field(default_factory=FineTuneSettings)
    saving: SaveSettings = field(default_factory=SaveSettings)
    previews: PreviewSettings = field(default_factory=PreviewSettings)
    validation: ValidationSettings = field(default_factory=ValidationSettings)
    tracking: TrackerSettings = field(default_factory=TrackerSettings)

    def __post_init__(self) -> None:
        _require_finite("", self)
        counts = {
            "The number of steps": self.steps,
            "The number of epochs": self.epochs,
            "The batch size": self.batch_size,
            "The number of accumulation steps": self.accumulation,
        }
        for name, count in counts.items():
            require(count is None or count >= 1, f"{name} must be at least 1, not {count}.")
        require(
            not self.lora or self.fine_tune == FineTuneSettings(),
            "Learning rates by group and bf16 weights are for full fine-tunes, and this run trains an adapter.",
        )
        own: Any = dict(self.lora.targets.rates) if self.lora else self.fine_tune.rates
        require(
            self.optimizer.learning_rate > 0 or any(own.values()) or self.optimizer.sets_own_rate,
            "The learning rate must be above 0, for some layers at least.",
        )
        require(
            bool(self.lora) or not (self.memory.streamed_blocks or self.memory.quantize != OFF),
            "Only frozen weights can be streamed (blocks_to_swap) or quantized, and a full fine-tune trains them. "
            "It saves memory with bf16 weights, Adafactor and fused_backward_pass.",
        )
        if self.memory.fused_backward:
            self._require_fusable()

    def _require_fusable(self) -> None:
        require(not self.lora, "fused_backward_pass is for full fine-tunes. An adapter's gradients are small.")
        kind = KINDS[self.optimizer.kind]
        clashes = {
            "add up several batches. Set the accumulation to 1": self.accumulation > 1,
            "clip by the norm of all gradients. Set max_grad_norm to 0": self.optimizer.max_grad_norm,
            "repeat a step that ran out of memory. Turn retry_out_of_memory off": self.memory.retry,
            f"serve {kind.title}, which looks at all layers together. Choose another optimizer": kind.all_at_once,
        }
        for clash in (text for text, applies in clashes.items() if applies):
            raise AnimaError(f"fused_backward_pass changes weights before the step is over, so it cannot {clash}.")

    @property
    def base_rate(self) -> float:
        """That of layers with none of their own. Where the optimizer sets the rate, 0 does not freeze them."""
        return self.optimizer.learning_rate or float(self.optimizer.sets_own_rate)

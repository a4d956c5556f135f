"""What is trained: a LoRA or its kin, a ControlNet-LLLite, or the model's own weights.

A new method is a folder here, and a field of `TrainSettings` for its settings. Those import PyTorch only on use.
"""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from ..base.encoders import ControlEncoder
    from ..families.contract import Family
    from ..weights.lazy import Weights
    from .lora.keys import AdapterFile
    from .lora.strengths import Strengths

Adapters = Sequence[tuple["AdapterFile", "Strengths"]]
ValueOf = Callable[["nn.Parameter"], "Tensor"]
Companions = Callable[["Tensor"], "list[Tensor]"]
"""Gives an optimizer's further copies of a parameter."""
Exported = tuple["Weights", dict[str, str]]
"""A file's tensors, and the metadata that only this method's files have."""


class Attachment(NamedTuple):
    """What a method needs to know of its run."""

    seed: int
    rate: float
    """The learning rate of layers without their own."""
    text_rate: float
    """That of the text encoder's layers, if the model has one."""
    text_only: bool
    note: Callable[[str], None]


class Applied(NamedTuple):
    """A result's file, and how it is applied to a model."""

    path: Path
    strengths: Strengths
    made_for: int = 0
    """The number of blocks that it was trained on. 0 detects it."""
    method: type[Method] | None = None
    """None detects it."""


@dataclass
class Patches:
    """What the loaded results change in a model, for sampling."""

    family: Family[Any]
    skeleton: nn.Module
    note: Callable[[str], None]
    checkpoint: Weights | None = None
    """Takes the model's place."""
    adapters: list[tuple[AdapterFile, Strengths]] = field(default_factory=list)
    modules: list[Callable[[nn.Module], AbstractContextManager[object]]] = field(default_factory=list)
    """Each adds layers to the loaded model, for the duration of its block."""
    control: ControlEncoder | None = None
    """Encodes the image that those layers follow."""


class TrainableParameters(Protocol):
    @property
    def rates(self) -> dict[str, float]:
        """The learning rate of each trained parameter, by a name that stays the same."""

    def parameters(self) -> list[nn.Parameter]:
        """In the order of `rates`."""

    def seed_dropout(self, seeds: tuple[int, ...]) -> None:
        """Set the seeds of the next batch. With none, there is no dropout."""

    def constrain(self, companions: Companions) -> None:
        """Apply any limit on the weights, after an optimizer step."""

    def export(self, key_style: str, dtype: torch.dtype, value_of: ValueOf = ...) -> Exported: ...


class Method(ABC):
    """The base class of a method's settings."""

    title: ClassVar[str]
    """What messages call it, such as "a LoRA"."""
    folder: ClassVar[str]
    """The folder in ComfyUI whose loaders take its results."""
    freezes_model: ClassVar[bool] = True
    """The model's own weights stay as they are, so they can be quantized, swapped and shared."""
    has_strength: ClassVar[bool] = False
    """`Denoiser.set_strength` scales it while it trains, and 0 gives the frozen model."""
    learns_subject: ClassVar[bool] = True
    """It has a trigger word, and a likeness to score."""

    @property
    def layer_rates(self) -> dict[str, float]:
        """The learning rates that its settings give to some layers."""
        return {}

    @property
    def control_encoder(self) -> ControlEncoder | None:
        """Encodes the image that it learns to follow, if there is one."""
        return None

    def require_fit(self, family: Family[Any], skeleton: nn.Module, seed: int) -> None:
        """Refuse a model that it cannot attach to, before the slow caching."""
        return None

    @abstractmethod
    def attach(
        self, family: Family[Any], model: nn.Module, run: Attachment
    ) -> AbstractContextManager[TrainableParameters]:
        """Give the model its trainable parameters, for the duration of the block."""

    @classmethod
    @abstractmethod
    def recognises(cls, stored: Weights) -> bool:
        """Whether a file is one of its results."""

    @classmethod
    @abstractmethod
    def load(cls, applied: Applied, patches: Patches) -> None:
        """Add one of its results to the patches."""


@cache
def known_methods() -> list[type[Method]]:
    for folder in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if folder.ispkg:
            import_module(f"{__package__}.{folder.name}.settings")
    return Method.__subclasses__()


def method_of(stored: Weights) -> type[Method]:
    """Find the method that a file is a result of. Any other file is read as a LoRA, which says what is wrong."""
    from .lora.settings import LoraSettings

    return next((method for method in known_methods() if method.recognises(stored)), LoraSettings)

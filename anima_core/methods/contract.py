"""What is trained: a LoRA or its kin, a ControlNet-LLLite, or the model's own weights.

A new method is a folder here, and a field of `TrainSettings` for its settings. Those import PyTorch only to attach.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from ..families.contract import Family
    from ..weights.lazy import Weights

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

    @abstractmethod
    def attach(
        self, family: Family[Any], model: nn.Module, run: Attachment
    ) -> AbstractContextManager[TrainableParameters]:
        """Give the model its trainable parameters, for the duration of the block."""

"""The settings of a full fine-tune."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from ...base.errors import require
from ...base.settings import Settings, Widget, setting
from ..contract import Applied, Attachment, Method, Patches, TrainableParameters

if TYPE_CHECKING:
    from torch import nn

    from ...families.contract import Family
    from ...weights.lazy import Weights


def _group_rate(name: str, key: str = "") -> Any:
    return setting(None, key=key or name, ge=0, widget=Widget(name, custom=True))


@dataclass(frozen=True)
class FineTuneSettings(Settings, Method):
    """Settings for a full fine-tune. A group of layers with no learning rate gets the base rate, and 0 freezes it."""

    title: ClassVar[str] = "a full fine-tune"
    folder: ClassVar[str] = "diffusion_models"
    freezes_model: ClassVar[bool] = False

    self_attn: float | None = _group_rate("self_attn_lr")
    """The learning rate of self-attention."""
    cross_attn: float | None = _group_rate("cross_attn_lr")
    """The learning rate of cross-attention."""
    mlp: float | None = _group_rate("mlp_lr")
    """The learning rate of the MLPs."""
    modulation: float | None = _group_rate("modulation_lr", key="mod_lr")
    """The learning rate of the modulation layers."""
    llm_adapter: float | None = _group_rate("llm_adapter_lr")
    """The learning rate of the LLM adapter. Anima's author advises 0, which is the node's default."""
    bf16_weights: bool = setting(False, key="full_bf16", widget=Widget("weights", custom=True))
    """Keep the weights in bf16. The 16 bits that bf16 lacks are stored separately, so no update is lost."""
    stochastic_rounding: bool = setting(False, widget=Widget("weights", custom=True))
    """Round bf16 updates at random, in place of storing those bits. It saves two bytes for each weight."""

    @property
    def layer_rates(self) -> dict[str, float]:
        names = ("self_attn", "cross_attn", "mlp", "modulation", "llm_adapter")
        return {name: rate for name in names if (rate := getattr(self, name)) is not None}

    def __post_init__(self) -> None:
        self._check()
        require(self.bf16_weights or not self.stochastic_rounding, "stochastic_rounding needs full_bf16.")

    def attach(
        self, family: Family[Any], model: nn.Module, run: Attachment
    ) -> AbstractContextManager[TrainableParameters]:
        from .parameters import attach

        return attach(family, model, self, run)

    @classmethod
    def recognises(cls, stored: Weights) -> bool:
        from ...families import known_families

        return any(family.recognises(stored) for family in known_families())

    @classmethod
    def load(cls, applied: Applied, patches: Patches) -> None:
        from ...families import open_model

        name = applied.path.name
        require(applied.strengths.overall == 1, f"{name} is a whole model, not a LoRA. Set its strength to 1.")
        family, patches.checkpoint = open_model(applied.path)
        require(family is patches.family, f"{name} is of the {family.name} family, and the base model is not.")

"""The settings of a ControlNet-LLLite. Names and defaults are sd-scripts'."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ...base.errors import require, some_of
from ...base.settings import Settings, Widget, setting
from ..contract import Applied, Attachment, Method, Patches, TrainableParameters

if TYPE_CHECKING:
    from torch import nn

    from ...base.encoders import ControlEncoder
    from ...families.contract import Family
    from ...weights.lazy import Weights

ATOMICS = ("self_attn_q_pre", "self_attn_kv_pre", "cross_attn_q_pre", "mlp_fc1_pre")
_PRESETS = {"self_attn_q": ATOMICS[:1], "self_attn_qkv": ATOMICS[:2], "self_attn_qkv_cross_q": ATOMICS[:3]}
FOLDER, EDGES, IMAGE = SOURCES = "folder", "edges", "image"


@dataclass(frozen=True)
class LLLiteSettings(Settings, Method):
    """A small control network that steers the frozen model by an image. Any of its keys makes a run train one."""

    title: ClassVar[str] = "a ControlNet-LLLite"
    folder: ClassVar[str] = "model_patches"
    learns_subject: ClassVar[bool] = False

    source: str = setting(FOLDER, key="lllite_control", choices=SOURCES, widget=Widget("control", default=EDGES))
    """Where the control images come from. `folder` is `conditioning_data_dir`, `edges` makes Canny edge maps of the
    dataset, and `image` is each image itself, for inpainting."""
    channels: int = setting(3, key="lllite_cond_in_channels", ge=3, le=4, widget=Widget("inpainting", custom=True))
    """4 trains inpainting: the control image comes with a mask, which is drawn anew for each sample."""
    masked_input: bool = setting(False, key="lllite_inpaint_masked_input", widget=Widget("inpainting", custom=True))
    """For inpainting, blank the control image where it is to be repainted."""
    target_layers: str = setting("self_attn_q", key="lllite_target_layers")
    """`self_attn_q`, `self_attn_qkv`, `self_attn_qkv_cross_q`, or a list of `self_attn_q_pre`, `self_attn_kv_pre`,
    `cross_attn_q_pre` and `mlp_fc1_pre` with commas."""
    embedding_width: int = setting(32, key="cond_emb_dim", ge=1, le=1024)
    """The width of the encoded control image, for each token."""
    encoder_width: int = setting(64, key="lllite_cond_dim", ge=2, le=1024)
    """The channels of the control image's encoder."""
    mlp_width: int = setting(64, key="lllite_mlp_dim", ge=1, le=4096)
    """The hidden width of each layer's module, which is like a LoRA's rank."""
    resblocks: int = setting(1, key="lllite_cond_resblocks", ge=0, le=64)
    """The residual blocks in the encoder."""
    aspp: bool = setting(False, key="lllite_use_aspp")
    """Give the encoder dilated convolutions, which see further."""
    dropout: float = setting(0.0, key="lllite_dropout", ge=0, lt=1)
    """The probability of dropping each of a module's hidden activations."""
    multiplier: float = setting(1.0, key="lllite_multiplier", gt=0, widget=Widget(max=10))
    """The strength that it is trained at, and so should be applied at."""
    edge_low: float = setting(0.2, key="lllite_edge_low", gt=0, lt=1)
    """For `edges`: `low_threshold` of ComfyUI's Canny node."""
    edge_high: float = setting(0.4, key="lllite_edge_high", gt=0, lt=1)
    """For `edges`: its `high_threshold`."""
    start: Path | None = setting(None, key="lllite_weights", widget=None)
    """Continue training from this LLLite file. Beside other LLLite keys, `network_weights` means the same."""

    def __post_init__(self) -> None:
        self._check()
        require(
            bool(self.atomics) and set(self.atomics) <= set(ATOMICS),
            f"lllite_target_layers is {self.target_layers!r}. Write one of {', '.join(_PRESETS)}, or a list of "
            f"{some_of(ATOMICS, 4)}.",
        )
        require(self.edge_low <= self.edge_high, "lllite_edge_low must not be above lllite_edge_high.")
        require(self.inpaints or not self.masked_input, "lllite_inpaint_masked_input needs lllite_cond_in_channels 4.")
        require(
            self.source != IMAGE or self.masked_input,
            "With each image as its own control, the model could copy it. Turn on inpainting with a masked input: "
            "lllite_cond_in_channels = 4 and lllite_inpaint_masked_input = true.",
        )

    @property
    def atomics(self) -> tuple[str, ...]:
        listed = filter(None, map(str.strip, self.target_layers.split(",")))
        return _PRESETS.get(self.target_layers.strip()) or tuple(dict.fromkeys(listed))

    @property
    def inpaints(self) -> bool:
        return self.channels == 4

    def idle_settings(self) -> list[str]:
        unread = () if self.source == EDGES else ("edge_low", "edge_high")
        return [name for name in unread if getattr(self, name) != getattr(LLLiteSettings, name)]

    def attach(
        self, family: Family[Any], model: nn.Module, run: Attachment
    ) -> AbstractContextManager[TrainableParameters]:
        from .parameters import attach

        return attach(family, model, self, run)

    @property
    def control_encoder(self) -> ControlEncoder:
        from .controls import LLLiteControls

        return LLLiteControls(self)

    def require_fit(self, family: Family[Any], skeleton: nn.Module, seed: int) -> None:
        require(bool(family.lllite_layers), f"The {family.name} family has no ControlNet-LLLite.")

    @classmethod
    def recognises(cls, stored: Weights) -> bool:
        from .files import is_lllite

        return is_lllite(stored)

    @classmethod
    def load(cls, applied: Applied, patches: Patches) -> None:
        from .parameters import load

        load(applied, patches)

"""`network_args`: an adapter's settings, as sd-scripts and LyCORIS name them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..base.keys import Field, Keys, declared_keys, gather, spell
from ..base.values import number
from .settings import LoraSettings, Targets

NETWORK_KEYS = Keys(
    fields={
        **declared_keys("lora", LoraSettings, in_network_args=True),
        "dropout": Field("special", "dropout", number),
        "loraplus_unet_lr_ratio": Field("special", "plus_ratio", number),
    },
    idle={
        "loraplus_text_encoder_lr_ratio": "Qwen3 stays frozen",
        "conv_dim conv_alpha use_tucker use_cp": "the model has no convolutions",
        "verbose": "`anima lora inspect` shows a result's layers",
        "wd_on_output": "DoRA is trained over columns, the only form that ComfyUI applies as it was trained",
        "bypass_mode rank_dropout_scale": "it only concerns LyCORIS's own implementation",
    },
    unsupported=dict.fromkeys(("decompose_both", "use_scalar", "rs_lora", "train_norm", "unbalanced_factorization")),
)


def adapter_fields(values: Mapping[str, Any], note: Callable[[str], None]) -> dict[str, Any]:
    """Convert the values of `network_args` to fields of `LoraSettings`."""
    groups = gather({name: value for name, value in values.items() if value is not None}, NETWORK_KEYS, note)
    return {**groups["lora"], **groups["special"], "targets": Targets(**groups["targets"])}


def network_args(settings: LoraSettings) -> dict[str, str]:
    """List the settings that differ from their defaults, as `network_args`."""
    defaults = spell(NETWORK_KEYS, {"lora": LoraSettings(), "targets": Targets()})
    values = spell(NETWORK_KEYS, {"lora": settings, "targets": settings.targets})
    values = {name: value for name, value in values.items() if value != defaults[name]}
    for name in values.keys() & {"network_reg_dims", "network_reg_lrs"}:
        values[name] = ",".join(f"{pattern}={value}" for pattern, value in values[name])
    values |= {"algo": settings.kind} if settings.dora else {}
    return {name: str(list(value) if isinstance(value, tuple) else value) for name, value in values.items()}

"""`network_args`: an adapter's settings, as sd-scripts and LyCORIS name them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ...base.errors import Problems
from ...base.keys import Field, Keys, declared_keys, gather, spell
from ...base.values import flag, number
from .settings import LoraSettings, Targets

_REASONS = {
    "decompose_both unbalanced_factorization": "LoKr's small matrix is always whole, and `factor` sets its size",
    "use_scalar": "one matrix starts at zero, in place of a learned scalar",
    "train_norm": "the norms' gains stay frozen",
}
_REASONS = {key: reason for keys, reason in _REASONS.items() for key in keys.split()}

NETWORK_KEYS = Keys(
    fields={
        **declared_keys("lora", LoraSettings, in_network_args=True),
        "dropout": Field("special", "dropout", number),
        "rs_lora": Field("scale", "by_root", flag),
        "loraplus_unet_lr_ratio": Field("special", "plus_ratio", number),
    },
    idle={
        "loraplus_text_encoder_lr_ratio": "a LoRA on Qwen3 has the ratio of the other layers",
        "conv_dim conv_alpha use_tucker use_cp enable_conv": "the model has no convolutions",
        "verbose": "`anima lora inspect` shows a result's layers",
        "wd_on_output": "DoRA is trained over columns, the only form that ComfyUI applies as it was trained",
        "bypass_mode rank_dropout_scale torch_compile": "it only concerns LyCORIS's own implementation",
        "block_size constraint rescaled train_on_input": "it is for other kinds of adapter",
    },
    unsupported=dict.fromkeys(_REASONS),
    reasons=_REASONS,
    hints={
        **dict.fromkeys(("rank", "dim", "network_dim"), "Write network_dim, outside network_args."),
        **dict.fromkeys(("alpha", "network_alpha"), "Write network_alpha, outside network_args."),
        **dict.fromkeys(("dora", "use_dora", "weight_decompose"), "Write dora_wd."),
    },
)


def adapter_fields(
    values: Mapping[str, Any], note: Callable[[str], None], problems: Problems | None = None
) -> dict[str, Any]:
    """Convert the values of `network_args` to fields of `LoraSettings`. Without `problems`, it raises them."""
    found = problems or Problems()
    groups = gather({name: value for name, value in values.items() if value is not None}, NETWORK_KEYS, note, found)
    targets = found.build(Targets, groups["targets"]) or Targets()
    if problems is None:
        found.raise_any()
    return {**groups["lora"], **groups["special"], "targets": targets}


def network_args(settings: LoraSettings) -> dict[str, str]:
    """List the settings that differ from their defaults, as `network_args`."""
    defaults = spell(NETWORK_KEYS, {"lora": LoraSettings(), "targets": Targets()})
    values = spell(NETWORK_KEYS, {"lora": settings, "targets": settings.targets})
    values = {name: value for name, value in values.items() if value != defaults[name]}
    for name in values.keys() & {"network_reg_dims", "network_reg_lrs"}:
        values[name] = ",".join(f"{pattern}={value}" for pattern, value in values[name])
    values |= {"algo": settings.kind} if settings.dora else {}
    return {name: str(list(value) if isinstance(value, tuple) else value) for name, value in values.items()}

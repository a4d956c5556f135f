"""`network_args`: an adapter's settings, as sd-scripts and LyCORIS name them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..base.keys import Field, Keys, gather, spell
from ..base.values import flag, integer, number, one_of, text
from .settings import KINDS, PRESETS, LoraSettings, Targets


def _patterns(value: Any) -> tuple[str, ...]:
    patterns = value if isinstance(value, list | tuple) else [value]
    is_broken_list = isinstance(value, str) and value.startswith(("['", '["', "[."))
    if is_broken_list or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError("a list of patterns in quotes, such as ['.*mlp.*']")
    return tuple(patterns)


def pattern_rules(parser: Callable[[Any], Any]) -> Callable[[Any], tuple[tuple[str, Any], ...]]:
    """`pattern=value`, apart by commas or lines. A pattern may hold commas itself, as `\\d{1,2}` does."""

    def parse(value: Any) -> tuple[tuple[str, Any], ...]:
        rules, pending = [], ""
        for piece in text(value).replace("\n", ",").split(","):
            pattern, equals, written = (pending + piece).rpartition("=")
            try:
                rules.append((pattern.strip(), parser(written if equals else "")))
                pending = ""
            except ValueError:
                pending = f"{pending}{piece}," if (pending + piece).strip() else ""
        if pending:
            raise ValueError("patterns with their values, such as .*mlp.*=8,.*cross_attn.*=4")
        return tuple(rules)

    return parse


def _blocks(value: Any) -> str:
    """As a literal, `3` is a number and `3, 5` a tuple."""
    return ", ".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


_PRESETS = {name: name for name in PRESETS} | {
    "full": Targets.preset,
    "attn-mlp": Targets.preset,
    "attn-only": "attention",
}

NETWORK_KEYS = Keys(
    fields={
        "algo": Field("lora", "kind", one_of({kind: kind for kind in KINDS} | {"locon": "lora"})),
        "dora_wd": Field("lora", "dora", flag),
        "factor": Field("lora", "factor", integer),
        "full_matrix": Field("lora", "full_matrix", flag),
        "alpha_follows_rank": Field("lora", "alpha_follows_rank", flag),
        "dropout": Field("special", "dropout", number),
        "rank_dropout": Field("lora", "rank_dropout", number),
        "module_dropout": Field("lora", "module_dropout", number),
        "loraplus_lr_ratio": Field("lora", "plus_ratio", number),
        "loraplus_unet_lr_ratio": Field("special", "plus_ratio", number),
        "preset": Field("targets", "preset", one_of(_PRESETS)),
        "blocks": Field("targets", "blocks", _blocks),
        "train_modulation": Field("targets", "modulation", flag),
        "train_llm_adapter": Field("targets", "llm_adapter", flag),
        "exclude_patterns": Field("targets", "exclude", _patterns),
        "include_patterns": Field("targets", "include", _patterns),
        "network_reg_dims": Field("targets", "ranks", pattern_rules(integer)),
        "network_reg_lrs": Field("targets", "rates", pattern_rules(number)),
    },
    idle={
        "loraplus_text_encoder_lr_ratio": "Qwen3 stays frozen",
        "conv_dim conv_alpha use_tucker use_cp": "the model has no convolutions",
        "verbose": "`anima lora inspect` shows a result's layers",
        "wd_on_output": "DoRA is trained over columns, the only form that ComfyUI applies as it was trained",
        "bypass_mode rank_dropout_scale": "it is about how LyCORIS itself computes",
    },
    unsupported=dict.fromkeys(("decompose_both", "use_scalar", "rs_lora", "train_norm", "unbalanced_factorization")),
)


def adapter_fields(values: Mapping[str, Any], note: Callable[[str], None]) -> dict[str, Any]:
    """As fields of `LoraSettings`."""
    groups = gather({name: value for name, value in values.items() if value is not None}, NETWORK_KEYS, note)
    return {**groups["lora"], **groups["special"], "targets": Targets(**groups["targets"])}


def network_args(settings: LoraSettings) -> dict[str, str]:
    """Those that differ from their defaults."""
    usual = spell(NETWORK_KEYS, {"lora": LoraSettings(), "targets": Targets()})
    values = spell(NETWORK_KEYS, {"lora": settings, "targets": settings.targets})
    values = {name: value for name, value in values.items() if value != usual[name]}
    for name in values.keys() & {"network_reg_dims", "network_reg_lrs"}:
        values[name] = ",".join(f"{pattern}={value}" for pattern, value in values[name])
    values |= {"algo": settings.kind} if settings.dora else {}
    return {name: str(list(value) if isinstance(value, tuple) else value) for name, value in values.items()}

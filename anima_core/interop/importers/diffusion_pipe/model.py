"""diffusion-pipe's `[model]` and `[adapter]` tables."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from ....base.values import (
    choice,
    each,
    fraction,
    integer,
    loose_flag,
    loose_text,
    lower_text,
    non_negative,
    path,
    positive,
    positive_integer,
    precision,
)
from ....families.wan.run_file import TASK_5B
from .. import models, timesteps
from ..table import Table
from ..translation import Translation
from .fork import is_fork

_RATES = {
    "self_attn_lr": r"blocks\.\d+\.self_attn\..*",
    "cross_attn_lr": r"blocks\.\d+\.cross_attn\..*",
    "mlp_lr": r"blocks\.\d+\.mlp\..*",
    "mod_lr": r"blocks\.\d+\.adaln_modulation.*",
    "llm_adapter_lr": r"llm_adapter\..*",
}
_WAN_SHARDS = {"t2v-14B": 6, "i2v-14B": 7, "t2v-A14B": 6, "i2v-A14B": 6, TASK_5B: 3}
_VAE_5B = "Wan2.2_VAE.pth"


def _weights_in(t: Translation, place: Path, usual: str) -> Path:
    """Name a folder's first safetensors file, or `usual` if the folder is not here. A file stays as it is."""
    if models.is_single_file(place):
        return place
    found = t.existing(place)
    return place / min((file.name for file in found.glob("*.safetensors")) if found else (), default=usual)


def _wan_task(t: Translation, folder: Path, names: str) -> str | None:
    """diffusion-pipe looks into the folder, which may not be on this machine."""
    found = t.existing(folder)
    return TASK_5B if found and os.path.exists(found / _VAE_5B) else models.wan_task(names)


def _expert_folder(t: Translation, model: Table, folder: Path) -> Path:
    """A14B's folder has a subfolder for each expert."""
    expert = folder / ("high_noise_model" if model.get("min_t", fraction, 0) >= 0.5 else "low_noise_model")
    t.to_do.append(f"model.transformer_path names no expert. Check that {expert.name}, which fits min_t, is meant.")
    return expert


def _wan_files(t: Translation, model: Table) -> None:
    folder = model.need("ckpt_path", path, Path())
    weights = model.get("transformer_path", path, folder)
    is_expert_folder = weights.name.lower().endswith("noise_model")
    names = " ".join([folder.name, *weights.parts[-2 if is_expert_folder else -1 :]])
    task = _wan_task(t, folder, names)
    models.start_wan(t, model.label("ckpt_path"), names, task)
    if models.has_experts(task) and weights == folder and not is_expert_folder:
        weights = _expert_folder(t, model, folder)
    shards = _WAN_SHARDS.get(task or "", 6 if is_expert_folder else 0)
    usual = f"diffusion_pytorch_model-00001-of-{shards:05}" if shards else "diffusion_pytorch_model"
    clip = folder / "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth" if task == "i2v-14B" else None
    t.set(model, "ckpt_path transformer_path", task=task, dit=_weights_in(t, weights, f"{usual}.safetensors"))
    t.set(model, "ckpt_path", vae=folder / (_VAE_5B if task == TASK_5B else "Wan2.1_VAE.pth"), clip=clip)
    t.set(model, "ckpt_path llm_path", t5=model.get("llm_path", path, folder / "models_t5_umt5-xxl-enc-bf16.pth"))
    t.carry_if_on(model, "text_encoder_fp8", "fp8_t5", loose_flag)


def set_files(t: Translation, model: Table) -> None:
    kind = model.get("type", lower_text, "anima")
    if kind == "wan":
        _wan_files(t, model)
    elif kind in ("anima", "cosmos_predict2") and not model.has("t5_path"):
        encoder = "qwen_path" if is_fork(model) else "llm_path"
        for key, ours in (("transformer_path", models.MODEL), (encoder, models.TEXT_ENCODER), ("vae_path", "vae")):
            t.set(model, key, **{ours: model.need(key, path, models.ANIMA_FILES[ours])})
        t.carry(model, "llm_adapter_path", "llm_adapter_path", path)
        model.ignore(["text_encoder_fp8"], "it is for other models")
        models.start_anima(t, model)
    else:
        models.refuse_model(model.label("type"), "Cosmos-Predict2" if kind in ("anima", "cosmos_predict2") else kind)
    t.carry(model, "dtype", "mixed_precision", precision)
    if merged := model.get("merge_adapters", each(path)):
        t.set(model, "merge_adapters", base_weights=[file.as_posix() for file in merged])


def set_timesteps(t: Translation, model: Table) -> None:
    method = model.get("timestep_sample_method", choice("logit_normal uniform"), "logit_normal")
    scale = model.get("sigmoid_scale", positive, 1.0)
    shift = model.get("shift", non_negative)
    follows_size = model.get("flux_shift", loose_flag) and not shift
    if method == "uniform":
        values = timesteps.uniform(
            timesteps.shift_for_size(t, model.label("flux_shift")) if follows_size else shift or 1
        )
    else:
        values = timesteps.logit_normal(scale, shift or 1) | (
            {"timestep_sampling": "flux_shift"} if follows_size else {}
        )
    t.set(model, "timestep_sample_method sigmoid_scale shift flux_shift", **values)
    if t.is_wan:
        t.set(
            model, "min_t max_t", **timesteps.between(model.get("min_t", fraction, 0), model.get("max_t", fraction, 1))
        )
    else:
        model.ignore(["min_t", "max_t"], "diffusion-pipe does not read it for Anima")


def _exclusions(value: Any) -> list[str]:
    """PEFT takes one regular expression, or a list of the names that paths end in."""
    return [value] if isinstance(value, str) else [rf"(.*\.)?{re.escape(name)}" for name in each(loose_text)(value)]


def _anima_layers(t: Translation, model: Table) -> None:
    rates = {key: rate for key in _RATES if (rate := model.get(key, non_negative)) is not None}
    frozen = {key for key in ("mod_lr", "llm_adapter_lr") if rates.get(key) == 0}
    if not model.get("train_llm_adapter", loose_flag, not is_fork(model)):
        frozen.add("llm_adapter_lr")
    trained = {"train_modulation": "mod_lr" not in frozen, "train_llm_adapter": "llm_adapter_lr" not in frozen}
    t.set_network_args(model, "mod_lr llm_adapter_lr train_llm_adapter", **trained)
    own = ",".join(f"{_RATES[key]}={rate}" for key, rate in rates.items() if key not in frozen)
    t.set_network_args(model, " ".join(rates), network_reg_lrs=own or None)


def set_adapter(t: Translation, model: Table, adapter: Table) -> None:
    kind = adapter.need("type", lower_text, "lora")
    rank = adapter.need("rank", positive_integer, 1)
    if kind not in ("lora", "lokr"):
        t.refuse(adapter.label("type"), f"an adapter of the kind {kind}")
    t.start_adapter(adapter, "type rank", rank, adapter.get("alpha", positive, rank))
    if adapter.has("alpha"):
        t.differs.append("adapter.alpha is kept, although only forks of diffusion-pipe accept it.")
    else:
        t.differs.append(
            f"diffusion-pipe always sets alpha to the rank, so network_alpha is {rank} and the scale is 1."
        )
    if kind == "lokr":
        t.set_network_args(
            adapter, "type decompose_factor", algo="lokr", factor=adapter.get("decompose_factor", integer)
        )
        t.set_network_args(adapter, "rank_dropout", rank_dropout=adapter.get("rank_dropout", fraction) or None)
    if t.carry_if_on(adapter, "dropout", "network_dropout", fraction):
        t.differs.append("adapter.dropout drops a LoRA's inputs, and network_dropout the activations inside it.")
    if not t.is_wan:
        _anima_layers(t, model)
    t.set_network_args(adapter, "exclude_modules", exclude_patterns=adapter.get("exclude_modules", _exclusions) or None)
    if start := adapter.get("init_from_existing", path):
        t.set(adapter, "init_from_existing", network_weights=_weights_in(t, start, "adapter_model.safetensors"))
    if "float8" in model.get("transformer_dtype", lower_text, ""):
        t.set(model, "transformer_dtype", quantize="fp8")


def set_fine_tune(t: Translation, model: Table) -> None:
    t.set(model, "dtype", full_bf16=t.values.get("mixed_precision") == "bf16" or None)
    model.ignore(["transformer_dtype"], "only a frozen model can be kept in 8 bits")
    for key in () if t.is_wan else _RATES:
        t.carry(model, key, key, non_negative)
    if not t.is_wan and t.values.get("llm_adapter_lr") != 0:
        t.differs.append("The LLM adapter is trained too, as in diffusion-pipe. llm_adapter_lr = 0 freezes it.")

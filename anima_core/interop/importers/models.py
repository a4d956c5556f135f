"""The model files for configs that name a repository or a folder in place of single files."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NoReturn

from ...base.errors import AnimaError
from ...base.notes import Kind, with_advice
from ...families import likely_family
from .table import Table
from .translation import Translation

MODEL, TEXT_ENCODER = "pretrained_model_name_or_path", "qwen3"
ANIMA_FILES = {
    MODEL: Path("models/diffusion_models/anima-base-v1.0.safetensors"),
    TEXT_ENCODER: Path("models/text_encoders/qwen_3_06b_base.safetensors"),
    "vae": Path("models/vae/qwen_image_vae.safetensors"),
}
"""Where `anima download models` puts them."""
_MAX_TOKENS = 512
_WAN_22 = r"wan.?2[._]?2|a14b|ti2v|(high|low)_noise"
_OTHER_WANS = {
    _WAN_22: "Wan 2.2",
    r"flf2v": "Wan 2.1 FLF2V",
    r"vace": "Wan VACE",
    r"wan[\d._-]*fun": "Wan Fun",
}


def refuse_model(label: str, name: str) -> NoReturn:
    """Stop at once, since the other keys mean nothing for our models."""
    instead = (
        " For Wan 2.2, start from a template or a musubi-tuner run file." if re.search(_WAN_22, name.lower()) else ""
    )
    raise AnimaError(
        f"{label} says that this config trains {name}. This tool's configs are imported for Anima and Wan 2.1.{instead}"
    )


def is_single_file(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in (".safetensors", ".pth")


def start_anima(t: Translation, table: Table, max_tokens: int = _MAX_TOKENS) -> None:
    t.set(table, "", qwen3_max_token_length=max_tokens, t5_max_token_length=max_tokens)


def start_wan(t: Translation, label: str, name: str, is_i2v: bool = False) -> str | None:
    """Refuse other variants, and return the task if the model's name tells it."""
    t.family = likely_family(None, "wan")
    for pattern, variant in _OTHER_WANS.items():
        if re.search(pattern, name.lower()):
            refuse_model(label, variant)
    if is_i2v or "i2v" in name.lower():
        return "i2v-14B"
    if re.search(r"1[._]3b", name.lower()):
        return "t2v-1.3B"
    return "t2v-14B" if "14b" in name.lower() else None


def use_published_anima(t: Translation, label: str, named: Path) -> None:
    """Fill in the files that are not set, for a config that names a model in diffusers' layout."""
    if missing := {key: file for key, file in ANIMA_FILES.items() if key not in t.values}:
        t.values |= missing
        cause = f"{label} gives no single file for {', '.join(missing)}, so the run names the published ones."
        if MODEL in missing and "anima-base-v1.0" not in named.name.lower():
            cause += f" If {named.name} is not Anima Base v1.0, name its single file instead."
        t.to_do.append(with_advice(cause, "`anima download models` fetches them.", Kind.MISSING_MODEL))


def use_repackaged_wan(t: Translation, label: str, named: Path, task: str | None) -> None:
    """Name ComfyUI's repackaged files, for a config that names a model in diffusers' layout."""
    is_i2v = task == "i2v-14B"
    height = "720p" if "720p" in named.name.lower() else "480p"
    variant = f"i2v_{height}_14B" if is_i2v else (task or "t2v-14B").replace("-", "_")
    model = named if is_single_file(named) else Path(f"models/diffusion_models/wan2.1_{variant}_bf16.safetensors")
    files = {"dit": model, "t5": Path("models/text_encoders/umt5_xxl_fp16.safetensors")}
    files |= {"vae": Path("models/vae/wan_2.1_vae.safetensors")}
    files |= {"clip": Path("models/clip_vision/clip_vision_h.safetensors")} if is_i2v else {}
    t.values |= files | ({"task": task} if task else {})
    cause = f"{label} is {named.name}, and Wan in diffusers' layout is not read. The run expects {model.name}."
    advice = f"Point {', '.join(files)} at ComfyUI's repackaged files or at Wan's own."
    t.to_do.append(with_advice(cause, advice, Kind.MISSING_MODEL))

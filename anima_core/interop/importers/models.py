"""The model files for configs that name a repository or a folder in place of single files."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ...base.errors import AnimaError
from ...base.notes import Kind, with_advice
from ...families.wan.family import WAN, WAN_5B
from ...families.wan.run_file import TASK_5B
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
_WAN_22 = r"wan.?2[._]?2|a14b|(high|low)[_ -]?noise"
_OTHER_WANS = {
    r"flf2v": "Wan 2.1 FLF2V",
    r"vace": "Wan VACE",
    r"wan[\d._-]*fun": "Wan Fun",
    r"s2v": "Wan 2.2 S2V",
    r"wan[\d._-]*animate": "Wan 2.2 Animate",
}


def refuse_model(label: str, name: str) -> NoReturn:
    """Stop at once, since the other keys mean nothing for our models."""
    raise AnimaError(
        f"{label} says that this config trains {name}. Anima Nodes trains Anima, and the text-to-video and "
        "image-to-video models of Wan 2.1 and 2.2."
    )


def is_single_file(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in (".safetensors", ".pth")


def start_anima(t: Translation, table: Table, max_tokens: int = _MAX_TOKENS) -> None:
    t.set(table, "", qwen3_max_token_length=max_tokens, t5_max_token_length=max_tokens)


def wan_task(name: str) -> str | None:
    """Read a Wan model's task from its name, if that tells it."""
    name = name.lower()
    if re.search(r"ti2v|(?<!\d)5b", name):
        return TASK_5B
    if re.search(_WAN_22, name):
        return next((f"{kind}-A14B" for kind in ("i2v", "t2v") if kind in name), None)
    if "i2v" in name:
        return "i2v-14B"
    if re.search(r"1[._]3b", name):
        return "t2v-1.3B"
    return "t2v-14B" if "14b" in name else None


def has_experts(task: str | None) -> bool:
    return task in ("t2v-A14B", "i2v-A14B")


def start_wan(t: Translation, label: str, name: str, task: str | None) -> None:
    """Choose the family, and refuse a model whose name shows another variant."""
    for pattern, variant in _OTHER_WANS.items():
        if re.search(pattern, name.lower()):
            refuse_model(label, variant)
    t.family = WAN_5B if task == TASK_5B else WAN
    if task == TASK_5B:
        t.values["target_fps"] = WAN_5B.frame_rate


def use_published_anima(t: Translation, label: str, named: Path) -> None:
    """Fill in the files that are not set, for a config that names a model in diffusers' layout."""
    if missing := {key: file for key, file in ANIMA_FILES.items() if key not in t.values}:
        t.values |= missing
        cause = f"{label} gives no single file for {', '.join(missing)}, so the run names the published ones."
        if MODEL in missing and "anima-base-v1.0" not in named.name.lower():
            cause += f" If {named.name} is not Anima Base v1.0, name its single file instead."
        t.to_do.append(with_advice(cause, "`anima download models` fetches them.", Kind.MISSING_MODEL))


def _repackaged_model(named: Path, task: str | None, expert: str) -> Path:
    if task == TASK_5B:
        name = "wan2.2_ti2v_5B_fp16"
    elif task and has_experts(task):
        name = f"wan2.2_{task[:3]}_{expert}_noise_14B_fp8_scaled"
    elif task == "i2v-14B":
        height = "720p" if "720p" in named.name.lower() else "480p"
        name = f"wan2.1_i2v_{height}_14B_bf16"
    else:
        name = f"wan2.1_{(task or 't2v-14B').replace('-', '_')}_bf16"
    return Path(f"models/diffusion_models/{name}.safetensors")


def use_repackaged_wan(t: Translation, label: str, named: Path, task: str | None, experts: Sequence[str]) -> None:
    """Name ComfyUI's repackaged files, for a config that names a model in diffusers' layout.

    `experts` are those of A14B that are trained: "low", "high", or both in that order.
    """
    if len(experts) == 2:
        denoisers = {
            "dit": _repackaged_model(named, task, "low"),
            "dit_high_noise": _repackaged_model(named, task, "high"),
        }
    else:
        denoisers = {"dit": named if is_single_file(named) else _repackaged_model(named, task, "".join(experts))}
    vae = "wan2.2_vae" if task == TASK_5B else "wan_2.1_vae"
    files = denoisers | {"t5": Path("models/text_encoders/umt5_xxl_fp16.safetensors")}
    files["vae"] = Path(f"models/vae/{vae}.safetensors")
    if task == "i2v-14B":
        files["clip"] = Path("models/clip_vision/clip_vision_h.safetensors")
    t.values |= files | ({"task": task} if task else {})
    expected = " and ".join(file.name for file in denoisers.values())
    cause = f"{label} is {named.name}, and Wan in diffusers' layout is not read. The run expects {expected}."
    advice = f"Point {', '.join(files)} at ComfyUI's repackaged files or at Wan's own."
    t.to_do.append(with_advice(cause, advice, Kind.MISSING_MODEL))

"""The loaders, with the host's files in place of the config's."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from ...anima_core import Run
from ...anima_core.families.wan.family import WAN, WAN_5B
from ...anima_core.interop.comfyui.graph import Group, Link
from ...anima_core.jobs.model_offers import DOWNLOADS, WAN_22_DOWNLOADS, WAN_DOWNLOADS
from ..widgets import NONE
from .draft import Draft
from .files import listed_model

_MODEL, _QWEN3, _QWEN_VAE = DOWNLOADS
_T2V, _I2V, _UMT5, _WAN_VAE, _CLIP_VISION = WAN_DOWNLOADS
*_, _TI2V, _WAN_22_VAE = WAN_22_DOWNLOADS
_WAN_TASKS = {None: _T2V, "t2v-1.3b": _T2V, "i2v-14b": _I2V, "ti2v-5b": _TI2V}
_WANS = WAN.name, WAN_5B.name
_TITLES = {
    "diffusion_models": "model",
    "text_encoders": "text encoder",
    "vae": "VAE",
    "clip_vision": "CLIP vision model",
    "loras": "LoRA",
}


class Models(NamedTuple):
    model: Link
    encoders: dict[str, Link]
    vision: dict[str, Link]
    """The cache node's further input, for image-to-video."""
    high_noise: Link | None = None


def model_name(draft: Draft, kind: str, path: Path | None, usual: str = "") -> str:
    """Name a file for a loader. The `usual` one stands in if the host has none of the config's name."""
    written = path and draft.files.as_written(path)
    title = _TITLES[kind]
    if written and (name := listed_model(kind, written)):
        return name
    if not usual:
        name = written.name if written else ""
        missing = f"{name} is not in models/{kind}. Put it there and press R" if name else "The file names none"
        draft.notes.to_do.append(f"Choose the {title}. {missing}, or choose one on its node.")
        return name
    name = listed_model(kind, Path(usual))
    instead = f"in place of {written.name}" if written else "since the file names none"
    if not written or written.name != usual:
        draft.notes.differs.append(f"The {title} is {name or usual}, {instead}.")
    if not name:
        draft.notes.to_do.append(f"Download {usual} into models/{kind} and press R, or choose another {title}.")
    return name or usual


def _base_model(draft: Draft, path: Path | None, usual: str) -> str:
    """No other model stands in for one that the config names, since it would give another LoRA."""
    if path is not None:
        is_offered = path.name in DOWNLOADS | WAN_DOWNLOADS | WAN_22_DOWNLOADS
        usual = path.name if is_offered else ""
    return model_name(draft, "diffusion_models", path, usual)


def _anima(draft: Draft, group: Group, run: Run) -> Models:
    files = run.files
    names = {
        "model": _base_model(draft, files.model, _MODEL),
        "text_encoder": model_name(draft, "text_encoders", files.text_encoder, _QWEN3),
        "vae": model_name(draft, "vae", files.vae, _QWEN_VAE),
        "llm_adapter": model_name(draft, "diffusion_models", files.llm_adapter) if files.llm_adapter else NONE,
    }
    widgets = draft.widgets("AnimaLoader", {"quantize_text_encoder": files.text_quantization})
    loader = group.add("AnimaLoader", **widgets | names)
    return Models(loader[0], {"text_encoder": loader[1], "vae": loader[2]}, {})


def _wan_encoder(draft: Draft, kind: str, path: Path | None, usual: str) -> str:
    """The stock loaders do not take the layout of Wan's own `.pth` encoders."""
    if path and path.suffix.lower() == ".pth":
        draft.notes.differs.append(f"ComfyUI cannot load {path.name}, so its own {usual} takes its place.")
        path = Path(usual)
    return model_name(draft, kind, path, usual)


def _wan(draft: Draft, group: Group, run: Run) -> Models:
    files = run.files
    task = run.files.task and run.files.task.lower()
    model = group.add("UNETLoader", unet_name=_base_model(draft, files.model, _WAN_TASKS.get(task, "")))
    text_encoder = _wan_encoder(draft, "text_encoders", files.text_encoder, _UMT5)
    vae = model_name(draft, "vae", files.vae, _WAN_22_VAE if run.family == WAN_5B.name else _WAN_VAE)
    encoders = {
        "text_encoder": group.add("CLIPLoader", clip_name=text_encoder, type="wan")[0],
        "vae": group.add("VAELoader", vae_name=vae)[0],
    }
    vision = {}
    if files.image_encoder or task == "i2v-14b":
        name = _wan_encoder(draft, "clip_vision", files.image_encoder, _CLIP_VISION)
        vision["clip_vision"] = group.add("CLIPVisionLoader", clip_name=name)[0]
    if not files.high_noise_model:
        return Models(model[0], encoders, vision)
    other = group.add("UNETLoader", "High-noise expert", unet_name=_base_model(draft, files.high_noise_model, ""))
    return Models(model[0], encoders, vision, other[0])


def add_models(draft: Draft, group: Group, run: Run) -> Models:
    models = (_wan if run.family in _WANS else _anima)(draft, group, run)
    for path, strength in run.files.merged:
        widgets = draft.widgets("AnimaApplyLoRA", {"strength": strength})
        widgets["lora_name"] = model_name(draft, "loras", path)
        models = models._replace(model=group.add("AnimaApplyLoRA", model=models.model, **widgets)[0])
        if models.high_noise:
            models = models._replace(high_noise=group.add("AnimaApplyLoRA", model=models.high_noise, **widgets)[0])
    return models


def fields_without_widgets(run: Run) -> dict[str, Any]:
    """List the fields of `ModelFiles` that the loaders cannot take, with their defaults."""
    names = ["qwen3_tokenizer", "t5_tokenizer"]
    return dict.fromkeys(names + (["text_quantization", "llm_adapter"] if run.family in _WANS else ["image_encoder"]))

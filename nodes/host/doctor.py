"""The doctor's checks that need the host: its own network beside ours, and an image through its sampler."""

from __future__ import annotations

from pathlib import Path

import comfy.model_management
import torch
from comfy.cli_args import args
from torch import Tensor

from ...anima_core import ModelFiles, SampleSettings, open_model
from ...anima_core.base.callbacks import Observer
from ...anima_core.base.encoders import EncodedText
from ...anima_core.doctor import synthetic
from ...anima_core.doctor.file_checks import NEGATIVE, PROMPT
from ...anima_core.doctor.report import Check
from ...anima_core.doctor.target import TOLERANCES, Finding, Target, relative_error
from ...anima_core.families.anima.config import AdapterConfig, AnimaConfig
from ...anima_core.families.anima.context import HIDDEN, HOST_IDS, HOST_WEIGHTS, IDS, WEIGHTS
from ...anima_core.families.anima.family import ANIMA
from ...anima_core.families.generate import empty_latents, sampling_memory
from ...anima_core.runtime.attention import choose_kernel, use_kernel
from ...anima_core.runtime.fitting import fitted_to
from ...anima_core.runtime.precision import name_of
from ...anima_core.runtime.upcasting import upcast
from . import age
from .device import empty_gpu
from .encoders import OwnTextEncoder, OwnVae, codec_of
from .model import load_model
from .sampling import sample
from .weights import require_anima

_FLAGS = """highvram gpu_only lowvram novram fast reserve_vram force_fp32 force_fp16 disable_pinned_memory
disable_cuda_malloc disable_dynamic_vram deterministic cpu""".split()
"""Those that bear on training. Others may hold paths and addresses."""
_SIGMA = 0.5


def host_facts() -> dict[str, str]:
    flags = [f"--{name.replace('_', '-')}" for name in _FLAGS if getattr(args, name, None)]
    return {"comfyui": " ".join([age.host_version(), *flags])}


def check_internals() -> Check:
    problems = [feature.problem for feature in age.FEATURES if feature.faults]
    detail = " ".join(problems) or f"ComfyUI {age.host_version()} has all that the nodes use"
    return Check("ComfyUI's internals", not problems, detail)


def _hosts_velocity(path: Path, noisy: Tensor, text: EncodedText) -> tuple[Tensor, torch.dtype]:
    age.STOCK_MODEL.require()
    model = comfy.sd.load_diffusion_model(str(path))
    require_anima(model)
    comfy.model_management.load_models_gpu([model], model.memory_required(noisy.shape))
    device = model.load_device
    inner = model.model
    extras = {HOST_IDS: text[IDS], HOST_WEIGHTS: text[WEIGHTS]}
    conditions = inner.extra_conds(cross_attn=text[HIDDEN][None], device=device, **extras)
    inputs = {name: condition.cond.to(device) for name, condition in conditions.items()}
    denoised = inner.apply_model(noisy.to(device), torch.full([1], _SIGMA, device=device), **inputs)
    return (noisy - denoised.float().cpu()) / _SIGMA, inner.get_dtype_inference()


def compare_forward(path: Path, target: Target) -> Finding:
    """The trainer's network against ComfyUI's own, on the same file and input."""
    family, weights = open_model(path)
    if family is not ANIMA:
        return False, f"this is a {family.name} model, and the doctor checks Anima's"
    device = target.device
    dtype = target.dtype
    config = ANIMA.skeleton(weights).config
    batch = synthetic.batch(config, *target.sizes.compared_size)
    if config.adapter != AdapterConfig() or config.depth > AnimaConfig.depth:
        return True, "not compared: ComfyUI's own loader does not take a model of these sizes"
    try:
        want, hosts_dtype = _hosts_velocity(path, batch.latents, batch.texts[0])
    finally:
        empty_gpu()
    model = ANIMA.load(ANIMA.stored_for(weights, dtype, device), observer=target.observer)
    blocks = ANIMA.blocks(model)
    working = sampling_memory(ANIMA, model, batch.latents.shape, dtype, together=False)
    use_kernel(blocks, choose_kernel("auto", device, dtype, False, target.observer.note))
    with fitted_to(device, model, blocks, working), upcast(device, dtype):
        condition = ANIMA.condition(model, batch.texts, device, dtype)
        got = ANIMA.velocity(model, batch.latents.to(device, dtype), torch.full([1], _SIGMA, device=device), condition)
    error = relative_error(got, want)
    detail = f"ours in {name_of(dtype)} differs from ComfyUI's in {name_of(hosts_dtype)} by {error:.1e}"
    return error < TOLERANCES[dtype if dtype == hosts_dtype == torch.float32 else torch.bfloat16], detail


def draw(files: ModelFiles, observer: Observer, side: int, settings: SampleSettings) -> Tensor:
    """As the text-to-image template does."""
    assert files.model and files.text_encoder and files.vae
    try:
        encoder = OwnTextEncoder(files.text_encoder, observer)
        positive = encoder.conditioning(PROMPT)
        negative = encoder.conditioning(NEGATIVE)
        model = load_model(files.model, None, "auto", observer)
        start = {"samples": empty_latents(ANIMA, side, side)}
        raw = sample(model, positive, negative, start, settings, has_preview=False)["samples"]
        return codec_of(OwnVae(None, files.vae, observer), 0, observer).decode_raw(raw)[0]
    finally:
        empty_gpu()

"""A workflow of stock nodes that draws one prompt with a LoRA. It is made without a ComfyUI."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...pipeline.prompts import Prompt
from .graph import Graph
from .schemas import Json

_SAMPLER = {
    "model": "MODEL",
    "seed": "INT",
    "steps": "INT",
    "cfg": "FLOAT",
    "sampler_name": "COMBO",
    "scheduler": "COMBO",
    "positive": "CONDITIONING",
    "negative": "CONDITIONING",
    "latent_image": "LATENT",
    "denoise": "FLOAT",
}
_LORA = {"lora_name": "COMBO", "strength_model": "FLOAT"}
_NODES: dict[str, tuple[str, dict[str, str], list[str]]] = {
    "UNETLoader": ("Load Diffusion Model", {"unet_name": "COMBO", "weight_dtype": "COMBO"}, ["MODEL"]),
    "CLIPLoader": ("Load CLIP", {"clip_name": "COMBO", "type": "COMBO", "device": "COMBO"}, ["CLIP"]),
    "VAELoader": ("Load VAE", {"vae_name": "COMBO"}, ["VAE"]),
    "LoraLoaderModelOnly": ("Load LoRA", {"model": "MODEL", **_LORA}, ["MODEL"]),
    "LoraLoader": (
        "Load LoRA",
        {"model": "MODEL", "clip": "CLIP", **_LORA, "strength_clip": "FLOAT"},
        ["MODEL", "CLIP"],
    ),
    "ModelSamplingAuraFlow": ("Shift", {"model": "MODEL", "shift": "FLOAT"}, ["MODEL"]),
    "CLIPTextEncode": ("Prompt", {"text": "STRING", "clip": "CLIP"}, ["CONDITIONING"]),
    "EmptyLatentImage": ("Empty Latent Image", {"width": "INT", "height": "INT", "batch_size": "INT"}, ["LATENT"]),
    "KSampler": ("KSampler", _SAMPLER, ["LATENT"]),
    "VAEDecode": ("VAE Decode", {"samples": "LATENT", "vae": "VAE"}, ["IMAGE"]),
    "SaveImage": ("Save Image", {"images": "IMAGE", "filename_prefix": "STRING"}, []),
}
_OPTIONS = {"seed": {"control_after_generate": True}, "text": {"multiline": True}}
SCHEMAS: Json = {
    kind: {
        "display_name": title,
        "input": {"required": {name: [type_, _OPTIONS.get(name, {})] for name, type_ in inputs.items()}},
        "input_order": {"required": list(inputs)},
        "output": outputs,
        "output_name": outputs,
    }
    for kind, (title, inputs, outputs) in _NODES.items()
}
"""As much of `/object_info` as laying them out needs."""


class StockFiles(NamedTuple):
    """The names that ComfyUI's loaders list."""

    model: str
    text_encoder: str
    vae: str
    lora: str
    clip_type: str
    has_text_layers: bool


def sampling_graph(files: StockFiles, prompt: Prompt, usual_shift: float, strength: float) -> Graph:
    graph = Graph()
    group = graph.group("Models", 360)
    model = group.add("UNETLoader", unet_name=files.model, weight_dtype="default")[0]
    clip = group.add("CLIPLoader", clip_name=files.text_encoder, type=files.clip_type, device="default")[0]
    vae = group.add("VAELoader", vae_name=files.vae)[0]
    lora: dict[str, Any] = {"model": model, "lora_name": files.lora, "strength_model": float(strength)}
    if files.has_text_layers:
        loader = group.add("LoraLoader", clip=clip, strength_clip=float(strength), **lora)
        model = loader[0]
        clip = loader[1]
    else:
        model = group.add("LoraLoaderModelOnly", **lora)[0]
    if prompt.flow_shift != usual_shift:
        model = group.add("ModelSamplingAuraFlow", model=model, shift=prompt.flow_shift)[0]
    group = graph.group("Prompt", 380)
    inputs: dict[str, Any] = {
        "positive": group.add("CLIPTextEncode", "Positive", clip=clip, text=prompt.prompt)[0],
        "negative": group.add("CLIPTextEncode", "Negative", clip=clip, text=prompt.negative_prompt)[0],
        "latent_image": group.add("EmptyLatentImage", width=prompt.width, height=prompt.height, batch_size=1)[0],
        "seed": prompt.seed,
        "steps": prompt.sample_steps,
        "cfg": prompt.scale,
    }
    group = graph.group("Sample")
    latent = group.add("KSampler", model=model, sampler_name="euler", scheduler="simple", denoise=1.0, **inputs)
    images = group.add("VAEDecode", samples=latent[0], vae=vae)
    graph.group("Image", 520).add("SaveImage", images=images[0], filename_prefix="ComfyUI")
    return graph

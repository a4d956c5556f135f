"""A published LoRA's sample images, each with its prompt, its settings and the workflow that draws it again."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import NamedTuple

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ...data.sources.captions import TRIGGER_MARK
from ...families.profile import Profile
from ...families.prompt_style import PromptStyle
from ...interop.comfyui.layout import for_canvas
from ...interop.comfyui.stock import SCHEMAS, StockFiles, sampling_graph
from ...pipeline.prompts import Prompt, with_trigger
from ...runs.usage import Usage
from ..model_offers import DOWNLOADS

MAX_PROMPTS = 20
_SLIDER_SCENE = "upper body portrait of an adult in a coat, outdoors"


class Sample(NamedTuple):
    prompt: Prompt
    strength: float
    image: Image.Image


def usual_prompts(profile: Profile, usage: Usage) -> str:
    """Make a line for each scene, or one for each trigger, or one for a slider. None holds a caption."""
    count = min(max(len(profile.samples), len(usage.triggers)), MAX_PROMPTS)
    scenes = [_SLIDER_SCENE] if usage.slider else islice(cycle(profile.samples), count)
    trigger = TRIGGER_MARK if usage.triggers else ""
    return "\n".join(", ".join(filter(None, (profile.style.prefix, trigger, scene))) for scene in scenes)


def with_negative(prompt: Prompt, style: PromptStyle, is_ours: bool) -> Prompt:
    """The default negative follows the prompt's rating. A typed one is added to it for our prompts, or replaces it."""
    if prompt.negative_prompt == style.negative:
        return replace(prompt, negative_prompt=style.negative_for(prompt.prompt))
    if is_ours:
        return replace(prompt, negative_prompt=", ".join(filter(None, (style.negative, prompt.negative_prompt))))
    return prompt


def filled_in(prompts: Sequence[Prompt], triggers: Sequence[str]) -> list[Prompt]:
    """The prompts take the triggers in turn."""
    pairs = zip(prompts, cycle(triggers or [""]))
    return [replace(prompt, prompt=with_trigger(prompt.prompt, trigger)) for prompt, trigger in pairs]


def _parameters(sample: Sample, files: StockFiles, model_hash: str, lora_hash: str) -> str:
    """Write the settings as AUTOMATIC1111 does, which is the form that model sites and image viewers read."""
    p = sample.prompt
    lora, model = (name.rpartition(".")[0] for name in (files.lora, files.model))
    settings = {
        "Steps": p.sample_steps,
        "Sampler": "Euler",
        "Schedule type": "Simple",
        "CFG scale": f"{p.scale:g}",
        "Shift": f"{p.flow_shift:g}",
        "Seed": p.seed,
        "Size": f"{p.width}x{p.height}",
        "Model hash": model_hash[:10],
        "Model": json.dumps(model, ensure_ascii=False) if re.search("[,:]", model) else model,
        "Lora hashes": json.dumps(f"{lora}: {lora_hash[:12]}", ensure_ascii=False),
    }
    last = ", ".join(f"{name}: {value}" for name, value in settings.items())
    return f"{p.prompt} <lora:{lora}:{sample.strength:g}>\nNegative prompt: {p.negative_prompt}\n{last}"


def sample_png(sample: Sample, files: StockFiles, usual_shift: float, model_hash: str, lora_hash: str) -> bytes:
    """The hashes are SHA-256: of the model's whole file, and of the LoRA's without its header."""
    graph = sampling_graph(files, sample.prompt, usual_shift, sample.strength)
    text = PngInfo()
    text.add_text("parameters", _parameters(sample, files, model_hash, lora_hash))
    text.add_text("prompt", json.dumps(graph.for_api(SCHEMAS)))
    text.add_text("workflow", json.dumps(for_canvas(graph, SCHEMAS, DOWNLOADS)))
    sample.image.save(buffer := io.BytesIO(), "PNG", pnginfo=text)
    return buffer.getvalue()

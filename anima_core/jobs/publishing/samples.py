"""A published LoRA's sample images, each with its prompt, its settings and the workflow that draws it again."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Sequence

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ...data.sources.captions import TRIGGER_MARK
from ...evaluation.prompts import Prompt, as_prompt
from ...families.prompt_style import PromptStyle
from ...interop.comfyui.layout import for_canvas
from ...interop.comfyui.stock import SCHEMAS, StockFiles, sampling_graph
from ..model_offers import DOWNLOADS

_SCENES = ("", "outdoors, day", "indoors, warm lighting", "simple background")


def usual_prompts(style: PromptStyle, triggers: Sequence[str]) -> str:
    """Make four lines, which take the trigger words in turn. None holds a caption of the dataset."""
    words = [as_prompt(word) for word in triggers] or [""]
    lines = (filter(None, (style.prefix, words[n % len(words)], scene)) for n, scene in enumerate(_SCENES))
    return "\n".join(map(", ".join, lines))


def filled_in(text: str, triggers: Sequence[str]) -> str:
    return text.replace(TRIGGER_MARK, ", ".join(map(as_prompt, triggers))) if triggers else text


def _parameters(p: Prompt, files: StockFiles, lora_hash: str) -> str:
    """Write the settings as AUTOMATIC1111 does, which is the form that model sites and image viewers read."""
    lora, model = (name.rpartition(".")[0] for name in (files.lora, files.model))
    settings = {
        "Steps": p.sample_steps,
        "Sampler": "Euler",
        "Schedule type": "Simple",
        "CFG scale": f"{p.scale:g}",
        "Shift": f"{p.flow_shift:g}",
        "Seed": p.seed,
        "Size": f"{p.width}x{p.height}",
        "Model": json.dumps(model, ensure_ascii=False) if re.search("[,:]", model) else model,
        "Lora hashes": json.dumps(f"{lora}: {lora_hash[:12]}", ensure_ascii=False),
    }
    last = ", ".join(f"{name}: {value}" for name, value in settings.items())
    return f"{p.prompt} <lora:{lora}:1>\nNegative prompt: {p.negative_prompt}\n{last}"


def sample_png(image: Image.Image, prompt: Prompt, files: StockFiles, usual_shift: float, lora_hash: str) -> bytes:
    graph, text = sampling_graph(files, prompt, usual_shift), PngInfo()
    text.add_text("parameters", _parameters(prompt, files, lora_hash))
    text.add_text("prompt", json.dumps(graph.for_api(SCHEMAS)))
    text.add_text("workflow", json.dumps(for_canvas(graph, SCHEMAS, DOWNLOADS)))
    image.save(buffer := io.BytesIO(), "PNG", pnginfo=text)
    return buffer.getvalue()

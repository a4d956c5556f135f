"""A published LoRA's `README.md`: a model card in Hugging Face's format."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import yaml

from ...evaluation.prompts import Prompt
from ...families.model_card import ModelCard
from ...weights.metadata import RECIPE_KEY, STEPS_KEY
from .metadata import MODEL_KEY

_RECIPE = {
    MODEL_KEY: "Base model",
    "ss_network_dim": "Rank",
    "ss_network_alpha": "Alpha",
    "ss_num_train_images": "Images, with repeats",
    "modelspec.resolution": "Resolution",
    STEPS_KEY: "Steps",
    "ss_total_batch_size": "Batch size",
    "ss_optimizer": "Optimizer",
    "ss_learning_rate": "Learning rate",
    "ss_lr_scheduler": "Schedule",
    "ss_timestep_sampling": "Timestep sampling",
    "ss_discrete_flow_shift": "Flow shift",
    "ss_seed": "Seed",
}
_OWN_RECIPE = {
    "adapter kind": "Adapter",
    "optimizer ema_decay": "EMA decay",
    "setting preservation weight": "Preservation weight",
}


def _text(text: str) -> str:
    """Escape Markdown and HTML."""
    escaped = re.sub(r"([\\`*_\[\]<>|~&$#])", r"\\\1", " ".join(text.split()))
    return re.sub(r"^(\d*)([-+=.)])(?=\s|[-=]|$)", r"\1\\\2", escaped)


def _code(text: str) -> str:
    marks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return marks + (" {} " if "`" in text else "{}").format(" ".join(text.split())) + marks


def recipe_of(cleaned: Mapping[str, str], original: Mapping[str, str]) -> dict[str, str]:
    recipe = {title: cleaned[key] for key, title in _RECIPE.items() if cleaned.get(key, "None") != "None"}
    if "shift" not in recipe.get("Timestep sampling", "shift") and recipe["Timestep sampling"] != "sigma":
        recipe.pop("Flow shift", None)
    with suppress(KeyError, ValueError, TypeError):
        own = dict(json.loads(original[RECIPE_KEY]))
        recipe |= {title: str(own[key]).strip("'") for key, title in _OWN_RECIPE.items() if key in own}
    return recipe


def _header(base: ModelCard, triggers: Sequence[str], samples: Mapping[str, Prompt]) -> str:
    terms = {"license": "other", "license_name": base.license, "license_link": base.license_link}
    widget = [
        {"text": p.prompt, "parameters": {"negative_prompt": p.negative_prompt}, "output": {"url": name}}
        for name, p in samples.items()
    ]
    fields = {
        **(terms if base.license_link else {"license": base.license}),
        "base_model": base.repository,
        "base_model_relation": "adapter" * bool(base.repository),
        "pipeline_tag": base.pipeline_tag,
        "tags": ["lora", "comfyui", base.pipeline_tag, "template:diffusion-lora"],
        "instance_prompt": ", ".join(triggers),
        "widget": widget,
    }
    return yaml.safe_dump({key: value for key, value in fields.items() if value}, allow_unicode=True, sort_keys=False)


def _sample_paragraphs(samples: Mapping[str, Prompt]) -> Iterator[str]:
    yield "## Samples"
    yield "Drop one on ComfyUI's canvas to draw it again. Its workflow has only stock nodes."
    for number, (name, p) in enumerate(samples.items(), 1):
        yield f"![Sample {number}]({name})"
        settings = f"{p.width}x{p.height}, Euler, {p.sample_steps} steps, CFG {p.scale:g}, seed {p.seed}."
        yield f"{_code(p.prompt)}  \n{settings}" + f" Negative: {_code(p.negative_prompt)}" * bool(p.negative_prompt)


def model_card(
    base: ModelCard,
    file_name: str,
    metadata: Mapping[str, str],
    triggers: Sequence[str],
    recipe: Mapping[str, str],
    samples: Mapping[str, Prompt],
) -> str:
    """`samples` has each image's prompt, by its path in the folder."""
    title, author, description = (metadata.get(f"modelspec.{key}", "") for key in ("title", "author", "description"))
    model = f"[{base.title}](https://huggingface.co/{base.repository})" if base.repository else base.title
    words = " or ".join(map(_code, triggers))
    parts = [
        f"---\n{_header(base, triggers, samples)}---",
        f"# {_text(title)}",
        f"A LoRA for {model}" + f", by {_text(author)}" * bool(author) + ".",
        *map(_text, re.split(r"\n\s*\n", description)),
        "## Use",
        f"Put {_code(file_name)} into ComfyUI's `models/loras`, and load it with **Load LoRA**. "
        + (f"Write {words} in your prompt." if triggers else "It has no trigger word."),
        *(_sample_paragraphs(samples) if samples else ()),
    ]
    if recipe:
        rows = (f"| {name} | {_text(value)} |" for name, value in recipe.items())
        parts += ["## Recipe", "\n".join(["| Setting | Value |", "|---|---|", *rows])]
    parts += ["## Licence", base.terms] * bool(base.terms)
    return "\n\n".join(filter(None, parts)) + "\n"

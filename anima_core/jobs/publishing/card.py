"""A published LoRA's `README.md`: a model card in Hugging Face's format."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

import yaml

from ...families.model_card import ModelCard
from ...methods.lora.keys import AdapterFile
from ...methods.lora.report import has_row_dora
from ...runs.usage import Usage
from ...weights.metadata import DEPTH_KEY, MODEL_KEY, STEPS_KEY, recipe_in
from .licensing import Licensing
from .samples import Sample

_RECIPE = {
    MODEL_KEY: "Base model",
    DEPTH_KEY: "Blocks of the base model",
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
    own = recipe_in(original)
    return recipe | {title: own[key].strip("'") for key, title in _OWN_RECIPE.items() if key in own}


def _slider_instructions(ends: tuple[str, str], strengths: Sequence[float]) -> Iterator[str]:
    yield (
        f"It is a slider: set its strength from {strengths[0]:g} to {strengths[-1]:g}. At 0 it changes nothing, and "
        "a negative strength has the opposite effect of a positive one."
    )
    for sign, words in zip(("Negative", "Positive"), ends, strict=True):
        if words.strip():
            yield f"{sign} strengths move towards {_code(words)}. The prompt does not need those words."


def instructions(file_name: str, file: AdapterFile, base: ModelCard, usage: Usage) -> Iterator[str]:
    """The paragraphs on how to use it."""
    loader = "**Apply Anima LoRA**, from Anima Nodes" if has_row_dora(file) else "**Load LoRA**"
    yield f"Put {_code(file_name)} into ComfyUI's `models/loras`, and load it with {loader}."
    yield base.advice
    if file.text_layers:
        yield "It also changes the text encoder, so pass both the model and the text encoder through the loader."
    if usage.slider:
        yield from _slider_instructions(usage.slider, usage.strengths)
    triggers = list(map(_code, usage.prompt_triggers))
    if not triggers:
        yield "It has no trigger word."
    elif len(triggers) == 1:
        yield f"Write {triggers[0]} in your prompt."
    else:
        yield "Write one of these in your prompt:"
        yield "\n".join(f"- {trigger}" for trigger in triggers)


def _header(base: ModelCard, usage: Usage, samples: Mapping[str, Sample]) -> str:
    terms = {"license": "other", "license_name": base.license, "license_link": base.license_link}
    prompts = {name: sample.prompt for name, sample in samples.items()}
    widget = [
        {"text": p.prompt, "parameters": {"negative_prompt": p.negative_prompt}, "output": {"url": name}}
        for name, p in prompts.items()
    ]
    tags = ["lora", "comfyui", base.pipeline_tag, "template:diffusion-lora"]
    fields = {
        **(terms if base.license_link else {"license": base.license}),
        "base_model": base.repository,
        "base_model_relation": "adapter" if base.repository else "",
        "pipeline_tag": base.pipeline_tag,
        "tags": [*tags, "slider"] if usage.slider else tags,
        "instance_prompt": next(iter(usage.prompt_triggers), ""),
        "widget": widget,
    }
    return yaml.safe_dump({key: value for key, value in fields.items() if value}, allow_unicode=True, sort_keys=False)


def _sample_paragraphs(samples: Mapping[str, Sample], strengths: Sequence[float]) -> Iterator[str]:
    yield "## Samples"
    yield "Drop one on ComfyUI's canvas to draw it again. Its workflow has only stock nodes."
    names = list(samples)
    for start in range(0, len(names), len(strengths)):
        images = [f"![Sample {n + 1}]({names[n]})" for n in range(start, start + len(strengths))]
        if len(images) == 1:
            yield images[0]
        else:
            rows = [f"Strength {strength:g}" for strength in strengths], ["---"] * len(images), images
            yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
        p = samples[names[start]].prompt
        settings = f"{p.width}x{p.height}, Euler, {p.sample_steps} steps, CFG {p.scale:g}, seed {p.seed}."
        if p.negative_prompt:
            settings += f" Negative: {_code(p.negative_prompt)}"
        yield f"{_code(p.prompt)}  \n{settings}"


def model_card(
    base: ModelCard,
    metadata: Mapping[str, str],
    usage: Usage,
    use: Iterator[str],
    recipe: Mapping[str, str],
    samples: Mapping[str, Sample],
    licensing: Licensing,
) -> str:
    """`use` is from `instructions`, and `samples` are by their paths in the folder."""
    title, author, description = (metadata.get(f"modelspec.{key}", "") for key in ("title", "author", "description"))
    model = f"[{base.title}](https://huggingface.co/{base.repository})" if base.repository else base.title
    kind = "slider LoRA" if usage.slider else "LoRA"
    credit = f", by {_text(author)}" if author else ""
    parts = [
        f"---\n{_header(base, usage, samples)}---",
        f"# {_text(title)}",
        f"A {kind} for {model}{credit}.",
        *map(_text, re.split(r"\n\s*\n", description)),
        "## Use",
        *use,
    ]
    if samples:
        parts += _sample_paragraphs(samples, usage.strengths)
    if recipe:
        rows = (f"| {name} | {_text(value)} |" for name, value in recipe.items())
        parts += ["## Recipe", "\n".join(["| Setting | Value |", "|---|---|", *rows])]
    if base.terms:
        parts += ["## Licence", base.terms, *map(_text, licensing.notice.splitlines())]
    return "\n\n".join(filter(None, parts)) + "\n"

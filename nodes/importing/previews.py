"""Writing a run's prompts as the preview node's lines."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...anima_core.pipeline.prompts import Prompt, sampler_defaults
from ...anima_core.sampling.euler import Sampler
from .draft import Draft
from .notes import shown

KIND = "AnimaPreviewSettings"
_WIDGETS = {
    "width": "width",
    "height": "height",
    "frame_count": "frames",
    "seed": "seed",
    "sample_steps": "steps",
    "scale": "cfg",
    "negative_prompt": "negative",
}
_OPTIONS = dict(zip((*_WIDGETS, "flow_shift", "image_path"), "w h f d s l n fs i".split(), strict=True))


def _on_one_line(draft: Draft, text: str) -> str:
    """Take out what a line would read as a break, a comment or an option."""
    line = re.sub(r"(^|\s)(?:--|[–—](?=(?:[whdslnfi]|fs)\s))(?=[A-Za-z])", r"\1-", " ".join(text.split("\n"))).lstrip(
        "# "
    )
    if line.split() != text.split():
        draft.notes.differs.append(f"The prompt {shown(text)} is {shown(line)}, so that it reads as one line.")
    return line.strip()


def _for_a_line(draft: Draft, prompt: Prompt) -> Prompt:
    advice = "Copy it into ComfyUI's input folder, and name it with --i in the previews' prompts."
    image = prompt.image_path and draft.path_text(Path(prompt.image_path), "a preview's start image", advice)
    texts = {name: _on_one_line(draft, getattr(prompt, name)) for name in ("prompt", "negative_prompt")}
    return replace(prompt, image_path=image, **texts)


def prompt_widgets(draft: Draft, prompts: Sequence[Prompt], sampler: Sampler) -> dict[str, Any]:
    """The widgets get what most prompts have, and each line says what it has otherwise."""
    if not prompts:
        return {"prompts": ""}
    rows = [vars(_for_a_line(draft, prompt)) for prompt in prompts]
    common = {widget: Counter(row[name] for row in rows).most_common(1)[0][0] for name, widget in _WIDGETS.items()}
    common |= {_WIDGETS[name]: 0 for name in ("width", "height", "frame_count") if not all(row[name] for row in rows)}
    widgets = draft.widgets(KIND, common)
    defaults = sampler_defaults(sampler)
    usual = {name: widgets[widget] for name, widget in _WIDGETS.items()}
    usual |= {"flow_shift": defaults["flow_shift"], "image_path": ""}
    usual["negative_prompt"] = usual["negative_prompt"] or defaults["negative_prompt"]

    def line(row: dict[str, Any]) -> str:
        options = [f"--{option} {row[name]}" for name, option in _OPTIONS.items() if row[name] != usual[name]]
        return " ".join([row["prompt"], *options]).strip() or f"--d {row['seed']}"

    return {widget: widgets[widget] for widget in _WIDGETS.values()} | {"prompts": "\n".join(map(line, rows))}

"""The inputs of nodes that sample a list of prompts."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from ..anima_core.base.errors import require
from ..anima_core.data.sources.captions import TRIGGER_MARK, require_typed
from ..anima_core.families.contract import Family
from ..anima_core.interop.prompt_file import parse_prompts
from ..anima_core.pipeline.prompts import LONGEST_SIDE, MAX_STEPS, Prompt, located, sampler_defaults, with_trigger
from . import sockets
from .host import paths
from .host.queueing import Queued
from .widgets import float_input, int_input, text_input


def text_inputs(for_video: bool = False) -> list[Any]:
    options = "--w width, --h height, --d seed, --s steps, --l CFG, --fs shift and --n negative prompt"
    video = " For Wan also --f frames, and --i the path of a start image." if for_video else ""
    return [
        text_input("prompts", f"One on each line. A line can set its own {options}.{video}", multiline=True),
        text_input(
            "negative",
            "For lines without --n." + (" For Wan, empty uses Wan's default negative prompt." if for_video else ""),
        ),
    ]


def picture_inputs(side: int, tooltip: str) -> list[Any]:
    least = 16 if side else 0
    return [
        *(
            io.Int.Input(name, default=side, min=least, max=LONGEST_SIDE, step=16, tooltip=tooltip)
            for name in ("width", "height")
        ),
        int_input("steps", Prompt.sample_steps, 1, MAX_STEPS, "For lines without --s."),
        float_input("cfg", Prompt.scale, 0, 100, "For lines without --l.", 0.1),
        sockets.seed_input(
            "For lines without --d. KSampler gives the same image with it.", io.ControlAfterGenerate.fixed
        ),
    ]


def trigger_input() -> Any:
    return text_input("trigger_word", f"Replaces {TRIGGER_MARK} in the prompts. Empty removes it.")


def sampling_of(widgets: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a node's widgets to fields of `Prompt`. An empty negative leaves the usual one."""
    names = {"steps": "sample_steps", "cfg": "scale", "frames": "frame_count", "negative": "negative_prompt"}
    names |= {name: name for name in ("width", "height", "seed")}
    return {field: widgets[name] for name, field in names.items() if widgets.get(name, "") != ""}


def prompts_of(family: Family[Any], widgets: Mapping[str, Any], note: Callable[[str], None]) -> tuple[Prompt, ...]:
    """Parse a node's prompts. Brackets in the trigger word are escaped, since they are literal in captions too."""
    parsed = parse_prompts(widgets["prompts"], note, sampler_defaults(family.sampler) | sampling_of(widgets))
    require_typed(trigger := widgets.get("trigger_word", ""))
    return located((replace(prompt, prompt=with_trigger(prompt.prompt, trigger)) for prompt in parsed), paths.approved)


def check(node: Queued) -> None:
    for prompt in located(parse_prompts(node.value("prompts"), lambda note: None), paths.approved):
        require(
            not prompt.image_path or os.path.isfile(prompt.image_path), f"There is no image at {prompt.image_path}."
        )

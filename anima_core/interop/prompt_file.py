"""Prompts for previews, in sd-scripts' three forms: lines with options, TOML and JSON."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..base.errors import AnimaError, Problems, require
from ..base.keys import Field, Keys, gather
from ..base.text_file import read_text
from ..base.toml_file import Spell, absolute, blaming, parse_json, parse_toml
from ..base.values import integer, number, text
from ..base.values import path as as_path
from ..pipeline.prompts import MAX_PROMPTS, Prompt, located
from .dataset_file import beside_or_here

_FIELDS = [name for name in asdict(Prompt("")) if name not in ("cfg_share", "second_order")]
_PARSERS = {"prompt": text, "negative_prompt": text, "scale": number, "flow_shift": number, "image_path": as_path}
_MUSUBI_NAMES = {"cfg_scale": "scale", "discrete_flow_shift": "flow_shift", "control_image_path": "image_path"}
_KEYS = Keys(
    {
        key: Field("prompt", name, _PARSERS.get(name, integer))
        for key, name in ({name: name for name in _FIELDS} | _MUSUBI_NAMES).items()
    },
    {
        "sample_sampler sample_scheduler": "previews use the model's own sampler",
        "guidance_scale controlnet_image cfg_trunc_ratio renorm_cfg enum": "it is for other models",
    },
    {},
)
_OPTIONS = {
    "w": "width",
    "h": "height",
    "d": "seed",
    "s": "sample_steps",
    "l": "scale",
    "n": "negative_prompt",
    "fs": "flow_shift",
    "f": "frame_count",
    "i": "image_path",
    "ci": "image_path",
    "ss": "sample_sampler",
    "sch": "sample_scheduler",
    "g": "guidance_scale",
    "cn": "controlnet_image",
    "ctr": "cfg_trunc_ratio",
    "rcfg": "renorm_cfg",
}


def _line_values(line: str) -> dict[str, Any]:
    line = re.sub(r"(?<=\s)[–—](?=([whdslnfi]|fs)\s)", "--", line)  # autocorrection turns -- into a dash
    prompt, *rest = re.split(r"(?:^|\s)--([A-Za-z]+)(?=[\s=\d]|$)=?", line.replace("\xa0", " "))
    values = {"prompt": prompt.strip()}
    for option, value in zip(rest[::2], rest[1::2], strict=True):
        require(
            option.lower() in _OPTIONS, f"--{option} is no option. There are --w --h --d --s --l --n --fs --f and --i."
        )
        name = _OPTIONS[option.lower()]
        value = value.strip()
        require(bool(value) or name == "negative_prompt", f"--{option} needs a value.")
        values[name] = int(value) if name == "seed" and re.fullmatch("[0-9]{1,30}", value) else value  # type: ignore[assignment]
    return values


def _prompts(
    entries: Iterable[tuple[str, object]], defaults: Mapping[str, Any], note: Callable[[str], None]
) -> tuple[Prompt, ...]:
    prompts = []
    notes = dict[str, None]()
    problems = Problems()
    for where, entry in entries:
        with problems.collecting(f"{where}: "):
            values = _line_values(entry) if isinstance(entry, str) else entry
            if not isinstance(values, dict):
                raise AnimaError("it must be a line of text, or a table with a prompt.")
            given = {key: value for key, value in (dict(defaults) | values).items() if value is not None}
            require("prompt" in given, "it has no prompt.")
            settings = gather(given, _KEYS, lambda message: notes.setdefault(message))["prompt"]
            if settings.get("seed") == -1:
                notes["A preview's seed of -1 is taken as 0, so that previews can be compared."] = None
                del settings["seed"]
            settings["image_path"] = str(settings.get("image_path", ""))
            prompts.append(Prompt(**{"prompt": "", **settings}))
    problems.raise_any()
    require(len(prompts) <= MAX_PROMPTS, f"Previews need from 1 to {MAX_PROMPTS} prompts, not {len(prompts)}.")
    for message in notes:
        note(message)
    return tuple(prompts)


def _lines(lines: str) -> list[tuple[str, str]]:
    numbered = enumerate(map(str.strip, lines.split("\n")), 1)
    return [(f"Line {index}", line) for index, line in numbered if line and not line.startswith("#")]


def parse_prompts(
    lines: str, note: Callable[[str], None], defaults: Mapping[str, Any] | None = None
) -> tuple[Prompt, ...]:
    """Parse one prompt from each line that is not empty or a `#` comment. `defaults` has `Prompt`'s fields."""
    require(bool(_lines(lines)), f"Previews need from 1 to {MAX_PROMPTS} prompts, not 0.")
    return _prompts(_lines(lines), defaults or {}, note)


def listed_prompts(
    entries: object, defaults: Mapping[str, Any], note: Callable[[str], None], wanted: str
) -> tuple[Prompt, ...]:
    if not isinstance(entries, list):
        raise AnimaError(f"it must hold {wanted}.")
    return _prompts(((f"Prompt {index}", entry) for index, entry in enumerate(entries, 1)), defaults, note)


def read_prompts(
    path: Path,
    note: Callable[[str], None],
    locate: Callable[[Path], Path] = lambda image: image,
    defaults: Mapping[str, Any] | None = None,
) -> tuple[Prompt, ...]:
    """Read a prompt file, which may be empty. An image that `locate` does not find is looked for beside that file."""
    return located(_read(path, note, defaults or {}), lambda image: beside_or_here(locate(image), path))


def _read(path: Path, note: Callable[[str], None], defaults: Mapping[str, Any]) -> tuple[Prompt, ...]:
    content, guess = read_text(path)
    if not _lines(content):
        return ()
    if guess:
        note(f"{path.name} is not UTF-8, and was read as {guess}.")
    if path.suffix.lower() == ".toml":
        table = parse_toml(content, path).get("prompt")
        shared = {**defaults, **table} if isinstance(table, dict) else {}
        with blaming(path):
            return listed_prompts(shared.pop("subset", None), shared, note, "[[prompt.subset]] tables")
    if path.suffix.lower() == ".json":
        entries = parse_json(content, path)
        with blaming(path):
            return listed_prompts(entries, defaults, note, "a list of prompts")
    with blaming(path):
        return parse_prompts(content, note, defaults)


def prompts_text(prompts: Iterable[Prompt], spell_path: Spell = absolute) -> str:
    """Format prompts as JSON, the one form that can express any prompt."""
    optional = ("width", "height", "frame_count", "image_path")
    spelled = (asdict(p) | ({"image_path": spell_path(Path(p.image_path))} if p.image_path else {}) for p in prompts)
    entries = [{name: values[name] for name in _FIELDS if values[name] or name not in optional} for values in spelled]
    return json.dumps(entries, indent=1, ensure_ascii=False) + "\n"

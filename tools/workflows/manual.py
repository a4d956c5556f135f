"""Writes the manual's tables of settings and run-file keys from their declarations. It needs no ComfyUI."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from anima_core.base.settings import Setting, help_texts, settings_of, walk
from anima_core.data.cache.settings import CacheSettings
from anima_core.data.media.views import PictureSettings
from anima_core.data.sources.captions import CaptionSettings
from anima_core.interop.run_keys import RUN_KEYS
from anima_core.methods.lora.network_args import NETWORK_KEYS
from anima_core.training.settings import TrainSettings

FOLDER = Path(__file__).parents[2] / "docs"
MARK = "<!-- The rest is written by `python -m tools.workflows.manual`. -->"
_SECTIONS = {
    "train": ("Length and batches", "Train Anima LoRA** or **Fine-tune Anima"),
    "lora": ("Adapter", "Anima Adapter Settings"),
    "targets": ("Layers", "Anima Layer Settings"),
    "fine_tune": ("Full fine-tune", "Fine-tune Anima"),
    "optimizer": ("Optimizer", "Anima Optimizer Settings"),
    "noise": ("Noise and loss", "Anima Noise Settings"),
    "preservation": ("Preservation", "Anima Preservation Settings"),
    "text_encoder": ("Text encoder", "Anima Text Encoder Settings"),
    "slider": ("Slider", "Anima Slider Settings"),
    "lllite": ("ControlNet-LLLite", "Train Anima LLLite"),
    "experts": ("Two experts", "Train Anima LoRA"),
    "start_frame": ("Start frame", "Train Anima LoRA"),
    "memory": ("Memory and speed", "Anima Memory Settings"),
    "output": ("Output file", ""),
    "about": ("Metadata", "Anima Save Settings"),
    "saving": ("Checkpoints", "Anima Save Settings"),
    "previews": ("Previews", "Anima Preview Settings"),
    "fast_sampling": ("Fast previews", "Anima Fast Preview Settings"),
    "validation": ("Validation", "Anima Validation Settings"),
    "evaluation": ("Evaluation", "Anima Evaluation Settings"),
    "tracking": ("Logging", "Anima Tracker Settings"),
    "captions": ("Captions", "Anima Caption Settings"),
    "pictures": ("Images", "Anima Picture Settings"),
    "cache": ("Cache", "Cache Anima Dataset"),
}
"""Each group's heading and node. A group that is not listed comes last, under its own name."""


def _groups() -> Iterator[tuple[str, str, type]]:
    classes = {name: cls for name, cls, _ in walk("train", TrainSettings)}
    classes |= {"captions": CaptionSettings, "pictures": PictureSettings, "cache": CacheSettings}
    for name in _SECTIONS | classes:
        title, node = _SECTIONS.get(name, (name.replace("_", " ").capitalize(), ""))
        yield title, node, classes[name]


def _code(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(heads: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    head, *lines = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (heads, *rows))
    return "\n".join([head, "|" + "---|" * (head.count("|") - 1), *lines])


def _value(value: object) -> str:
    if value in (None, "", ()):
        return ""
    return ("off", "on")[value] if isinstance(value, bool) else f"`{value}`"


def _row(declared: Setting, help_text: str) -> list[str]:
    widget, default = declared.widget, _value(declared.default)
    in_node = _code(widget.name.split(", ")) + f", in {widget.node}" * bool(widget.node) if widget else ""
    if widget and _value(widget.default).lower() not in ("", default.lower()):
        default = f"{default} (node: {_value(widget.default)})".strip()
    allowed = f"One of {_code(declared.choices)}." if declared.choices else ""
    allowed += f"Range: {declared.range_text}." if declared.range_text else ""
    note = f"In the node: {widget.note[0].lower()}{widget.note[1:]}" if widget and widget.note else ""
    key = f"`{declared.key}{'=' * declared.in_network_args}`"
    return [in_node, key, default, "yes" * declared.affects_result, " ".join(filter(None, (help_text, allowed, note)))]


def _settings_tables() -> Iterator[str]:
    for title, node, cls in _groups():
        yield f"## {title}"
        yield f"{cls.__doc__}" + f" The node is **{node}**." * bool(node)
        rows = (_row(declared, help_texts(cls)[declared.name]) for declared in settings_of(cls))
        yield _table(("Node input", "Run file", "Default", "New run", "What it does"), rows)


def _key_rows() -> Iterator[tuple[str, str]]:
    for title, _, cls in _groups():
        for in_network_args, where in ((False, ""), (True, " in `network_args`")):
            if names := {one.key: None for one in settings_of(cls) if one.in_network_args == in_network_args}:
                yield _code(names), f"Honoured{where}: [{title}](settings.md#{title.lower().replace(' ', '-')})"
    tables = ((RUN_KEYS, ""), (NETWORK_KEYS, " in `network_args`"))
    for keys, where in tables:
        yield from ((_code(names.split()), f"Noted{where}: {reason}") for names, reason in keys.idle.items())
    for keys, where in tables:
        refused = defaultdict(list)
        for key in keys.unsupported:
            refused[keys.reasons[key]].append(key)
        yield from ((_code(names), f"Refused{where}: {reason}") for reason, names in refused.items())


def manual_pages() -> dict[Path, str]:
    """Return each page's text: what is written above the mark, followed by the generated tables."""
    tables = {
        FOLDER / "settings.md": "\n\n".join(_settings_tables()),
        FOLDER / "sd-scripts.md": _table(("Options", "What happens"), _key_rows()),
    }
    written = {path: path.read_text(encoding="utf-8").partition(MARK)[0].strip() for path in tables}
    return {path: f"{written[path]}\n\n{MARK}\n\n{text}\n" for path, text in tables.items()}


if __name__ == "__main__":
    for page, content in manual_pages().items():
        page.write_text(content, encoding="utf-8", newline="\n")

"""A run's name and its trigger word are two nodes, so that renaming a run does not change what it learns."""

from __future__ import annotations

from anima_core.data.sources.captions import TRIGGER_PLACEHOLDER
from anima_core.interop.comfyui.graph import Group, Link

STEP = "Type a **name** for the file, and a **trigger word** for your prompts: one that means nothing else."


def text(group: Group, title: str, value: str) -> Link:
    return group.add("PrimitiveString", title, value=value)[0]


def trigger(group: Group, title: str = "Trigger word") -> Link:
    """Run refuses it until the user has typed a word, or cleared it."""
    return text(group, title, TRIGGER_PLACEHOLDER)


def name_and_trigger(group: Group, name: str) -> tuple[Link, Link]:
    return text(group, "Name", name), trigger(group)

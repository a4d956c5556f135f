"""A run's name and its trigger word are two nodes, so that renaming a run does not change what it learns."""

from __future__ import annotations

from anima_core.interop.comfyui.graph import Group, Link

STEP = "Type a **name** for the file, and a **trigger word** for your prompts: one that means nothing else."


def text(group: Group, title: str, value: str) -> Link:
    return group.add("PrimitiveString", title, value=value)[0]


def name_and_trigger(group: Group, default: str) -> tuple[Link, Link]:
    return text(group, "Name", default), text(group, "Trigger word", default)

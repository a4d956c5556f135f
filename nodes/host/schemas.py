"""The inputs and outputs of the nodes that the host has, stock or ours."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from ...anima_core.interop.comfyui.schemas import WIDGET_TYPES, inputs_of


class Schemas(dict[str, Any]):
    """What a layout needs of `/object_info`. A node is asked on first use, so its lists of files are current."""

    def __missing__(self, kind: str) -> dict[str, Any]:
        node = node_class(kind)
        inputs = node.INPUT_TYPES()
        self[kind] = {
            "input": inputs,
            "input_order": {part: list(named) for part, named in inputs.items()},
            "output": node.RETURN_TYPES,
            "output_name": getattr(node, "RETURN_NAMES", node.RETURN_TYPES),
        }
        return self[kind]


def default_output(kind: str) -> Any:
    """What a settings node gives while none of its widgets is changed."""
    node = node_class(kind)
    widgets = {one.name: one.default for one in inputs_of(Schemas()[kind]) if one.kind in WIDGET_TYPES}
    return node.execute(**widgets, **dict.fromkeys(node.HANDED_ON)).args[0]


def node_class(kind: str) -> Any:
    return import_module("nodes").NODE_CLASS_MAPPINGS[kind]  # the host's module, whose name our package shares

"""Laying a graph out as a workflow for the canvas."""

from __future__ import annotations

import re
import textwrap
from typing import Any

from .graph import NOTE, PLAIN_NOTE, Graph, Link, Node
from .schemas import Json, inputs_of

_GAP = 20
_TITLE = 30
_MARGIN = 14
_GROUP_TITLE = 46
_SOCKET = 20
_WIDGET = 24
_TEXT_BOX = 120
_ERROR_FOOT = 20
_MUTED = 2
_FIRST_WIDTH = 2200
"""The groups that end within this are shown when a template is opened."""
_EXTRA = {
    "AnimaAutoLoRA": 390,
    "AnimaDataset": 572,
    "AnimaCaptionDataset": 190,
    "AnimaPublishLoRA": 560,
    "AnimaCacheDataset": 70,
    "AnimaTrainLoRA": 430,
    "AnimaFineTune": 450,
    "AnimaTrainLLLite": 450,
    "AnimaCompareCheckpoints": 120,
    "AnimaEvaluateCheckpoints": 1300,
    "AnimaSweepSettings": 860,
    "AnimaDoctor": 480,
    "LoadImage": 300,
    "SaveImage": 460,
    "SaveVideo": 400,
    "PreviewImage": 640,
}
"""The height of reports, panels and images."""


def _note_height(text: str, width: int) -> int:
    lines = re.sub(r"\]\([^)]*\)|[*`\[]", "", text).split("\n")
    return 36 + sum(17 * -(-len(line) * 6 // (width - 50)) if line else 10 for line in lines)


def _plain_note_height(text: str, width: int) -> int:
    """It goes by the Vue renderer, whose letters are larger. A longer text scrolls."""
    lines = sum(len(textwrap.wrap(line, (width - 50) * 10 // 72)) or 1 for line in text.split("\n"))
    return min(max(56 + 16 * lines, 100), 640)


def _drawn(node: Node, schema: Json | None, width: int, downloads: Json) -> tuple[Json, int]:
    """Return a node's canvas JSON, and the extra height that it takes in the Vue renderer."""
    drawn: Json = {"id": node.id, "type": node.kind, "flags": {}, "order": node.id - 1, "mode": 0, "properties": {}}
    drawn |= {"title": node.title} if node.title else {}
    drawn |= {"mode": _MUTED} if node.is_muted else {}
    if schema is None:
        text = node.inputs["text"]
        height = (_note_height if node.kind == NOTE else _plain_note_height)(text, width)
        return drawn | {"size": [width, height], "widgets_values": [text]}, 0

    values = node.widget_values(schema)
    sockets = list[Json]()
    widgets = []
    boxes = 0
    for one in inputs_of(schema):
        if one.name in values:
            link = node.inputs.get(one.name)
            is_named = isinstance(link, Link) and (link.node.kind == "PrimitiveString" or one.lists_files)
            widgets.append("" if is_named else values[one.name])  # the Vue renderer would show the default
            widgets += ["fixed"] if one.options.get("control_after_generate") else []
            widgets += ["image"] if one.options.get("image_upload") else []
            boxes += bool(one.options.get("multiline"))
        if one.name not in values or isinstance(node.inputs.get(one.name), Link):
            socket = {"name": one.name, "type": one.kind, "link": None}
            sockets.append(socket | ({"widget": {"name": one.name}} if one.name in values else {}))
    sockets.sort(key=lambda socket: "widget" in socket)
    outputs = [
        {"name": n, "type": t, "links": []} for n, t in zip(schema["output_name"], schema["output"], strict=True)
    ]
    if models := [downloads[value] for value in widgets if value in downloads]:
        drawn["properties"]["models"] = models
    rows = max(sum("widget" not in socket for socket in sockets), len(outputs))
    height = _SOCKET * rows + _WIDGET * len(widgets) + _TEXT_BOX * boxes + 14 + _EXTRA.get(node.kind, 0)
    drawn |= {"size": [width, height], "inputs": sockets, "outputs": outputs, "widgets_values": widgets}
    slack = 60 * boxes + _EXTRA.get(node.kind, 0) // 4
    texts = sum(one.kind == "STRING" for one in inputs_of(schema))
    return drawn, max(24 + 4 * len(widgets) + 8 * texts - slack, 0) + _ERROR_FOOT


def _links(graph: Graph, drawn: dict[int, Json]) -> list[list[Any]]:
    links: list[list[Any]] = []
    for node in graph.nodes:
        for slot, socket in enumerate(drawn[node.id].get("inputs", ())):
            if link := node.inputs.get(socket["name"]):
                output = drawn[link.node.id]["outputs"][link.slot]
                links.append([len(links) + 1, link.node.id, link.slot, node.id, slot, output["type"]])
                output["links"].append(len(links))
                socket["link"] = len(links)
    return links


def for_canvas(graph: Graph, schemas: Json, downloads: Json) -> Json:
    """`downloads` has, by file name, the models that the frontend offers to download if they are missing."""
    drawn: dict[int, Json] = {}
    groups: list[Json] = []
    left = right = bottom = 0
    for group in (group for group in graph.groups if group.nodes):
        left, top = (left, bottom + _GAP) if group.below else (right, 0)
        bottom = top + _GROUP_TITLE
        width = group.width + 2 * _MARGIN
        for node in group.nodes:
            schema = None if node.kind in (NOTE, PLAIN_NOTE) else schemas[node.kind]
            drawn[node.id], taller = _drawn(node, schema, group.width, downloads)
            drawn[node.id]["pos"] = [left + _MARGIN, bottom + _TITLE]
            bottom += _TITLE + drawn[node.id]["size"][1] + taller + _MARGIN
        right = max(right, left + width + _GAP)
        colour = "#6fa3c7" if groups else "#7fb37f"
        bounding = [left, top, width, bottom - top]
        groups.append({"id": len(groups) + 1, "title": group.title, "bounding": bounding, "color": colour, "flags": {}})
    links = _links(graph, drawn)
    first_width = max(end for group in groups if (end := sum(group["bounding"][::2])) <= _FIRST_WIDTH)
    return {
        "last_node_id": len(drawn),
        "last_link_id": len(links),
        "nodes": [drawn[node.id] for node in graph.nodes],
        "links": links,
        "groups": groups,
        "config": {},
        "extra": {"ds": {"scale": 0.72, "offset": [100, 140]}, "anima_first_width": first_width},
        "version": 0.4,
    }

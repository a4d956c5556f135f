"""A graph written once, and exported both for the canvas and for the API."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

Json = dict[str, Any]
_WIDGET_TYPES = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")
_WIDTH, _GAP, _TITLE, _MARGIN = 380, 30, 30, 16


class Link(NamedTuple):
    node: Node
    slot: int


@dataclass(eq=False)
class Node:
    id: int
    kind: str
    inputs: Json
    title: str | None = None
    extra_height: int = 0
    """For text boxes, reports and pictures."""

    def __getitem__(self, slot: int) -> Link:
        return Link(self, slot)


@dataclass
class Graph:
    """Nodes stand in titled columns, in the order in which they are added."""

    columns: dict[str, list[Node]] = field(default_factory=dict)

    @property
    def nodes(self) -> list[Node]:
        return [node for column in self.columns.values() for node in column]

    def column(self, title: str) -> None:
        self.columns[title] = []

    def add(self, kind: str, title: str | None = None, extra_height: int = 0, /, **inputs: Any) -> Node:
        node = Node(len(self.nodes) + 1, kind, inputs, title, extra_height)
        list(self.columns.values())[-1].append(node)
        return node

    def note(self, text: str, height: int) -> None:
        self.add("MarkdownNote", "Read me", height, text=text)

    def for_api(self, schemas: Json) -> Json:
        """`schemas` is the host's `/object_info`. Widgets that were left out get their defaults."""
        prompt = {}
        for node in self.nodes:
            if node.kind in schemas:
                inputs = _widget_values(node, schemas[node.kind]) | {
                    name: [str(link.node.id), link.slot] for name, link in node.inputs.items() if isinstance(link, Link)
                }
                title = node.title or schemas[node.kind]["display_name"]
                prompt[str(node.id)] = {"class_type": node.kind, "inputs": inputs, "_meta": {"title": title}}
        return prompt

    def for_canvas(self, schemas: Json) -> Json:
        drawn: dict[int, Json] = {}
        links: list[list[Any]] = []
        groups = []
        for index, (title, column) in enumerate(self.columns.items()):
            x, y = index * (_WIDTH + 2 * _MARGIN + _GAP), 50
            for node in column:
                drawn[node.id] = _drawn(node, schemas.get(node.kind), drawn, links)
                drawn[node.id]["pos"] = [x + _MARGIN, y + _TITLE]
                y += _TITLE + drawn[node.id]["size"][1] + _MARGIN
            bounding = [x, 0, _WIDTH + 2 * _MARGIN, y]
            groups.append({"id": index + 1, "title": title, "bounding": bounding, "color": "#6fa3c7", "flags": {}})
        return {
            "last_node_id": len(drawn),
            "last_link_id": len(links),
            "nodes": list(drawn.values()),
            "links": links,
            "groups": groups,
            "config": {},
            "extra": {"ds": {"scale": 0.75, "offset": [110, 160]}},
            "version": 0.4,
        }


def _inputs(schema: Json) -> list[tuple[str, Any, Json]]:
    """Each input's name, type and options. An old-style list of choices becomes a COMBO."""
    found = []
    for part in ("required", "optional"):
        for name in schema["input_order"].get(part, ()):
            kind, *rest = schema["input"][part][name]
            options = rest[0] if rest else {}
            found.append(
                (name, "COMBO", {**options, "options": kind}) if isinstance(kind, list) else (name, kind, options)
            )
    return found


def _widget_values(node: Node, schema: Json) -> Json:
    return {
        name: node.inputs.get(name, options.get("default", next(iter(options.get("options", ())), "")))
        for name, kind, options in _inputs(schema)
        if kind in _WIDGET_TYPES
    }


def _drawn(node: Node, schema: Json | None, earlier: dict[int, Json], links: list[list[Any]]) -> Json:
    drawn: Json = {"id": node.id, "type": node.kind, "flags": {}, "order": node.id - 1, "mode": 0, "properties": {}}
    if node.title:
        drawn["title"] = node.title
    if schema is None:  # a note, which only the canvas knows
        return drawn | {"size": [_WIDTH, node.extra_height], "widgets_values": [node.inputs["text"]]}

    values, sockets, widgets = _widget_values(node, schema), list[Json](), []
    for name, kind, options in _inputs(schema):
        if name in values:
            widgets.append(values[name])
            widgets += ["fixed"] if options.get("control_after_generate") else []
            widgets += ["image"] if options.get("image_upload") else []
            continue
        sockets.append({"name": name, "type": kind, "link": None})
        if link := node.inputs.get(name):
            output = earlier[link.node.id]["outputs"][link.slot]
            links.append([len(links) + 1, link.node.id, link.slot, node.id, len(sockets) - 1, output["type"]])
            output["links"].append(len(links))
            sockets[-1]["link"] = len(links)
    outputs = [
        {"name": n, "type": t, "links": []} for n, t in zip(schema["output_name"], schema["output"], strict=True)
    ]
    height = 20 * max(len(sockets), len(outputs)) + 24 * len(widgets) + 16 + node.extra_height
    return drawn | {"size": [_WIDTH, height], "inputs": sockets, "outputs": outputs, "widgets_values": widgets}

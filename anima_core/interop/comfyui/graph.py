"""A graph of ComfyUI nodes, in groups."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .schemas import WIDGET_TYPES, Json, inputs_of

NOTE, PLAIN_NOTE = "MarkdownNote", "Note"


class Link(NamedTuple):
    node: Node
    slot: int


@dataclass(eq=False)
class Node:
    id: int
    kind: str
    inputs: Json
    title: str | None = None
    is_muted: bool = False

    def __getitem__(self, slot: int) -> Link:
        return Link(self, slot)

    def widget_values(self, schema: Json) -> Json:
        """List the widgets' values. One that was left out, or that is linked, has its default."""
        given = {name: value for name, value in self.inputs.items() if not isinstance(value, Link)}
        return {one.name: given.get(one.name, one.default) for one in inputs_of(schema) if one.kind in WIDGET_TYPES}


@dataclass
class Group:
    """A column of nodes under a title. It stands right of the group before it, or `below` that one."""

    graph: Graph
    title: str
    width: int
    below: bool
    nodes: list[Node] = field(default_factory=list)

    def add(self, kind: str, title: str | None = None, /, **inputs: Any) -> Node:
        self.nodes.append(self.graph.add(kind, title, **inputs))
        return self.nodes[-1]

    def note(self, text: str) -> None:
        self.add(NOTE, "Read me", text=text)


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)

    def group(self, title: str, width: int = 340, below: bool = False) -> Group:
        self.groups.append(Group(self, title, width, below))
        return self.groups[-1]

    def add(self, kind: str, title: str | None = None, /, **inputs: Any) -> Node:
        self.nodes.append(Node(len(self.nodes) + 1, kind, inputs, title))
        return self.nodes[-1]

    def for_api(self, schemas: Json) -> Json:
        """Convert the graph to the API format. `schemas` is the host's `/object_info`."""
        prompt = {}
        for node in (node for node in self.nodes if node.kind != NOTE):
            inputs = node.widget_values(schemas[node.kind]) | {
                name: [str(link.node.id), link.slot] for name, link in node.inputs.items() if isinstance(link, Link)
            }
            title = node.title or schemas[node.kind]["display_name"]
            prompt[str(node.id)] = {"class_type": node.kind, "inputs": inputs, "_meta": {"title": title}}
        return prompt

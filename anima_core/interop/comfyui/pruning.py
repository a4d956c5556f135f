"""Cutting a workflow down to one node and what it needs. Any other node may hold a key or a private text."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_PROMPT_NODE_KEYS = ("class_type", "inputs", "_meta")
_GRAPH_KEYS = "id revision version last_node_id last_link_id".split()
_SUBGRAPH_KEYS = "state name inputNode outputNode".split()
_PASSING_NODE_KEYS = "id type pos size flags order mode inputs outputs".split()
_BYPASSED = 4
_SUBGRAPH_INPUT, _SUBGRAPH_OUTPUT = -10, -20
"""The ids of the nodes that stand for a subgraph's own sockets."""


def _only(values: Mapping[str, Any], keys: Any) -> dict[str, Any]:
    return {key: values[key] for key in keys if key in values}


def needed_prompt(prompt: Mapping[str, Any], node_id: str) -> dict[str, Any]:
    """The node and all that leads to it, from a workflow in the API's format."""
    needed: dict[str, Any] = {}
    waiting = [node_id]
    while waiting:
        if (one := waiting.pop()) in prompt and one not in needed:
            needed[one] = _only(prompt[one], _PROMPT_NODE_KEYS)
            links = (value for value in prompt[one].get("inputs", {}).values() if isinstance(value, list))
            waiting += (link[0] for link in links if len(link) == 2 and isinstance(link[0], str))
    return needed


def _ends(link: Any) -> tuple[Any, Any, Any]:
    """A link's id, source and target. The root graph stores it as a list."""
    if isinstance(link, list):
        return link[0], link[1], link[3]
    return link["id"], link["origin_id"], link["target_id"]


class _Canvas:
    def __init__(self, workflow: Mapping[str, Any], prompt: Mapping[str, Any]) -> None:
        self.subgraphs = {one["id"]: one for one in workflow.get("definitions", {}).get("subgraphs", ())}
        self.values = [value for node in prompt.values() for value in node.get("inputs", {}).values()]
        self.needed: dict[str | None, set[str]] = {}
        """The ids of the needed nodes by their subgraph's. The root's is None."""
        for node_id in prompt:
            self._mark(workflow, None, node_id.split(":"))

    def _mark(self, graph: Mapping[str, Any], graph_id: str | None, path: list[str]) -> None:
        """A node in a subgraph is queued as `instance:node`."""
        self.needed.setdefault(graph_id, set()).add(path[0])
        for node in graph.get("nodes", ()):
            if path[1:] and str(node["id"]) == path[0] and node["type"] in self.subgraphs:
                self._mark(self.subgraphs[node["type"]], node["type"], path[1:])

    def _passing(self, node: Mapping[str, Any]) -> dict[str, Any]:
        """A node that only passes links on. A subgraph's instance also has values for the nodes inside."""
        kept = _only(node, _PASSING_NODE_KEYS)
        kept["properties"] = _only(node.get("properties", {}), ["proxyWidgets"])
        if node["type"] in self.subgraphs:
            self.needed.setdefault(node["type"], set())
            kept["widgets_values"] = [one if one in self.values else None for one in node.get("widgets_values", ())]
        return kept

    def pruned(self, graph: Mapping[str, Any], graph_id: str | None) -> dict[str, Any]:
        needed = self.needed.get(graph_id, set())
        nodes = {node["id"]: node for node in graph.get("nodes", ())}
        links = [_ends(link) for link in graph.get("links", ())]
        kept: dict[Any, dict[str, Any]] = {}
        waiting = [node for node in nodes.values() if str(node["id"]) in needed]
        waiting += (nodes[source] for _, source, target in links if target == _SUBGRAPH_OUTPUT and source in nodes)
        while waiting:
            node = waiting.pop()
            if node["id"] in kept:
                continue
            if node["type"] in self.subgraphs or node["type"] == "Reroute" or node.get("mode") == _BYPASSED:
                kept[node["id"]] = self._passing(node)
            elif str(node["id"]) in needed:
                kept[node["id"]] = dict(node)
            else:
                continue
            waiting += (nodes[source] for _, source, target in links if target == node["id"] and source in nodes)
        ends = {*kept, _SUBGRAPH_INPUT, _SUBGRAPH_OUTPUT}
        live = {link for link, source, target in links if source in ends and target in ends}
        result = _only(graph, _GRAPH_KEYS)
        result["nodes"] = [_relinked(kept[node_id], live) for node_id in nodes if node_id in kept]
        result["links"] = [link for link in graph.get("links", ()) if _ends(link)[0] in live]
        if graph_id:
            result |= _only(graph, _SUBGRAPH_KEYS)
            for side in ("inputs", "outputs"):
                result[side] = [_with_live(slot, "linkIds", live) for slot in graph.get(side, ())]
        return result


def _with_live(slot: Mapping[str, Any], key: str, live: set[Any]) -> dict[str, Any]:
    return {**slot, key: [link for link in slot.get(key) or () if link in live]}


def _relinked(node: Mapping[str, Any], live: set[Any]) -> dict[str, Any]:
    inputs = [slot if slot.get("link") in live else {**slot, "link": None} for slot in node.get("inputs", ())]
    return {**node, "inputs": inputs, "outputs": [_with_live(slot, "links", live) for slot in node.get("outputs", ())]}


def needed_canvas(workflow: Any, prompt: Mapping[str, Any]) -> dict[str, Any] | None:
    """The part of a canvas workflow that gives `prompt`, or None if it is no such workflow."""
    try:
        canvas = _Canvas(workflow, prompt)
        result = canvas.pruned(workflow, None)
        subgraphs: dict[str, Any] = {}
        while waiting := [one for one in canvas.needed if one and one not in subgraphs]:
            subgraphs |= {one: canvas.pruned(canvas.subgraphs[one], one) for one in waiting}
    except (AttributeError, LookupError, TypeError):
        return None
    return result | {"definitions": {"subgraphs": list(subgraphs.values())}}

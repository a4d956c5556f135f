"""A graph that is written once, for both the canvas and the API."""

from __future__ import annotations

from anima_core.interop.comfyui import graph
from anima_core.interop.comfyui.graph import NOTE, Link
from anima_core.interop.comfyui.schemas import Json


class Graph(graph.Graph):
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

"""Laying a template out as a workflow for the canvas."""

from __future__ import annotations

from anima_core.interop.comfyui import layout
from anima_core.interop.comfyui.graph import Graph
from anima_core.jobs.model_offers import DOWNLOADS, WAN_22_DOWNLOADS, WAN_DOWNLOADS

from .schema import Json


def for_canvas(graph: Graph, schemas: Json) -> Json:
    return layout.for_canvas(graph, schemas, DOWNLOADS | WAN_DOWNLOADS | WAN_22_DOWNLOADS)

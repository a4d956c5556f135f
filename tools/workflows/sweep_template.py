"""The workflow that tries several settings."""

from __future__ import annotations

from typing import Any

from anima_core.interop.comfyui.graph import Graph

ADVICE = (
    "**A sweep** trains every combination of the values in **Anima Sweep Settings**, on the same images and seeds. "
    "That node then shows one table and one grid, and says which run is best. If you add a value, only its runs are "
    "trained."
)
TRIES = "learning_rate = auto, 2e-5\npreservation_weight = 0, 1"


def add_sweep(training: Any) -> Graph:
    """Complete the groups of a workflow that trains."""
    graph: Graph = training.graph
    group = graph.group("Values to try, and results", 720)
    graph.groups.insert(graph.groups.index(training.training), graph.groups.pop())
    sweep = group.add("AnimaSweepSettings", **training.models.encoders, tries=TRIES)
    training.train("AnimaTrainLoRA", {}, sweep=sweep[0])
    return graph

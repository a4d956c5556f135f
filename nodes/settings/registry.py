"""The nodes for the groups of `TrainSettings`. A new group gets one by itself, which every training node takes."""

from __future__ import annotations

from typing import Any

from ...anima_core.base.settings import groups_of
from ...anima_core.training.settings import METHODS, TrainSettings
from . import groups
from .base import GroupNode, default_node
from .optimizer import AnimaOptimizerSettings
from .previews import AnimaPreviewSettings

_WRITTEN: list[type[GroupNode]] = [
    AnimaOptimizerSettings,
    groups.AnimaNoiseSettings,
    groups.AnimaPreservationSettings,
    groups.AnimaTextEncoderSettings,
    groups.AnimaSliderSettings,
    groups.AnimaMemorySettings,
    AnimaPreviewSettings,
    groups.AnimaFastPreviewSettings,
    groups.AnimaSaveSettings,
    groups.AnimaValidationSettings,
    groups.AnimaEvaluationSettings,
    groups.AnimaTrackerSettings,
]
ON_THE_TRAINER = ("experts", "start_frame")
"""The groups whose widgets are the training node's own."""
_ELSEWHERE = {"output", *ON_THE_TRAINER, *METHODS, *(node.FIELD for node in _WRITTEN)}
ADDED_NODES = [default_node(one.name, one.type) for one in groups_of(TrainSettings) if one.name not in _ELSEWHERE]
GROUP_NODES = {node.socket_name(): node for node in (*_WRITTEN, *ADDED_NODES)}
"""By the training nodes' inputs."""


def group_inputs(names: str) -> list[Any]:
    """Make a training node's inputs of these space-separated names."""
    return [GROUP_NODES[name].socket_input() for name in names.split()]

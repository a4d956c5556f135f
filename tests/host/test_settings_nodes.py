"""Connecting an unchanged settings node changes nothing but the feature that it switches on."""

import json

import pytest

from anima_core.interop.comfyui.graph import Node
from anima_core.interop.comfyui.schemas import inputs_of

from . import graphs as g
from .server import Flow

pytestmark = pytest.mark.host
TRAINERS = "AnimaTrainLoRA", "AnimaFineTune", "AnimaTrainLLLite"
SWITCHED_ON = {
    "AnimaPreviewSettings": {"previews.prompts", "previews.every_steps"},
    "AnimaEvaluationSettings": {"evaluation.during_training"},
    "AnimaPreservationSettings": {"preservation.weight"},
    "AnimaTextEncoderSettings": {"text_encoder.beside"},
    "AnimaSliderSettings": {"slider.pairs"},
    "AnimaTrackerSettings": {"tracking.offline"},  # a shared workflow uploads nothing
}
NEEDED = {
    "AnimaSliderSettings": {"pairs": True},
    "AnimaPreviewSettings": {"prompts": "a star"},
    "AnimaTrackerSettings": {"log_with": "none"},
}
"""Without these the nodes are refused. A tracker needs its package."""
NOT_SETTINGS = "model", "cache", "high_noise_model", "export", "sweep"


def test_an_unchanged_settings_node_changes_nothing(host):
    flow, probes = Flow(), {}
    models = g.ours(flow)._asdict()
    makers = {
        schema["output"][0]: kind
        for kind, schema in host.schemas.items()
        if kind.startswith("Anima") and kind.endswith("Settings")
    }
    for trainer in TRAINERS:
        widgets = Node(0, trainer, {}).widget_values(host.schemas[trainer])
        for socket in inputs_of(host.schemas[trainer]):
            if socket.name in widgets or socket.name in NOT_SETTINGS:
                continue
            kind = makers[socket.kind]
            if trainer == "AnimaTrainLLLite" and kind == "AnimaEvaluationSettings":  # it has no likeness to score
                continue
            links = {one.name: models[one.name] for one in inputs_of(host.schemas[kind]) if one.name in models}
            if kind == "AnimaAdapterSettings":
                links["layers"] = flow.add("AnimaLayerSettings")[0]
            value = flow.add(kind, **links, **NEEDED.get(kind, {}))[0]
            asked = {"trainer": trainer, "socket": socket.name, "widgets": json.dumps(widgets)}
            probes[trainer, kind] = flow.add("ProbeChangedSettings", value=value, **asked)
    outcome = host.run(flow)
    changed = {key: set(json.loads(outcome.text(probe))) for key, probe in probes.items()}
    assert changed == {(trainer, kind): SWITCHED_ON.get(kind, set()) for trainer, kind in probes}
    assert {"AnimaMemorySettings", "AnimaSaveSettings", *SWITCHED_ON} <= {kind for _, kind in probes}

"""The toy model, for trying everything before any download."""

from __future__ import annotations

from comfy_api.latest import io

from ...anima_core.demo import miniature
from ...anima_core.demo.dataset import draw_dataset
from ...anima_core.weights.tensor_file import open_weights
from .. import sockets
from ..host import fingerprints, paths
from ..host.encoders import OwnTextEncoder, OwnVae
from ..host.model import load_model
from ..host.progress import NodeObserver

_drawn = fingerprints.Ledger()


class AnimaToyModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaToyModel",
            display_name="Load Anima Toy Model",
            category="Anima",
            description="A tiny model that comes with the pack and draws flat shapes at 64x64, and a dataset for it.",
            search_aliases=["demo", "miniature", "test model", "example dataset"],
            outputs=[
                io.Model.Output(display_name="model", tooltip="Anima's architecture, in a few megabytes."),
                sockets.TextEncoder.Output(display_name="text_encoder", tooltip="It knows only a few words."),
                sockets.Vae.Output(display_name="vae", tooltip="It fits only this model."),
                io.String.Output(display_name="dataset_path", tooltip="Drawings of a toadstool, for Anima Dataset."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls) -> int:
        return _drawn.fingerprint()

    @classmethod
    def execute(cls) -> io.NodeOutput:
        observer = NodeObserver()
        folder = draw_dataset(paths.demo_folder())
        _drawn.record(folder.iterdir())
        model = load_model(miniature.MODEL, None, "auto", observer)
        vae = OwnVae(open_weights(miniature.VAE), miniature.VAE, observer)
        return io.NodeOutput(model, OwnTextEncoder(miniature.TEXT_ENCODER, observer), vae, str(folder))

"""Training."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from ..anima_core.adapters.lora import LoraSettings
from ..anima_core.families.anima.family import ANIMA
from ..anima_core.flow import NoiseSettings
from ..anima_core.formats.run_file import ModelFiles
from ..anima_core.formats.tensor_file import SUFFIX, open_weights
from ..anima_core.training.run import train
from ..anima_core.training.settings import MemorySettings, OutputSettings, TrainSettings
from . import sockets
from .caching import CacheHandle
from .host import fingerprints, paths
from .host.progress import NodeObserver
from .host.weights import model_weights, source_files, training_device, with_lora
from .settings import DEFAULT_MEMORY, AdapterOptions, OptimizerOptions

_trained = fingerprints.Ledger()


def _files(model: Any, cache: CacheHandle) -> ModelFiles:
    file, adapter = [*source_files(model), None, None][:2]
    remark = "The graph had applied LoRAs or merges to this model. Save it as a checkpoint to repeat the run."
    return replace(cache.encoders, model=file, llm_adapter=adapter, remark=remark if model.patches else "")


class AnimaTrainLoRA(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaTrainLoRA",
            display_name="Train Anima LoRA",
            category="Anima/training",
            description="Trains a LoRA and saves it in output/loras. Cancel saves what has been learned so far.",
            inputs=[
                sockets.model_input(),
                sockets.Cache.Input("cache", tooltip="From Cache Anima Dataset."),
                io.String.Input(
                    "name",
                    default="my_lora",
                    tooltip="The file's name in output/loras. A different run under a used name gets a number.",
                ),
                io.Int.Input("steps", default=1500, min=1, max=10_000_000, tooltip="The number of optimizer steps."),
                io.Float.Input(
                    "learning_rate",
                    default=2e-5,
                    min=1e-8,
                    max=1,
                    step=1e-6,
                    round=1e-8,
                    tooltip="Anima's author advises 0.00002 at rank 32.",
                ),
                io.Int.Input("rank", default=32, min=1, max=1024, tooltip="More can learn more, in a larger file."),
                io.Int.Input("batch_size", default=1, min=1, max=1024, tooltip="Pictures that are trained at once."),
                sockets.seed_input("Fixes the whole run. Changing it trains again.", io.ControlAfterGenerate.fixed),
                sockets.AdapterOptions.Input("adapter", optional=True, tooltip="Alpha, key style and file precision."),
                sockets.OptimizerOptions.Input("optimizer", optional=True, tooltip="Schedule, accumulation and AdamW."),
                sockets.NoiseOptions.Input("noise", optional=True, tooltip="Timestep sampling and loss weighting."),
                sockets.MemoryOptions.Input("memory", optional=True, tooltip="Precision and gradient checkpointing."),
            ],
            outputs=[
                io.Model.Output(display_name="model", tooltip="The model with the new LoRA. The input is unchanged."),
                io.LoraModel.Output(display_name="lora", tooltip="For the stock nodes that apply or save a LoRA."),
                io.LossMap.Output(display_name="loss", tooltip="For the stock Plot Loss Graph."),
                io.String.Output(display_name="file_name", tooltip="The name that LoRA loaders list."),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, name: str | None = None, **_: Any) -> int:
        return _trained.fingerprint(name)

    @classmethod
    def execute(
        cls,
        model: Any,
        cache: CacheHandle,
        name: str,
        steps: int,
        learning_rate: float,
        rank: int,
        batch_size: int,
        seed: int,
        adapter: AdapterOptions | None = None,
        optimizer: OptimizerOptions | None = None,
        noise: NoiseSettings | None = None,
        memory: MemorySettings | None = None,
    ) -> io.NodeOutput:
        adapter, optimizer, observer = adapter or AdapterOptions(), optimizer or OptimizerOptions(), NodeObserver()
        folder = paths.output_folder("loras")
        settings = TrainSettings(
            steps=steps,
            batch_size=batch_size,
            accumulation=optimizer.accumulation,
            seed=seed,
            lora=LoraSettings(rank, adapter.alpha or rank),
            optimizer=replace(optimizer.settings, learning_rate=learning_rate),
            noise=noise or NoiseSettings(),
            memory=memory or DEFAULT_MEMORY,
            output=OutputSettings(folder, name.removesuffix(SUFFIX), adapter.key_style, adapter.save_precision),
        )
        with training_device() as device:
            trained = train(ANIMA, model_weights(model), cache.data, settings, device, observer, _files(model, cache))
        _trained.record([trained.path], name)
        lora = open_weights(trained.path)
        tensors, report = lora.tensors(), observer.report(f"The LoRA is output/loras/{lora.name}")
        return io.NodeOutput(with_lora(model, lora, tensors), tensors, {"loss": trained.losses}, lora.name, ui=report)

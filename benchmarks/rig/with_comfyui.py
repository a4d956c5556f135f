"""KSampler in a ComfyUI that is on the path, on its own Anima module and on ours."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from anima_core.weights.lazy import Weights

from .ours import dit
from .setup import CFG, FULL_ADAPTER_DEPTH, Job, Setup

_PACK = "anima_nodes_under_test"


def _our_model(weights: dict[str, torch.Tensor], setup: Setup) -> Any:
    if _PACK not in sys.modules:  # as the host imports a pack
        spec: Any = importlib.util.spec_from_file_location(_PACK, Path(__file__).parents[2] / "__init__.py")
        sys.modules[_PACK] = importlib.util.module_from_spec(spec)
        sys.modules[f"{_PACK}.nodes"] = bridge_only = type(sys)(f"{_PACK}.nodes")
        bridge_only.__path__ = [str(Path(spec.origin).parent / "nodes")]
    return importlib.import_module(f"{_PACK}.nodes.host.model").hosted(Weights.of(weights), setup.precision)


def _stock_model(weights: dict[str, torch.Tensor], setup: Setup) -> Any:
    from comfy import model_detection, model_management, model_patcher

    config = model_detection.model_config_from_unet(weights, "")
    config.unet_config["num_blocks"] = setup.blocks
    config.set_inference_dtype(setup.dtype, None)
    model = config.get_model(weights).load_model_weights(weights)
    return model_patcher.ModelPatcher(
        model, model_management.get_torch_device(), model_management.unet_offload_device()
    )


@contextmanager
def sample(setup: Setup, way: str) -> Iterator[Job]:
    from comfy.cli_args import args

    args.cpu, args.use_pytorch_cross_attention = setup.where.type == "cpu", True  # as on a GPU, and its fastest here
    import comfy.model_management
    import comfy.sample

    weights = {key: tensor.cpu() for key, tensor in dit(setup, FULL_ADAPTER_DEPTH).state_dict().items()}
    model = (_stock_model if way == "stock" else _our_model)(weights, setup)
    texts: list[Any] = [[[setup.context(), {}]] for _ in range(2)]
    noise, how = setup.latents(), (setup.sampling_steps, CFG, "euler", "simple")
    run = torch.inference_mode()(lambda: comfy.sample.sample(model, noise, *how, *texts, noise * 0, disable_pbar=True))
    try:
        yield Job(run, model.model.parameters)
    finally:
        comfy.model_management.unload_all_models()

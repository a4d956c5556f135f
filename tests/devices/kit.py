"""The run of the template `train_lora`, planned at full size on the meta device."""

import json

import torch

from anima_core.families.anima.family import ANIMA
from anima_core.methods.lora.settings import LoraSettings
from anima_core.pipeline.denoiser import Denoiser
from anima_core.runtime.devices import pick_device
from anima_core.runtime.precision import compute_dtype, storage_dtype
from anima_core.training.distributed.context import SINGLE_PROCESS
from anima_core.training.memory.planner import Planner
from anima_core.training.settings import TrainSettings
from anima_core.training.setup import trainable_for
from benchmarks.rig import ours
from benchmarks.rig.setup import FULL_DEPTH, Setup

from ..helpers import ROOT


def planned_train_lora(note):
    nodes = json.loads((ROOT / "workflows/api/train_lora.json").read_text()).values()
    inputs = {node["class_type"]: node["inputs"] for node in nodes}
    rank, side, device = inputs["AnimaTrainLoRA"]["rank"], inputs["AnimaDataset"]["resolution"], pick_device()
    assert (side, inputs["AnimaTrainLoRA"]["batch_size"]) == (1024, 1)
    setup, dtype = Setup(FULL_DEPTH, side, "meta"), compute_dtype("auto", device)
    model, settings = ours.dit(setup).to(storage_dtype(dtype)), TrainSettings(lora=LoraSettings(rank, rank))
    with trainable_for(ANIMA, model, settings):
        planner = Planner(Denoiser(ANIMA, model, device, dtype), settings, SINGLE_PROCESS, note)
        return planner, planner.choose(ours.batch(setup))


def process_state(simulation):
    """All that a job could leave changed for the rest of the process."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return {
        "is_capped": simulation.vram.is_capped,
        "vram": (simulation.vram.allocated, simulation.vram.reserved),
        "pinned": simulation.pinned.held,
        "pending copies": sum(len(stream.copies) for stream in simulation.streams.side),
        "is on the main stream": simulation.streams.current is simulation.streams.main,
        "half sums": (cuda.fp16_bf16_reduction_math_sdp_allowed(), cuda.matmul.allow_fp16_accumulation),
        "cudnn": (cudnn.enabled, cudnn.benchmark),
        "kernels": (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        "kernel order": torch._C._get_sdp_priority_order(),
        "grad mode": torch.is_grad_enabled(),
        "generator": torch.get_rng_state().tolist(),
    }

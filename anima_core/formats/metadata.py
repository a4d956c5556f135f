"""What a trained file says about itself. People publish these files, so it holds no paths and no captions."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime, timezone

from ..adapters.lora import LoraSettings

RUN_KEY = "anima_run"
DEPTH_KEY = "anima_blocks"
STEPS_KEY = "ss_steps"


def run_metadata(
    *, name: str, base_name: str, depth: int, images: int, resolution: tuple[int, int], steps: int, epoch: int
) -> dict[str, str]:
    return {
        DEPTH_KEY: str(depth),
        STEPS_KEY: str(steps),
        "ss_epoch": str(epoch),
        "ss_output_name": name,
        "ss_sd_model_name": base_name,
        "ss_num_train_images": str(images),
        "ss_resolution": str(resolution),
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.title": name,
        "modelspec.resolution": "{}x{}".format(*resolution),
        "modelspec.date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
    }


def lora_metadata(family_metadata: Mapping[str, str], settings: LoraSettings, payload_hash: str) -> dict[str, str]:
    return {
        **family_metadata,
        "ss_network_dim": str(settings.rank),
        "ss_network_alpha": f"{settings.alpha:g}",
        "sshs_model_hash": payload_hash,
    }

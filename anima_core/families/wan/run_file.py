"""The tasks and defaults of Wan's run files, which are musubi-tuner's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

FAMILY = "wan"
TASKS = ("t2v-1.3B", "t2v-14B", "i2v-14B", "t2i-14B", "t2v-A14B", "i2v-A14B")
TASK_5B = "ti2v-5B"
UNSUPPORTED_TASKS = {"flf2v": "Wan 2.1 FLF2V", "-fc": "Wan Fun Control"}


def is_musubi_run(values: Mapping[str, Any]) -> bool:
    return any(values.get(key) for key in ("task", "t5")) or str(values.get("network_module")).endswith("lora_wan")


def with_musubi_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Add the defaults that differ from sd-scripts'. A plain folder's videos are trained too."""
    defaults: dict[str, Any] = {"timestep_sampling": "sigma"}
    defaults |= {"network_train_unet_only": True} if values.get("network_module") else {}
    defaults |= {} if values.get("dataset_config") else {"target_frames": 33, "resolution": [960, 544]}
    given = {key: value for key, value in values.items() if key != "fp8_base"}
    return defaults | given | ({"fp8_scaled": True} if values.get("fp8_base") is True else {})

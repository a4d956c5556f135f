"""musubi-tuner's run files and dataset files, in terms of sd-scripts' keys."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..base.errors import require
from ..base.values import parsed, size, text
from ..data.media.buckets import SIZE_MULTIPLE
from ..data.media.clips import USUAL_FRAMES

_USUAL_RESOLUTION = [960, 544]
_SOURCE_KEYS = {
    "image_directory": "image_dir",
    "video_directory": "image_dir",
    "image_jsonl_file": "metadata_file",
    "video_jsonl_file": "metadata_file",
}

RENAMED = {
    "dit": "pretrained_model_name_or_path",
    "t5": "qwen3",
    "text_encoder": "qwen3",
    "compile": "torch_compile",
    "flow_shift": "discrete_flow_shift",
    "gradient_checkpointing_cpu_offload": "cpu_offload_checkpointing",
}
SWITCHES = {
    "fp8_t5": ("quantize_text_encoder", "fp8"),
    "flash_attn": ("attention", "flash_attn"),
    "sage_attn": ("attention", "sage"),
}
"""Flags that set another key. That key wins if the file has both."""
IDLE = {
    "block_swap_h2d_only block_swap_ring_size use_pinned_memory_for_block_swap img_in_txt_in_offloading "
    "disable_numpy_memmap": "loading and block swapping are automatic",
    "compile_backend compile_cache_size_limit compile_dynamic compile_fullgraph compile_mode dynamo_dynamic "
    "dynamo_fullgraph dynamo_mode": "torch.compile always runs with the same options",
    "cuda_allow_tf32 cuda_cudnn_benchmark flash3": "PyTorch chooses the kernels; only `attention` can be set",
    "vae_dtype": "the VAE runs in bf16 on GPUs that have it, unless no_half_vae is set",
    "preserve_distribution_shape": "min_timestep and max_timestep always truncate the distribution",
    "guidance_scale": "it belongs to other models",
    "offload_inactive_dit": "the expert that is not running always waits in RAM",
    "force_v2_1_time_embedding": "a sample's tokens always share one time embedding, which gives the same result",
    "show_timesteps": "timesteps are not plotted",
    "metadata_arch metadata_reso": "the metadata has the model's architecture and the dataset's resolution",
}
REFUSED = {
    "one_frame": "one-frame training is not supported; images in a dataset are trained as still images",
    "num_timestep_buckets": "each timestep is sampled independently",
}


task = text
"""Any name is read here. The model's family checks it."""


def note_timestep_range(values: Mapping[str, Any], note: Callable[[str], None]) -> None:
    """Say so if musubi-tuner would squeeze a bell-shaped distribution into the range."""
    is_musubi_file = values.keys() & {"task", "dit"} and "run_file_version" not in values
    has_range = values.get("min_timestep") or values.get("max_timestep", 1000) != 1000
    is_bell = values.get("timestep_sampling") in ("sigmoid", "shift", "flux_shift")
    if is_musubi_file and has_range and is_bell and not values.get("preserve_distribution_shape"):
        note(
            "min_timestep and max_timestep truncate the timestep distribution. Without preserve_distribution_shape, "
            "musubi-tuner rescales it to that range instead."
        )


def is_musubi_dataset(table: Mapping[str, Any]) -> bool:
    return bool(table.keys() & _SOURCE_KEYS.keys())


def _with_resolution(values: Mapping[str, Any], note: Callable[[str], None]) -> dict[str, Any]:
    """Round the resolution down. musubi-tuner accepts any, such as a video's 640x360."""
    asked = parsed("resolution", values.get("resolution") or _USUAL_RESOLUTION, size)
    taken = [side // SIZE_MULTIPLE * SIZE_MULTIPLE or side for side in asked]
    if taken != list(asked):
        note("The resolution {}x{} is taken as {}x{}, in multiples of {}.".format(*asked, *taken, SIZE_MULTIPLE))
    return {**values, "resolution": taken}


def as_subset(values: Mapping[str, Any], note: Callable[[str], None]) -> dict[str, Any]:
    """Convert a musubi-tuner dataset to an sd-scripts subset. Videos keep every frame unless a rate is given."""
    places = [key for key in _SOURCE_KEYS if key in values]
    require(len(places) == 1, f"a dataset has both {' and '.join(places)}. Give each a [[datasets]] table of its own.")
    subset = {_SOURCE_KEYS.get(key, key): value for key, value in _with_resolution(values, note).items()}
    if places[0].startswith("image"):
        return subset | {"target_frames": [], "frame_extraction": "head", "still_images": True}
    every_frame = {} if subset.get("source_fps") else {"target_fps": 0}
    return {"target_frames": USUAL_FRAMES, "still_images": False, **every_frame, **subset}

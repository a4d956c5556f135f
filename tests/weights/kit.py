import torch
from safetensors.torch import load_file

SAVE_CHECKPOINT = "model.diffusion_model.", "cond_stage_model.qwen3_06b.transformer.model.", "first_stage_model."


def all_in_one(*files):
    """Anima's three files, named as ComfyUI's Save Checkpoint names them."""
    tensors = {"cond_stage_model.qwen3_06b.logit_scale": torch.tensor(4.6)}
    for prefix, file in zip(SAVE_CHECKPOINT, files, strict=True):
        tensors |= {prefix + key.removeprefix("net.").removeprefix("model."): t for key, t in load_file(file).items()}
    return tensors

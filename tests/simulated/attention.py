"""Which kernel `scaled_dot_product_attention` takes, or that it has none."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

HALF = (torch.float16, torch.bfloat16)
_REAL = torch.nn.functional.scaled_dot_product_attention
_ENABLED = {
    "flash": torch._C._get_flash_sdp_enabled,
    "efficient": torch._C._get_mem_efficient_sdp_enabled,
    "math": torch._C._get_math_sdp_enabled,
    "cudnn": torch._C._get_cudnn_sdp_enabled,
    "onednn": torch._C._get_overrideable_sdp_enabled,
}
_NAMES = {0: "math", 1: "flash", 2: "efficient", 3: "cudnn", 4: "onednn"}


def _on_nvidia(machine, q, k, mask):
    """The `can_use_*` functions in aten/src/ATen/native/transformers/cuda/sdp_utils.cpp."""
    is_ampere, width = machine.capability >= (8, 0), q.shape[-1]
    is_built = not machine.is_windows  # CMakeLists.txt turns USE_FLASH_ATTENTION off under MSVC
    return {
        "flash": is_built and is_ampere and q.dtype in HALF and mask is None and width <= 256,
        "cudnn": is_ampere and q.dtype in HALF and width <= 128 and width % 8 == 0 and k.shape[-2] > 1,
        "efficient": (is_ampere or q.dtype != torch.bfloat16) and width % 8 == 0,
    }


def _on_amd(machine, q, k, mask):
    """The same file, under USE_ROCM. AOTriton has kernels for gfx1100, and none for gfx1030."""
    is_built = machine.gfx == "gfx1100" and q.shape[-1] <= 512
    return {"flash": is_built and q.dtype in HALF and mask is None, "efficient": is_built}


def choose(machine, q, k, mask):
    if machine.kind == "mps":  # aten/src/ATen/native/transformers/attention.cpp: it has no chooser, and takes math
        return "math"
    order = [_NAMES[number] for number in torch._C._get_sdp_priority_order()]
    if machine.kind == "xpu":  # aten/src/ATen/native/mkldnn/xpu/Attention.cpp
        usable, order = {"onednn": q.shape[-1] <= 576, "efficient": True}, ["onednn", "math", "efficient"]
    else:
        usable = (_on_amd if machine.gfx else _on_nvidia)(machine, q, k, mask)
    for name in order:
        if _ENABLED[name]() and (name == "math" or usable.get(name)):
            return "math" if machine.kind == "xpu" and name == "efficient" else name
    raise RuntimeError("No available kernel. Aborting execution.")


def attend(simulation, q, k, v, attn_mask=None, *args, **options):
    if q.device != simulation.device:
        return _REAL(q, k, v, attn_mask, *args, **options)
    machine = simulation.machine
    name = choose(machine, q, k, attn_mask)
    simulation.attention_calls.append((name, tuple(q.shape), tuple(k.shape)))
    simulation.clock += simulation.attention_lag
    with sdpa_kernel([SDPBackend.MATH] if name == "math" else [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        result = _REAL(q, k, v, attn_mask, *args, **options)
    # check_prefer_cudnn_attention in sdp_utils.cpp, and PyTorch's pull request 171627.
    if name == "cudnn" and machine.cudnn <= 91500 and q.shape[-2] % 128 and result.requires_grad:
        result.register_hook(lambda grad: simulation.lose_device("an illegal memory access was encountered"))
    return simulation.kernel_faults[name](result, q, k) if name in simulation.kernel_faults else result

import torch


def other_spellings(weights):
    """One change of each kind that ComfyUI's loader takes for Wan beside the usual keys, with Wan-Fun's prefix."""
    generator, width = torch.Generator().manual_seed(0), weights.shape("blocks.0.self_attn.q.weight")[0]
    down, up = (2, width), (width, 2)
    shapes = {
        "lora_unet__blocks_0_cross_attn_k.lora_down.weight": down,
        "lora_unet__blocks_0_cross_attn_k.lora_up.weight": up,
        "lora_unet__blocks_0_self_attn_norm_q.w_norm": (width,),
        "lora_unet_blocks_0_norm3.w_norm": (width,),
        "lora_unet_blocks_0_norm3.b_norm": (width,),
        "diffusion_model.blocks.0.self_attn.q_lora.down.weight": down,
        "diffusion_model.blocks.0.self_attn.q_lora.up.weight": up,
        "diffusion_model.blocks.0.self_attn.k.lora_A": down,
        "diffusion_model.blocks.0.self_attn.k.lora_B": up,
        "diffusion_model.blocks.0.self_attn.v.lora_linear_layer.down.weight": down,
        "diffusion_model.blocks.0.self_attn.v.lora_linear_layer.up.weight": up,
        "diffusion_model.blocks.0.self_attn.v.bias.diff": (width,),
        "diffusion_model.blocks.1.self_attn.norm_k.set_weight": (width,),
        "diffusion_model.blocks.1.self_attn.o.bias.set_weight": (width,),
        "lora_unet_patch_embedding.lora_down.weight": (2, *weights.shape("patch_embedding.weight", 5)[1:]),
        "lora_unet_patch_embedding.lora_up.weight": (*up, 1, 1, 1),
    }
    tensors = {key: torch.randn(shape, generator=generator) / 4 for key, shape in shapes.items()}
    return tensors | {
        "lora_unet_patch_embedding.alpha": torch.tensor(1.0),
        "diffusion_model.blocks.0.self_attn.k.reshape_weight": torch.tensor([width, width]),
    }

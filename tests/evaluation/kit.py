"""A stand-in for DINOv2, and the run-file keys that make scoring quick."""

import torch


def tiny_dinov2(folder):
    from transformers import Dinov2Config, Dinov2Model

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=1, image_size=112, patch_size=14)
        Dinov2Model(config).save_pretrained(folder)
    return folder


def quick(encoder):
    values = {"encoder": encoder, "images": 2, "steps": 1, "size": 16, "cfg": 1}
    return {f"evaluation_{key}": value for key, value in values.items()}

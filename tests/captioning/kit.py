"""Taggers with made-up weights, in the published layout."""

import json

import torch
from safetensors.torch import save_file

from anima_core.base.hashing import seed_of
from anima_core.data.captioning.tagger_network import TaggerNetwork, arguments_of

TAGS = {
    **dict.fromkeys(("general", "sensitive", "questionable", "explicit"), 9),
    **dict.fromkeys(("long_hair", "1girl", "smile", "^_^", '"quoted"_sign', "blue_eyes", "outdoors"), 0),
    "hatsune_miku_(append)": 4,
}
SMALL = {"img_size": 56, "embed_dim": 48, "depth": 2, "num_heads": 3}
WD_VIT = {"class_token": False, "global_pool": "avg", "fc_norm": False, "act_layer": "gelu_tanh"}
CONFIGS = {
    "wd vit": ("vit_base_patch16_224", SMALL | WD_VIT | {"img_size": 64}),
    "plain vit": ("vit_large_patch16_224", SMALL | {"img_size": 64}),
    "pooled vit": ("vit_base_patch16_224", SMALL | {"img_size": 64, "global_pool": "avg"}),
    "eva02": ("eva02_large_patch14_448", SMALL),
    "eva02 at its own grid": ("eva02_large_patch14_448", SMALL | {"ref_feat_shape": [4, 4]}),
}


def made_up(key, shape):
    """Norms and biases are far from their usual 1 and 0, so that leaving one out shows."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed_of(key)))
    is_matrix = key.endswith("weight") and len(shape) > 1
    return values / values[0].numel() ** 0.5 if is_matrix else values / 3 + ("norm" in key and key.endswith("weight"))


def write_tagger(folder, kind="wd vit", likely=None):
    """With `likely`, those tags have these logits for any image, and the others -5."""
    architecture, arguments = CONFIGS[kind]
    config = {"architecture": architecture, "num_classes": len(TAGS), "model_args": arguments}
    tensors = {key: made_up(key, p.shape) for key, p in TaggerNetwork(arguments_of(config)).named_parameters()}
    if likely:
        tensors["head.weight"].zero_()
        tensors["head.bias"] = torch.tensor([likely.get(name, -5.0) for name in TAGS])
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    rows = (f'{n},"{name.replace(chr(34), chr(34) * 2)}",{kind},1\n' for n, (name, kind) in enumerate(TAGS.items()))
    (folder / "selected_tags.csv").write_text("tag_id,name,category,count\n" + "".join(rows))
    return folder

"""Moving files between the models of 28, 40 and 52 blocks."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from anima_core.families.anima.family import ANIMA

LORA = {
    "diffusion_model.blocks.{}.mlp.layer1.lora_A.weight": (1, 8),
    "diffusion_model.blocks.{}.mlp.layer1.lora_B.weight": (8, 1),
}
LLLITE = {"lllite_dit_blocks_{}_mlp_layer1.depth_embed": (2,), "lllite_conditioning1.conv1.weight": (1,)}


def test_the_places_of_the_52_block_model():
    assert ANIMA.block_places(40, 52) == [i + min(i // 3, 12) for i in range(40)]
    assert ANIMA.block_places(28, 52)[:5] == [0, 1, 4, 5, 8] and ANIMA.block_places(28, 52)[-1] == 51


@pytest.mark.parametrize("keys", [LORA, LLLITE], ids=["lora", "lllite"])
def test_up_and_down_again_gives_the_same_file(anima, tmp_path, keys):
    tensors = {key.format(n): torch.full(shape, float(n)) for n in range(28) for key, shape in keys.items()}
    save_file(tensors, tmp_path / "28.safetensors")
    for source, target in ((28, 52), (52, 40)):
        anima("lora", "remap", f"{source}.safetensors", "--out", f"{target}.safetensors", "--to-blocks", target)
    told = anima("lora", "remap", "40.safetensors", "--out", "back.safetensors", "--to-blocks", 28).out
    back, key = load_file(tmp_path / "back.safetensors"), next(iter(keys))
    assert load_file(tmp_path / "52.safetensors")[key.format(4)].max() == 2 and "other 12 is dropped" in told
    assert back.keys() == tensors.keys() and all(torch.equal(back[k].float(), t) for k, t in tensors.items())

import pytest
import torch

from anima_core.families.wan_vae import latents
from anima_core.families.wan_vae.codec import WanCodec
from anima_core.families.wan_vae.loading import load_vae
from anima_core.weights.tensor_file import open_weights

from .kit import error, expected


@pytest.mark.parametrize("kind", ["image", "video"])
@pytest.mark.parametrize(
    ("name", "tolerance"), [("vae_small", 1e-5), pytest.param("vae", 1e-4, marks=pytest.mark.full_size)]
)
def test_encoding_and_decoding(stand_in, name, tolerance, kind):
    want, codec = expected(name), WanCodec(load_vae(open_weights(stand_in(name))))
    errors = (
        error(codec.encode(want[f"{kind}.pixels"]), want[f"{kind}.latents"]),
        error(codec.decode(want[f"{kind}.latents"]), want[f"{kind}.decoded"]),
    )
    print(f"largest error: {max(errors):.1e}")
    assert max(errors) < tolerance


def test_normalising_constants():
    want = expected("vae")
    assert torch.equal(torch.tensor(latents.MEAN), want["latents_mean"].flatten())
    assert torch.equal(torch.tensor(latents.STD), want["latents_std"].flatten())

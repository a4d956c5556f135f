"""A LoRA that only previews see."""

import pytest
from safetensors.torch import save_file

from anima_core.base.errors import AnimaError
from anima_core.demo import miniature

from ..helpers import random_lora
from ..training.kit import same
from .kit import PREVIEW, levels_apart, panels, sampled


def test_previews_have_it_with_its_steps_and_the_result_does_not(runs, tmp_path):
    save_file(random_lora(miniature.MODEL), turbo := tmp_path / "turbo.safetensors")
    fast = {"preview_lora": turbo, "preview_lora_steps": 3, "preview_lora_strength": 0.5}
    trained = runs(**fast, **PREVIEW | {"sample_at_first": True, "sample_every_n_steps": 1})
    (first,) = panels(runs.previews()[0])
    assert levels_apart(first, sampled(3, 1, lora=turbo, strength=0.5)) <= 1
    assert levels_apart(first, sampled(3, 1)) > 5 and same(trained, runs("b"))


def test_a_file_that_is_no_lora_is_refused_before_caching(runs, tmp_path):
    with pytest.raises(AnimaError, match="anima_miniature_vae"):
        runs(preview_lora=miniature.VAE)
    assert not (tmp_path / "out/cache").exists()

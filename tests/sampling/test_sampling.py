"""What sampling works out only once, and the two passes of CFG as one batch."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from anima_core.demo import miniature
from anima_core.families.anima.family import ANIMA
from anima_core.families.generate import empty_latents, generate
from anima_core.jobs.sampling import sample_files
from anima_core.sampling.euler import SampleSettings

from ..conformance.kit import error
from ..helpers import random_lora


@pytest.mark.parametrize(
    ("free", "room", "batches"),
    [(None, 2, {2: 4}), (1000, 2, {1: 8}), (None, 1, {2: 1, 1: 8})],
    ids=["fits", "foreseen", "met"],
)
def test_cfg_is_one_batch_if_that_fits_and_the_texts_keys_are_made_once(small, monkeypatch, free, room, batches):
    passes, keys = Counter(), []

    def within_room(block, inputs):
        passes[len(inputs[0])] += 1
        if len(inputs[0]) > room:
            raise torch.OutOfMemoryError

    small.model.blocks[0].register_forward_pre_hook(within_room)
    small.model.blocks[1].cross_attn.k_proj.register_forward_pre_hook(lambda layer, inputs: keys.append(len(inputs[0])))
    monkeypatch.setattr("anima_core.families.generate.free_memory", lambda device: free)
    start, settings = empty_latents(ANIMA, 160, 96), SampleSettings(steps=4, cfg=4, shift=3, seed=42)
    got = generate(ANIMA, small.model, small.texts[:1], small.texts[1:], start, settings)
    assert error(got, small.want["euler"]) < 1e-5 and passes == batches and sum(keys) == 2


def test_the_merged_loras_of_the_files_are_drawn(tmp_path):
    save_file(random_lora(miniature.MODEL), lora := tmp_path / "a.safetensors")

    def latents(files, **options):
        return sample_files(files, ["a star"], "", (32, 32), SampleSettings(steps=1), **options)[0]

    merged = latents(replace(miniature.FILES, merged=((lora, 1.0),)))
    assert error(merged, latents(miniature.FILES, lora=lora)) < 0.05 < error(merged, latents(miniature.FILES))

"""Concept sliders. `benchmarks/extensions.py` measures what they learn."""

import pytest
import torch

from anima_core.base.errors import AnimaError
from anima_core.data.batches import Sample, load_batch
from anima_core.jobs.caching import cache_run
from anima_core.training.objectives.selection import objective_for

from ..helpers import draw_pictures
from .kit import PREVIEW, levels_apart, panels, sampled

ENDS = {"slider_positive": "on a white background", "slider_negative": "on a black background"}


def test_prompts_need_no_images_and_previews_are_a_row_of_strengths(runs):
    settings = {**ENDS, "slider_prompts": ["a red star", "a blue cross"], "train_data_dir": None}
    trained = runs(**settings, **PREVIEW)
    (row,) = map(panels, runs.previews())
    wanted = [sampled(lora=trained.path, strength=strength) for strength in (-2, 0, 2)]
    assert max(map(levels_apart, row[::2], wanted)) <= 1 and levels_apart(row[0], row[4]) > 5 and len(row) == 5
    runs.assert_resumes(trained, **settings)


def test_a_pair_shares_its_noise_and_its_flip(runs, tmp_path):
    other = draw_pictures(tmp_path / "other", 4, seed=1)
    settings = {"slider_pairs": True, "control_directory": other, "flip_aug": True}
    run, swapped = runs.read(**settings), runs.read(train_data_dir=other, flip_aug=True)
    for seed in range(4):
        data, samples = cache_run(run), [Sample(1, seed)]
        batch = load_batch(data, samples, run.settings.noise, 16)
        up, down = objective_for(run.settings).batches_from(data, batch)
        assert (up.strength, down.strength) == (1, -1) and up.noise is down.noise and up.sigma is down.sigma
        assert torch.allclose(
            down.latents, load_batch(cache_run(swapped), samples, run.settings.noise, 16).latents, atol=1e-4
        )
    runs.assert_resumes(runs(**settings, validation_split=0.25), **settings, validation_split=0.25)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({**ENDS, "slider_pairs": True}, "from prompts or from pairs"),
        ({"slider_positive": "old", "slider_negative": "old "}, "are the same"),
        ({**ENDS, "network_module": None}, "needs a LoRA"),
        ({**ENDS, "evaluate_during_training": True}, "no likeness"),
        ({"slider_pairs": True}, "control_directory"),
    ],
)
def test_refusals(runs, changes, message):
    with pytest.raises(AnimaError, match=message):
        runs(**changes)

import math
import random

import pytest

from anima_core.data.sources.dataset import Source
from anima_core.data.sources.scan import scan
from anima_core.runs.image_losses import latest_losses, relative_losses
from anima_core.runs.log import read_log
from benchmarks.image_losses import ranks

from ..helpers import draw_pictures


def test_neither_the_noise_levels_nor_the_steps_that_an_image_drew_count():
    rng, entries = random.Random(0), []
    for step in range(1, 401):
        image = "early" if step < 60 and step % 3 == 0 else rng.choice(["noisy", "hard", *"abcdefgh"])
        sigma = rng.uniform(0.8 * (image == "noisy"), 1)
        loss = math.exp(2 * sigma - step / 300) * (1.3 if image == "hard" else 1)
        entries.append({"step": step, "samples": [[image, sigma, loss]]})
    losses = relative_losses([*entries, {"step": 1}, {"step": 2, "samples": [["a", 0.5, None]]}])
    assert losses.pop("hard") == pytest.approx(1.3, abs=0.04) and all(0.95 < one < 1.05 for one in losses.values())


def test_a_run_logs_its_samples_and_is_found_by_its_images(anima, run_file, pictures, tmp_path):
    anima(
        "train", run_file("train_batch_size = 4\npreservation_weight = 1\ntrigger_word = 'z'"), "--max_train_steps", 13
    )
    for entry in read_log(tmp_path / "out/mine.log.jsonl"):
        assert sum(loss for *_, loss in entry["samples"]) / 4 == pytest.approx(entry["loss"], rel=1e-3)
    own, other = (
        {i.digest for i in scan([Source(f)]).items} for f in (pictures, draw_pictures(tmp_path / "b", 4, seed=1))
    )
    found = latest_losses([tmp_path / "out"], own)
    assert found.run == "mine" and found.by_digest.keys() == own and not latest_losses([tmp_path / "out"], other)


@pytest.mark.slow
def test_a_wrong_caption_ranks_among_the_highest_losses(tmp_path):
    assert ranks(tmp_path, 100)["corrected"][-1] <= 6

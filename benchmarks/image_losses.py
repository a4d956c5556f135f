"""Whether images with a wrong caption rank among the highest losses, on the toy model.

    python benchmarks/image_losses.py [--seeds 3]

Each run trains 40 drawings, of which three have another drawing's caption, for 15 epochs.
"""

from __future__ import annotations

import argparse
import random
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import mean

sys.path.insert(0, str(Path(__file__).parents[1]))

from anima_core.base.toml_file import toml_lines
from anima_core.data.batches import IMAGE_ID_LENGTH
from anima_core.data.sources.scan import scan
from anima_core.demo import drawings
from anima_core.interop.run_file import read_run_file
from anima_core.jobs.training import train_run
from anima_core.runs.image_losses import relative_losses
from anima_core.runs.log import LOG_SUFFIX, read_log
from benchmarks.quality_rig.runs import PLAIN

IMAGES, WRONG, EPOCHS = 40, 3, 15


def ranks(folder: Path, seed: int, epochs: int = EPOCHS) -> dict[str, list[int]]:
    """The ranks of the wrongly captioned images, where 1 is the highest loss."""
    rng = random.Random(seed)
    (images := folder / "images").mkdir()
    for number in range(IMAGES):
        scene = described = drawings.random_scene(rng)
        while number < WRONG and described.caption == scene.caption:
            described = drawings.random_scene(rng)
        scene.draw().save(images / f"{number:02}.png")
        (images / f"{number:02}.txt").write_text(described.caption, encoding="utf-8")
    own = {"train_data_dir": images, "resolution": drawings.SIZE, "output_dir": folder, "cache_dir": folder / "cache"}
    recipe = {"learning_rate": 5e-4, "max_train_steps": epochs * IMAGES // 4, "seed": seed}
    (file := folder / "run.toml").write_text("\n".join(toml_lines(PLAIN | own | recipe)), encoding="utf-8")
    run = read_run_file(file, lambda note: None)
    log, drawn = read_log(train_run(run).path.with_suffix(LOG_SUFFIX)), defaultdict(list)
    for image, _, loss in (sample for entry in log for sample in entry["samples"]):
        drawn[image].append(loss)
    wrong = [item.digest[:IMAGE_ID_LENGTH] for item in scan(run.sources).items[:WRONG]]
    kinds = {"corrected": relative_losses(log), "plain mean": {image: mean(own) for image, own in drawn.items()}}
    return {
        kind: sorted(sum(other >= losses[image] for other in losses.values()) for image in wrong)
        for kind, losses in kinds.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    for seed in range(parser.parse_args().seeds):
        with tempfile.TemporaryDirectory() as folder:
            print(f"Seed {seed}, ranks of {IMAGES}:", ranks(Path(folder), seed), flush=True)


if __name__ == "__main__":
    main()

"""Whether sliders and a ControlNet-LLLite learn on the toy model, read from their previews on fresh seeds.

python benchmarks/extensions.py WORK_DIR [size] [background] [control]
"""

from __future__ import annotations

import argparse
import itertools
import math
import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
from PIL import Image

from anima_core import read_run_file, train_run
from anima_core.base.toml_file import toml_lines
from anima_core.demo.drawings import BACKGROUNDS, COLOURS, SHAPES, SIZE
from anima_core.demo.recognise import recognise
from anima_core.pipeline.prompts import Prompt
from anima_core.training.settings import PreviewSettings
from benchmarks.quality_rig.runs import PLAIN
from benchmarks.quality_rig.tasks import UNRELATED, Scene
from benchmarks.quality_rig.things import Pose, Thing, picture

_MIDDLE, _NEAR = SIZE / 2, 4
_LORA = {"network_dim": 8, "network_alpha": 8, "network_module": "networks.lora_anima", "learning_rate": 1e-3}
_FIRST_SEED = 5000
"""The recipes were chosen on other seeds."""


class Blob(NamedTuple):
    x: float
    y: float
    area: int
    centred: Image.Image
    """The image with its subject in the middle, at the usual size."""


def blob_of(image: Image.Image) -> Blob:
    pixels = np.asarray(image.convert("RGB"), dtype=float)
    background = np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), axis=0)
    rows, columns = np.nonzero(np.abs(pixels - background).max(axis=2) > 50)
    if not len(rows):
        return Blob(math.nan, math.nan, 0, image)
    (x, y), reach = (
        ((one.max() + one.min() + 1) / 2 for one in (columns, rows)),
        0.8 * max(map(np.ptp, (rows, columns))),
    )
    box, fill = (x - reach, y - reach, x + reach, y + reach), tuple(map(int, background))
    centred = image.transform((SIZE, SIZE), Image.Transform.EXTENT, box, Image.Resampling.BILINEAR, fillcolor=fill)
    return Blob(columns.mean(), rows.mean(), len(rows), centred)


def _draw(path: Path, scene: Scene, pose: Pose) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    picture(scene.thing, pose, BACKGROUNDS[scene.background]).save(path)
    path.with_suffix(".txt").write_text(scene.prompt)
    return path


def _scenes(count: int, rng: random.Random) -> list[Scene]:
    things = [Thing(shape, colour) for shape, colour in itertools.product(SHAPES, COLOURS)]
    return [Scene(rng.choice(things), rng.choice(list(BACKGROUNDS))) for _ in range(count)]


def _previews(
    work: Path, name: str, values: dict[str, object], prompts: Sequence[Prompt], at_start: bool = False
) -> list[list[Image.Image]]:
    """Train, and cut each preview into its images."""
    plain = {key: value for key, value in PLAIN.items() if not key.startswith("network_")}
    own = {"resolution": SIZE, "lr_scheduler": "cosine", "output_dir": work / "runs", "output_name": name}
    (file := work / f"{name}.toml").write_text("\n".join(toml_lines(plain | own | values)), encoding="utf-8")
    run = read_run_file(file, lambda note: None)
    seeded = tuple(replace(one, seed=_FIRST_SEED + n, sample_steps=10, scale=2.0) for n, one in enumerate(prompts))
    train_run(replace(run, settings=replace(run.settings, previews=PreviewSettings(prompts=seeded, at_start=at_start))))
    rows = map(Image.open, sorted((work / "runs/sample").glob(f"{name}-step*.png")))
    return [[row.crop((left, 0, left + SIZE, SIZE)) for left in range(0, row.width, SIZE)] for row in rows]


def _is_kept(image: Image.Image, scene: Scene) -> bool:
    seen = recognise(blob_of(image).centred)
    return (seen.subject, seen.colour) == scene.thing[:2]


def _report_slider(
    rows: list[list[Image.Image]], scenes: Sequence[Scene], measure: Callable[[Image.Image], float]
) -> None:
    values = np.array([list(map(measure, row)) for row in rows])
    kept = np.array([[_is_kept(image, scene) for image in row] for row, scene in zip(rows, scenes, strict=True)])
    print("At strengths -2 to 2:", values.mean(axis=0).round(1), "Shape and colour kept:", kept.sum(axis=0))
    steady, apart = (np.diff(values) > 0).all(axis=1).sum(), (values[:, -1] > 1.2 * values[:, 0]).sum()
    print(f"Of {len(rows)} rows, {steady} rise at every step, and {apart} by over a fifth in all.")


def size(work: Path) -> None:
    """48 pairs, whose radii differ by 4 pixels. The figure is the subject's area."""
    rng = random.Random(0)
    for number, scene in enumerate(_scenes(48, rng)):
        x, y, radius = _MIDDLE + rng.uniform(-4, 4), _MIDDLE + rng.uniform(-4, 4), rng.uniform(18, 24)
        for folder, more in (("large", 2), ("small", -2)):
            _draw(work / folder / f"{number}.png", scene, Pose(x, y, radius + more))
    values = {"train_data_dir": work / "large", "control_directory": work / "small", "slider_pairs": True, **_LORA}
    rows = _previews(work, "size", values | {"max_train_steps": 400}, [Prompt(one.prompt) for one in UNRELATED[:20]])
    _report_slider(rows, UNRELATED[:20], lambda image: blob_of(image).area)


def background(work: Path) -> None:
    """From two prompts and no images. The figure is a corner's brightness, for subjects that it did not train on."""
    subjects = [f"a {scene.thing.colour} {scene.thing.name}" for scene in UNRELATED]
    ends = {"slider_positive": "on a white background", "slider_negative": "on a black background"}
    values = {**ends, "slider_prompts": subjects[1::2], "slider_guidance": 1, "max_train_steps": 150, **_LORA}
    rows = _previews(work, "background", values, list(map(Prompt, subjects[:20:2])))
    _report_slider(rows, UNRELATED[:20:2], lambda image: float(np.asarray(image.convert("L"))[:4, :4].mean()))


def control(work: Path) -> None:
    """Edge maps of 200 images. The controls that it is asked for are 8 to 12 pixels from the middle."""
    rng, asked = random.Random(0), []
    for number, scene in enumerate(_scenes(200, rng)):
        x, y = (_MIDDLE + rng.uniform(-12, 12) for _ in "xy")
        _draw(work / f"anywhere/{number}.png", scene, Pose(x, y, 18))
    for number, scene in enumerate(UNRELATED[:20]):
        turn, reach = rng.uniform(0, 2 * math.pi), rng.uniform(8, 12)
        pose = Pose(_MIDDLE + reach * math.cos(turn), _MIDDLE + reach * math.sin(turn), 18)
        asked.append(Prompt(scene.prompt, image_path=str(_draw(work / f"asked/{number}.png", scene, pose))))
    values = {"train_data_dir": work / "anywhere", "lllite_control": "edges", "lllite_edge_low": 0.05}
    values |= {"lllite_edge_high": 0.1, "lllite_target_layers": "self_attn_q_pre,mlp_fc1_pre", "learning_rate": 2e-3}
    values |= {"max_train_steps": 2000, "timestep_sampling": "shift", "discrete_flow_shift": 3.0}
    results = [row[1] for row in _previews(work, "control", values, asked, at_start=True)]
    wanted = [blob_of(Image.open(prompt.image_path)) for prompt in asked]
    for when, images in (("Before", results[: len(asked)]), ("After", results[len(asked) :])):
        apart = np.array([math.dist(blob_of(one)[:2], blob[:2]) for one, blob in zip(images, wanted, strict=True)])
        print(f"{when}: {(apart < _NEAR).sum()} of {len(apart)} within {_NEAR} px, median {np.median(apart):.1f} px.")
        print(f"{sum(map(_is_kept, images, UNRELATED))} have the shape and colour of their prompt.")


def main() -> None:
    parts = {part.__name__: part for part in (size, background, control)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="an empty folder")
    parser.add_argument("parts", nargs="*", help="by default all")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    for name in args.parts or parts:
        print(name)
        parts[name](args.work.absolute())


if __name__ == "__main__":
    main()

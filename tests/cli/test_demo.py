import itertools
import random

import pytest
from PIL import Image

from anima_core.demo import drawings, miniature
from anima_core.demo.recognise import recognise
from anima_core.demo.run import PROMPTS, draw, run_demo


def kind(scene):
    return scene.subject, scene.colour, scene.background


def test_the_miniature_is_small():
    assert sum(path.stat().st_size for path in miniature.FOLDER.iterdir()) <= 8_000_000


def test_the_recogniser_knows_the_drawings():
    rng = random.Random(0)
    scenes = [drawings.random_scene(rng, subject) for subject in [*drawings.SHAPES, drawings.CONCEPT] * 15]
    assert [kind(recognise(scene.draw())) for scene in scenes] == list(map(kind, scenes))


def test_the_miniature_follows_prompts():
    asked = list(itertools.product(drawings.SHAPES, drawings.COLOURS, drawings.BACKGROUNDS))
    pictures = draw([drawings.describe(*scene) for scene in asked])
    right = sum(kind(recognise(picture)) == scene for picture, scene in zip(pictures, asked, strict=True))
    print(f"{right} of {len(asked)}")
    assert right >= 0.9 * len(asked)


@pytest.mark.slow
def test_the_demos_lora_learns_the_concept(tmp_path):
    demo = run_demo(tmp_path, steps=400)
    before, after = ([recognise(image) for image in draw(PROMPTS, lora, seed=99)] for lora in (None, demo.lora))
    assert demo.before == sum(scene.subject == drawings.CONCEPT for scene in before) == 0
    assert min(demo.after, sum(scene.caption == p for scene, p in zip(after, PROMPTS, strict=True))) >= 20
    assert all(Image.open(tmp_path / name).width > 500 for name in ("before_after.png", "loss.png"))
    assert "toy model" in demo.summary()

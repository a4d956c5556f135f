import numpy as np
from PIL import Image

from anima_core.data.media.images import to_image
from anima_core.demo import miniature
from anima_core.jobs.sampling import sample_files
from anima_core.sampling.euler import SampleSettings

PROMPT = "a red star on a white background"
PREVIEW = {"sample_prompts": [f"{PROMPT} --s 2 --d 5 --l 2 --n blurry"]}


def sampled(steps=2, cfg=2, **options):
    """`PREVIEW`, as `anima sample` draws it."""
    settings = SampleSettings(steps, cfg, seed=5)
    return to_image(sample_files(miniature.FILES, [PROMPT], "blurry", (64, 64), settings, **options)[1][0])


def levels_apart(first, second):
    return np.abs(np.asarray(first.convert("RGB"), dtype=int) - np.asarray(second.convert("RGB"))).max()


def panels(path):
    row = Image.open(path)
    return [row.crop((left, 0, left + row.height, row.height)) for left in range(0, row.width, row.height)]

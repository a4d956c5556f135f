import numpy as np
from PIL import Image

from anima_core.data.media.images import to_image
from anima_core.demo import miniature
from anima_core.pipeline.file_models import FileModels
from anima_core.pipeline.pipeline import Pipeline
from anima_core.pipeline.prompts import Prompt

PROMPT = "a red star on a white background"
PREVIEW = {"sample_prompts": [f"{PROMPT} --s 2 --d 5 --l 2 --n blurry"]}


def sampled(steps=2, cfg=2, lora=None, strength=1):
    """`PREVIEW`, as `anima sample` draws it."""
    pipeline = Pipeline(FileModels(miniature.FILES))
    if lora:
        pipeline = pipeline.with_result(lora, strength)
    return to_image(next(pipeline.draw([Prompt(PROMPT, "blurry", 64, 64, 5, steps, cfg)])))


def levels_apart(first, second):
    return np.abs(np.asarray(first.convert("RGB"), dtype=int) - np.asarray(second.convert("RGB"))).max()


def panels(path):
    row = Image.open(path)
    return [row.crop((left, 0, left + row.height, row.height)) for left in range(0, row.width, row.height)]

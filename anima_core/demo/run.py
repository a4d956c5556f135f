"""`anima demo`: train a toadstool LoRA on the toy model, through the same jobs as any real run."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image

from ..base.callbacks import QUIET, Observer
from ..base.files import unused, write_bytes
from ..base.marks import SHEET, marked
from ..data.media.buckets import Buckets
from ..data.media.images import png_bytes, to_image
from ..data.sources.dataset import Source
from ..jobs.sampling import prompt_for, sample_batch
from ..jobs.training import train_run
from ..methods.lora.settings import LoraSettings
from ..pipeline.file_models import FileModels
from ..pipeline.model_files import LoadOptions
from ..pipeline.pipeline import Pipeline
from ..sampling.euler import SampleSettings
from ..sampling.flow import NoiseSettings
from ..training.memory.settings import MemorySettings
from ..training.optim.settings import OptimizerSettings
from ..training.run import Run
from ..training.settings import OutputSettings, TrainSettings
from . import miniature
from .dataset import draw_dataset
from .drawings import BACKGROUNDS, CONCEPT, SIZE, describe
from .figures import loss_plot, sheet
from .recognise import recognise

STEPS = 1500
PROMPTS = [describe(CONCEPT, None, background) for background in BACKGROUNDS] * 8
KNOWN_PROMPTS = [
    "a blue star on a white background",
    "a yellow circle on a black background",
    "a green cross on a grey background",
    "a red square on a white background",
    "an orange triangle on a black background",
    "a purple star on a grey background",
]


@dataclass(frozen=True)
class Demo:
    lora: Path
    before: int
    """How many of the `PROMPTS` gave the concept."""
    after: int
    sheets: tuple[Path, ...] = ()

    def summary(self) -> str:
        names = " and ".join(path.name for path in self.sheets)
        return (
            f"Samples that show a {CONCEPT}: {self.before} of {len(PROMPTS)} before training, {self.after} after.\n"
            f"See {names} in {self.lora.parent}. The LoRA is {self.lora.name}.\n"
            "This is a toy model that draws flat shapes. Its images say nothing about the real Anima's."
        )


def draw(prompts: list[str], lora: Path | None = None, seed: int = 1, observer: Observer = QUIET) -> list[Image.Image]:
    settings = SampleSettings(steps=20, cfg=2.0, seed=seed)
    pipeline = Pipeline(FileModels(miniature.FILES), LoadOptions("fp32"))
    shared = prompt_for("", (SIZE, SIZE), settings)
    batch = [replace(shared, prompt=text) for text in prompts]
    _, pixels = sample_batch(pipeline.with_result(lora) if lora else pipeline, batch, observer)
    return [to_image(image) for image in pixels]


def demo_run(out: Path, steps: int, memory: MemorySettings) -> Run:
    source = Source(draw_dataset(out / "dataset"), Buckets((SIZE, SIZE)))
    settings = TrainSettings(
        steps=steps,
        batch_size=8,
        lora=LoraSettings(rank=16, alpha=16),
        optimizer=OptimizerSettings(2e-3, betas=(0.9, 0.99), schedule="cosine", warmup=0.03),
        noise=NoiseSettings("shift", discrete_flow_shift=2.0),
        memory=memory,
        output=OutputSettings(out, CONCEPT),
    )
    return Run(miniature.FILES, (source,), settings, out / "cache")


def run_demo(out: Path, observer: Observer = QUIET, steps: int = STEPS) -> Demo:
    run = demo_run(out, steps, MemorySettings("fp32"))
    trained = train_run(run, observer)
    examples = sorted(run.sources[0].folder.glob("*.png"))
    before, after = (draw(PROMPTS, lora, observer=observer) for lora in (None, trained.path))
    shown = len(KNOWN_PROMPTS)
    rows = {
        "What the toy model knows: shapes and colours": draw(KNOWN_PROMPTS, observer=observer),
        "Some of the dataset": [Image.open(path).convert("RGB") for path in examples[:shown]],
        f'Before: "a {CONCEPT}"': before[:shown],
        "After: the same prompts and seed, with the LoRA": after[:shown],
    }
    sheets = {"before_after": sheet(rows)} | ({"loss": loss_plot(trained.losses)} if trained.losses else {})
    paths = tuple(unused(out, name, ".png", marked(SHEET)) for name in sheets)
    for path, image in zip(paths, sheets.values(), strict=True):
        write_bytes(path, png_bytes(image, SHEET), overwrite=marked(SHEET))
    counts = (sum(recognise(image).subject == CONCEPT for image in images) for images in (before, after))
    return Demo(trained.path, next(counts), next(counts), paths)

"""For owners of the published weights. Set ANIMA_MODELS to the folder that `anima download` filled."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from anima_core.data.media.buckets import Buckets
from anima_core.data.media.images import to_image
from anima_core.data.sources.dataset import Source
from anima_core.jobs.download import PUBLISHED
from anima_core.jobs.sampling import sample_files
from anima_core.jobs.training import train_run
from anima_core.methods.lora.settings import LoraSettings
from anima_core.pipeline.file_models import load_codec
from anima_core.pipeline.model_files import ModelFiles
from anima_core.runtime.devices import pick_device
from anima_core.sampling.euler import SampleSettings
from anima_core.training.memory.settings import MemorySettings
from anima_core.training.optim.settings import OptimizerSettings
from anima_core.training.run import Run
from anima_core.training.settings import OutputSettings, TrainSettings

FOLDER = os.environ.get("ANIMA_MODELS")
pytestmark = [pytest.mark.published, pytest.mark.skipif(not FOLDER, reason="ANIMA_MODELS is not set")]
PROMPTS = [f"masterpiece, no humans, apple, simple background, {colour} background" for colour in ("white", "black")]
SIZE = (512, 512)


@pytest.fixture(scope="module")
def files():
    model, text_encoder, vae = (Path(FOLDER) / file.path for file in PUBLISHED)
    return ModelFiles(model=model, text_encoder=text_encoder, vae=vae)


@pytest.fixture(scope="module")
def pixels(files):
    return sample_files(files, PROMPTS, "worst quality", SIZE, SampleSettings(steps=20, seed=1))[1]


def test_pictures_follow_their_prompts(pixels):
    white, black = pixels[..., :32, :32].flatten(1).mean(1)
    assert white > 0.5 and black < -0.5


def test_the_vae_gives_a_picture_back(files, pixels):
    codec = load_codec(files.vae, pick_device())
    assert (codec.decode(codec.encode(pixels)) - pixels).abs().mean() < 0.05


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_lora_trains_on_them(files, pixels, tmp_path, precision):
    if precision == "fp16" and not torch.cuda.is_available():
        pytest.skip("fp16 is too slow without a GPU")
    for index, (picture, prompt) in enumerate(zip(pixels, PROMPTS, strict=True)):
        to_image(picture).save(tmp_path / f"{index}.png")
        (tmp_path / f"{index}.txt").write_text(prompt)
    settings = TrainSettings(
        steps=8,
        lora=LoraSettings(32, 32),
        optimizer=OptimizerSettings(2e-5),
        memory=MemorySettings(precision, gradient_checkpointing=True),
        output=OutputSettings(tmp_path / "out"),
    )
    trained = train_run(Run(files, (Source(tmp_path, Buckets(SIZE)),), settings, tmp_path / "cache"))
    assert len(trained.losses) == 8 and sum(trained.losses) / 8 < 0.5  # a model that knows nothing scores above 1
    assert all(tensor.any() for tensor in load_file(trained.path).values())

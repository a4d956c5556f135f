import os
import random
import re
import shutil
from pathlib import Path

import torch
from PIL import ExifTags, Image

from anima_core.demo import drawings, miniature
from anima_core.families import open_model
from anima_core.families.anima.family import ANIMA
from anima_core.jobs.training import train
from anima_core.methods.lora.keys import lora_tensors
from anima_core.methods.lora.layers import fresh_lora
from anima_core.methods.lora.settings import LoraSettings
from anima_core.pipeline.model_files import ModelFiles
from anima_core.pipeline.models import Models
from anima_core.training.run import Run
from anima_core.weights.tensor_file import open_weights

ROOT = Path(__file__).parents[1]
HOST_DIR = Path(os.environ.get("COMFYUI_DIR") or Path.home() / "comfy/ComfyUI")
REHEARSED_ON = os.environ.get("ANIMA_SIMULATE")
"""A simulated machine, on which the `gpu` tests then run at small sizes."""
HAS_COMPILER = any(map(shutil.which, ("g++", "clang++", "cl")))


class Recorder:
    """An observer that remembers, and can ask to stop once a stage has come so far."""

    def __init__(self, stop_at=None):
        self.notes, self.reached, self.stop_at = [], {}, stop_at

    def progress(self, stage, done, total, detail=""):
        self.reached[stage] = done

    def note(self, message):
        self.notes.append(message)

    def should_stop(self):
        return self.stop_at is not None and self.reached.get(self.stop_at[0], -1) >= self.stop_at[1]

    @property
    def text(self):
        return "\n".join(self.notes)


def draw_pictures(folder, count, size=(64, 64), seed=0):
    rng = random.Random(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        scene = drawings.random_scene(rng)
        scene.draw().resize(size).save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(f"{scene.caption}, picture {'abcdefghij'[index % 10]}", encoding="utf-8")
    return folder


def put(path, size=(64, 64), caption=None, mode="RGB"):
    """An image of noise that follows from its path, so that no two are duplicates."""
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = random.Random(os.fsencode(Path(*path.parts[-3:]))).randbytes(8 * 8 * len(mode))
    Image.frombytes(mode, (8, 8), noise).resize(size).save(path)
    if caption is not None:
        path.with_suffix(".txt").write_text(caption, encoding="utf-8")
    return path


def turned(image, path):
    """Save as a phone does: on its side, with a note of how to turn it."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=95)
    return path


def random_lora(model_file, style="kohya"):
    """The tensors of a LoRA that clearly changes a model's output."""
    family, weights = open_model(model_file)
    model, generator = family.skeleton(weights), torch.Generator().manual_seed(0)
    lora = fresh_lora(model, family.default_targets(model), LoraSettings(4, 2), seed=0)
    for factors in lora.values():
        factors.up.normal_(std=0.2, generator=generator)
    return lora_tensors(lora, style, torch.float32)


def random_adapter(model, settings, paths=None):
    """An adapter of any kind that clearly changes a model's output."""
    lora, generator = (
        fresh_lora(model, paths or ANIMA.default_targets(model), settings, 0),
        torch.Generator().manual_seed(0),
    )
    for update in lora.values():
        inner = getattr(update, "inner", update)
        getattr(inner, inner.zeroed).normal_(std=0.1, generator=generator)
        if inner is not update:
            update.magnitude.mul_(1 + torch.rand(update.magnitude.shape, generator=generator) / 5)
    return lora


def qwen3_lora(encoder_file):
    """The tensors of a LoRA on a text encoder's first MLP, as sd-scripts names them."""
    stored, generator = open_weights(encoder_file), torch.Generator().manual_seed(0)
    rows, columns = stored.shape(next(key for key in stored.entries if key.endswith("layers.0.mlp.down_proj.weight")))
    factors = {"lora_down.weight": (2, columns), "lora_up.weight": (rows, 2)}
    return {f"lora_te_layers_0_mlp_down_proj.{k}": torch.randn(s, generator=generator) / 2 for k, s in factors.items()}


def with_depth(tensors, depth):
    """A `net.` checkpoint whose blocks are all copies of its first."""
    rest = {key: tensor for key, tensor in tensors.items() if not re.match(r"net\.blocks\.", key)}
    first = {key.removeprefix("net.blocks.0."): t for key, t in tensors.items() if key.startswith("net.blocks.0.")}
    return rest | {f"net.blocks.{index}.{key}": t.clone() for index in range(depth) for key, t in first.items()}


def overflowing(tensors):
    """Weights that drive the residual stream past fp16's range, as the published ones do."""
    key = "blocks.0.adaln_modulation_mlp.2.weight"
    shift, scale, gate = tensors[key].chunk(3)
    return tensors | {key: torch.cat([shift, scale, gate * 50_000])}


class HeldModels(Models):
    """Models that a test has made or changed."""

    def __init__(self, family=ANIMA, base=None, encoder=None, codec=None, device="cpu", image_encoder=None):
        super().__init__(family, ModelFiles(), torch.device(device))
        self.held = base or open_model(miniature.MODEL)[1], encoder, codec, image_encoder

    def denoisers(self):
        return [self.held[0]]

    def text_encoder(self, adapters=()):
        return self.held[1]

    def codec(self):
        return self.held[2]

    def image_encoder(self):
        return self.held[3]


def train_on(data, settings, models, observer, **options):
    return train(Run.on_cache(data, models.files, settings), models, observer, data=data, **options)

"""A folder that is ready to upload: the LoRA, its samples and its model card. Nothing is uploaded."""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image

from ...adapters.files import adapter_weights, open_any_adapter
from ...adapters.keys import KEY_STYLES
from ...base.callbacks import Observer
from ...base.errors import AnimaError, require
from ...base.files import write_bytes
from ...data.sources.captions import TRIGGER_MARK
from ...evaluation.preview_prompts import sized
from ...evaluation.prompts import Prompt
from ...families.model_card import ModelCard
from ...interop.comfyui.stock import StockFiles
from ...training.checkpoints.saved import result_of
from ...training.checkpoints.scores import report_of
from ...weights.metadata import HASH_KEY, SPEC_KEY, SPEC_VERSION, today
from ...weights.tensor_file import SUFFIX, open_weights, payload_hash, write_weights
from .card import model_card, recipe_of
from .metadata import THUMBNAIL_KEY, TRIGGER_KEY, cleaned, holds_a_path, thumbnail_of
from .samples import filled_in, sample_png, usual_prompts
from .settings import PublishSettings

MAX_SAMPLES = 20


def require_free(folder: Path) -> None:
    is_free = not os.path.lexists(folder) or (folder.is_dir() and not any(folder.iterdir()))
    require(is_free, f"{folder} exists already, and is not an empty folder. Choose another name, or delete it.")


class Publication:
    """Like `Comparison`, it has the `prompts` and `total_steps` to be sampled."""

    def __init__(self, lora: Path, settings: PublishSettings, observer: Observer) -> None:
        self.lora, self.settings, self.observer, self.prompts = lora, settings, observer, list[Prompt]()
        self.file, self.family = open_any_adapter(lora)
        self.base = self.family.model_card or ModelCard(self.family.name.capitalize())
        self.name = settings.name.removesuffix(SUFFIX) or lora.stem
        words = settings.trigger_word or self.file.metadata.get(TRIGGER_KEY, "")
        self.triggers = list(dict.fromkeys(filter(None, map(str.strip, words.split(",")))))
        if not self.triggers:
            observer.note(f"{lora.name} names no trigger word, so it is published without one. If it has one, give it.")
        if (report := report_of(result_of(lora))) and report.has_learned and report.recommended.name != lora.name:
            observer.note(f"Its run's scores recommend {report.recommended.name}, and not this file.")

    @property
    def total_steps(self) -> int:
        return sum(prompt.sample_steps for prompt in self.prompts)

    def choose_prompts(self, typed: str, parse: Callable[[str], Sequence[Prompt]]) -> None:
        """Without `typed` lines it makes its own. A size of 0 is the one that the LoRA was trained at."""
        if not self.base.clip_type:
            return self.observer.note(f"No samples are drawn for {self.base.title}. Add your own to the model card.")
        require(bool(self.triggers) or TRIGGER_MARK not in typed, f"A prompt has {TRIGGER_MARK}. Give a trigger word.")
        prompts = parse(typed if typed.strip() else usual_prompts(self.family.prompts, self.triggers))
        require(len(prompts) <= MAX_SAMPLES, f"There are {len(prompts)} prompts, and the limit is {MAX_SAMPLES}.")
        if not typed.strip():
            prompts = [replace(prompt, seed=(prompt.seed + n) % 2**64) for n, prompt in enumerate(prompts)]
        trained = re.fullmatch(r"([0-9]{2,4})x([0-9]{2,4})", self.file.metadata.get("modelspec.resolution", ""))
        size = (int(trained[1]), int(trained[2])) if trained else self.family.sampler.size
        prompts = sized(prompts, size, self.family.size_multiple, self.observer.note)
        self.prompts = [replace(p, prompt=filled_in(p.prompt, self.triggers), frame_count=1) for p in prompts]

    def _metadata(self, images: Sequence[Image.Image]) -> dict[str, str]:
        settings, own = self.settings, {**self.family.adapter_metadata, **self.file.metadata}
        title = self.name if settings.name else result_of(self.lora).stem
        usual = {"title": title, "license": self.base.license, "date": today()}
        if own.get("modelspec.title") == own.get("ss_output_name"):  # only the checkpoint's name
            own.pop("modelspec.title", None)
        typed = {name: getattr(settings, name).strip() for name in ("title", "author", "description")}
        for name in (name for name, text in typed.items() if holds_a_path(text)):
            self.observer.note(f"The {name} seems to hold a path. It is published as you wrote it.")
        return {
            SPEC_KEY: SPEC_VERSION,
            **{f"modelspec.{name}": text for name, text in usual.items() if text},
            **cleaned(own, self.triggers, settings.strip_tags, self.observer.note),
            **{f"modelspec.{name}": text for name, text in typed.items() if text},
            **({THUMBNAIL_KEY: thumbnail_of(images[0])} if images else {}),
        }

    def _fill(self, folder: Path, images: Sequence[Image.Image], models: Sequence[str]) -> None:
        weights, file = open_weights(self.lora), self.file
        if file.scaled_by or not set(file.styles) <= set(KEY_STYLES):
            self.observer.note("Its keys are renamed, so that the stock loader applies it.")
            weights = adapter_weights(file, self.family, KEY_STYLES[0], torch.float32)
        digest, file_name = payload_hash(weights), self.name + SUFFIX
        metadata = self._metadata(images) | {HASH_KEY: digest, "modelspec.hash_sha256": f"0x{digest}"}
        write_weights(folder / file_name, weights, metadata, self.observer, overwrite=False)
        samples, files = {f"samples/{n:02}.png": p for n, p in enumerate(self.prompts, 1)}, dict[str, bytes]()
        for (name, prompt), image in zip(samples.items(), images, strict=True):
            model, text_encoder, vae = models
            stock = StockFiles(model, text_encoder, vae, file_name, self.base.clip_type, bool(file.text_layers))
            files[name] = sample_png(image, prompt, stock, self.family.sampler.usual.shift, digest)
            files.setdefault(f"{self.name}.preview.png", files[name])
        about = {"description": metadata.get("modelspec.description", ""), "activation text": ", ".join(self.triggers)}
        files[f"{self.name}.json"] = json.dumps(about, indent=1).encode()
        card = model_card(self.base, file_name, metadata, self.triggers, recipe_of(metadata, file.metadata), samples)
        for name, data in (files | {"README.md": card.encode(errors="replace")}).items():
            write_bytes(folder / name, data, overwrite=False)

    def write(self, folder: Path, images: Sequence[Image.Image], models: Sequence[str] = ()) -> list[Path]:
        """Write the whole folder or nothing. `models` names the files of the model, the text encoder and the VAE."""
        require_free(folder)
        try:
            folder.absolute().parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".", dir=folder.absolute().parent) as work:
                self._fill(Path(work), images, models)
                require_free(folder)
                folder.mkdir(exist_ok=True)
                for path in sorted(Path(work).iterdir()):
                    shutil.move(path, folder)
        except OSError as error:
            raise AnimaError(f"Cannot write {folder}: {error.strerror}.") from error
        return sorted(path for path in folder.rglob("*") if path.is_file())

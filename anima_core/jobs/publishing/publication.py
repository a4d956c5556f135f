"""A folder that is ready to upload: the LoRA, its samples, its model card and its licence. Nothing is uploaded."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from PIL import Image

from ... import __version__
from ...base.callbacks import Observer
from ...base.checksums import sha256_of
from ...base.errors import require
from ...base.files import write_bytes
from ...base.hashing import key_of
from ...data.sources.captions import TRIGGER_MARK
from ...evaluation.preview_prompts import sized
from ...evaluation.prompts import Prompt
from ...interop.comfyui.stock import StockFiles
from ...methods.lora.files import adapter_weights, open_any_adapter
from ...methods.lora.keys import KEY_STYLES
from ...training.checkpoints.run_files import steps_in
from ...training.checkpoints.saved import result_of
from ...weights.lazy import Weights
from ...weights.metadata import HASH_KEY, SPEC_KEY, SPEC_VERSION
from ...weights.tensor_file import SUFFIX, open_weights, payload_hash, write_weights
from .card import instructions, model_card, recipe_of
from .choosing import LoraFile, plain_name, verdict_on
from .licensing import Licensing, licensing_of
from .metadata import (
    THUMBNAIL_KEY,
    holds_a_path,
    own_thumbnail,
    recipe_metadata,
    thumbnail_of,
    typed_metadata,
    usage_metadata,
)
from .samples import MAX_PROMPTS, Sample, filled_in, sample_png, usual_prompts, with_negative
from .settings import PublishSettings
from .usage import Usage, upgraded

Draw = Callable[[Path, float], Sequence[Image.Image]]
"""Gives an image for each prompt, with a LoRA at a strength."""


class Publication:
    """Like `Comparison`, it has the `prompts` and `total_steps` to be sampled.

    The LoRA is read once, here, so whatever becomes of its file later changes neither the weights nor the samples.
    """

    def __init__(
        self, lora: LoraFile, settings: PublishSettings, observer: Observer, run_folders: Sequence[Path] = ()
    ) -> None:
        """`run_folders` is where its run may be, if the file is a copy."""
        self.lora = lora.path
        self.settings = settings
        self.observer = observer
        self.prompts: list[Prompt] = []
        stored = open_weights(self.lora)
        self.file, self.family = open_any_adapter(self.lora)
        self.weights = Weights.of(stored.tensors())  # this fails if the file has changed since it was opened
        self.digest = self.weights.digest()
        require(
            lora.digest in ("", self.digest),
            f"{self.lora.name} no longer holds the weights that were scored. Score the run again.",
        )
        self._check_verdict(run_folders)
        if self.file.scaled_by or not set(self.file.styles) <= set(KEY_STYLES):
            observer.note("Its keys are renamed, so that the stock loader applies it.")
            self.weights = adapter_weights(self.file, self.family, KEY_STYLES[0], torch.float32)
        self.own = upgraded(self.file.metadata)
        self.usage = Usage.of(self.own, settings.trigger_word)
        if not (self.usage.triggers or self.usage.slider):
            observer.note(
                f"{self.lora.name} names no trigger word, so it is published without one. If it has one, give it."
            )
        shapes = {path: update.shape for path, update in self.file.layers.items()}
        self.base = self.family.model_card_for(self.own, shapes)
        self.name = settings.name.removesuffix(SUFFIX) or plain_name(self.lora, run_folders)
        self.metadata = self._metadata()

    def _check_verdict(self, run_folders: Sequence[Path]) -> None:
        verdict = verdict_on(self.lora, self.digest, run_folders)
        require(
            verdict.has_learned or self.settings.force,
            f"{self.lora.name} is not published, because its scores say that it has learned nothing. {verdict.text} "
            "To publish it anyway, turn force on (--force).",
        )
        if verdict.text:
            self.observer.note(verdict.text)

    def _metadata(self) -> dict[str, str]:
        typed = {name: getattr(self.settings, name).strip() for name in ("title", "author", "description")}
        for name in (name for name, text in typed.items() if holds_a_path(text)):
            self.observer.note(f"The {name} seems to hold a path. It is published as you wrote it.")
        metadata = {
            SPEC_KEY: SPEC_VERSION,
            **self.family.adapter_metadata,
            **recipe_metadata(self.own),
            **self.base.metadata,
            **usage_metadata(self.own, self.usage, with_tags=not self.settings.strip_tags),
            "ss_output_name": self.name,
            "modelspec.title": self.name,
            "modelspec.license": self.base.license,
            **typed_metadata(self.own, self.observer.note),
            **{f"modelspec.{name}": text for name, text in typed.items() if text},
        }
        if thumbnail := own_thumbnail(self.own):
            metadata[THUMBNAIL_KEY] = thumbnail_of(thumbnail)
        return {key: text for key, text in metadata.items() if text}

    @cached_property
    def licensing(self) -> Licensing:
        return licensing_of(self.base)

    @property
    def source_name(self) -> str:
        """The run and the step that the weights are from."""
        run = result_of(self.lora).stem
        return f"{run}-step{step:06}" if (step := steps_in(self.own)) else run

    @property
    def key(self) -> str:
        """A hash of all that is written, but for the models that draw the samples."""
        licensing = [data.hex() for data in self.licensing.files.values()]
        return key_of(__version__, self.weights.digest(), self.metadata, repr(self.prompts), licensing)

    @property
    def total_steps(self) -> int:
        return len(self.usage.strengths) * sum(prompt.sample_steps for prompt in self.prompts)

    def choose_prompts(self, typed: str, parse: Callable[[str], Sequence[Prompt]]) -> None:
        """Without `typed` lines it makes its own. A size of 0 is the one that the LoRA was trained at."""
        if not self.base.clip_type:
            return self.observer.note(f"No samples are drawn for {self.base.title}. Add your own to the model card.")
        triggers = self.usage.triggers
        require(bool(triggers) or TRIGGER_MARK not in typed, f"A prompt has {TRIGGER_MARK}. Give a trigger word.")
        prompts = parse(typed if typed.strip() else usual_prompts(self.family.prompts, self.usage))
        require(len(prompts) <= MAX_PROMPTS, f"There are {len(prompts)} prompts, and the limit is {MAX_PROMPTS}.")
        if not typed.strip():
            prompts = [replace(prompt, seed=(prompt.seed + n) % 2**64) for n, prompt in enumerate(prompts)]
        prompts = [with_negative(prompt, self.family.prompts, is_ours=not typed.strip()) for prompt in prompts]
        trained = re.fullmatch(r"([0-9]{2,4})x([0-9]{2,4})", self.own.get("modelspec.resolution", ""))
        size = (int(trained[1]), int(trained[2])) if trained else self.family.sampler.size
        prompts = sized(prompts, size, self.family.size_multiple, self.observer.note)
        self.prompts = [replace(prompt, frame_count=1) for prompt in filled_in(prompts, triggers)]

    def _samples(self, lora: Path, draw: Draw) -> dict[str, Sample]:
        """Draw each prompt at each strength, and name the images."""
        rows = {strength: draw(lora, strength) for strength in self.usage.strengths}
        samples = [Sample(p, strength, rows[strength][n]) for n, p in enumerate(self.prompts) for strength in rows]
        return {f"samples/{number:02}.png": sample for number, sample in enumerate(samples, 1)}

    def _pngs(self, samples: dict[str, Sample], models: Sequence[Path], lora_hash: str) -> dict[str, bytes]:
        model, text_encoder, vae = (path.name for path in models)
        has_text_layers = bool(self.file.text_layers)
        stock = StockFiles(model, text_encoder, vae, self.name + SUFFIX, self.base.clip_type, has_text_layers)
        model_hash = sha256_of(models[0], self.observer)
        shift = self.family.sampler.usual.shift
        return {name: sample_png(sample, stock, shift, model_hash, lora_hash) for name, sample in samples.items()}

    def write(self, folder: Path, draw: Draw, models: Sequence[Path]) -> None:
        """Fill an empty work folder. `models` are the files of the model, the text encoder and the VAE."""
        lora = folder / (self.name + SUFFIX)
        lora_hash = payload_hash(self.weights)
        metadata = self.metadata | {HASH_KEY: lora_hash, "modelspec.hash_sha256": f"0x{lora_hash}"}
        write_weights(lora, self.weights, metadata, self.observer, overwrite=False)
        files = dict(self.licensing.files)
        samples = self._samples(lora, draw) if self.prompts else {}
        if samples:
            files |= self._pngs(samples, models, lora_hash)
            preview = next(name for name, sample in samples.items() if sample.strength == 1)
            files[f"{self.name}.preview.png"] = files[preview]
            metadata[THUMBNAIL_KEY] = thumbnail_of(samples[preview].image)
            write_weights(lora, self.weights, metadata, self.observer, overwrite=True)
        sidecar = {
            "description": metadata.get("modelspec.description", ""),
            "activation text": next(iter(self.usage.prompt_triggers), ""),
        }
        files[f"{self.name}.json"] = json.dumps(sidecar, indent=1).encode()
        use = instructions(lora.name, self.file, self.base, self.usage)
        card = model_card(self.base, metadata, self.usage, use, recipe_of(metadata, self.own), samples, self.licensing)
        files["README.md"] = card.encode(errors="replace")
        for name, data in files.items():
            write_bytes(folder / name, data, overwrite=False)

"""A folder that is ready to upload: the LoRA, its samples, its model card and its licence. Nothing is uploaded."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ... import __version__
from ...base.callbacks import Observer, StepCounter
from ...base.checksums import sha256_of
from ...base.errors import require
from ...base.files import write_bytes
from ...base.hashing import key_of
from ...base.messages import say
from ...data.media.images import to_image
from ...data.sources.captions import TRIGGER_MARK
from ...families.profile import Profile
from ...interop.comfyui.stock import StockFiles
from ...interop.prompt_file import parse_prompts
from ...methods.lora.files import adapter_weights, open_any_adapter
from ...methods.lora.keys import KEY_STYLES
from ...pipeline.models import Models
from ...pipeline.pipeline import Pipeline
from ...pipeline.prompts import Prompt, sampler_defaults
from ...pipeline.shaping import sized
from ...runs.lora_file import LoraFile, Verdict
from ...runs.upgrade import upgraded_metadata
from ...runs.usage import Usage
from ...weights.lazy import Weights
from ...weights.metadata import HASH_KEY, SPEC_KEY, SPEC_VERSION
from ...weights.tensor_file import SUFFIX, open_weights, payload_hash, write_weights
from .card import instructions, model_card, recipe_of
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


def can_draw_samples(models: Models) -> bool:
    """Whether the models are plain files, so that anyone can draw the samples again."""
    files = models.files
    return bool(files.model and files.text_encoder and files.vae and not files.remark)


def stock_paths(models: Models) -> list[Path]:
    """The files of the model, the text encoder and the VAE, which the samples' workflow loads."""
    files = models.files
    paths = [path for path in (files.model, files.text_encoder, files.vae) if path]
    require(
        can_draw_samples(models),
        "The samples could not be drawn again from a model with LoRAs or other changes. Connect the loader's own "
        "model, text encoder and VAE. The LoRA comes from lora_name.",
    )
    return paths


class Publication:
    """A LoRA that has been checked, with its public metadata and the `prompts` of its samples.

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
        self._check_verdict(replace(lora, digest=self.digest).verdict(run_folders))
        if self.file.scaled_by or not set(self.file.styles) <= set(KEY_STYLES):
            observer.note("Its keys are renamed, so that the stock loader applies it.")
            self.weights = adapter_weights(self.file, self.family, KEY_STYLES[0], torch.float32)
        self.size = lora.size or self.family.sampler.size
        self.own = upgraded_metadata(self.file.metadata)
        self.usage = Usage.of(self.own, settings.trigger_word)
        if not (self.usage.triggers or self.usage.slider):
            observer.note(
                f"{self.lora.name} names no trigger word, so it is published without one. If it has one, give it."
            )
        shapes = {path: update.shape for path, update in self.file.layers.items()}
        self.base = self.family.model_card_for(self.own, shapes)
        self.name = settings.name.removesuffix(SUFFIX) or lora.plain_name(run_folders)
        self.metadata = self._metadata()

    def _check_verdict(self, verdict: Verdict) -> None:
        require(
            verdict.has_learned or self.settings.force,
            say(
                "{name} is not published, because its scores say that it has learned nothing. {text} To "
                "publish it anyway, turn force on (--force).",
                name=self.lora.name,
                text=verdict.text,
            ),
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
    def key(self) -> str:
        """A hash of all that is written, but for the models that draw the samples."""
        licensing = [data.hex() for data in self.licensing.files.values()]
        return key_of(__version__, self.weights.digest(), self.metadata, repr(self.prompts), licensing)

    def choose_prompts(self, typed: str, sampling: Mapping[str, Any], profile: Profile | None = None) -> None:
        """Without `typed` lines it makes its own. `sampling` has fields of `Prompt`, for all lines.

        A size of 0 is the one that the LoRA was trained at. `profile` is by default the published model's.
        """
        if not self.base.clip_type:
            return self.observer.note(f"No samples are drawn for {self.base.title}. Add your own to the model card.")
        triggers = self.usage.triggers
        require(bool(triggers) or TRIGGER_MARK not in typed, f"A prompt has {TRIGGER_MARK}. Give a trigger word.")
        profile = profile or self.family.profile()
        usual = sampler_defaults(self.family.sampler) | {"negative_prompt": profile.style.negative, **sampling}
        lines = typed if typed.strip() else usual_prompts(profile, self.usage)
        prompts = list(parse_prompts(lines, self.observer.note, usual))
        require(len(prompts) <= MAX_PROMPTS, f"There are {len(prompts)} prompts, and the limit is {MAX_PROMPTS}.")
        if not typed.strip():
            prompts = [replace(prompt, seed=(prompt.seed + n) % 2**64) for n, prompt in enumerate(prompts)]
        prompts = [with_negative(prompt, profile.style, is_ours=not typed.strip()) for prompt in prompts]
        prompts = sized(prompts, self.size, self.family.size_multiple, self.observer.note)
        self.prompts = [replace(prompt, frame_count=1) for prompt in filled_in(prompts, triggers)]

    def _samples(self, lora: Path, models: Models) -> dict[str, Sample]:
        """Draw each prompt at each strength, and name the images."""
        require(models.family is self.family, f"{self.lora.name} is for {self.base.title}, and the model is not.")
        steps = sum(prompt.sample_steps for prompt in self.prompts)
        counter = StepCounter(self.observer, say("Drawing"), len(self.usage.strengths) * steps)
        rows = {}
        for strength in self.usage.strengths:
            rows[strength] = list(
                map(to_image, Pipeline(models).with_result(lora, strength).draw(self.prompts, counter))
            )
        samples = [Sample(p, strength, rows[strength][n]) for n, p in enumerate(self.prompts) for strength in rows]
        return {f"samples/{number:02}.png": sample for number, sample in enumerate(samples, 1)}

    def _pngs(self, samples: dict[str, Sample], models: Models, lora_hash: str) -> dict[str, bytes]:
        paths = stock_paths(models)
        model, text_encoder, vae = (path.name for path in paths)
        has_text_layers = bool(self.file.text_layers)
        stock = StockFiles(model, text_encoder, vae, self.name + SUFFIX, self.base.clip_type, has_text_layers)
        model_hash = sha256_of(paths[0], self.observer)
        shift = self.family.sampler.usual.shift
        return {name: sample_png(sample, stock, shift, model_hash, lora_hash) for name, sample in samples.items()}

    def write(self, folder: Path, models: Models | None) -> None:
        """Fill an empty work folder. Without `models` it has no samples."""
        lora = folder / (self.name + SUFFIX)
        lora_hash = payload_hash(self.weights)
        metadata = self.metadata | {HASH_KEY: lora_hash, "modelspec.hash_sha256": f"0x{lora_hash}"}
        write_weights(lora, self.weights, metadata, self.observer, overwrite=False)
        files = dict(self.licensing.files)
        samples = {}
        if models and self.prompts:
            samples = self._samples(lora, models)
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

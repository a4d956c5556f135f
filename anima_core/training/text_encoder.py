"""Training a LoRA on the text encoder: its settings, and texts that carry their tokens."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..base.encoders import EncodedText, Tokenize
from ..base.settings import Settings, Widget, setting
from ..base.values import number
from ..data.cache.building import CachedDataset


def _first_rate(value: Any) -> float | None:
    """sd-scripts takes a list, with a rate for each of a model's text encoders. A negative one means none."""
    rate = number(value[0] if isinstance(value, list) and value else value)
    return None if rate < 0 else rate


@dataclass(frozen=True)
class TextEncoderTraining(Settings):
    """A LoRA on the text encoder, with the kind, rank and alpha of the diffusion model's."""

    beside: bool = setting(False, key="train_text_encoder", widget=Widget("only", custom=True))
    """Train Qwen3 as well as the diffusion model. Captions are then encoded in each step."""
    only: bool = setting(False, key="network_train_text_encoder_only")
    """Train Qwen3 alone, and leave the diffusion model as it is."""
    rate: float | None = setting(
        None, key="text_encoder_lr", ge=0, parse=_first_rate, widget=Widget("learning_rate", min=-1, max=1, step=1e-6)
    )
    """Qwen3's learning rate. By default it is the run's."""

    @property
    def is_in_use(self) -> bool:
        return self.beside or self.only

    def idle_settings(self) -> list[str]:
        return ["rate"] if self.rate is not None and not self.is_in_use else []


def prompts_with_tokens(texts: Mapping[str, EncodedText], tokenize: Tokenize) -> dict[str, EncodedText]:
    return {prompt: text | tokenize(prompt, False) for prompt, text in texts.items()}


def data_with_tokens(data: CachedDataset, tokenize: Tokenize) -> CachedDataset:
    """Make each text that is read from the cache come with its tokens."""
    written: dict[Path, str] = {data.empty_text: ""} | {path: text for text, path in data.extra_texts}
    for cached in data.items:
        written.update(zip(cached.all_texts, cached.item.texts(), strict=True))
    return replace(data, tokens_of=lambda path: tokenize(written[path], True))

"""What makes a run that run: its base weights, its data and the settings that change the result.

Its length, previews, validation, saving and memory plan are no part of it. Nor is a setting that is at its default
or is never read, so that a new feature changes no earlier run's identity.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch

from ..adapters.settings import block_numbers
from ..base.errors import some_of
from ..base.hashing import key_of
from ..data.cache.building import CachedDataset
from ..data.cache.plan import CachedItem
from ..runtime.quantizing import OFF
from ..weights.tensor_file import open_weights
from .settings import TrainSettings

_ALWAYS = frozenset(
    """rank alpha learning_rate betas eps weight_decay max_grad_norm schedule warmup timestep_sampling sigmoid_scale
    discrete_flow_shift weighting_scheme logit_mean logit_std mode_scale""".split()
)
_HASHED = {
    "base": "the base model",
    "pictures": "the images (or their sizes, or the VAE)",
    "captions": "the captions (or the text encoder)",
    "showings": "the repeats, masks, caption dropout or batch sizes",
    "adapter start": "the adapter to start from",
}


@dataclass(frozen=True)
class Identity:
    key: str
    recipe: Mapping[str, str]
    """Its parts by name, for saying how two runs differ. It holds no paths and no captions."""

    def differences(self, earlier: Mapping[str, str]) -> str:
        names = [name for name in {**earlier, **self.recipe} if earlier.get(name) != self.recipe.get(name)]
        listed = some_of(
            f"{_HASHED[name]} changed"
            if name in _HASHED
            else f"{name} was {earlier.get(name, 'not set')} and is now {self.recipe.get(name, 'not set')}"
            for name in names
        )
        return listed or "the dataset changed"


def _item(cached: CachedItem, processes: int) -> list[object]:
    source = cached.item.source
    variants = [[path.stem for path in paths] for paths in (cached.other_latents, cached.other_texts, cached.masks)]
    extras = [*variants, source.dropout_every_n_epochs, float(source.loss_weight) - 1]
    batch_size = source.batch_size and source.batch_size * processes
    plain = [cached.latents.stem, cached.text.stem, cached.item.repeats, source.caption_dropout, batch_size]
    controls = [path.stem for path in cached.controls]
    return [*plain, *([extras] if any(extras) else []), *controls]


def _showing(cached: CachedItem) -> tuple[object, ...]:
    source = cached.item.source
    dropout = float(source.caption_dropout), source.dropout_every_n_epochs
    return cached.item.repeats, dropout, source.batch_size, source.loss_weight, [path.stem for path in cached.masks]


def _values(settings: Any) -> dict[str, str]:
    usual, idle = type(settings)(), settings.idle_settings() if hasattr(settings, "idle_settings") else ()
    values: dict[str, str] = {}
    for name, value in ((f.name, getattr(settings, f.name)) for f in fields(settings)):
        if name not in _ALWAYS and (value == getattr(usual, name) or name in idle):
            continue
        if name == "targets":
            values |= _values(value)
        elif name == "start":
            values[name] = open_weights(value).digest()[:32]
        elif name == "blocks":
            values[name] = repr(sorted(block_numbers(value)))
        else:
            values[name] = repr(float(value) if type(value) is int else value)
    return values


def identify(
    base_digest: str, data: CachedDataset, settings: TrainSettings, dtype: torch.dtype, processes: int = 1
) -> Identity:
    """Processes count only through the batch that they make together."""
    trained = [cached for cached in data.items if not cached.item.held_out]
    items, limits = [_item(cached, processes) for cached in trained], [list(limit) for limit in data.limits]
    parts = {"adapter ": settings.lora, "optimizer ": settings.optimizer, "": settings.noise}
    values = {title: _values(part) for title, part in parts.items() if part}
    values |= {"fine-tune ": tuning} if (tuning := _values(settings.fine_tune)) else {}
    values |= {"frozen weights' ": {"quantization": kind}} if (kind := settings.memory.quantize) != OFF else {}
    whole = {
        "batch size": settings.batch_size * processes,
        "accumulation": settings.accumulation,
        "seed": settings.seed,
    }
    recipe = {
        "base": base_digest[:32],
        "pictures": key_of([path.stem for cached in trained for path in (*cached.all_latents, *cached.controls)]),
        "captions": key_of([path.stem for cached in trained for path in cached.all_texts], limits),
        "showings": key_of(sorted({repr(_showing(cached)) for cached in trained})),
        **{
            (name if name in _ALWAYS else title + name): value.removesuffix(".0")
            for title, part in values.items()
            for name, value in part.items()
        },
        **{name: str(value) for name, value in whole.items()},
        "precision": str(dtype).removeprefix("torch."),
    }
    return Identity(key_of(base_digest, items + limits, list(values.values()), *whole.values(), str(dtype)), recipe)


def run_identity(base_digest: str, data: CachedDataset, settings: TrainSettings, dtype: torch.dtype) -> str:
    return identify(base_digest, data, settings, dtype).key

"""A run's identity: a hash of its base weights, its data and the settings that change the result.

Every setting in `TrainSettings` counts, unless it has `affects_result=False`. One that is at its default or has no
effect is left out, so that a new feature changes no earlier run's identity. Dataset settings count through the cache's
keys.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..base.errors import some_of
from ..base.hashing import key_of
from ..base.messages import say
from ..base.settings import settings_of, walk
from ..base.values import AUTO
from ..data.cache.building import CachedDataset
from ..data.cache.plan import CachedItem
from ..methods.contract import Method
from ..methods.lora.files import adapter_digest
from ..methods.lora.settings import block_numbers
from ..runtime.quantizing import OFF
from .optim.kinds import KINDS
from .settings import METHODS, TrainSettings

# Stored identities depend on the next three tables. A new setting or group belongs in none of them.
_TITLES = {"lora": "adapter ", "optimizer": "optimizer ", "noise": "", "fine_tune": "fine-tune "}
_HASHED_SEPARATELY = {"train batch_size", "train accumulation", "train seed", "memory precision", "memory quantize"}
_EVEN_AT_DEFAULT = frozenset(
    """rank alpha learning_rate betas eps weight_decay max_grad_norm schedule warmup timestep_sampling sigmoid_scale
    discrete_flow_shift weighting_scheme logit_mean logit_std mode_scale""".split()
)
_DIGESTS = {
    "base": say("the base model"),
    "pictures": say("an image, its size or the VAE"),
    "captions": say("a caption or the text encoder"),
    "showings": say("the repeats, masks, caption dropout or batch sizes"),
    "adapter start": "the adapter to start from",
    "setting lllite start": "the LLLite to start from",
}
_OF_THE_DATASET = {"pictures", "captions", "showings"}


def _images_changed(added: int) -> str:
    if abs(added) == 1:
        return say("1 image was added") if added > 0 else say("1 image was removed")
    if added > 0:
        return say("{count} images were added", count=added)
    return say("{count} images were removed", count=-added)


@dataclass(frozen=True)
class Identity:
    key: str
    recipe: Mapping[str, str]
    """The identity's parts by name, for saying how two runs differ. It contains no paths and no captions."""
    images: int = 0
    """The dataset's number of files."""

    def _changed(self, earlier: Mapping[str, str]) -> list[str]:
        return [name for name in {**earlier, **self.recipe} if earlier.get(name) != self.recipe.get(name)]

    def differs_only_in_data(self, earlier: Mapping[str, str]) -> bool:
        return _OF_THE_DATASET.issuperset(self._changed(earlier))

    def differences(self, earlier: Mapping[str, str], earlier_images: int = 0) -> str:
        names = self._changed(earlier)
        changes = []
        if earlier_images and (added := self.images - earlier_images):
            changes.append(_images_changed(added))
            names = [name for name in names if name not in _OF_THE_DATASET]
        for name in names:
            if name in _DIGESTS:
                changes.append(say("{what} changed", what=_DIGESTS[name]))
            else:
                changes.append(
                    say(
                        "{name} was {before} and is now {now}",
                        name=name,
                        before=earlier.get(name, say("not set")),
                        now=self.recipe.get(name, say("not set")),
                    )
                )
        return some_of(changes) or say("the dataset changed")


def _item(cached: CachedItem, processes: int) -> list[object]:
    source = cached.item.source
    variants = [[path.stem for path in paths] for paths in (cached.other_latents, cached.other_texts, cached.masks)]
    extras = [*variants, source.dropout_every_n_epochs, float(source.loss_weight) - 1]
    batch_size = source.batch_size and source.batch_size * processes
    plain = [cached.latents.stem, cached.text.stem, cached.item.repeats, source.caption_dropout, batch_size]
    controls = [path.stem for path in cached.controls]
    return [*plain, *([extras] if any(extras) else []), *controls]


def _sampling(cached: CachedItem) -> tuple[object, ...]:
    source = cached.item.source
    dropout = float(source.caption_dropout), source.dropout_every_n_epochs
    return cached.item.repeats, dropout, source.batch_size, source.loss_weight, [path.stem for path in cached.masks]


def _value_text(name: str, value: Any) -> str:
    if isinstance(value, Path):  # a weights file counts by its content, wherever it is
        return adapter_digest(value)[:32]
    if name.endswith(" prompts"):
        return f"{len(value)} prompts ({key_of(value)[:8]})"
    if name == "targets blocks":
        return repr(sorted(block_numbers(value)))
    return repr(float(value) if type(value) is int else value)


def _as_floats(value: Any) -> Any:
    """An argument is the same whether it is written 2 or 2.0."""
    if isinstance(value, tuple):
        return tuple(map(_as_floats, value))
    return float(value) if type(value) is int else value


def _values(group: str, settings: Any, even_at_default: Collection[str] = ()) -> dict[str, str]:
    """List the settings of one group that count toward the identity."""
    idle = settings.idle_settings() if hasattr(settings, "idle_settings") else ()
    values = {}
    for declared in settings_of(type(settings)):
        name = declared.name
        value = getattr(settings, declared.name)
        is_set = value != declared.default and name not in idle
        if name in even_at_default or (declared.affects_result and is_set):
            values[name] = _value_text(f"{group} {name}", value)
    return values


def _settings_values(settings: TrainSettings) -> dict[str, dict[str, str]]:
    """List the settings that count, under the title that each has in the recipe."""
    values: dict[str, dict[str, str]] = {title: {} for title in _TITLES.values()}
    others: dict[str, str] = {}
    for group, part, is_off_by_default in walk("train", settings):
        if group in _TITLES:
            values[_TITLES[group]] = _values(group, part, _EVEN_AT_DEFAULT)
        elif group == "targets":  # the recipe lists the layers before the adapter to start from
            adapter = values[_TITLES["lora"]]
            start = {name: adapter.pop(name) for name in ("start", "shape_from_start") if name in adapter}
            adapter |= _values(group, part) | start
        else:
            others |= {group: "on"} if is_off_by_default else {}
            others |= {f"{group} {name}": text for name, text in _values(group, part).items()}
    if values[_TITLES["optimizer"]].pop("auto_rate", None):
        values[_TITLES["optimizer"]]["learning_rate"] = AUTO
    if not KINDS[settings.optimizer.kind].is_listed and (given := settings.optimizer.arguments):
        values[_TITLES["optimizer"]]["arguments"] = repr(_as_floats(given))
    values["frozen weights' "] = {"quantization": kind} if (kind := settings.memory.quantize) != OFF else {}
    values["setting "] = {name: text for name, text in others.items() if name not in _HASHED_SEPARATELY}
    return {title: part for title, part in values.items() if part}


def method_in(recipe: Mapping[str, str]) -> type[Method]:
    """Find what a run trains. A method other than these two is marked as on."""
    usual = METHODS["lora" if "rank" in recipe else "fine_tune"]
    return next((method for name, method in METHODS.items() if f"setting {name}" in recipe), usual)


def identify(
    base_digest: str, data: CachedDataset, settings: TrainSettings, dtype: torch.dtype, processes: int = 1
) -> Identity:
    """Compute a run's identity. The number of processes counts only through the total batch size."""
    trained = [cached for cached in data.items if not cached.item.held_out]
    items = [_item(cached, processes) for cached in trained]
    limits = [list(limit) for limit in data.limits]
    values = _settings_values(settings)
    totals = {
        "batch size": settings.batch_size * processes,
        "accumulation": settings.accumulation,
        "seed": settings.seed,
    }
    recipe = {
        "base": base_digest[:32],
        "pictures": key_of([path.stem for cached in trained for path in (*cached.all_latents, *cached.controls)]),
        "captions": key_of([path.stem for cached in trained for path in cached.all_texts], limits),
        "showings": key_of(sorted({repr(_sampling(cached)) for cached in trained})),
        **{
            (name if name in _EVEN_AT_DEFAULT else title + name): value.removesuffix(".0")
            for title, part in values.items()
            for name, value in part.items()
        },
        **{name: str(value) for name, value in totals.items()},
        "precision": str(dtype).removeprefix("torch."),
    }
    key = key_of(base_digest, items + limits, list(values.values()), *totals.values(), str(dtype))
    return Identity(key, recipe, len({cached.item.path for cached in data.items}))

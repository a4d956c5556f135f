"""The adapter that a run starts with: a fresh one, a file's, or some layers of each."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from ...base.errors import require, some_of
from ...families.contract import TEXT_ENCODER, Family
from .files import fitted, open_adapter
from .keys import require_shapes
from .layers import Lora, Trainable, can_attach, fresh_lora
from .settings import LoraSettings
from .targets import target_paths, text_target_paths
from .updates import DoRAWeights, LoHaWeights, LoKrWeights, LowRank, kind_of, tensors_of, times, with_tensors


class InitialAdapter(NamedTuple):
    layers: Lora
    trained: Collection[str]
    from_file: Collection[str]
    settings: LoraSettings
    """With the file's kind, rank and alpha, if it sets them."""


def _inner(update: Trainable) -> LowRank:
    return update.inner if isinstance(update, DoRAWeights) else update


def _in_shape_of(fresh: Trainable, stored: Trainable, name: str, path: str) -> Trainable:
    """Rescale a file's weights to the run's own alpha."""
    ours = _inner(fresh)
    theirs = _inner(stored)
    shapes = [(kind_of(u), {k: t.shape for k, t in tensors_of(_inner(u)).items()}) for u in (fresh, stored)]
    require(
        shapes[0] == shapes[1],
        f"{name} has a {kind_of(stored)} of rank {theirs.rank} for {path}, and this run's {kind_of(fresh)} of rank "
        f"{ours.rank} has other matrices. Match its settings, or set dim_from_weights to take them from the file.",
    )
    inner = with_tensors(ours, tensors_of(times(theirs, theirs.scale / ours.scale)))
    return stored._replace(inner=inner) if isinstance(stored, DoRAWeights) else inner


def _described(settings: LoraSettings, layers: Lora) -> LoraSettings:
    widest = max(layers.values(), key=lambda update: _inner(update).rank)
    inner = _inner(widest)
    kind = {LoKrWeights: "lokr", LoHaWeights: "loha"}.get(type(inner), "lora")
    alpha = abs(inner.scale) * inner.rank or 1
    return replace(settings, rank=inner.rank, alpha=alpha, kind=kind, dora=isinstance(widest, DoRAWeights))


def initial_adapter(
    family: Family[Any],
    model: nn.Module,
    settings: LoraSettings,
    seed: int,
    note: Callable[[str], None],
    text_only: bool = False,
) -> InitialAdapter:
    """A model that has a `TEXT_ENCODER` gets layers there too, or with `text_only`, there alone."""

    def fresh_layers() -> Lora:
        paths = [] if text_only else target_paths(family, model, settings.targets, note)
        return fresh_lora(model, [*paths, *text_target_paths(model, settings.targets)], settings, seed)

    if not settings.start:
        layers = fresh_layers()
        return InitialAdapter(layers, layers, (), settings)
    file = fitted(open_adapter(settings.start, family, model), family, model, note)
    if has_encoder := hasattr(model, TEXT_ENCODER):
        on_text = {f"{TEXT_ENCODER}.{path}": update for path, update in file.text_layers.items()}
        require_shapes(on_text, {key: tuple(p.shape) for key, p in model.named_parameters()}, file.name)
        file = replace(file, layers={**file.layers, **on_text}, text_layers={})
    linear = {path for path, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    odd = [path for path, update in file.layers.items() if path not in linear or not can_attach(update)]
    require(
        bool(file.layers) and not odd,
        f"Training cannot go on from {file.name}: only low-rank changes to linear layers and DoRAs over columns can, "
        f"and it has others ({some_of(odd or file.text_layers, 2)}). Apply it to the model, or name it in "
        "base_weights, and train a new adapter on top.",
    )
    if file.text_layers:
        note(f"The text encoder layers of {file.name} are left out, because the text encoder stays frozen.")
    stored: Any = {path: file.layers[path] for path, _ in model.named_modules() if path in file.layers}
    if settings.shape_from_start:
        described = _described(settings, stored)
        kinds = some_of(sorted({kind_of(update) for update in stored.values()}))
        note(f"Going on from {file.name}, with its {len(stored)} layers: {kinds}, up to rank {described.rank}.")
        if has_encoder and not on_text:
            stored = {**stored, **fresh_lora(model, text_target_paths(model, settings.targets), described, seed)}
        trained = [path for path in stored if path.startswith(TEXT_ENCODER) or not text_only]
        return InitialAdapter(stored, trained, stored, described)
    fresh = fresh_layers()
    taken = {path: _in_shape_of(fresh[path], stored[path], file.name, path) for path in fresh if path in stored}
    if kept := len(stored) - len(taken):
        note(f"{kept} layers of {file.name} are not among this run's. They stay in the result as they are.")
    return InitialAdapter({**stored, **fresh, **taken}, fresh, stored, settings)

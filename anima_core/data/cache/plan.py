"""Listing the cache entries that a dataset needs, with each one's hashed name and inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol

from torch import Tensor

from ...base.encoders import ControlEncoder
from ...base.errors import AnimaError
from ...families.contract import DEFAULT_SPACE
from ...families.latent_space import LatentSpace
from ..media.buckets import Size
from ..media.views import View
from ..sources.dataset import Item, Mask
from .encoding import Shot
from .entries import CONTROL, KINDS, LATENTS, MASK, TEXT, entry_path


@dataclass(frozen=True, slots=True)
class CachedItem:
    item: Item
    latents: Path
    text: Path
    other_latents: tuple[Path, ...] = ()
    other_texts: tuple[Path, ...] = ()
    masks: tuple[Path, ...] = ()
    """One for each of `all_latents`, or none."""
    controls: tuple[Path, ...] = ()
    """One for each of `all_latents`, or none."""

    @property
    def all_latents(self) -> tuple[Path, ...]:
        return self.latents, *self.other_latents

    @property
    def all_texts(self) -> tuple[Path, ...]:
        return self.text, *self.other_texts


class Loan(NamedTuple):
    """An entry from another program's cache. It gets its own name, so only runs that ask for reuse read it."""

    identity: object
    read: Callable[[], Mapping[str, Tensor]]


class Lender(Protocol):
    def latents(self, item: Item) -> tuple[Size, Mapping[View, Loan]]:
        """Return the bucket to train the item in, and the views that the other cache has."""

    def text(self, item: Item, text: str) -> Loan | None: ...


def _non_default(**parts: tuple[object, object]) -> list[dict[str, object]]:
    """Keep only non-default values for a name's hash, so that a new setting leaves the old names as they are."""
    unusual = {name: value for name, (value, usual) in parts.items() if value != usual}
    return [unusual] if unusual else []


def _view_key(item: Item, view: View, corrections: tuple[str, ...]) -> list[dict[str, object]]:
    return _non_default(
        view=(view, View()),
        interpolation=(item.source.pictures.interpolation, "lanczos"),
        colour_under_alpha=(item.masked_by_alpha, False),
        clip=(item.clip and item.clip.made_by(), None),
        corrections=(corrections, ()),
        later_frame=(item.still_frame > 0, False),
    )


class CachePlan:
    def __init__(
        self,
        folder: Path,
        encoder: str | None,
        codec: str,
        lender: Lender | None = None,
        control: ControlEncoder | None = None,
        space: LatentSpace = DEFAULT_SPACE,
    ) -> None:
        """`encoder` and `codec` are identities. Without the first, texts are named but not made."""
        self._folders = {kind: folder / kind for kind in KINDS}
        self._encoder = encoder
        self._codec = codec
        self._lender = lender
        self._control = control
        self._mask_scale = _non_default(space_factor=(space.space_factor, DEFAULT_SPACE.space_factor))
        self._text_paths: dict[str, Path] = {}
        self.pictures: dict[Path, Shot] = {}
        self.clips: dict[Path, Shot] = {}
        self.controls: dict[Path, Shot] = {}
        self.masks: dict[Path, Shot] = {}
        self.texts: dict[Path, str] = {}
        self.loans: dict[Path, Callable[[], Mapping[str, Tensor]]] = {}

    def entries(self) -> list[Path]:
        return [*self.pictures, *self.clips, *self.controls, *self.masks, *self.texts, *self.loans]

    def add_text(self, text: str) -> Path:
        if text not in self._text_paths:
            path = self._text_paths[text] = entry_path(self._folders[TEXT], self._encoder, text)
            if self._encoder is not None:
                self.texts[path] = text
        return self._text_paths[text]

    def add(self, item: Item) -> CachedItem:
        bucket, lent = self._lender.latents(item) if self._lender else (item.bucket, {})
        item = item if bucket == item.bucket else replace(item, bucket=bucket)
        views = item.views()
        latents = [self._borrow(LATENTS, lent.get(view), item.digest) or self._add_view(item, view) for view in views]
        texts = [
            self._borrow(TEXT, self._lender.text(item, text) if self._lender else None, text) or self.add_text(text)
            for text in item.texts()
        ]
        masks = tuple(self._add_mask(item, item.mask, view) for view in views) if item.mask else ()
        controls = self.add_controls(item)
        return CachedItem(item, latents[0], texts[0], tuple(latents[1:]), tuple(texts[1:]), masks, controls)

    def add_controls(self, item: Item) -> tuple[Path, ...]:
        return tuple(self._add_control(item, self._control, view) for view in item.views()) if self._control else ()

    def _borrow(self, kind: str, loan: Loan | None, source: str) -> Path | None:
        if loan is None:
            return None
        path = entry_path(self._folders[kind], "borrowed", loan.identity, source)
        self.loans[path] = loan.read
        return path

    def _add_view(self, item: Item, view: View) -> Path:
        shown = _view_key(item, view, item.corrections)
        path = entry_path(self._folders[LATENTS], self._codec, item.digest, item.bucket, *shown)
        (self.clips if item.clip else self.pictures).setdefault(path, Shot(item, view))
        return path

    def _add_control(self, item: Item, encoder: ControlEncoder, view: View) -> Path:
        if not (encoder.from_first_frame or item.control):
            raise AnimaError(f"This run needs a control image for {item.path}. Name their folder as control_directory.")
        if encoder.from_first_frame and item.control:
            raise AnimaError(
                "This run starts from each image, or each clip's own first frame. Remove control_directory."
            )
        file = item.control or item
        shown = _view_key(item, view, file.corrections)
        path = entry_path(self._folders[CONTROL], encoder.identity, file.digest, item.bucket, *shown)
        self.controls.setdefault(path, Shot(item, view))
        return path

    def _add_mask(self, item: Item, mask: Mask, view: View) -> Path:
        unusual = *self._mask_scale, *_non_default(corrections=(mask.corrections, ()))
        path = entry_path(self._folders[MASK], mask.digest, item.masked_by_alpha, item.bucket, view, *unusual)
        self.masks.setdefault(path, Shot(item, view))
        return path

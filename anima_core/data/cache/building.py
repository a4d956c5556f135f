"""The cache of latents, masks, controls and texts. An entry's name is a hash of all that made it, so none is stale."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from ...base.callbacks import QUIET, Observer, stop_if_asked
from ...base.encoders import ControlEncoder, EncodedText, ImageCodec, TextEncoder
from ...base.errors import amount_of, require, some_of
from ...base.files import sweep
from ...base.messages import say
from ...families.contract import DEFAULT_SPACE
from ...families.latent_space import LatentSpace
from ...families.token_limit import TokenLimit
from ...weights.tensor_file import open_weights
from ..sources.dataset import Dataset
from . import clip_encoding, encoding
from .entries import FORMAT_KEY, FORMAT_VERSION, LATENTS, is_whole, read_entry
from .plan import CachedItem, CachePlan, Lender
from .settings import WHOLE, CacheSettings, Share
from .usage import Stamps, holding, read_record, record_file, stamp_of, write_record

__all__ = ["FORMAT_KEY", "FORMAT_VERSION", "LATENTS", "CachedDataset", "CachedItem", "build_cache", "read_entry"]

Job = TypeVar("Job")


@dataclass(frozen=True)
class CachedDataset:
    """A handle to files: it holds no tensors and no encoders."""

    dataset: Dataset
    folder: Path
    items: tuple[CachedItem, ...]
    empty_text: Path
    encoded: tuple[int, int]
    """How many images and texts were not in the cache before."""
    settings: CacheSettings = field(default_factory=CacheSettings)
    limits: tuple[TokenLimit, ...] = ()
    """The token limits that truncate at least one text."""
    disk_bytes: int = 0
    share: Share = WHOLE
    family: str = ""
    """The name of the family whose encoders made it, if that is known."""
    preserved: tuple[Path, ...] | None = None
    """The equally likely texts of the preservation objective, once they are cached. There may be none."""
    extra_texts: tuple[tuple[str, Path], ...] = ()
    """The cached texts that are no captions, each with its entry."""
    tokens_of: Callable[[Path], EncodedText] | None = None
    """While the text encoder is trained, what it needs of a text besides its entry."""

    @property
    def has_controls(self) -> bool:
        return any(cached.controls for cached in self.items)

    def without_controls(self) -> CachedDataset:
        return replace(self, items=tuple(replace(cached, controls=()) for cached in self.items))

    def files(self) -> set[Path]:
        return {
            self.empty_text,
            *(self.preserved or ()),
            *(path for _, path in self.extra_texts),
            *(path for c in self.items for path in (*c.all_latents, *c.all_texts, *c.masks, *c.controls)),
        }

    def read_text(self, path: Path) -> EncodedText:
        text = read_entry(path)
        for limit in self.limits:
            text = limit.apply(text)
        return text | self.tokens_of(path) if self.tokens_of else text

    @contextmanager
    def in_use(self, observer: Observer = QUIET) -> Iterator[None]:
        """Protect this dataset's entries from pruning, and check that they all exist."""
        files = self.files()
        with holding(self.folder, [*files, *(source.folder for source in self.dataset.sources)], observer):
            gone = sum(not stamp_of(path) for path in files)
            require(not gone, f"{gone} entries of the cache in {self.folder} are missing; cache the dataset again.")
            yield

    def report(self) -> str:
        what = "clips and images" if self.dataset.has_clips else "images"
        new = f"Newly encoded: {self.encoded[0]} {what}, {self.encoded[1]} texts."
        if self.share.processes > 1:
            return f"Process {self.share.rank + 1} of {self.share.processes} has cached its share. {new}"
        cached = "cached" + (" with their conditioning images" if self.has_controls else "")
        return f"{len(self.items)} {what} are {cached}, in {amount_of(self.disk_bytes)}. {new}"


def _stamps(entries: Sequence[Path], remembered: Stamps, observer: Observer) -> Stamps:
    stamps = {}
    for path in entries:
        stop_if_asked(observer)
        stamp = stamp_of(path)
        stamps[path.name] = stamp if stamp and (stamp == remembered.get(path.name) or is_whole(path)) else []
    return stamps


def build_cache(
    dataset: Dataset,
    encoder: TextEncoder | None,
    codec: ImageCodec,
    folder: Path,
    observer: Observer = QUIET,
    settings: CacheSettings | None = None,
    *,
    lender: Lender | None = None,
    share: Share = WHOLE,
    purpose: str = "",
    control: ControlEncoder | None = None,
    space: LatentSpace = DEFAULT_SPACE,
) -> CachedDataset:
    """Encode whatever the cache lacks. What is finished stays, also if the job is stopped.

    Without an encoder, only images are cached. A `purpose` other than training has its own record of use.
    """
    dataset.require_items()
    settings = settings or CacheSettings()
    plan = CachePlan(folder, encoder.identity if encoder else None, codec.identity, lender, control, space)
    empty_text = plan.add_text("")
    items = []
    for item in dataset.items:
        stop_if_asked(observer)
        items.append(plan.add(item))
    entries = plan.entries()
    record = record_file(folder, dataset.sources, purpose)
    folders = [source.folder for source in dataset.sources]  # images that came as tensors are in the cache too

    with holding(folder, [*entries, *folders], observer):
        stamps = _stamps(entries, read_record(record) or {}, observer)

        def to_do(jobs: Mapping[Path, Job]) -> dict[Path, Job]:
            return {path: job for path, job in jobs.items() if not stamps[path.name] and share.has(path.name)}

        for place in {path.parent for path in entries if not stamps[path.name]} | {record.parent}:
            sweep(place)
        try:
            encoding.copy_entries(to_do(plan.loans), observer)
            images = encoding.encode_images(to_do(plan.pictures), codec, settings.vae_batch_size, observer)
            images += clip_encoding.encode_clips(to_do(plan.clips), codec, observer, space)
            if control:
                clip_encoding.encode_controls(to_do(plan.controls), control, observer)
            encoding.encode_masks(to_do(plan.masks), observer, space)
            texts = encoding.encode_texts(to_do(plan.texts), encoder, observer) if encoder else 0
        finally:
            stamps |= _stamps([path for path in entries if not stamps[path.name]], {}, QUIET)
            write_record(record, {path.name: list[int]() for path in folders} | stamps)

    dataset = replace(dataset, items=tuple(cached.item for cached in items))
    size = sum(stamp[0] for stamp in stamps.values() if stamp)
    return CachedDataset(dataset, folder, tuple(items), empty_text, (images, texts), settings, (), size, share)


def _complete(
    data: CachedDataset, plan: CachePlan, purpose: str, make: Callable[[Stamps], object], observer: Observer
) -> None:
    """Make the entries that a dataset needs for one purpose, which has its own record of use."""
    record = record_file(data.folder, data.dataset.sources, purpose)
    with holding(data.folder, plan.entries(), observer):
        make(stamps := _stamps(plan.entries(), read_record(record) or {}, observer))
        write_record(record, _stamps(plan.entries(), stamps, QUIET))


def _missing(jobs: Mapping[Path, Job], stamps: Stamps) -> dict[Path, Job]:
    return {path: job for path, job in jobs.items() if not stamps[path.name]}


def cache_texts(
    data: CachedDataset, texts: Sequence[str], encoder: TextEncoder, purpose: str, observer: Observer = QUIET
) -> tuple[Path, ...]:
    """Add texts that are no captions to a dataset's cache, and return their entries."""
    plan = CachePlan(data.folder, encoder.identity, "")
    paths = tuple(map(plan.add_text, texts))

    def make(stamps: Stamps) -> None:
        encoding.encode_texts(_missing(plan.texts, stamps), encoder, observer)

    _complete(data, plan, purpose, make, observer)
    return paths


def with_controls(data: CachedDataset, encoder: ControlEncoder, observer: Observer = QUIET) -> CachedDataset:
    """Give each image of a cached dataset its control."""
    plan = CachePlan(data.folder, None, "", control=encoder)
    items = tuple(replace(cached, controls=plan.add_controls(cached.item)) for cached in data.items)

    def make(stamps: Stamps) -> None:
        clip_encoding.encode_controls(_missing(plan.controls, stamps), encoder, observer)

    _complete(data, plan, "controls", make, observer)
    return replace(data, items=items)


def with_limits(data: CachedDataset, limits: Sequence[TokenLimit], observer: Observer = QUIET) -> CachedDataset:
    """Apply token limits whenever a text is read, and note which captions they truncate."""
    cut: dict[TokenLimit, dict[str, None]] = {limit: {} for limit in limits}
    for cached in data.items if limits else ():
        stop_if_asked(observer)
        for shapes in (open_weights(path).entries for path in set(cached.all_texts)):
            for limit in limits:
                if shapes[limit.keys[0]].shape[0] > limit.tokens:
                    cut[limit][str(cached.item.path)] = None
    for limit, paths in cut.items():
        if paths:
            names = some_of(Path(path).name for path in paths)
            observer.note(
                say(
                    "{count} captions are truncated at the limit of {tokens} {name} tokens: {names}.",
                    count=len(paths),
                    tokens=limit.tokens,
                    name=limit.name,
                    names=names,
                )
            )
    return replace(data, limits=tuple(limit for limit in limits if cut[limit]))

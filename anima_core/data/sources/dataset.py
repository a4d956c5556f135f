"""What a dataset is: the folders that the user names, and the items found in them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ...base.errors import AnimaError, require, some_of
from ...base.messages import say
from ...base.sizes import FRAME_STEP
from ...base.text_file import require_encoding
from ..media.buckets import Buckets, Size
from ..media.clips import Clip, ClipSettings
from ..media.looks import Look
from ..media.views import PictureSettings, View
from .captions import CaptionSettings

NO_CAPTION, SKIPPED = "no caption", "skipped"
"""The prefixes of those two kinds of problem message."""


def skipped(why: object) -> str:
    return say("skipped: {why}", why=why)


@dataclass(frozen=True)
class Source:
    """One folder, with everything below it, and how it is trained."""

    folder: Path
    buckets: Buckets = field(default_factory=Buckets)
    repeats: int = 1
    caption_extension: str = ".txt"
    default_caption: str = ""
    """For images that have no caption."""
    caption_dropout: float = 0.0
    batch_size: int | None = None
    """Replaces the run's batch size for these items."""
    captions: CaptionSettings = field(default_factory=CaptionSettings)
    pictures: PictureSettings = field(default_factory=PictureSettings)
    subfolders: bool = True
    metadata_file: Path | None = None
    """Lists the images and their captions, in place of the folder's own files."""
    caption_encoding: str = ""
    """Replaces the guess for captions that are not Unicode."""
    dropout_every_n_epochs: int = 0
    is_reg: bool = False
    """Regularisation images are sampled as often as all the others together, and get no trigger word."""
    prior_loss_weight: float = 1.0
    validation_split: float = 0.0
    """The share of its images that is held out for the validation loss."""
    validation_seed: int = 0
    clips: ClipSettings = field(default_factory=ClipSettings)
    control_folder: Path | None = None
    """Holds an image for each item, under its name, for models that are conditioned on one."""
    group_duplicates: bool = True
    """Near-duplicates are held out together, or not at all."""

    @property
    def side_folders(self) -> list[Path]:
        return [folder for folder in (self.pictures.mask_folder, self.control_folder) if folder]

    @property
    def loss_weight(self) -> float:
        return self.prior_loss_weight if self.is_reg else 1.0

    @cached_property
    def wording(self) -> CaptionSettings:
        """The caption settings that apply."""
        return replace(self.captions, trigger="" if self.is_reg else self.captions.trigger.strip())

    def __post_init__(self) -> None:
        require(self.repeats >= 1, f"Repeats must be at least 1, not {self.repeats}.")
        require(0 <= self.caption_dropout <= 1, f"Caption dropout must be from 0 to 1, not {self.caption_dropout}.")
        require(
            self.batch_size is None or self.batch_size >= 1, f"batch_size must be 1 or more, not {self.batch_size}."
        )
        require(self.prior_loss_weight >= 0, f"prior_loss_weight must be 0 or more, not {self.prior_loss_weight}.")
        require(0 <= self.validation_split <= 1, f"validation_split must be from 0 to 1, not {self.validation_split}.")
        require(self.dropout_every_n_epochs >= 0, "caption_dropout_every_n_epochs must be 0 or more.")
        if self.caption_encoding:
            require_encoding(self.caption_encoding)


class Mask(NamedTuple):
    path: Path
    """The image's own path, if the mask is its alpha channel."""
    digest: str
    corrections: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Item:
    source: Source
    path: Path
    digest: str
    """A hash of the file's bytes."""
    size: Size
    """The size of the upright original."""
    bucket: Size
    caption: str
    """The caption as written, before any of the caption settings."""
    repeats: int
    mask: Mask | None = None
    orientation: int = 1
    """EXIF's code. From 5 up, the file stores width and height the other way round."""
    clip: Clip | None = None
    """The part of the video that this item is."""
    control: Mask | None = None
    """Its image in the source's control folder."""
    corrections: tuple[str, ...] = ()
    """The PNG chunks that make it differ from what Pillow alone decodes."""
    look: Look | None = None
    """None for a clip."""
    still_frame: int = 0
    """For an animation whose first frame is blank."""

    @property
    def frames(self) -> int:
        return self.clip.frames if self.clip else 1

    @property
    def shape(self) -> tuple[Size, int]:
        """Only items of one shape share a batch."""
        return self.bucket, self.frames

    @property
    def volume(self) -> int:
        """Its pixels per frame times its latent frames, to rank items and estimate sizes without a model."""
        return self.bucket[0] * self.bucket[1] * (1 + self.frames // FRAME_STEP)

    @property
    def held_out(self) -> bool:
        """Whether it is cached for the validation loss, and never trained."""
        return self.repeats == 0

    @property
    def masked_by_alpha(self) -> bool:
        return self.mask is not None and self.mask.path == self.path

    def views(self) -> list[View]:
        return self.source.pictures.views(self.digest, self.size, self.bucket, self.look)

    def texts(self) -> tuple[str, ...]:
        return self.source.wording.texts(self.caption)


def steps_per_epoch(items: Iterable[Item], batch_size: int, accumulation: int = 1, processes: int = 1) -> int:
    samples: Counter[tuple[object, int]] = Counter()
    for item in items:
        samples[item.shape, (item.source.batch_size or batch_size) * processes] += item.repeats
    batches = sum(-(-count // size) for (_, size), count in samples.items())
    return -(-batches // accumulation)


@dataclass(frozen=True)
class Problem:
    path: Path
    message: str
    same_as: Path | None = None
    """The first of several exact copies."""
    like: Path | None = None
    """The largest of several near-duplicates."""

    def in_full(self) -> str:
        if self.like:
            return f"{self.message}: it resembles {self.like}"
        return f"{self.message}: it equals {self.same_as}" if self.same_as else self.message


@dataclass(frozen=True)
class Dataset:
    sources: tuple[Source, ...] = ()
    items: tuple[Item, ...] = ()
    problems: tuple[Problem, ...] = ()
    unsplit: tuple[Item, ...] = field(default=(), compare=False, repr=False)
    """The items before the validation split, if there are near-duplicates that it has kept together."""

    def __add__(self, other: Dataset) -> Dataset:
        return Dataset(self.sources + other.sources, self.items + other.items, self.problems + other.problems)

    @property
    def has_clips(self) -> bool:
        return any(item.clip for item in self.items)

    def require_pictures(self) -> None:
        if self.items:
            return
        folders = some_of(source.folder for source in self.sources)
        message = say("There is no image to train on in {folders}.", folders=folders)
        if any(source.clips.takes_videos for source in self.sources):
            message = say("There is no image or clip to train on in {folders}.", folders=folders)
        why = some_of((f"{problem.path.name}: " + problem.message for problem in self.problems), 3)
        raise AnimaError(message + " " + why if why else message)

    def require_items(self) -> None:
        self.require_pictures()
        folders = some_of(source.folder for source in self.sources)
        require(
            any(item.repeats for item in self.items),
            f"validation_split holds out every image in {folders}, so none is left to train on.",
        )

    def warnings(self) -> list[str]:
        """Summarise the problems in a few lines, however large the dataset is."""
        from .report import warning_lines

        return warning_lines(self)

    def report(self, batch_size: int | None = None, accumulation: int = 1) -> str:
        from .report import dataset_report

        return dataset_report(self, batch_size, accumulation)

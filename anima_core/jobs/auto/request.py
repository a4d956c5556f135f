"""What the user says to the automatic job, and where it may read and write."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ...base.errors import AnimaError, require, require_choice
from ...base.files import require_file_name
from ...base.messages import say
from ...base.subjects import CHARACTER, STYLE, SUBJECT_KINDS
from ...data.sources.captions import require_typed

if TYPE_CHECKING:
    from ...data.sources.finding import Permit
    from ...training.settings import TrainSettings

_MAX_NAME = 40


def name_for(kind: str, trigger: str) -> str:
    """Name a LoRA after its trigger. A folder's name may be private, and this one is published."""
    name = re.sub(r"[^\w-]+", "_", unicodedata.normalize("NFC", trigger))[:_MAX_NAME].strip("_-")
    try:
        require_file_name(say("The name"), name)
    except AnimaError:
        return f"my_{kind}"
    return name


@dataclass(frozen=True)
class Request:
    folder: Path
    kind: str
    trigger: str = ""
    name: str = ""
    """Empty is the trigger word."""
    steps: int = 0
    """0 is the recipe's."""
    captioner: str = ""
    """A hub name or a folder. Empty takes the one that suits the images."""
    review: bool = False
    """Stop after writing captions."""
    force: bool = False
    """Pack the LoRA even if it has learned nothing."""
    each: bool = False
    """One LoRA for each subfolder, with `for_each_subfolder`."""
    one_subject: bool = False
    """Train the subfolders together, even if they look like different subjects."""
    keys: Mapping[str, Any] = field(default_factory=dict)
    """Run-file keys that override the recipe."""
    adjust: Callable[[TrainSettings], TrainSettings] = lambda settings: settings
    """Changes the settings that the recipe and the keys give."""

    def __post_init__(self) -> None:
        require_choice("The kind", self.kind, SUBJECT_KINDS)
        require_typed(self.trigger)
        object.__setattr__(self, "trigger", unicodedata.normalize("NFC", self.trigger.strip()))
        if self.each:
            require(
                not (self.trigger or self.name),
                say("Each subfolder's name is its trigger word and name. Give neither."),
            )
        require(
            bool(self.trigger) or self.each or self.kind == STYLE,
            say(
                "A {kind} needs a trigger word, which calls it up in prompts. Choose one that means nothing "
                "else, such as zorbo. Only a style can be always on.",
                kind=say("character") if self.kind == CHARACTER else say("concept"),
            ),
        )
        require(self.steps >= 0, say("The steps must be 1 or more, not {steps}.", steps=self.steps))
        if not self.each:
            object.__setattr__(self, "name", self.name.strip() or name_for(self.kind, self.trigger))
            require_file_name(say("The name"), self.name)


class Places(NamedTuple):
    runs: Path
    cache: Path
    zips: Path
    may_read: Permit | None = None
    may_edit: Callable[[Path], object] | None = None
    """Each raises for a path that is not allowed. None allows the dataset's folder."""

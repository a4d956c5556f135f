"""What the author of a published LoRA chooses."""

from __future__ import annotations

from dataclasses import dataclass

from ...base.files import require_file_name
from ...base.settings import Settings


@dataclass(frozen=True)
class PublishSettings(Settings):
    """An empty text keeps what the LoRA's metadata has."""

    trigger_word: str = ""
    """The words that call it up, between commas. Empty uses the LoRA's own."""
    title: str = ""
    """The heading of the model card, and what LoRA managers show. Empty uses the LoRA's own."""
    author: str = ""
    """Your name, as it should be shown."""
    description: str = ""
    """A few words on what it draws, for the model card and LoRA managers."""
    strip_tags: bool = False
    """Leave the dataset's tags and folder names out of the metadata. The trigger words stay."""
    name: str = ""
    """The published file's name. Empty keeps the LoRA's, so that the samples' workflows run here as they are."""

    def __post_init__(self) -> None:
        self._check()
        if self.name:
            require_file_name("The name", self.name)

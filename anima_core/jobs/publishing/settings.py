"""What the author of a published LoRA chooses."""

from __future__ import annotations

from dataclasses import dataclass

from ...base.files import require_file_name
from ...base.settings import Settings, Widget, setting
from ...data.sources.captions import require_typed


@dataclass(frozen=True)
class PublishSettings(Settings):
    """An empty text keeps what the LoRA's metadata has."""

    trigger_word: str = ""
    """The words that call it up, such as `knko, maidfit`. Put `|` between the triggers of different subjects. Empty
    uses the LoRA's own."""
    title: str = ""
    """The heading of the model card, and what LoRA managers show. Empty uses the LoRA's own."""
    author: str = ""
    """Your name, as it should be shown."""
    description: str = ""
    """A few words on what it draws, for the model card and LoRA managers."""
    strip_tags: bool = setting(True, widget=Widget(custom=True))
    """Leave the dataset's tags and their counts out of the metadata. The trigger words stay."""
    name: str = ""
    """The published file's name. Empty is the name that it was trained under, with no number or step."""
    force: bool = False
    """Publish it even if its scores say that it has learned nothing."""

    def __post_init__(self) -> None:
        self._check()
        require_typed(self.trigger_word)
        if self.name:
            require_file_name("The name", self.name)

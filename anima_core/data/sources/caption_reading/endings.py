"""Pairing a folder's images with their caption files, by the ending that follows an image's name."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cached_property

from ....base.paths import folded
from ..folders import Names

CAPTION_SUFFIXES = (".txt", ".caption", ".captions", ".cap", ".tags", ".tag", ".text", ".wd14")
_NOT_CAPTIONS = re.compile(
    r"_?(read_?me|licen[cs]e|copying|credits|change_?log|requirements|todo|notes?|info|urls?|links|sources?|logs?"
    r"|(sample|preview|validation|negative)?[ _-]?prompts?|samples?|classes|labels|(all|selected)?_?tags|captions"
    r"|trigger(s|[ _-]?words?)?|multiply|meta(data|_[a-z]+)?|dataset(_[a-z]+)?|config|说明|説明)"
    r"(\.[a-z]+)+|(read_?me|licen[cs]e|sample_prompts?)[ ._-].*"
)
"""Text files that people and other trainers keep in a dataset."""
_KIND_OF_CAPTION = re.compile(
    r"([ ._-]+(nl|natural|captions?|tags?|desc|description|prompt|text|meta|long|short|detailed|booru|danbooru|wd|wd14"
    r"|joy|joycaption|florence|blip|llava|qwen|gemini|gpt|vlm|llm|en|zh|cn|ja|jp|ko|old|orig|backup)\d*)+\.\w+"
)
_SEPARATOR = re.compile(r"[ ._-]")


def second_caption(name: str) -> tuple[str, str] | None:
    """Split a name such as `a_nl.txt` into an image's stem and an ending that is a word for a kind of caption."""
    starts = (match.start() for match in _SEPARATOR.finditer(name, 1))
    return next(((name[:at], name[at:]) for at in starts if _KIND_OF_CAPTION.fullmatch(name[at:].lower())), None)


class Endings:
    """The endings that a source's captions may have, the best first."""

    def __init__(self, caption_extension: str) -> None:
        bare = caption_extension.strip().lstrip("*")
        dotted = f".{bare.lstrip('.')}"
        literal = [] if bare.startswith(".") else [bare, caption_extension]
        self.asked = tuple(dict.fromkeys([dotted, *literal])) if bare.strip(".") else ()
        self.all = tuple(dict.fromkeys((*self.asked, *CAPTION_SUFFIXES)))
        self.is_chosen = bool(self.asked) and dotted.lower() != CAPTION_SUFFIXES[0]
        """Whether it is not the default, which stands for any of the usual endings."""


class CaptionFiles:
    """One folder's caption files. `images` names all of its images and videos, trained or not."""

    def __init__(self, listing: Collection[str], images: Iterable[str], endings: Endings) -> None:
        self._listing = listing
        self._endings = endings
        self._images = set(images)

    @cached_property
    def names(self) -> Names:
        return Names(self._listing)

    def caption_of(self, image: str) -> tuple[str | None, str]:
        """Return the name of an image's caption file, and its ending."""
        bases = os.path.splitext(image)[0], image
        for ending in self._endings.all:
            for base in bases:
                if (name := self.names.find(base + ending)) and name != image:
                    return name, ending
        return None, ""

    @cached_property
    def _bases(self) -> set[str]:
        return {folded(base) for image in self._images for base in (os.path.splitext(image)[0], image)}

    @cached_property
    def _unpaired(self) -> list[str]:
        """List the caption files that are not an image's name with one of the endings."""
        endings = tuple(map(folded, self._endings.all))
        suffixes = (*endings, *filter(None, (os.path.splitext(f"a{ending}")[1] for ending in endings)))

        def is_unpaired(name: str) -> bool:
            bases = (name.removesuffix(ending) for ending in endings if name.endswith(ending))
            return name.endswith(suffixes) and self._bases.isdisjoint(bases)

        return [name for name in self._listing if name not in self._images and is_unpaired(folded(name))]

    @cached_property
    def _second_captions(self) -> dict[str, tuple[str, str]]:
        """Find files such as `a_nl.txt` beside `a.png`, each with its image's name and its ending.

        `a_2.txt` is more likely left from a deleted image. So an ending counts only if it is a word for a kind of
        caption, or if it has no number and most images have it.
        """
        split = {}
        for name, key in zip(self._unpaired, map(folded, self._unpaired), strict=True):
            for start in (match.start() for match in _SEPARATOR.finditer(key)):
                if key[:start] in self._bases:
                    split[name] = key[:start], key[start:]
        uses = Counter(ending for _, ending in split.values())
        enough = max(2, len(self._images) / 2)
        return {
            name: (base, ending)
            for name, (base, ending) in split.items()
            if _KIND_OF_CAPTION.fullmatch(ending) or (uses[ending] >= enough and not re.search(r"\d", ending))
        }

    @cached_property
    def other_endings(self) -> dict[str, str]:
        """Map an image's folded name, without its suffix, to the ending of a caption that was not asked for."""
        return dict(self._second_captions.values())

    def base_of(self, name: str) -> str | None:
        """Return the folded name of the image that a file such as `a_nl.txt` is a second caption of."""
        return self._second_captions[name][0] if name in self._second_captions else None

    def without_image(self) -> list[str]:
        """List the captions that belong to no image."""
        lone = (name for name in self._unpaired if name not in self._second_captions)
        return [name for name in lone if not _NOT_CAPTIONS.fullmatch(folded(name))]

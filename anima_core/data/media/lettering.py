"""Fonts, colours and line wrapping for contact sheets and grids."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from PIL import ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

BACKGROUND, FRAME, TEXT, DIM, ALARM = "#202020", "#303030", "#e8e8e8", "#9a9a9a", "#ff8a70"
_SYSTEM_FONTS = (
    "msyh.ttc",
    "malgun.ttf",
    "Arial Unicode.ttf",
    "NotoSansCJK-Regular.ttc",
    "DejaVuSans.ttf",
    "arial.ttf",
)
_UNIFONT = str(Path(__file__).with_name("fonts") / "unifont.woff")
_LONGEST_LINE = 400


@lru_cache(maxsize=32)
def _font(name: str, size: int) -> ImageFont.FreeTypeFont | None:
    with suppress(OSError, ImportError):
        return ImageFont.truetype(name, size)
    return None


def _can_draw(font: ImageFont.FreeTypeFont, text: str) -> bool:
    """Whether the font has every character. It draws the same box for each one that it lacks."""
    box = bytes(font.getmask("\uffff"))
    return all(bytes(font.getmask(one)) != box for one in set(text) if not (one.isascii() or one.isspace()))


def font_for(text: str, size: int = 12) -> Font:
    """Choose a font for a text. Pillow's own has little beyond ASCII; the bundled Unifont has every script."""
    if text.isascii():
        return ImageFont.load_default(size)
    installed = (font for name in _SYSTEM_FONTS if (font := _font(name, size)) and _can_draw(font, text))
    return next(installed, None) or _font(_UNIFONT, size) or ImageFont.load_default(size)


def wrapped(text: str, font: Font, width: int, most: int) -> list[str]:
    """Wrap a text into at most `most` lines. The last ends in dots if text is left out."""
    lines = list[str]()
    rest = text
    while rest and len(lines) < most:
        line = rest[: min(width // 2, _LONGEST_LINE)].partition("\n")[0]
        while line and font.getlength(line + ("..." if len(lines) == most - 1 and line != rest else "")) > width:
            line = line.rpartition(" ")[0] if " " in line[-16:].strip() and most > 1 else line[:-1]
        lines.append(line)
        rest = rest[len(line) :].lstrip()
    return [*lines[:-1], lines[-1] + "..."] if rest else lines

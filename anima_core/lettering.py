"""Writing on the sheets that we draw."""

from __future__ import annotations

from contextlib import suppress

from PIL import ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

BACKGROUND, FRAME, TEXT, DIM, ALARM = "#202020", "#303030", "#e8e8e8", "#9a9a9a", "#ff8a70"
_WIDE_FONTS = ("msyh.ttc", "YuGothR.ttc", "Arial Unicode.ttf", "NotoSansCJK-Regular.ttc", "wqy-zenhei.ttc")
_LONGEST_LINE = 400


def font_for(text: str, size: int = 12) -> Font:
    """Pillow's own font has little beyond ASCII."""
    for name in () if text.isascii() else (*_WIDE_FONTS, "DejaVuSans.ttf", "arial.ttf"):
        with suppress(OSError, ImportError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)


def wrapped(text: str, font: Font, width: int, most: int) -> list[str]:
    """At most so many lines, of which the last ends in dots if text is left out."""
    lines, rest = list[str](), text
    while rest and len(lines) < most:
        line = rest[: min(width // 2, _LONGEST_LINE)].partition("\n")[0]
        while line and font.getlength(line + ("..." if len(lines) == most - 1 and line != rest else "")) > width:
            line = line.rpartition(" ")[0] if " " in line[-16:].strip() and most > 1 else line[:-1]
        lines.append(line)
        rest = rest[len(line) :].lstrip()
    return [*lines[:-1], lines[-1] + "..."] if rest else lines

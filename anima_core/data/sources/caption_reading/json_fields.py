"""Reading a caption from the fields of a tagger's, captioner's or downloader's JSON.

A field is trained if its name, or that of an object around it, says that it is caption text. Numbers, addresses,
hashes and a tool's bookkeeping are dropped. Any other text is left out and reported.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

from ....base.errors import require

MIN_SCORE = 0.35
"""The threshold of sd-scripts' WD14 tagger."""
_DEEPEST = 32


def _words(text: str) -> frozenset[str]:
    return frozenset(word.removesuffix("s") for word in text.split())


_LEADING = tuple(map(_words, "trigger activation|quality rating|count|character|series copyright|artist".split("|")))
"""The order of tags in Anima's own captions."""
_PROSE = _words("nl natural description desc summary sentence")
_TEXT = _words("caption text tag keyword nl description desc summary sentence 标签 描述 タグ キャプション")
_TOPICS = _words(
    "general species appearance environment subject object element people person style aesthetics medium scene "
    "setting background foreground location composition framing camera angle shot view lighting mood atmosphere "
    "pose action expression emotion gender age body face hair eye skin clothing clothes outfit attire accessories "
    "color colour feature attribute detail label concept weather day season safety natural alt"
).union(*_LEADING)
_QUALIFIERS = _words("name word art main extra other additional visual notable language token phrase time of and")
_SCORED = _words("tag general character rating copyright artist species label feature keyword")
_TAG_NAMES = ("tag", "name", "label")
_SCORE_NAMES = ("confidence", "score", "probability", "prob")
_BOOKKEEPING = _words(
    "id uid uuid url uri link href path file filename dir folder hash md5 sha sha1 sha256 phash checksum date "
    "timestamp created updated modified version model tagger captioner backend provider threshold score confidence "
    "format ext extension mime mimetype status error seed sampler uploader user username owner exif license licence "
    "schema"
)
_BOOKKEEPING_ALONE = _words("type category subcategory key lang language encoding mode role source by")
"""Bookkeeping as a whole name or as in `caption_type`, but not in `body_type` or `light_source`."""
_NOT_WANTED = _words(
    "negative neg uc undesired removed rejected excluded exclude dropped blacklist invalid banned locked old previous "
    "original backup system instruction reasoning thinking commentary"
)

_ADDRESS = re.compile(
    r"(?<![A-Za-z0-9])(?:[a-z][a-z0-9]{1,9}://|www\.(?=\w)|data:\w+/)[!#-+\--:=?-~]*[\w/=]", re.IGNORECASE | re.ASCII
)
_NOT_TEXT = re.compile(
    r"""(\w+[:-])?(?=[a-f-]*\d)[0-9a-f-]{16,} | (?=\D*\d)[a-z0-9+/]{32,}={0,2}  # hashes
    | \#[0-9a-f]{6}([0-9a-f]{2})?
    | \d{2,}\s*[x×*]\s*\d{2,}(\s*px)? | [\d.,]+\s*(px|pixels|[kmg]i?b|bytes)
    | \d{4}-\d\d-\d\d([t ][\d:.+z -]+)?
    | ([a-z]:[\\/]|\\\\\w|~/|\.\.?[\\/]|/[\w.-]+/).*
    | (\S+|[^,]{0,255}[\\/][^,]{0,255})
      \.(png|jpe?g|webp|avif|gif|bmp|tiff?|jxl|heic|mp4|webm|mov|txt|json|npz|onnx|safetensors)
    | [\w.+-]+@[\w-]+\.[a-z.]{2,} | [\w.-]+\.(com|net|org|us|jp|io)/\S*""",
    re.IGNORECASE | re.VERBOSE,
)
_NO_CONTENT = re.compile(r"[\d\s.,:+-]*|[a-z]|true|false|none|null|n/a|[{\[].*[}\]]", re.IGNORECASE | re.DOTALL)
"""Such as a count, a one-letter rating or embedded JSON. Among tags, `2024` and `v` are words."""


class Role(Enum):
    UNKNOWN = auto()
    CAPTION = auto()
    BOOKKEEPING = auto()
    NOT_WANTED = auto()


class _Field(NamedTuple):
    keys: tuple[str, ...]
    text: str
    role: Role


class Caption(NamedTuple):
    caption: str
    tags: str
    """The text of all the other fields."""
    left_out: tuple[str, ...]


@lru_cache(maxsize=4096)
def _words_in(key: str) -> tuple[str, ...]:
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).lower())
    return tuple(word.removesuffix("s") for word in words if not word.isdigit())


@lru_cache(maxsize=4096)
def _role(key: str, outer: Role) -> Role:
    words = _words_in(key)
    if not words or words == ("from", "path"):  # tags that were taken from a folder's name
        return outer
    others = set(words) - _TEXT
    is_bookkeeping = bool(_BOOKKEEPING.intersection(words) or (others and others <= _BOOKKEEPING_ALONE))
    if outer is Role.UNKNOWN and words in (("source",), ("category",)):  # it may be a site, or a series
        return outer
    if is_bookkeeping and words[-1] not in _TEXT:
        return Role.BOOKKEEPING
    if outer is Role.NOT_WANTED or _NOT_WANTED.intersection(words if words[0] in _TEXT else words[:1]):
        return Role.NOT_WANTED
    is_topic = _TOPICS.intersection(words) and others <= _TOPICS | _QUALIFIERS
    if is_topic or words[-1] in _TEXT or words[0] in ("caption", "tag"):
        is_doubtful = is_bookkeeping or outer is Role.BOOKKEEPING or {"prompt", "length"}.intersection(words)
        return Role.NOT_WANTED if is_doubtful else Role.CAPTION
    return outer


def _scores(value: Any) -> dict[str, float]:
    """Read tags with their scores, from `{tag: score}`, `[[tag, score]]` or `[{"name": tag, "score": score}]`."""

    def pair(entry: Any) -> Any:
        if not isinstance(entry, dict):
            return entry
        entry = {key.lower(): value for key, value in entry.items()}
        return [next((entry[key] for key in keys if key in entry), None) for keys in (_TAG_NAMES, _SCORE_NAMES)]

    pairs = list(value.items() if isinstance(value, dict) else map(pair, value))
    if not all(isinstance(one, list | tuple) and len(one) == 2 for one in pairs):
        return {}
    return dict(pairs) if all(isinstance(tag, str) and isinstance(score, int | float) for tag, score in pairs) else {}


def _scored_fields(scores: dict[str, float], keys: tuple[str, ...], role: Role) -> Iterator[_Field]:
    is_trusted = role is Role.CAPTION and all(0 <= score <= 1 for score in scores.values())
    role = Role.CAPTION if is_trusted else Role.NOT_WANTED
    if "rating" in _words_in(keys[-1]):
        yield _Field(keys, max(scores, key=scores.__getitem__), role)
        return
    for tag, score in scores.items():
        if score >= MIN_SCORE:
            yield _Field(keys, tag, role)
        elif score:
            yield _Field((*keys[:-1], f"{keys[-1]} (scores under {MIN_SCORE})"), tag, Role.NOT_WANTED)


def _fields(value: Any, keys: tuple[str, ...], role: Role, depth: int = 0) -> Iterator[_Field]:
    require(depth <= _DEEPEST, "it is nested too deeply.")
    words = _words_in(keys[-1]) if keys else ()
    if isinstance(value, str):
        is_spaced = words[:2] == ("tag", "string") and "," not in value  # Danbooru's
        yield from (_Field(keys, text, role) for text in (value.split() if is_spaced else [value]))
    elif not isinstance(value, dict | list):
        return
    elif _SCORED.intersection(words) and (scores := _scores(value)):
        yield from _scored_fields(scores, keys, role)
    elif (
        not keys
        and len(scores := _scores(value)) > 2
        and all(_role(tag, role) is not Role.BOOKKEEPING for tag in scores)
    ):
        yield from _scored_fields(scores, ("tags",), Role.CAPTION)
    elif isinstance(value, list):
        for part in value:
            yield from _fields(part, keys, role, depth + 1)
    else:
        for key, part in value.items():
            yield from _fields(part, (*keys, key), _role(key, role), depth + 1)


def _text_of(field: _Field) -> str:
    """Return a field's text without addresses, or nothing if it is not caption text."""
    text = field.text.encode(errors="replace").decode().replace("\r\n", "\n")
    if _ADDRESS.search(text):
        text = re.sub(r" {2,}", " ", _ADDRESS.sub("", text)).strip(" ,")
    bare = text.strip()
    is_plain = field.role is Role.CAPTION and _TEXT.intersection(_words_in(field.keys[-1]))
    if _NOT_TEXT.fullmatch(bare) or (not is_plain and _NO_CONTENT.fullmatch(bare)):
        return ""
    return "" if field.role is Role.BOOKKEEPING and len(bare.split()) < 4 else text


def _rank(field: _Field) -> int:
    for words in map(_words_in, reversed(field.keys)):
        if _PROSE.intersection(words):
            return len(_LEADING) + 1
        for rank, names in enumerate(_LEADING):
            if names.intersection(words):
                return rank
    return len(_LEADING)


def _is_named(field: _Field, *names: str) -> bool:
    return len(field.keys) == 1 and field.keys[0].strip().lower() in names


def read_fields(record: Any, joiner: str, plain_first: bool = False) -> Caption:
    """Gather a record's caption text. With `plain_first`, a record with `caption` or `tags` gives only those."""
    fields = [field._replace(text=text) for field in _fields(record, (), Role.UNKNOWN) if (text := _text_of(field))]
    first = next((field.keys for field in fields if _is_named(field, "caption", "text")), None)
    plain = [field for field in fields if field.keys == first or _is_named(field, "tags")]
    trained = plain if plain_first and plain else [field for field in fields if field.role is Role.CAPTION]
    trained = trained or [field for field in fields if _is_named(field, "prompt")]  # else it may be the captioner's
    lines = [field.text for field in trained if field.keys == first]
    if len(plain) == len(fields):
        return Caption("\n".join(lines), joiner.join(field.text for field in plain if field.keys != first), ())

    def parts(text: str) -> list[str]:
        return list(filter(None, map(str.strip, re.split(f"\n|{re.escape(joiner.strip() or joiner)}", text))))

    seen = {part for line in lines for part in parts(line)}
    tags = []
    for field in sorted((field for field in trained if field.keys != first), key=_rank):
        if (_is_named(field, "tags") and len(trained) == len(plain)) or not seen.issuperset(parts(field.text)):
            tags.append(field.text)
            seen.update(parts(field.text))
    missing = (".".join(field.keys) for field in fields if not seen.issuperset(parts(field.text)))
    left_out = tuple(dict.fromkeys(name.encode(errors="replace").decode() for name in missing))
    return Caption("\n".join(lines), joiner.join(tags), left_out)

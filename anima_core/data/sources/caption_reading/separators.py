"""Noticing a list of tags that the caption separator does not split. Sentences have commas and spaces too."""

from __future__ import annotations

import re

from ..captions import CaptionSettings

_CJK_COMMAS = "，、､﹐﹑"
_MARKS = f"{_CJK_COMMAS}；;|｜\t/,"
_HAN, _HIRAGANA, _KATAKANA = "\u3400-\u9fff", "\u3040-\u309f", "\u30a0-\u30ff\uff66-\uff9f"
_CJK = re.compile(f"[{_HAN}{_HIRAGANA}{_KATAKANA}]")
_CJK_CLAUSE = re.compile(
    rf"[了着著在是她他它这這那有].|[了]$|[{_HAN}{_KATAKANA}][はがをにで]|(です|ます|ている|てい|して|した|った)$|요$|니다$"
)
_SENTENCE_END = re.compile(r"[。．！？]|\w\w[.!?](\s|$)")
_CLAUSE_START = re.compile(r"(a|an|the|she|he|it|they|this|there|her|his|and|but|while|which|who|with)\s", re.I)
_FUNCTION_WORDS = frozenset(
    "a an the of in on at by to for from with and or is are was has her his their as wearing holding".split()
)
_BOORU_TAG = re.compile(r"\d\+?(girl|boy|other)s?|solo|\S*[^\W_]_[\w(]\S*")
_MAX_WORDS = 4
_MAX_CJK_LETTERS = 6
_MOST = 0.75


def _is_tag(part: str) -> bool:
    letters = len(_CJK.findall(part)) - len(re.findall(f"[{_KATAKANA}]", part)) / 2
    if letters > _MAX_CJK_LETTERS or len(part.split()) > _MAX_WORDS:
        return False
    return not (_CLAUSE_START.match(part) or _CJK_CLAUSE.search(part))


def _is_list(text: str, parts: list[str], is_alone: bool) -> bool:
    parts = [part for part in map(str.strip, parts) if re.search(r"[^\W\d_]", part)]
    tags = list(filter(_is_tag, parts))
    if len(parts) < 3:
        is_short = all(len(_CJK.findall(part)) < 4 for part in parts)  # a clause often has just four
        return is_alone and len(tags) == 2 and is_short and not _SENTENCE_END.search(text)
    if _BOORU_TAG.fullmatch(parts[0]) and len(tags) >= 2:
        return True
    if _SENTENCE_END.search(text):  # it may be tags and then a sentence
        return len(parts) >= 6 and all(map(_is_tag, parts[:5]))
    return len(tags) >= _MOST * len(parts)


def _is_spaced_list(text: str, is_alone: bool) -> bool:
    words = text.split()
    if sum(bool(_CJK.search(word)) for word in words) > len(words) / 2:
        is_punctuated = re.search(f"[{_CJK_COMMAS}。；：「]", text)
        return is_alone and len(words) >= 3 and not is_punctuated and _is_list(text, words, is_alone)
    booru = [bool(_BOORU_TAG.fullmatch(word)) and not word.startswith("score_") for word in words]
    is_prose = not _FUNCTION_WORDS.isdisjoint(text.lower().split()) or bool(_SENTENCE_END.search(text))
    if is_prose or not is_alone:
        return sum(booru) >= (max(3, len(words) / 2) if is_prose else 3)
    has_count = any(is_booru and "_" not in word for word, is_booru in zip(words, booru, strict=True))
    return sum(booru) >= 2 or (has_count and len(words) >= 3) or (any(booru[1:]) and len(words) >= 4 and text.islower())


def other_separator(caption: str, settings: CaptionSettings) -> str:
    """Return what stands between tags that would be shuffled or dropped as one, or nothing if there are none."""
    if not settings.by_tag:
        return ""
    if settings.wildcards:
        caption = re.sub(r"\{([^{}|]*)\|[^{}]*\}", r"\1", caption)
    for mark in filter(None, (settings.keep_separator, settings.group_separator)):
        caption = caption.replace(mark, settings.separator)
    for pieces in map(settings.tags, caption.split("\n")):
        is_alone = len(pieces) == 1
        for piece in pieces:
            marks = [mark for mark in (_MARKS if is_alone else _CJK_COMMAS) if mark in piece]
            if marks:
                mark = max(marks, key=piece.count)
                parts = re.split(f"[{_CJK_COMMAS}]" if mark in _CJK_COMMAS else re.escape(mark), piece)
                if _is_list(piece, parts, is_alone and mark in _CJK_COMMAS):
                    return mark
            if (is_alone or piece.count("_") > 2) and _is_spaced_list(piece, is_alone):
                return "\u3000" if piece.count("\u3000") > piece.count(" ") else " "
    return ""

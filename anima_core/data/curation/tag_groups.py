"""What a booru tag is about, by its words. The rules are model-labelled, and the first that matches counts."""

from __future__ import annotations

import re
from functools import lru_cache

from ..captioning.tags import spelled
from ..sources.weights import unescaped

WATERMARK = "watermark"
TEXT = "text"
PEOPLE = "several people"
SHEET = "sheet"
FEATURES = ("hair", "eyes", "body")
"""The groups that belong to a character, whatever it wears and does."""
_MAX_WORDS = 4


def _any_of(words: str) -> str:
    """Words between spaces, in which `_` stands for a space."""
    return f"(?:{'|'.join(words.split()).replace('_', ' ')})"


def _ending_in(words: str) -> str:
    return rf"(?:.+[ -])?{_any_of(words)}(?:e?s)?"


_RULES = (
    (WATERMARK, _ending_in("watermark signature username web_address dated")),
    (WATERMARK, r"(artist|copyright|company|character) name|((artist|patreon|twitter|pixiv|weibo|fanbox) )?logo"),
    (TEXT, _ending_in("text subtitle subtitled speech_bubble thought_bubble") + "|text focus"),
    (PEOPLE, r"([2-9]\+?|multiple )(girls|boys|others)|couple|crowd|everyone"),
    (SHEET, _any_of("multiple_views turnaround expressions comic [2-9]koma collage split_screen")),
    (SHEET, "(reference|character|model|expression|sprite) (sheet|chart)"),
    ("expression", _ending_in("smile grin smirk blush frown pout tear mouth tongue_out teeth sweatdrop expression")),
    ("expression", _any_of("angry sad happy surprised embarrassed crying laughing expressionless smug parted_lips")),
    ("expression", r"(closed|half-closed|narrowed|empty|rolling) eyes|one eye closed|wide-eyed|[:;][3a-z<>]"),
    ("pose", r"(looking|holding|leaning|facing|from|on|covering|adjusting|hands?|arms?|legs?) (?!warmer|band).+"),
    ("pose", _any_of("standing sitting lying kneeling squatting walking running jumping holding waving sleeping v")),
    ("pose", _any_of("upper_body full_body cowboy_shot portrait close-up profile head_tilt dutch_angle all_fours")),
    ("pose", r"(crossed|outstretched|spread|raised) (arm|leg|hand)s?|.+ pose"),
    ("clothes", _ending_in("shirt skirt dress jacket coat sweater hoodie hood vest cape cloak robe kimono suit top")),
    ("clothes", _ending_in("uniform apron armor swimsuit bikini leotard bodysuit pants shorts jeans clothes")),
    ("clothes", _ending_in("sleeve sleeveless glove sock thighhigh pantyhose shoe boot sandal footwear heel warmer")),
    ("clothes", _ending_in("hat cap headwear headdress helmet crown scarf necktie bowtie neckerchief collar choker")),
    ("clothes", _ending_in("ribbon bow belt frill jewelry earring necklace bracelet glasses eyewear mask bag")),
    ("clothes", _ending_in("ornament hairband hairclip scrunchie hair_flower headphones fake_animal_ear maid")),
    ("pose", r"(wet|floating) hair"),
    ("hair", _ending_in("hair bangs ponytail twintail braid sidelock ahoge bun drill cut side_up updo bald")),
    ("hair", r"hair (between|over|intakes|rings|flaps).*"),
    ("body", r"(mole|scar) (under|on|across) .+"),
    ("eyes", _ending_in("eye pupil sclera heterochromia eyelash eyebrow tsurime tareme")),
    ("body", _ending_in("ear horn tail wing skin fur fang mole freckle scar breast chest halo beard mustache")),
    ("body", r"dark-skinned .+|(cat|fox|dog|wolf|demon|dragon|rabbit) (girl|boy)"),
    ("body", _any_of("elf tan muscular animal_ear_fluff facial_mark")),
    ("place", _ending_in("background indoor outdoor room bedroom kitchen street city cityscape building")),
    ("place", _ending_in("sky cloud day night sunset beach ocean water forest tree grass field mountain snow rain")),
    ("place", _ending_in("scenery nature garden park road window wall floor bed couch chair table desk")),
)
_COMPILED = [(group, re.compile(pattern)) for group, pattern in _RULES]


@lru_cache(1 << 16)
def plain(tag: str) -> str:
    """The form that all spellings of a tag share."""
    return spelled(unescaped(tag))


@lru_cache(1 << 16)
def group_of(tag: str) -> str:
    """It is empty for any other tag, and for a part of a sentence."""
    tag = plain(tag)
    if len(tag.split()) > _MAX_WORDS or re.search(r"\b(an?|the|with|has|is|and|no)\b", tag):
        return ""
    return next((group for group, pattern in _COMPILED if pattern.fullmatch(tag)), "")

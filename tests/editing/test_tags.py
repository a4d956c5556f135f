import random

import pytest

from anima_core.data.editing.tags import renamed, shared_tags, tags_of, with_tags, without_tags
from anima_core.data.sources.captions import CaptionSettings

PLAIN, MARKED = CaptionSettings(), CaptionSettings(keep_separator="|||", group_separator=";;;")


@pytest.mark.parametrize(
    ("caption", "left"),
    [
        ("x, a,b , long x", "a,b , long x"),
        ("a, x, x", "a"),
        ("a, x ||| b", "a ||| b"),
        ("x ||| b", "||| b"),
        ("a, x\nx, b", "a\nb"),
        ("a;;;x, b", "a, b"),
        ("a, x;;;b", "a, b"),
        ("x", ""),
    ],
)
def test_removing_a_tag_leaves_the_rest_as_written(caption, left):
    assert without_tags(caption, ["x"], MARKED) == left


def test_adding_and_renaming():
    assert with_tags("a, b,", ["b", "c"], PLAIN) == "a, b, c" and with_tags("", ["c"], PLAIN, first=True) == "c"
    assert with_tags("a\nc, b", ["c"], CaptionSettings(wildcards=True), first=True) == "c, a\nc, b"
    assert renamed("a,x , x ray", "x", r"\1 (y)", PLAIN) == r"a,\1 (y) , x ray"
    assert renamed("x, a, y", "x", "y", PLAIN) == "a, y"


@pytest.mark.parametrize("wording", [PLAIN, MARKED, CaptionSettings(separator=" "), CaptionSettings(separator=". ")])
def test_only_the_named_tags_change(wording):
    rng, marks = random.Random(0), [wording.separator, wording.joiner, "\n", *filter(None, [wording.keep_separator])]
    for _ in range(200):
        caption = "".join(rng.choice("abcd") + rng.choice(marks) for _ in range(rng.randrange(5))) + "e"
        tags = tags_of(caption, wording)
        assert tags_of(without_tags(caption, ["a", "e"], wording), wording) == [t for t in tags if t not in "ae"]
        assert tags_of(with_tags(caption, ["a"], wording), wording) == list(dict.fromkeys([*tags, "a"]))


def test_shared_tags_are_the_characters_own():
    captions = [
        ["zork", "safe", "1girl", "solo", "blue eyes", *["hat"] * (n < 8), *["smile"] * (n < 6)] for n in range(10)
    ]
    assert shared_tags([*captions, [], [], []], "") == shared_tags(captions, "zork") == ["blue eyes", "hat"]
    assert not shared_tags(captions[:4], "")

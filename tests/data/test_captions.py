import random
from collections import Counter
from dataclasses import replace

import pytest

from anima_core.base.errors import AnimaError
from anima_core.data.sources.captions import CaptionSettings, without_underscores
from anima_core.families.prompts import EMPHASIS, parse_caption, parse_prompt

TAGS = "one, two, three, four, five, six"


@pytest.mark.parametrize(
    ("settings", "caption", "want"),
    [
        ({}, "a,b ,  {c|d}\nsecond", ["a,b ,  {c|d}\nsecond"]),
        ({"prefix": "best,", "suffix": ", safe"}, "a", ["best, a , safe"]),
        ({"trigger": "sks"}, "a dog", ["sks, a dog"]),
        ({"trigger": "sks"}, "a sks dog", ["a sks dog"]),
        ({"trigger": "sks"}, "two masks", ["sks, two masks"]),
        ({"trigger": "sks", "prefix": "best,"}, "photo of [trigger]", ["best, photo of sks"]),
        ({"trigger": "ミク"}, "青い髪のミクの絵", ["青い髪のミクの絵"]),
        ({"trigger": "c++ (x)"}, "", ["c++ (x)"]),
        ({"keep_separator": "|||"}, "a, b ||| c ||| d", ["a, b, c, d"]),
        ({"group_separator": ";;;"}, "a, sky;;;cloud", ["a, sky,cloud"]),
        ({"tag_dropout": 1, "keep_tags": 2, "variants": 1}, TAGS, ["one, two"]),
        ({"tag_dropout": 1, "trigger": "sks", "variants": 1}, "a, sks dog", ["sks"]),
        ({"tag_dropout": 1, "keep_tags": 1, "separator": ".", "variants": 1}, "A, b. C.", ["A, b"]),
        ({"wildcards": True, "prefix": "p", "variants": 1}, "a\n\nb {{c}}\nd", ["p a", "p b {c}", "p d"]),
        ({"wildcards": True}, "", [""]),
        (
            {"clean_underscores": True, "trigger": "my_girl", "prefix": "p_q"},
            "my_girl, red_hat",
            ["p_q my_girl, red hat"],
        ),
    ],
)
def test_texts(settings, caption, want):
    assert list(CaptionSettings(**settings).texts(caption)) == want


def test_underscore_clean_up_spares_score_tags_and_emoticons():
    spared = "score_9, score_8_up, ^_^, >_<, o_o, 0_0, @_@, (o)_(o), <|>_<|>, ._., =_=, +_-, ||_||, ;_;, T_T, 6_9"
    assert without_underscores(spared) == spared
    cleaned = without_underscores("long_hair,score_7, c.c._(cosplay), high_score_1, v_arms ^_^, {a_cat|x_x}, 青い_髪")
    assert cleaned == "long hair,score_7, c.c. (cosplay), high score 1, v arms ^_^, {a cat|x_x}, 青い 髪"


def test_shuffle_keeps_both_ends_and_groups():
    settings = CaptionSettings(shuffle=True, keep_separator="|||", group_separator=";;;", variants=30)
    texts = settings.texts("first, second ||| a, b;;;c, d ||| last")
    assert len(set(texts)) == 6
    assert all(text.startswith("first, second, ") and text.endswith(", last") and "b,c" in text for text in texts)


def test_tag_dropout_has_its_rate():
    texts = CaptionSettings(tag_dropout=0.25, variants=1000).texts(TAGS)
    assert all(
        count == pytest.approx(750, abs=50) for count in Counter(", ".join(texts).split(", ")).values() if count > 9
    )
    assert len(set(texts)) > 30


def test_every_line_and_choice_comes_equally_often():
    texts = CaptionSettings(wildcards=True, variants=12).texts("{a|b|c} {x|y}\nplain")
    assert Counter(" ".join(texts).split()) == {"a": 2, "b": 2, "c": 2, "x": 3, "y": 3, "plain": 6}
    assert CaptionSettings(wildcards=True, shuffle=True).plain_text("{a|b}, c, d\nother") == "a, c, d"


@pytest.mark.parametrize("bad", [{"variants": 0}, {"variants": 10**6}, {"tag_dropout": 2}, {"keep_tags": -1}])
def test_impossible_settings_are_refused(bad):
    with pytest.raises(AnimaError, match="must be"):
        CaptionSettings(**bad)


@pytest.mark.parametrize("seed", range(30))
def test_any_variant_has_the_kept_tags_first_and_invents_none(seed):
    rng = random.Random(seed)
    tags = [f"{rng.choice(['tag ', '(x) ', '猫', ':', '|'])}{number}" for number in range(rng.randint(1, 30))]
    caption = "".join(tag + rng.choice([", ", ",", " ,  ", ",,", ",\n", "\n"]) for tag in tags)
    keep, dropout = rng.randint(0, 4), rng.choice([0, 0.1, 0.9])
    settings = CaptionSettings("sks", keep_tags=keep, shuffle=not dropout or rng.random() < 0.5, tag_dropout=dropout)
    texts = settings.texts(caption)
    assert len(texts) == 8 and replace(settings, variants=20).texts(caption)[:8] == texts
    for trigger, *got in (text.split(", ") for text in texts):
        assert trigger == "sks" and got[:keep] == tags[:keep] and len(set(got)) == len(got)
        assert set(got) <= set(tags) if dropout else set(got) == set(tags)
        assert settings.shuffle or got == [tag for tag in tags if tag in got]


def noise(rng, pieces):
    return "".join(rng.choices(pieces, k=rng.randint(0, 40)))


@pytest.mark.parametrize("seed", range(10))
def test_no_caption_breaks_the_parser(seed):
    rng = random.Random(seed)
    for _ in range(100):
        caption = noise(rng, [*"{}|,_ \n\\()aé猫🌸", "|||", ";;;", "[trigger]", "score_9"])
        flags = {name: rng.random() < 0.5 for name in ("shuffle", "wildcards", "clean_underscores")}
        settings = CaptionSettings(
            rng.choice(["", "\\1(", "sks"]), keep_separator="|||", group_separator=";;;", **flags
        )
        texts = settings.texts(caption)
        assert texts == settings.texts(caption) and all(settings.trigger in text for text in texts)
        assert CaptionSettings().texts(caption) == (caption,)
        assert without_underscores(caption).replace("_", " ") == caption.replace("_", " ")


def random_prompt(rng, weight=1.0, depth=0):
    """A well-formed prompt, and the weight of each of its letters."""
    prompt, weights = "", []
    for _ in range(rng.randint(1, 4)):
        if depth < 4 and rng.random() < 0.4:
            stated = rng.choice([None, round(rng.uniform(-2, 2), 2)])
            inner, inner_weights = random_prompt(rng, weight * EMPHASIS if stated is None else stated, depth + 1)
            prompt, weights = f"{prompt}({inner}{'' if stated is None else f':{stated}'})", weights + inner_weights
        else:
            word = rng.choice(["a b", "猫", "\\(x\\)", ", ", ":d"])
            prompt, weights = prompt + word, weights + [(letter, weight) for letter in word.replace("\\", "")]
    return prompt, weights


@pytest.mark.parametrize("seed", range(10))
def test_a_prompt_parses_to_the_weights_that_it_was_built_from(seed):
    rng = random.Random(seed)
    for prompt, want in (random_prompt(rng) for _ in range(100)):
        assert [(letter, weight) for text, weight in parse_prompt(prompt) for letter in text] == want


@pytest.mark.parametrize("seed", range(10))
def test_no_prompt_loses_a_word_and_a_caption_is_always_literal(seed):
    rng = random.Random(seed)
    for text in (noise(rng, [*"(()):\\ ,", ":1.5", "猫", "word"]) for _ in range(200)):
        pieces = parse_prompt(text)
        assert all("".join(piece.text for piece in pieces).count(word) == text.count(word) for word in ("猫", "word"))
        assert all(piece.text and piece.weight > 0 for piece in pieces)
        literal = text.replace("\\(", "(").replace("\\)", ")")
        assert parse_caption(text) == [(literal, 1)] * bool(text)

"""Which prompts are drawn, and which images they are compared with."""

import pytest

from anima_core import AnimaError, Buckets, EvaluationSettings, Source, scan
from anima_core.data.sources.captions import CaptionSettings
from anima_core.evaluation.scoring import probes
from anima_core.evaluation.scoring.probes import CAPTION, SETTING, UNRELATED, suite_for
from anima_core.families.anima.family import ANIMA
from anima_core.families.anima.toy_profile import TOY_PROFILE

from ..helpers import put


@pytest.fixture
def source(tmp_path):
    def make(name, captions, trigger="", size=64, **options):
        for number, caption in enumerate(captions):
            put(tmp_path / name / f"{number}.png", caption=caption)
        return Source(tmp_path / name, Buckets((size, size)), captions=CaptionSettings(trigger), **options)

    return make


@pytest.fixture
def suite_of(observer):
    def suite_of(*sources, **settings):
        return suite_for(ANIMA, ANIMA.profile(), scan(sources), EvaluationSettings(**settings), observer.note)

    return suite_of


def texts(suite, kind, trigger=None):
    prompts = (p.prompt.prompt for p in suite.probes if p.kind == kind and trigger in (None, p.trigger))
    return [prompt.removeprefix("safe, ") for prompt in prompts]


def test_the_subject_goes_into_settings_that_the_captions_lack(source, suite_of):
    suite = suite_of(source("a", ["a toadstool on a black background"] * 3, "toadstool"))
    assert texts(suite, SETTING)[:2] == [
        "a toadstool, sitting, on a sunny beach",
        "a toadstool, raincoat, on a white background",
    ]
    assert "sitting" in suite.probes[0].asked and "a toadstool" not in suite.probes[0].asked
    assert not any("black" in text for text in texts(suite, SETTING))
    assert set(texts(suite, CAPTION)) == {"a toadstool on a black background"}
    assert len({p.prompt.seed for p in suite.probes}) == len(suite.probes) and suite.prompts[0].width == 64


@pytest.mark.parametrize(
    ("caption", "subject"),
    [
        ("A simple, flat drawing of a fox on a grey background.", "A simple, flat drawing of a fox"),
        ("A small, round, red robot stands in a sunny, green park.", "A small, round, red robot stands"),
        ("On a table sits a red teapot.", "On a table sits a red teapot"),
        ("In a dim room, a snow leopard sleeps.", "a snow leopard sleeps"),
        (
            "The image is a cartoon. It shows a knight. The background is blue.",
            "The image is a cartoon. It shows a knight",
        ),
        ("a woman in a red dress in a forest, at the edge of a lake", "a woman in a red dress, at the edge of a lake"),
        ("A man with a sea turtle on a beach. He smiles.", "A man with a sea turtle. He smiles"),
        ("masterpiece, no humans, night sky, snow leopard, knight", "masterpiece, no humans, snow leopard, knight"),
    ],
)
def test_a_prompt_keeps_its_captions_subject(source, suite_of, caption, subject):
    assert (
        texts(suite_of(source("a", [caption], "zorbo")), SETTING)[0]
        == f"zorbo, {subject}, sitting, on a black background"
    )


@pytest.mark.parametrize(
    ("tag", "rating", "against"),
    [
        ("smile", "safe", "sensitive, nsfw, explicit"),
        ("sensitive", "sensitive", "nsfw, explicit"),
        ("rating:questionable", "nsfw", "explicit"),
        ("Explicit", "explicit", "jpeg artifacts"),
    ],
)
def test_prompts_keep_their_captions_rating(source, suite_of, tag, rating, against):
    suite = suite_of(source("a", [f"1girl, hat, coat, {tag}", "1boy, cap", "no humans, ship"], "zuno"))
    for prompt in suite.prompts:
        is_its_own = "hat, coat" in prompt.prompt
        assert ANIMA.prompts.rating_of(prompt.prompt) == (rating if is_its_own else "safe")
        assert ("safe" in prompt.prompt) == (rating == "safe" or not is_its_own)
        assert prompt.negative_prompt.endswith(against if is_its_own else "sensitive, nsfw, explicit")
    assert sum("hat, coat" in prompt.prompt for prompt in suite.prompts) >= 4


def test_a_caption_that_names_a_minor_is_drawn_only_if_it_is_safe(source, suite_of):
    suite = suite_of(source("a", ["sensitive, school_uniform", "child, kite"], "zuno"))
    assert set(texts(suite, CAPTION)) == {"zuno, child, kite"} and not any("school" in p.prompt for p in suite.prompts)
    assert set(texts(suite_of(source("b", ["sensitive, teen"], "zuno")), CAPTION)) == {"zuno"}


def test_tags_keep_the_characters_looks_and_lose_the_place(source, suite_of):
    captions = [f"1girl, hat, smile, {pose}, red eyes, indoors, white background" for pose in ("sit", "run", "lie")]
    suite = suite_of(source("a", captions, "rin (fate)", size=1024))
    assert texts(suite, SETTING)[0] == r"rin \(fate\), 1girl, hat, smile, red eyes, sitting, on a black background"
    assert (suite.prompts[0].width, suite.prompts[0].scale) == (512, 4)


def test_own_prompts_are_sorted_by_their_triggers(source, suite_of, observer):
    sources = source("a", ["smile"] * 2, "zuno"), source("b", ["frown"] * 2, "brix")
    suite = suite_of(*sources, prompts=("[trigger] in rain", "Zuno asleep", "zunology", "a dog", "a cat"), images=2)
    assert texts(suite, SETTING, "zuno") == ["zuno in rain", "Zuno asleep"]
    assert texts(suite, SETTING, "brix") == ["brix in rain"] * 2
    assert set(texts(suite, UNRELATED)) == {"zunology", "a dog", "a cat"} and not observer.notes
    suite = suite_of(*sources, prompts=("zuno asleep",))
    assert "gets built-in prompts" in observer.text and "drift is measured on built-in" in observer.text
    assert texts(suite, SETTING, "brix")[0].startswith("brix, frown") and texts(suite, UNRELATED)


def test_a_built_in_prompt_that_has_the_trigger_measures_no_drift(source, suite_of):
    assert not any("owl" in text for text in texts(suite_of(source("a", ["big"], "owl")), UNRELATED))


@pytest.mark.parametrize("profile", [ANIMA.profile(), TOY_PROFILE])
def test_drift_is_not_measured_on_prompts_that_preservation_holds_still(profile):
    assert len(set(profile.unrelated)) >= 12 and not set(profile.unrelated) & set(profile.preserved)


def test_each_kind_is_asked_for_what_it_should_leave_open(source, suite_of):
    def asked(kind, trigger="zuno"):
        return " ".join(texts(suite_of(source("a", ["1girl, hat"] * 2, trigger), kind=kind), SETTING))

    assert "sitting" in asked("character") and "raincoat" in asked("character")
    assert "sitting" not in asked("concept") and "raincoat" in asked("concept")
    assert "zuno, maid, 1girl, hat, sitting" in asked("character", "zuno, maid")
    assert "raincoat" not in asked("character", "zuno, maid")
    assert "hat" not in asked("style") and "zuno, no humans" in asked("style")


def test_without_any_trigger_all_images_count(source, suite_of, observer):
    captions = [f"1girl, solo, long hair, {more}" for more in ("hat", "coat", "[trigger]")]
    suite = suite_of(source("a", captions), prompts=("[trigger], a ship",))
    assert suite.triggers == ("",) and len(suite.references) == 3 and "no trigger_word" in observer.text
    assert texts(suite, SETTING)[0] == "a ship" and not any("[" in prompt.prompt for prompt in suite.prompts)


def test_only_trained_images_are_compared_and_a_large_dataset_is_capped(source, suite_of, observer, monkeypatch):
    sources = source("a", ["x"] * 8, "zuno", validation_split=0.25), source("reg", ["y"] * 3, is_reg=True)
    references = suite_of(*sources).references
    assert len(references) == 6 and not any(r.item.held_out or r.item.source.is_reg for r in references)
    monkeypatch.setattr(probes, "MAX_REFERENCES", 4)
    assert len(suite_of(*sources).references) == 4 and "4 of the 6 images" in observer.text


def test_the_key_follows_the_content_and_not_the_place(source, suite_of, tmp_path):
    key = suite_of(first := source("a", ["x", "y"], "zuno")).key
    moved = Source(first.folder.rename(tmp_path / "b"), first.buckets, captions=first.captions)
    assert suite_of(moved).key == key != suite_of(moved, steps=5).key
    put(tmp_path / "b/0.png")
    assert suite_of(moved).key != key


def test_too_many_prompts_are_refused(source, suite_of):
    with pytest.raises(AnimaError, match="200 lines"):
        suite_of(source("a", ["x"], "zuno"), prompts=("a",) * 201)

"""Which prompts are drawn, and which images they are compared with."""

import pytest

from anima_core import AnimaError, Buckets, EvaluationSettings, Source, scan
from anima_core.data.sources.captions import CaptionSettings
from anima_core.evaluation.scoring import probes
from anima_core.evaluation.scoring.probes import CAPTION, SETTING, UNRELATED, suite_for
from anima_core.families.anima.family import ANIMA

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
    return lambda *sources, **settings: suite_for(ANIMA, scan(sources), EvaluationSettings(**settings), observer.note)


def texts(suite, kind, trigger=None):
    return [p.prompt.prompt for p in suite.probes if p.kind == kind and trigger in (None, p.trigger)]


def test_a_shared_word_is_the_trigger_and_goes_into_settings_that_the_captions_lack(source, suite_of, observer):
    suite = suite_of(source("a", ["a toadstool on a black background"] * 3))
    assert suite.triggers == ("toadstool",) and "'toadstool' as the trigger" in observer.text
    assert texts(suite, SETTING)[:2] == ["a toadstool on a white background", "a toadstool on a sunny beach"]
    assert not any("black" in text for text in texts(suite, SETTING))
    assert set(texts(suite, CAPTION)) == {"a toadstool on a black background"}
    assert len({p.prompt.seed for p in suite.probes}) == len(suite.probes) and (
        suite.prompts[0].width,
        suite.prompts[0].scale,
    ) == (64, 2)


def test_tags_keep_the_characters_looks_and_lose_the_place(source, suite_of):
    captions = [f"rin (fate), 1girl, {pose}, red eyes, indoors, white background" for pose in ("sit", "run", "lie")]
    suite = suite_of(source("a", captions, size=1024))
    assert texts(suite, SETTING)[0] == r"rin \(fate\), 1girl, red eyes on a black background"
    assert (suite.prompts[0].width, suite.prompts[0].scale) == (512, 4)


def test_own_prompts_are_sorted_by_their_triggers(source, suite_of, observer):
    sources = source("a", ["smile"] * 2, "zuno"), source("b", ["frown"] * 2, "brix")
    suite = suite_of(*sources, prompts=("[trigger] in rain", "Zuno asleep", "zunology", "a dog", "a cat"), images=2)
    assert texts(suite, SETTING, "zuno") == ["zuno in rain", "Zuno asleep"]
    assert texts(suite, SETTING, "brix") == ["brix in rain"] * 2
    assert texts(suite, UNRELATED)[:3] == ["zunology", "a dog", "a cat"] and not observer.notes
    suite = suite_of(*sources, prompts=("zuno asleep",))
    assert "gets built-in prompts" in observer.text and "drift is measured on built-in" in observer.text
    assert texts(suite, SETTING, "brix")[0].startswith("brix, frown") and texts(suite, UNRELATED)


def test_a_built_in_prompt_that_has_the_trigger_measures_no_drift(source, suite_of):
    assert not any("triangle" in text for text in texts(suite_of(source("a", ["big"], "triangle")), UNRELATED))


def test_without_any_trigger_all_images_count(source, suite_of, observer):
    suite = suite_of(source("a", ["a cat", "one dog", None]))
    assert suite.triggers == ("",) and len(suite.references) == 3 and "no trigger_word" in observer.text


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

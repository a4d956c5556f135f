from pathlib import Path

import pytest

from anima_core.data.sources.captions import CaptionSettings
from anima_core.data.sources.dataset import Dataset, Item, Source
from anima_core.data.sources.triggers import replace_trigger, triggers_of


def dataset_of(folders, trigger="", repeats=1, **settings):
    source = Source(Path("images"), captions=CaptionSettings(trigger), **settings)
    items = (
        Item(source, Path(folder, f"{n}.png"), f"{folder}{n}", (64, 64), (64, 64), caption, repeats)
        for folder, captions in folders.items()
        for n, caption in enumerate(captions)
    )
    return Dataset((source,), tuple(items))


@pytest.mark.parametrize(
    ("captions", "word"),
    [
        (["1girl, solo, hatsune miku, hat", "masterpiece, 1girl, hatsune miku, solo"], "hatsune miku"),
        (["a toadstool on a white background", "a toadstool on a grey background"], "toadstool"),
        (["sks dog", "sks dog"], "sks dog"),
        (["@inkwell, a ship", "1boy, @inkwell"], "@inkwell"),
        (["初音ミク, 帽子", "初音ミク, 海"], "初音ミク"),
        (["This image shows Mira reading in a park.", "A photo of a storm, with Mira in the foreground"], "Mira"),
        (["1girl, hat", "1girl, coat"], None),
        (["", ""], None),
    ],
)
def test_a_trigger_is_guessed_from_what_the_captions_share(captions, word):
    assert [(t.word, t.is_guessed) for t in triggers_of(dataset_of({"a": captions}))] == [(word, True)] * bool(word)


def test_each_folder_has_its_own_and_a_named_one_wins():
    dataset = dataset_of({"a": ["ann, x", "ann, y"], "b": ["bob, x", "bob, y"], "c": ["ann, z", "ann, y"]})
    dataset += dataset_of({"d": ["ann, x"]}, "cy")
    dataset += dataset_of({"reg": ["dog"]}, "dee", is_reg=True) + dataset_of({"held": ["x"]}, "eve", repeats=0)
    found = {t.word: (len(t.items), t.is_guessed) for t in triggers_of(dataset)}
    assert found == {"ann": (4, True), "bob": (2, True), "cy": (1, False)}


@pytest.mark.parametrize(
    ("text", "without"),
    [("ann, hat", "hat"), ("hat, Ann, anna", "hat, anna"), ("hat, ann", "hat"), ("an ann on a hill", "an on a hill")],
)
def test_removing_a_trigger_leaves_a_tidy_caption(text, without):
    assert replace_trigger(text, "ann", "") == without

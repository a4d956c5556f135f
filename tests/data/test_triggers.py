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


@pytest.mark.parametrize("shared", ["1girl, solo, long hair", "impasto, no humans", "ann", "@inkwell", "A toadstool"])
def test_nothing_that_the_captions_share_is_taken_for_a_trigger(shared):
    assert triggers_of(dataset_of({"a": [f"{shared}, hat", f"{shared}, coat"]})) == []


def test_a_trigger_stands_for_its_trained_images():
    dataset = dataset_of({"a": ["x", "y"], "b": ["z"]}, "ann") + dataset_of({"c": ["ann, x"]}, "cy")
    dataset += dataset_of({"reg": ["dog"]}, "dee", is_reg=True) + dataset_of({"held": ["x"]}, "eve", repeats=0)
    assert {trigger.word: len(trigger.items) for trigger in triggers_of(dataset)} == {"ann": 3, "cy": 1}


@pytest.mark.parametrize(
    ("text", "without"),
    [("ann, hat", "hat"), ("hat, Ann, anna", "hat, anna"), ("hat, ann", "hat"), ("an ann on a hill", "an on a hill")],
)
def test_removing_a_trigger_leaves_a_tidy_caption(text, without):
    assert replace_trigger(text, "ann", "") == without

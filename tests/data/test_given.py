import pytest
import torch

from anima_core.base.errors import AnimaError
from anima_core.data.intake.given import match_captions, store_images
from anima_core.data.media.images import decode_image
from anima_core.data.media.views import PictureSettings
from anima_core.data.sources.dataset import Source
from anima_core.data.sources.scan import scan


@pytest.mark.parametrize(
    ("captions", "batches", "want"),
    [
        (["a"], [2], ["a", "a"]),
        ([""], [2], ["", ""]),
        (["a\r\nb\r\n"], [2], ["a", "b"]),
        (["a\nb"], [1], ["a\nb"]),
        (["a\nx", "b"], [1, 1], ["a\nx", "b"]),
        (["a", "b"], [2, 1], ["a", "a", "b"]),
    ],
)
def test_captions_are_matched_to_pictures(captions, batches, want):
    assert match_captions(captions, batches) == want


@pytest.mark.parametrize("captions", [["a\nb"], ["a", "b"], []])
def test_a_count_that_does_not_fit_is_refused(captions):
    with pytest.raises(AnimaError, match="There are 3 images and"):
        match_captions(captions, [3])


def test_tensors_become_a_dataset_that_is_named_for_its_content(tmp_path):
    pictures = [torch.full((48, 64, 3), 0.2), torch.zeros(64, 64, 4).index_fill(2, torch.tensor([3]), 0.5)]
    folder = store_images(tmp_path, pictures, ["猫", "b"], [torch.ones(64, 64)])
    dataset = scan([Source(folder)])
    assert [(item.size, item.caption) for item in dataset.items] == [((64, 48), "猫"), ((64, 64), "b")]
    assert [decode_image(item.path.read_bytes()).getpixel((0, 0))[0] for item in dataset.items] == [51, 127]
    assert [bool(item.mask) for item in scan([Source(folder, pictures=PictureSettings(masks_beside=True))]).items] == [
        True
    ]
    assert store_images(tmp_path, pictures, ["猫", "b"], [torch.ones(64, 64)]) == folder
    assert store_images(tmp_path, pictures, ["猫", "c"], [torch.ones(64, 64)]) != folder
    with pytest.raises(AnimaError, match="NaN"):
        store_images(tmp_path, [torch.full((64, 64, 3), torch.nan)], ["a"])

import json

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from anima_core.base.callbacks import QUIET
from anima_core.base.errors import AnimaError
from anima_core.data.captioning.settings import CaptionerSettings
from anima_core.data.captioning.tagger import load_tagger, tagger_input
from anima_core.data.captioning.tags import spelled

from .kit import CONFIGS, TAGS, made_up, write_tagger

FROM_TIMM = {
    "wd vit": [0.799393, -1.634299, -1.239525],
    "plain vit": [0.780428, -1.8867, -1.538429],
    "pooled vit": [0.137769, -2.368681, -1.57302],
    "eva02": [-0.110072, -1.295612, -0.023964],
    "eva02 at its own grid": [-0.124318, -1.479309, -0.241153],
}
"""The first logits of timm 1.0.32, which cannot be imported without torchvision."""
LIKELY = {
    "general": -2.0,
    "questionable": -1.0,
    "long_hair": 3.0,
    "1girl": 0.0,
    "smile": -0.5,
    "^_^": 1.0,
    '"quoted"_sign': 0.5,
    "blue_eyes": -0.7,
    "hatsune_miku_(append)": 2.0,
}


def loaded(folder, **settings):
    return load_tagger(folder, CaptionerSettings(**settings), torch.device("cpu"), QUIET)


def pixels_for(kind):
    return made_up("pixels", (2, 3, *[CONFIGS[kind][1]["img_size"]] * 2)) * 2


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_logits_are_those_recorded_from_timm(tmp_path, kind):
    logits = loaded(write_tagger(tmp_path, kind)).network(pixels_for(kind))
    assert logits[1, :3].tolist() == pytest.approx(FROM_TIMM[kind], abs=2e-5)


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_logits_are_timms(tmp_path, kind):
    architecture, arguments = CONFIGS[kind]
    theirs = pytest.importorskip("timm").create_model(architecture, num_classes=len(TAGS), **arguments).eval()
    theirs.load_state_dict(load_file(write_tagger(tmp_path, kind) / "model.safetensors"))
    torch.testing.assert_close(loaded(tmp_path).network(pixels_for(kind)), theirs(pixels_for(kind)))


def test_an_image_is_centred_on_white_and_given_as_bgr():
    pixels = tagger_input(Image.new("RGB", (40, 120), (255, 0, 0)), 30)
    assert pixels[:, 15, 15].tolist() == [-1, -1, 1] and pixels[:, 15, [2, 27]].eq(1).all()


@pytest.mark.parametrize(
    ("settings", "caption"),
    [
        ({}, 'nsfw, 1girl, hatsune miku (append), long hair, ^_^, "quoted" sign, smile'),
        ({"general_threshold": 0.7, "character_threshold": 1, "rating": False}, "long hair, ^_^"),
        ({"leave_out": 'NSFW,*_hair\nhatsune_miku_\\(append\\), ^_^,"quoted"\xa0sign, mile'}, "1girl, smile"),
    ],
)
def test_tags_have_animas_order_and_spelling(tmp_path, settings, caption):
    assert loaded(write_tagger(tmp_path, likely=LIKELY), **settings).caption([Image.new("RGB", (9, 9))]) == [caption]


def test_kaomoji_and_scores_keep_their_underscores():
    names = ["@_@", "o_o", "<o>_<o>", "<|>_<|>", "score_7"]
    assert list(map(spelled, [*names, "T-Shirt_Dress"])) == [*names, "t-shirt dress"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "swinv2_base_window8_256"}, "must be one of: vit_base"),
        ({"model_args": {"qk_norm": True, "act_layer": "relu"}}, "act_layer = 'relu' and qk_norm = True is not impl"),
        ({"model_args": []}, "must be a JSON object"),
        ({"num_classes": 5}, "has 12 tags, but the model has 5"),
        ({"model_args": CONFIGS["plain vit"][1]}, "lacks cls_token"),
    ],
)
def test_a_config_is_obeyed_or_refused(tmp_path, change, message):
    file = write_tagger(tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(AnimaError, match=message):
        loaded(tmp_path)


def test_the_table_may_have_been_saved_on_windows(tmp_path):
    file, wanted = write_tagger(tmp_path) / "selected_tags.csv", loaded(tmp_path).tags
    file.write_text(text := file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert loaded(tmp_path).tags == wanted
    file.write_text(text.replace(",", ";"))
    with pytest.raises(AnimaError, match="columns name and category, between commas"):
        loaded(tmp_path)

"""ControlNet-LLLite. The host's tests compare it with ComfyUI's."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file

from anima_core.base.encoders import PIXELS
from anima_core.base.errors import AnimaError
from anima_core.data.cache.entries import read_entry
from anima_core.data.media.images import to_image
from anima_core.data.media.rendering import render_images
from anima_core.data.sources.scan import scan
from anima_core.demo import miniature
from anima_core.jobs.caching import cache_run
from anima_core.methods.lllite.edges import canny
from anima_core.pipeline.file_models import FileModels
from anima_core.pipeline.pipeline import Pipeline
from anima_core.pipeline.prompts import Prompt
from anima_core.training.objectives.inpainting import random_mask
from anima_core.weights.tensor_file import open_weights

from ..helpers import draw_pictures
from .kit import PREVIEW, PROMPT, levels_apart, panels, sampled

CONTROL = {"network_module": None, "lllite_control": "edges"}
INPAINTING = {"lllite_control": "image", "lllite_cond_in_channels": 4, "lllite_inpaint_masked_input": True}


def test_sd_scripts_run_file_trains_one_with_controls_cropped_and_flipped_alike(runs, tmp_path, observer):
    wide = draw_pictures(tmp_path / "wide", 2, size=(96, 64))
    (controls := tmp_path / "controls").mkdir()
    for image in wide.glob("*.png"):
        (controls / image.name).write_bytes(image.read_bytes())
    run = runs.read(
        network_module=None, train_data_dir=wide, conditioning_data_dir=controls, flip_aug=True, random_crop=True
    )
    assert run.settings.lllite and "ControlNet-LLLite" in observer.text and "full fine-tune" not in observer.text
    for cached in cache_run(run).items:
        shown = render_images(cached.item, cached.item.views())
        assert len(shown) > 2 and not cached.masks
        for image, entry in zip(shown, cached.controls, strict=True):
            assert np.array_equal(read_entry(entry)[PIXELS].permute(1, 2, 0), np.asarray(image))


@pytest.mark.parametrize(
    "more",
    [{"lllite_dropout": 0.2, "lllite_use_aspp": True, "lllite_edge_low": 0.05, "lllite_edge_high": 0.1}, INPAINTING],
    ids=["edges", "inpainting"],
)
def test_it_trains_previews_and_resumes(runs, more):
    settings = CONTROL | {"lllite_target_layers": "self_attn_kv_pre,mlp_fc1_pre", "train_batch_size": 2} | more
    trained = runs(**settings, **PREVIEW, no_metadata=True)
    ((control, result),) = map(panels, runs.previews())
    assert levels_apart(result, sampled()) > 5
    if more is INPAINTING:
        assert control.getpixel((32, 32)) == (128,) * 3
    else:
        assert set(control.tobytes()) == {0, 255}
    assert open_weights(trained.path).metadata["lllite.inpaint_masked_input"] == str(more is INPAINTING).lower()
    runs.assert_resumes(trained, **settings, no_metadata=True)


def test_a_pipeline_draws_its_file_as_the_preview_did(runs):
    trained = runs(**CONTROL, **PREVIEW, lllite_edge_low=0.05, lllite_target_layers="mlp_fc1_pre", lllite_multiplier=2)
    pipeline = Pipeline(FileModels(miniature.FILES), default_image=scan(runs.read().sources))
    prompt = Prompt(PROMPT, "blurry", 64, 64, 5, 2, 2)
    at_1, at_0 = (to_image(next(pipeline.with_result(trained.path, strength).draw([prompt]))) for strength in (1, 0))
    assert levels_apart(at_1, panels(runs.previews()[0])[1]) <= 1 < levels_apart(at_1, at_0)
    assert levels_apart(at_0, sampled()) <= 1


def test_it_starts_as_the_base_model_and_goes_on_from_a_file(runs):
    first = runs(**CONTROL, **PREVIEW | {"sample_at_first": True})
    assert levels_apart(panels(runs.previews()[0])[1], sampled()) <= 1
    second = runs("b", **CONTROL, network_weights=first.path, learning_rate=1e-12, max_train_steps=1)
    assert all(torch.allclose(t, load_file(second.path)[k], atol=1e-6) for k, t in load_file(first.path).items())
    with pytest.raises(AnimaError, match="other layers or sizes"):
        runs("c", **CONTROL, network_weights=first.path, lllite_mlp_dim=8)


def test_images_without_edges_are_named(runs, tmp_path, observer):
    faint = draw_pictures(tmp_path / "faint", 3)
    Image.new("RGB", (64, 64), "grey").save(faint / "1.png")
    runs(**CONTROL, train_data_dir=faint, lllite_edge_low=0.01, lllite_edge_high=0.02, max_train_steps=1)
    assert "No edges were found in 1 of the 3 images that were checked (1.png)" in observer.text


def test_an_edge_is_thin_and_a_weak_one_counts_only_beside_a_strong_one():
    image = Image.new("L", (48, 32))
    for box, level in (((4, 4, 19, 27), 255), ((28, 4, 43, 27), 30)):
        ImageDraw.Draw(image).rectangle(box, level)
    pixels = (torch.from_numpy(np.array(image)) / 255).expand(3, -1, -1)
    assert canny(pixels, 0.2, 0.4)[16].sum() == 2 and canny(pixels, 0.2, 0.25)[16].sum() == 4


def test_masks_follow_from_the_seed_and_are_neither_empty_nor_whole():
    masks = [random_mask(48, 64, seed) for seed in range(30)]
    assert torch.equal(masks[3], random_mask(48, 64, 3)) and all(0 < mask.sum() < 48 * 64 for mask in masks)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lllite_target_layers": "attention"}, "self_attn_qkv"),
        ({"lllite_control": "image"}, "could copy it"),
        ({"lllite_control": "folder", "cond_emb_dim": 16}, "needs a control image"),
    ],
)
def test_refusals(runs, changes, message):
    with pytest.raises(AnimaError, match=message):
        runs(**CONTROL | changes)

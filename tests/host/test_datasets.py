"""Datasets and the cache in a graph. The host keeps a node's result until it is told otherwise."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from anima_core.data.media.views import PictureSettings
from anima_core.data.sources.captions import CaptionSettings
from anima_core.demo import miniature
from anima_core.interop.run_file import read_run_file

from ..conformance.kit import error
from ..helpers import draw_pictures, put
from . import graphs as g
from .server import Flow

pytestmark = pytest.mark.host


@pytest.fixture
def folder(host, name):
    """Unlike any other test's, since they share one cache."""
    for number in range(3):
        put(host.base / f"input/{name}/{number}.png", caption=f"red, star, {name}, {number}")
    return host.base / "input" / name


def caching(flow, dataset, models=None, **options):
    models = models or g.ours(flow)
    return flow.add(
        "AnimaCacheDataset", dataset=dataset[0], text_encoder=models.text_encoder, vae=models.vae, **options
    )


def requeue(host, flow, cache):
    outcome = host.run(flow)
    return outcome.text(cache).partition("Newly encoded: ")[2].partition(".")[0] if outcome.ran(cache) else "not run"


def test_queueing_again_after_an_edit_an_addition_and_a_deletion(host, folder, name):
    flow = Flow()
    cache = g.cached(flow, g.ours(flow), name)
    assert requeue(host, flow, cache).startswith("3 images") and requeue(host, flow, cache) == "not run"
    (folder / "0.txt").write_text(f"edited {name}")
    assert requeue(host, flow, cache) == "0 images, 1 texts"
    put(folder / "1.png", (96, 64))
    assert requeue(host, flow, cache) == "1 images, 0 texts"
    put(folder / "inner/0.png", (64, 96), f"added {name}")
    assert requeue(host, flow, cache) == "1 images, 1 texts"
    (folder / "2.png").unlink()
    report = host.run(flow).text(cache)
    assert report.startswith("3 images are cached") and "0 images, 0 texts" in report

    newest = max((host.base / "user/__anima/cache/latents").iterdir(), key=lambda path: path.stat().st_mtime_ns)
    newest.write_bytes(newest.read_bytes()[:-40])
    assert requeue(host, flow, cache) == "1 images, 0 texts"


def test_an_encoder_that_changes_under_its_name_has_its_entries_redone(host, folder, name):
    vae, qwen3 = (host.base / f"models/{kind}/{name}.safetensors" for kind in ("vae", "text_encoders"))

    def save(original, path, key, change):
        tensors = load_file(original)
        key = next(full for full in tensors if full.endswith(key))
        with safe_open(original, "pt") as file:
            save_file(tensors | {key: tensors[key] + change}, path, file.metadata())

    shutil.copy(miniature.VAE, vae)
    shutil.copy(miniature.TEXT_ENCODER, qwen3)
    flow = Flow()
    cache = g.cached(flow, g.ours(flow, vae=vae.name, text_encoder=qwen3.name), name)
    host.run(flow)
    save(miniature.VAE, vae, "conv1.bias", 0.5)
    assert requeue(host, flow, cache) == "3 images, 0 texts"
    save(miniature.TEXT_ENCODER, qwen3, "embed_tokens.weight", 0.5)
    assert requeue(host, flow, cache) == "0 images, 4 texts"


def test_a_new_dropout_rate_applies_and_encodes_nothing(host, folder, name):
    losses = []
    for rate in (0.0, 1.0):
        flow = Flow()
        models = g.ours(flow)
        cache = g.cached(flow, models, name, caption_dropout=rate)
        g.trained(flow, models.model, cache, f"{name}_{rate}", steps=1)
        encoded = requeue(host, flow, cache)
        losses.append(json.loads((host.base / f"output/loras/{name}_{rate}.log.jsonl").read_text())["loss"])
    assert encoded == "0 images, 0 texts" and losses[0] != losses[1]


def test_a_chain_with_every_setting_trains_and_notices_its_masks_and_metadata(host, folder, name):
    reg, masks = (host.base / f"input/{name}_{part}" for part in ("reg", "masks"))
    put(reg / "a.png")
    (reg / "m.jsonl").write_text('{"image_path": "a.png", "caption": "shape"}')
    put(masks / "0.png")
    flow = Flow()
    models = g.ours(flow)
    texts = {"prefix": "p", "suffix": "s", "separator": ",", "keep_separator": "|||", "group_separator": ";;;"}
    flags = {"shuffle": True, "wildcards": True, "clean_underscores": True}
    captions = flow.add(
        "AnimaCaptionSettings", keep_tags=1, tag_dropout=0.1, variants=3, encoding="gbk", **texts, **flags
    )
    views = {"flip": True, "random_crop": True, "crop_variants": 2, "interpolation": "area"}
    pictures = flow.add("AnimaPictureSettings", extra_resolutions="32", mask_folder=masks.name, max_side=96, **views)
    options = {"resolution": 64, "captions": captions[0], "pictures": pictures[0], "trigger_word": "blue", "repeats": 2}
    first = flow.add("AnimaDataset", path=name, **options)
    options = {"resolution": 64, "regularisation": True, "prior_loss_weight": 0.5}
    both = flow.add("AnimaDataset", path=f"{reg.name}/m.jsonl", dataset=first[0], **options)
    cache = caching(flow, both, models, t5_max_tokens=4, vae_batch_size=2, no_half_vae=True)
    g.trained(flow, models.model, cache, name, batch_size=2)
    flow.keep(sheet=both[2])
    outcome = host.run(flow)

    assert "4 images as 7 items, 18 per epoch" in outcome.text(both) and "limit of 4 T5" in outcome.text(cache)
    (shown,) = outcome.history["outputs"][str(both.id)]["images"]
    assert Image.open(host.base / "temp" / shown["filename"]).size[::-1] == outcome["sheet"].shape[1:3]
    run = read_run_file(host.base / f"output/loras/{name}.run.toml", pytest.fail)
    assert run.sources[0].captions == CaptionSettings(
        "blue", keep_tags=1, tag_dropout=0.1, variants=3, group_separator=texts.pop("group_separator"), **texts, **flags
    )
    assert run.sources[0].pictures == PictureSettings(mask_folder=masks, **views)
    assert (run.sources[0].buckets.max_side, run.sources[0].caption_encoding) == (96, "gbk")
    assert (run.sources[2].loss_weight, run.caching.t5_tokens, run.caching.vae_batch_size) == (0.5, 4, 2)

    put(masks / "1.png")
    assert "Loss masks: 4 of 7" in host.run(flow).text(both)
    (reg / "m.jsonl").write_text(f'{{"image_path": "a.png", "caption": "{name}"}}')
    assert requeue(host, flow, cache) == "0 images, 1 texts"


def test_images_from_other_nodes(host, folder, name):
    put(folder / "1.png", (96, 64))
    flow = Flow()
    models, listed = g.ours(flow), flow.add("LoadImageTextDataSetFromFolder", folder=name)
    first = flow.add("AnimaImageDataset", images=listed[0], texts=listed[1], resolution=64)
    batch = flow.add("EmptyImage", width=64, height=64, batch_size=2, color=int(name[1:7], 16))[0]
    mask = flow.add("SolidMask", value=0.5, width=64, height=64)[0]
    both = flow.add("AnimaImageDataset", images=batch, texts="one\ntwo", masks=mask, resolution=64, dataset=first[0])
    g.trained(flow, models.model, caching(flow, both, models), name)
    report = host.run(flow).text(both)
    assert all(part in report for part in ("5 images", "star (3)", "two (1)", "Loss masks: 2 of 5", "80x48: 1"))

    shutil.rmtree(host.base / "user/__anima/cache")
    assert host.run(flow).ran(both)
    both.inputs["texts"] = "one\ntwo\nthree"
    assert "2 images and 3 lines" in host.run(flow, fails=True).error


def test_cancel_keeps_what_is_cached(host, name):
    folder = draw_pictures(host.base / "input" / name, 150, seed=name)
    latents = host.base / "user/__anima/cache/latents"
    before = len(list(latents.glob("*.safetensors")))
    flow = Flow()
    cache = caching(flow, flow.add("AnimaDataset", path=folder.name, resolution=256), vae_batch_size=1)

    def cancel():
        host.wait_for(lambda: len(list(latents.glob("*.safetensors"))) > before + 2)
        host.call("/interrupt", {})

    assert host.run(flow, fails=True, meanwhile=cancel).interrupted
    kept = len(list(latents.glob("*.safetensors"))) - before
    assert kept < 150 and requeue(host, flow, cache).startswith(f"{150 - kept} images")


def test_pruning_keeps_the_connected_cache(host, folder, name):
    flow = Flow()
    cache = g.cached(flow, g.ours(flow), name)
    pruning = flow.add("AnimaPruneCache", days=0, keep=cache[0])
    host.run(flow)
    (folder / "0.txt").write_text(f"edited {name}")
    assert "Deleted 1 cache entries" in host.run(flow).text(pruning)
    assert sum(path.parent.name != "index" for path in (host.base / "user/__anima/cache").rglob("*.safetensors")) == 7


def test_sd_scripts_files_are_written_on_request_and_reused(host, folder, name):
    flow = Flow()
    cache = caching(flow, flow.add("AnimaDataset", path=name, resolution=64), sd_scripts_cache="write")
    host.run(flow)
    for path in (written := list(folder.glob("*.npz"))):
        path.unlink()
    assert "6 files were new" in host.run(flow).text(cache) and len(written) == 6
    cache.inputs["sd_scripts_cache"] = "reuse"
    assert "for 3 images and 3 texts. They cannot be checked" in host.run(flow).text(cache)


@pytest.mark.parametrize(
    ("channels", "file", "model"), [(4, "sdxl_vae", "sdxl"), (4, "plain", "sd"), (16, "ae", "flux")]
)
def test_a_stock_image_vae_writes_its_models_files(host, folder, name, channels, file, model):
    flow = Flow()
    flow.add("ProbeWriteImageVae", channels=channels, file=f"{file}.safetensors")
    host.run(flow)
    flow = Flow()
    vae, dataset = (
        flow.add("VAELoader", vae_name=f"{file}.safetensors")[0],
        flow.add("AnimaDataset", path=name, resolution=64),
    )
    cache = flow.add("AnimaCacheDataset", dataset=dataset[0], vae=vae)
    flow.keep(raw=flow.add("VAEEncode", pixels=flow.add("LoadImage", image=f"{name}/0.png")[0], vae=vae)[0])
    assert "set sd_scripts_cache to write" in host.run(flow, fails=True).error and not list(folder.glob("*.npz"))
    cache.inputs["sd_scripts_cache"] = "write"
    if model == "sd":
        assert "could be SD's or SDXL's" in host.run(flow, fails=True).error
        cache.inputs["sd_scripts_cache"] = "write_sd"
    raw = host.run(flow)["raw"][0]

    assert sorted(path.name for path in folder.glob("*.npz")) == [f"{n}_0064x0064_{model}.npz" for n in range(3)]
    got, end = np.load(folder / f"0_0064x0064_{model}.npz"), "_8x8" * (model == "flux")
    assert sorted(got.files) == [f"{key}{end}" for key in ("crop_ltrb", "latents", "original_size")]
    assert error(torch.tensor(got[f"latents{end}"]), 0.3611 * (raw - 0.1159) if model == "flux" else raw) < 1e-4
    g.trained(flow, g.ours(flow).model, cache, name)
    assert f"latents are for {model}" in host.run(flow, fails=True).error


def test_a_workflow_of_the_first_release_still_runs_and_keeps_its_order(host, folder, name):
    dataset = {"path": name, "resolution": 64, "repeats": 1, "caption_dropout": 0.0, "buckets": True, "upscale": True}
    cache = {"dataset": ["2", 0], "text_encoder": ["1", 1], "vae": ["1", 2], "chunk_size": 0}
    nodes = {"AnimaLoader": {**g.MINIATURE, "precision": "fp32"}, "AnimaDataset": dataset, "AnimaCacheDataset": cache}
    host.run({str(id): {"class_type": kind, "inputs": inputs} for id, (kind, inputs) in enumerate(nodes.items(), 1)})
    for kind, first in (("AnimaDataset", [*dataset, "dataset"]), ("AnimaCacheDataset", [*cache])):
        order = host.schemas[kind]["input_order"]
        assert [*order["required"], *order["optional"]][: len(first)] == first

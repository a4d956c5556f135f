"""What the settings of a dataset do to the batches, and to training."""

import gc
from collections import Counter
from dataclasses import replace

import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file

from anima_core.data.batches import Sample, load_batch
from anima_core.data.media.buckets import Buckets
from anima_core.data.media.images import to_pixels
from anima_core.data.media.views import PictureSettings
from anima_core.data.sources.captions import CaptionSettings
from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.families.anima.context import HIDDEN, IDS
from anima_core.families.anima.family import ANIMA
from anima_core.families.anima.text_encoder import Qwen3Encoder
from anima_core.families.wan_vae.network import WanVAE
from anima_core.interop.run_file import read_run_file
from anima_core.jobs.training import train_run
from anima_core.pipeline.denoiser import Denoiser
from anima_core.sampling.flow import NoiseSettings, noised, target
from anima_core.training.identity import identify
from anima_core.training.objectives.flow import FlowLoss
from anima_core.training.settings import TrainSettings

from ..conformance.kit import error
from ..helpers import Recorder, put

NOISE = NoiseSettings()


def showings(data, count=60, **options):
    return load_batch(data, [Sample(0, seed) for seed in range(count)], NOISE, 16, **options)


def test_shuffled_and_dropped_tags_come_from_the_cache_with_the_kept_ones_first(cache_of, pictures, encoder):
    (pictures / "0.txt").write_text("star, red, blue, green, yellow, white")
    settings = CaptionSettings(keep_tags=1, shuffle=True, tag_dropout=0.2, variants=5)
    data = cache_of(pictures, captions=settings)
    texts = data.items[0].item.texts()
    want = {tuple(text[IDS].tolist()): text[HIDDEN] for text in encoder.encode(texts, literal=True)}
    got = showings(data).texts
    assert len(want) == 5 and all(text.startswith("star") for text in texts)
    assert {tuple(text[IDS].tolist()) for text in got} == want.keys()
    assert all(error(text[HIDDEN], want[tuple(text[IDS].tolist())]) < 1e-3 for text in got)
    assert torch.equal(showings(data).noise, showings(cache_of(pictures)).noise)
    more = cache_of(pictures, captions=replace(settings, variants=6))
    assert more.encoded[0] == 0 and 0 < more.encoded[1] <= 4


def test_whole_epochs_can_go_without_captions(cache_of, pictures):
    data = cache_of(pictures, dropout_every_n_epochs=2)
    assert [len(showings(data, 1, epoch=epoch).texts[0][IDS]) == 1 for epoch in (1, 2, 3, 4)] == [False, True] * 2


def test_token_limits_cut_each_stream_say_so_and_encode_nothing(cache_of, pictures, encoder, observer):
    (pictures / "0.txt").write_text(" ".join(["a red star"] * 20))
    cache_of(pictures)
    data = cache_of(pictures, observer=observer, settings={"qwen3_tokens": 30, "t5_tokens": 25})
    (got,), (short,) = showings(data, 1).texts, encoder.encode([" ".join(["a red star"] * 10)], literal=True)
    assert data.encoded == (0, 0) and error(got[HIDDEN], short[HIDDEN]) < 1e-3
    assert got[IDS].tolist() == [*short[IDS][:24].tolist(), 1] and len(got["t5_weights"]) == 25
    assert "limit of 30 Qwen3 tokens: 0.png" in observer.text and "limit of 25 T5 tokens: 0.png" in observer.text
    assert cache_of(pictures, observer=(quiet := Recorder()), settings={"t5_tokens": 512}).limits == ()
    assert not quiet.notes


def test_each_crop_and_flip_has_its_own_latents_and_mask(cache_of, tmp_path, codec):
    image = Image.open(put(tmp_path / "set/a.png", (128, 64), "x"))
    alpha = Image.linear_gradient("L").rotate(90).resize(image.size)
    Image.merge("RGBA", (*image.split(), alpha)).save(tmp_path / "set/a.png")
    settings = PictureSettings(flip=True, random_crop=True, crop_variants=3, alpha_mask=True)
    data = cache_of(tmp_path / "set", buckets=Buckets((64, 64), enabled=False), pictures=settings)
    want = []
    for position, flipped in data.items[0].item.views():
        left = round(position * 64)
        picture, mask = (layer.crop((left, 0, left + 64, 64)) for layer in (image, alpha))
        picture, mask = (ImageOps.mirror(layer) if flipped else layer for layer in (picture, mask))
        want.append((codec.encode(to_pixels(picture)[None])[0], torch.tensor(list(mask.reduce(8).tobytes())) / 255))
    batch, seen = showings(data), Counter()
    for latents, weights in zip(batch.latents, batch.loss_weights, strict=True):
        (index,) = (index for index, (one, _) in enumerate(want) if error(latents, one) < 1e-2)
        assert error(weights.flatten(), want[index][1]) < 1e-2
        seen[index] += 1
    assert len(seen) == data.encoded[0] == 6


def test_the_loss_counts_what_the_mask_shows_times_the_prior_weight(cache_of, pictures, tmp_path):
    def with_mask(box):
        mask = Image.new("L", (64, 64))
        mask.paste(255, box)
        mask.save(pictures / "0-masklabel.png")
        return cache_of(pictures, pictures=PictureSettings(masks_beside=True), is_reg=True, prior_loss_weight=0.5)

    model, cpu = ANIMA.load(open_model(miniature.MODEL)[1]), torch.device("cpu")
    with_mask((0, 0, 8, 8))
    data = with_mask((0, 0, 64, 24))
    batch = load_batch(data, [Sample(0, 1), Sample(1, 2)], NOISE, 16)
    condition = ANIMA.condition(model, batch.texts, cpu, torch.float32)
    velocity = ANIMA.velocity(model, noised(batch.latents, batch.noise, batch.sigma), batch.sigma, condition)
    squares = (velocity - target(batch.latents, batch.noise)).square()
    want = 0.5 * torch.stack([squares[0, :, :, :3].sum(), squares[1].sum()]) / squares[0].numel()
    assert (
        data.encoded == (0, 0)
        and error(FlowLoss(NOISE).losses(Denoiser(ANIMA, model, cpu, torch.float32), batch), want) < 1e-6
    )


def test_every_setting_that_changes_the_result_changes_the_runs_identity(cache_of, pictures):
    Image.new("L", (64, 64), 128).save(pictures / "0-masklabel.png")
    changes = [
        {},
        {"captions": CaptionSettings(shuffle=True)},
        {"pictures": PictureSettings(flip=True)},
        {"pictures": PictureSettings(masks_beside=True)},
        {"pictures": PictureSettings(interpolation="area")},
        {"is_reg": True, "prior_loss_weight": 0.5},
        {"dropout_every_n_epochs": 2},
        {"settings": {"t5_tokens": 3}},
    ]
    identities = {identify("", cache_of(pictures, **change), TrainSettings(), torch.float32).key for change in changes}
    assert len(identities) == len(changes)


def test_a_run_with_everything_on_trains_without_encoders_and_repeats_from_its_own_files(run_file, tmp_path):
    def encoders():
        return sum(type(thing) in (WanVAE, Qwen3Encoder) for thing in gc.get_objects())

    class Watcher(Recorder):
        def progress(self, stage, done, total, detail=""):
            if stage == "Training" and done == 1:
                during.append(encoders())

    put(tmp_path / "reg/1_shape/a.png", (96, 64))
    Image.new("L", (64, 64), 128).save(tmp_path / "pictures/0-masklabel.png")
    more = (
        f"reg_data_dir = '{tmp_path / 'reg'}'\nprior_loss_weight = 0.5\nextra_resolutions = [32]\nflip_aug = true\n"
        "random_crop = true\nmasked_loss = true\nshuffle_caption = true\ntrigger_word = 'red'\ntrain_batch_size = 3\n"
        "t5_max_token_length = 6\nno_half_vae = true\ncache_latents = true\ncache_text_encoder_outputs = true\n"
    )
    gc.collect()
    before, during, watcher = encoders(), [], Watcher()
    first = train_run(read_run_file(run_file(more), watcher.note), watcher)
    assert during == [before] and "No effect from cache_latents, cache_text_encoder_outputs" in watcher.text
    assert all(tensor.any() for tensor in load_file(first.path).values())
    again = read_run_file(first.path.with_suffix(".run.toml"), pytest.fail)
    assert again.caching.no_half_vae and train_run(again, Recorder()).reused

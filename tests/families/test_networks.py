"""What the networks promise beyond the recorded results: batching, half precision and strips."""

import pytest
import torch

from anima_core.base.errors import AnimaError
from anima_core.families.anima.context import HIDDEN, IDS, WEIGHTS
from anima_core.families.anima.family import ANIMA
from anima_core.families.wan_vae.codec import WanCodec
from anima_core.families.wan_vae.loading import load_vae
from anima_core.weights.lazy import Weights
from anima_core.weights.tensor_file import open_weights

from ..conformance.kit import Case, error
from ..helpers import overflowing


def long_text(like, tokens=600):
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(tokens, like[HIDDEN].shape[1], generator=generator)
    return {HIDDEN: hidden, IDS: torch.randint(3, 999, (tokens,), generator=generator), WEIGHTS: torch.ones(tokens)}


# fp32 on a CPU folds the padding into one key, and fp64 takes the masked path that GPUs take.
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_600_token_caption_batched_with_a_short_one(stand_in, dtype):
    case = Case(stand_in, dtype=dtype)
    short, long = case.texts[0], long_text(case.texts[0])
    together = case.velocity(texts=[short, long])
    assert error(together[0], case.want["velocity"][0]) < 1e-5
    assert error(together[1], case.velocity(texts=[long, long])[1]) < 1e-5

    long[IDS][-2] += 1
    edited = case.velocity(texts=[short, long])
    assert torch.equal(edited[0], together[0]) and error(edited[1], together[1]) > 1e-4


def test_captions_are_never_cut(encoder):
    first, second = encoder.encode([f"{'red star, ' * 250}{tag}" for tag in ("circle", "square")], literal=True)
    assert min(len(first[IDS]), len(first[HIDDEN])) > 600
    assert first[IDS][-2] != second[IDS][-2] and not torch.equal(first[HIDDEN][-1], second[HIDDEN][-1])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 3e-2), (torch.float16, 4e-3)])
def test_half_precision_is_close(stand_in, dtype, tolerance):
    case = Case(stand_in, dtype=dtype)
    assert error(case.velocity(), case.want["velocity"]) < tolerance
    with case.with_lora() as layers:
        case.trainer(layers).backward([case.batch])
        assert max(case.gradient_errors(layers)) < 5 * tolerance


def test_fp16_with_activations_past_its_range(stand_in, small):
    weights, half = Weights.of(overflowing(small.model.state_dict())), Case(stand_in, dtype=torch.float16)
    half.model, peaks = ANIMA.load(weights.cast(torch.float16)), []
    half.model.blocks[0].register_forward_hook(lambda block, args, x: peaks.append(x.abs().max()))
    assert error(half.velocity(), small.velocity(ANIMA.load(weights))) < 1e-2
    assert peaks[0] > 65504
    with half.with_lora() as layers:
        assert not half.trainer(layers).train_step([half.batch], 1e-3).skipped


def test_another_models_text_encoder_is_refused(small):
    with pytest.raises(AnimaError, match="text encoder does not belong"):
        small.velocity(texts=[small.texts[0] | {HIDDEN: torch.zeros(3, 7)}] * 2)


@pytest.fixture(scope="module")
def vae(stand_in):
    return load_vae(open_weights(stand_in("vae_small")))


@pytest.mark.parametrize("frames", [1, 5])
def test_vae_strips_leave_no_seams(vae, frames):
    pixels = torch.rand(1, 3, frames, 328, 16, generator=torch.Generator().manual_seed(0)) * 2 - 1
    whole, strips = WanCodec(vae), WanCodec(vae, chunk_size=64)
    latents = whole.encode(pixels)
    assert error(strips.encode(pixels), latents) < 1e-5
    assert error(strips.decode(latents), whole.decode(latents)) < 1e-5


def test_a_picture_encodes_as_a_clips_first_frame_without_3d_convolutions(vae, monkeypatch):
    clip = torch.rand(2, 3, 5, 16, 24, generator=torch.Generator().manual_seed(0))
    want = WanCodec(vae).encode(clip)[:, :, :1]
    monkeypatch.setattr(torch.nn.functional, "conv3d", pytest.fail)
    assert error(WanCodec(vae).encode(clip[:, :, :1]), want) < 1e-5


@pytest.mark.parametrize("warned", [True, False], ids=["foreseen", "met"])
def test_the_vae_steps_down_to_strips_when_memory_is_short(stand_in, observer, monkeypatch, warned):
    vae, pixels = load_vae(open_weights(stand_in("vae_small"))), torch.rand(2, 3, 1, 512, 32) * 2 - 1
    latents = WanCodec(vae).encode(pixels)
    decoded, codec, failures = WanCodec(vae).decode(latents), WanCodec(vae, observer=observer), []
    room = [300]

    def within_room(layer, inputs):
        if len(inputs[0]) * inputs[0].shape[3] > room[0]:
            failures.append(layer)
            raise torch.OutOfMemoryError

    for layer in (vae.encoder.conv1, vae.decoder.head[2]):
        layer.register_forward_pre_hook(within_room)
    free = codec.working_memory(pixels, 1, 1, 128) if warned else None
    monkeypatch.setattr("anima_core.families.wan_vae.codec.free_memory", lambda device: free)
    assert error(codec.encode(pixels), latents) < 1e-5 and error(codec.decode(latents), decoded) < 1e-5
    assert len(failures) == (0 if warned else 3) and len(observer.notes) == 1
    room[0] = 1
    with pytest.raises(AnimaError, match="32x512, even in strips"):
        codec.encode(pixels)

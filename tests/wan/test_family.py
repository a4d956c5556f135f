import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch._subclasses.fake_tensor import FakeTensorMode

from anima_core.base.errors import AnimaError
from anima_core.families import open_model, padding
from anima_core.families.generate import empty_latents, generate
from anima_core.families.positions import rotate, video_rotation
from anima_core.families.wan.family import WAN
from anima_core.families.wan.start_image import with_mask
from anima_core.families.wan.text_encoder import HIDDEN
from anima_core.families.wan_vae.codec import WanCodec
from anima_core.families.wan_vae.loading import load_vae
from anima_core.methods.lora.editing import merged
from anima_core.methods.lora.updates import Difference
from anima_core.runtime import fitting, memory, streaming, transfer
from anima_core.runtime.counting import ByteCounter
from anima_core.runtime.upcasting import upcast
from anima_core.sampling.euler import SampleSettings
from anima_core.sampling.unipc import unipc, unipc_sigmas
from anima_core.weights.lazy import Weights

from ..conformance.kit import error, expected, layout, tensors_of
from ..helpers import ROOT, Recorder, random_lora
from ..simulated import MACHINES, Simulation
from .kit import CPU, WanCase, scaled_fp8


def opened(tmp_path, tensors, name="model"):
    save_file(tensors, tmp_path / f"{name}.safetensors")
    return open_model(tmp_path / f"{name}.safetensors")[1]


def test_the_loop_cache_adapters_planner_and_panel_do_not_name_it():
    folders = [*(f"anima_core/{name}" for name in ("training", "data", "adapters", "runtime")), "nodes/web"]
    files = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.suffix in (".py", ".js")]
    assert len(files) > 60 and not [f.name for f in files if re.search(r"(?i)\bwan(?!t|db)|umt5", f.read_text("utf-8"))]


@pytest.mark.parametrize(
    ("kind", "changes", "name"),
    [
        ("t2v", {"vace_patch_embedding.weight": (256, 96, 1, 2, 2)}, "Wan VACE"),
        ("i2v", {"img_emb.emb_pos": (1, 514, 1280)}, "FLF2V"),
        ("i2v", {"patch_embedding.weight": (256, 48, 1, 2, 2)}, "Fun Control"),
        ("i2v", {"control_adapter.conv.weight": (4,)}, "Fun Camera"),
        ("t2v", {"casual_audio_encoder.weights": (4,)}, "S2V"),
        ("i2v", {"face_adapter.fuser_blocks.0.k_norm.weight": (4,)}, "Animate"),
        ("t2v", {"condition_embedder.time_proj.weight": (4,)}, "diffusers' names"),
        ("t2v", {"blocks.1.extra": (4,)}, "has the unexpected blocks.1.extra"),
        ("t2v", {"blocks.1.norm3.bias": None}, "lacks blocks.1.norm3.bias"),
    ],
)
def test_other_variants_are_refused_by_name(kind, changes, name):
    shapes = layout(f"wan_{kind}_small") | changes
    stored = Weights.of({key: torch.empty(shape, device="meta") for key, shape in shapes.items() if shape})
    with pytest.raises(AnimaError, match=name):
        WAN.skeleton(WAN.own_weights(stored))


def test_any_shard_stands_for_all(tmp_path):
    tensors = list(tensors_of("wan_t2v_small").items())
    for number in (1, 2):
        save_file(dict(tensors[number - 1 :: 2]), tmp_path / f"model-0000{number}-of-00002.safetensors")
    assert len(open_model(tmp_path / "model-00002-of-00002.safetensors")[1].entries) == len(tensors)
    (tmp_path / "model-00001-of-00002.safetensors").unlink()
    with pytest.raises(AnimaError, match=r"Cannot read .*00001-of"):
        open_model(tmp_path / "model-00002-of-00002.safetensors")


STORED = {
    "fp32": lambda tensors: {key: tensor.float() for key, tensor in tensors.items()},
    "fp16": lambda tensors: {key: tensor.half() for key, tensor in tensors.items()},
    "bf16": lambda tensors: tensors,
    "fp8": lambda tensors: {key: tensor.to(torch.float8_e4m3fn) for key, tensor in tensors.items()},
    "fp8_scaled": scaled_fp8,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("stored", STORED)
def test_every_stored_type_runs_in_every_precision_and_takes_no_more_than_its_file(stand_in, tmp_path, stored, dtype):
    weights = opened(tmp_path, STORED[stored](tensors_of("wan_i2v_small")))
    model = WAN.load_quantized(WAN.stored_for(weights, dtype, CPU), "off")
    assert sum(p.nbytes for p in model.parameters()) < 1.03 * (tmp_path / "model.safetensors").stat().st_size
    with upcast(CPU, dtype):
        got = WanCase(stand_in, "i2v", dtype=dtype).velocity(model=model)
    assert error(got, WanCase(stand_in, "i2v").velocity(model=WAN.load(weights))) < 0.02


def test_weights_beyond_fp16_are_refused_in_fp16(tmp_path):
    tensors = tensors_of("wan_t2v_small")
    tensors["blocks.1.ffn.2.weight"][0, 0] = -1e6
    weights = opened(tmp_path, tensors)
    WAN.load(WAN.stored_for(weights, torch.bfloat16, CPU))
    with pytest.raises(AnimaError, match=r"cannot run in fp16: blocks\.1\.ffn\.2\.weight .* Choose bf16 or fp32"):
        WAN.load(WAN.stored_for(weights, torch.float16, CPU))


def test_fp16_bears_a_stream_beyond_its_range(stand_in, tmp_path):
    tensors = tensors_of("wan_t2v_small")
    tensors["blocks.0.modulation"][:, 5] = 60_000
    model = WAN.load(opened(tmp_path, tensors))
    with upcast(CPU, torch.float16):
        got = WanCase(stand_in, "t2v", dtype=torch.float16).velocity(model=model)
    assert error(got, WanCase(stand_in, "t2v").velocity(model=model)) < 0.01


def test_a_changed_layer_of_an_fp8_file_is_not_read_as_it_was_stored(tmp_path):
    weights = opened(tmp_path, scaled_fp8(tensors_of("wan_t2v_small")))
    changed = merged(weights, {"blocks.0.ffn.0": Difference(torch.ones(512, 256))})
    block = WAN.load_quantized(changed, "off").blocks[0]
    assert block.ffn[0].weight.float().mean() > 0.9 and block.ffn[2].weight.dtype == torch.float8_e4m3fn


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_frozen_weights_are_shared_with_their_source(dtype):
    tensors = {key: tensor.half() for key, tensor in tensors_of("wan_t2v_small").items()}
    model = WAN.load_quantized(WAN.stored_for(Weights.of(tensors), dtype, CPU), "off")
    assert all(p.data_ptr() == tensors[key].data_ptr() for key, p in model.named_parameters())


def test_a_14b_model_is_streamed_from_where_it_lies():
    def pins(name):
        meta = {
            key: torch.empty(shape, device="meta", dtype=torch.float8_e4m3fn) for key, shape in layout(name).items()
        }
        model = WAN.skeleton(Weights.of({key: tensor.half() for key, tensor in meta.items()}))
        Weights.of(meta).fill(model, "meta")
        with Simulation(MACHINES["RTX 4090"]).entered() as simulation:
            return streaming.Streamer(WAN.blocks(model), simulation.device).pins

    weight = torch.zeros(2, 2)
    assert pins("wan_t2v_1_3b") and not pins("wan_i2v_14b")
    assert transfer.in_ram(weight, torch.device("cuda"), pinned=False) is weight


@pytest.mark.parametrize("merges_padding", [True, False])
def test_a_long_text_counts_to_its_end_and_leaves_a_short_one_alone(stand_in, merges_padding, monkeypatch):
    case, long = WanCase(stand_in, "i2v"), torch.randn(600, 4096, generator=torch.Generator().manual_seed(0))
    if not merges_padding:  # as on a GPU

        def on_a_card(rows, lengths):
            return padding.padded(rows), padding.within([max(n, 512) for n in lengths], rows.device)

        monkeypatch.setattr("anima_core.families.wan.family.batch_context", on_a_card)
    short, whole, cut = case.velocity([case.text(), {HIDDEN: long}, {HIDDEN: long[:599]}])
    assert error(short, case.want["velocity"]) < 1e-5 < error(cut, whole)
    assert error(whole, case.velocity([{HIDDEN: long}])[0]) < 1e-5


def test_the_mask_is_1_on_the_first_latent_frame():
    appended = with_mask(torch.full((2, 16, 3, 2, 2), 7.0))
    assert appended[0, :, :, 0, 0].tolist() == [[1, 0, 0]] * 4 + [[7, 7, 7]] * 16


def test_the_quick_rotation_has_the_plain_ones_values_and_gradient(monkeypatch):
    x, by = torch.randn(2, 12, 2, 128, requires_grad=True), video_rotation((2, 2, 3), 128, 10000, CPU)
    quick = rotate(x, by, neighbours=True)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    plain = rotate(x, by, neighbours=True)
    assert (
        error(quick, plain.detach()) < 1e-6 and error(*(torch.autograd.grad(y, x, x)[0] for y in (quick, plain))) < 1e-6
    )


def test_nothing_stays_behind_on_the_cpu(stand_in):
    case, meta = WanCase(stand_in, "i2v"), torch.device("meta")
    texts, controls, model = [case.text(), case.text("negative")], case.controls * 2, case.model.to(meta)
    with FakeTensorMode(allow_non_fake_inputs=True):
        condition = WAN.controlled(model, WAN.condition(model, texts, meta, torch.half), controls, meta, torch.half)
        noisy = torch.zeros(2, 16, 3, 8, 12, device=meta, dtype=torch.half)
        assert WAN.velocity(model, noisy, torch.zeros(2, device=meta), condition).shape == noisy.shape


def test_sampling_gives_the_recorded_video_from_the_recorded_noise(stand_in, monkeypatch):
    case, start = WanCase(stand_in, "t2v"), empty_latents(WAN, 96, 64, frames=9)
    texts, settings, observer = (
        ([case.text()], [case.text("negative")]),
        replace(WAN.sampler.usual, steps=6),
        Recorder(),
    )
    model = case.model
    monkeypatch.setattr(torch, "randn", lambda shape, generator: case.want["noise"].view(shape))
    assert error(generate(WAN, model, *texts, start, settings, observer=observer)[0], case.want["unipc"]) < 1e-5
    assert observer.reached == {"Sampling": 6}
    with pytest.raises(AnimaError, match="takes no start image"):
        generate(WAN, model, *texts, start, settings, controls=WanCase(stand_in, "i2v").controls)


@pytest.mark.parametrize("settings", [{"steps": 1}, {"steps": 2}, {"denoise": 0.4}, {"steps": 1000, "shift": 100}])
def test_unipc_ends_at_the_only_picture_that_a_model_knows(settings):
    sigmas, picture, asked = unipc_sigmas(SampleSettings(**settings)), torch.tensor([[3.0]]), []

    def velocity(x, sigma):
        asked.append(sigma)
        return (x - picture) / sigmas[len(asked) - 1]

    assert error(unipc(velocity, torch.ones(1, 1), sigmas), picture) < 1e-4 and len(asked) == len(sigmas) - 1


def test_a_model_that_does_not_fit_is_sampled_in_a_stream(stand_in, monkeypatch):
    tensors = tensors_of("wan_t2v_small")
    first = {key: tensor for key, tensor in tensors.items() if key.startswith("blocks.0.")}
    tensors |= {key.replace(".0.", f".{n}.", 1): t.clone() for n in range(2, 6) for key, t in first.items()}
    case, model = WanCase(stand_in, "t2v"), WAN.load(Weights.of(tensors))
    want, block = case.velocity(model=model), sum(p.nbytes for p in streaming.streamable(model.blocks[0]))
    monkeypatch.setattr(memory, "has_own_memory", lambda device: True)
    monkeypatch.setattr(memory, "free_memory", lambda device: 10 * block)
    with torch.no_grad(), fitting.fitted_to(CPU, model, WAN.blocks(model), int(10.5 * block)) as arrangement:
        streamed = arrangement.plan.streamed
        assert streamed == 4 and torch.equal(case.velocity(model=model), want)


@pytest.mark.parametrize("options", [{}, {"chunk_size": 8}, {"history_in_ram": True}])
def test_the_vae_gives_the_recorded_clip_from_single_frames(options):
    want, codec = expected("vae_small"), WanCodec(load_vae(Weights.of(tensors_of("vae_small"))), **options)
    pixels, latents, decoded = (
        want[f"video.{key}"].reshape(-1, *want[f"video.{key}"].shape[-3:]) for key in ("pixels", "latents", "decoded")
    )
    assert error(codec.encode_frames(pixels.unbind(1)), latents) < 1e-5
    assert error(codec.decode(latents[None])[0], decoded) < 1e-5


def test_the_vaes_working_memory_does_not_grow_with_the_clip():
    codec, frame = WanCodec(load_vae(Weights.of(tensors_of("vae_small")))), torch.zeros(3, 32, 32, dtype=torch.uint8)

    def working(work, given):
        with ByteCounter() as counter:
            result = work(given)
        return counter.peak - result.nbytes

    short, long = (working(codec.encode_frames, [frame] * frames) for frames in (13, 65))
    assert long < 1.02 * short
    short, long = (working(codec.decode, torch.zeros(1, 16, frames, 4, 4)) for frames in (4, 17))
    assert long < 1.02 * short


def test_the_lora_commands_tell_the_family_from_the_file(anima, wan_files, tmp_path):
    model, lora = wan_files.model("i2v"), random_lora(wan_files.model("i2v"), "comfyui")
    names = {"diffusion_model": "transformer", "cross_attn.k_img": "attn2.add_k_proj", "ffn.0": "ffn.net.0.proj"}
    save_file({re.sub("|".join(names), lambda m: names[m[0]], k): t for k, t in lora.items()}, "theirs.safetensors")
    told = anima("lora", "inspect", "theirs.safetensors").out
    assert "8 self_attn" in told and "12 cross_attn" in told and "4 mlp" in told and "convert it first" in told
    anima("lora", "convert", "theirs.safetensors", "--out", "ours.safetensors")
    assert load_file("ours.safetensors").keys() == lora.keys()
    anima("lora", "merge", "ours.safetensors", "--model", model, "--out", "merged.safetensors", "--precision", "fp32")

    tuned = load_file("merged.safetensors")
    tuned |= {key: tuned[key] + 0.25 for key in ("blocks.1.modulation", "patch_embedding.weight", "head.head.bias")}
    save_file(tuned, "tuned.safetensors")
    told = anima("lora", "extract", "tuned.safetensors", "--model", model, "--rank", 4, "--out", "x.safetensors").err
    assert "ComfyUI samples without the changes to blocks.1.modulation." in told
    anima("lora", "merge", "x.safetensors", "--model", model, "--out", "again.safetensors", "--precision", "fp32")
    assert max(error(tensor, tuned[key]) for key, tensor in load_file("again.safetensors").items()) < 1e-4
    told = anima("lora", "merge", "x.safetensors", "--model", wan_files.model("t2v"), "--out", "t2v.safetensors").err
    assert "is for another variant" in told

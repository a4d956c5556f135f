"""The stock nodes give what the trainer drew, for Qwen3 LoRAs, LLLites and Wan 2.2."""

import pytest
from PIL import Image

from anima_core.data.media.images import to_pixels
from anima_core.families import open_model
from anima_core.families.generate import empty_latents, generate
from anima_core.families.wan.family import NEGATIVE, WAN
from anima_core.methods.lora.keys import read_lora
from anima_core.methods.lora.layers import attached
from anima_core.pipeline.file_models import load_codec
from anima_core.runtime.experts import Experts
from anima_core.sampling.euler import Sampler, SampleSettings
from anima_core.weights.tensor_file import open_weights

from ..conformance.kit import error
from ..extensions.kit import levels_apart, panels
from ..helpers import Recorder, put
from ..wan.kit import CPU
from . import graphs as g
from .server import Flow
from .test_wan import PROMPT, WanFlow

pytestmark = pytest.mark.host


def stock_image(flow, model, clip, vae):
    texts = {
        n: flow.add("CLIPTextEncode", clip=clip, text=t)[0]
        for n, t in (("positive", g.PROMPT), ("negative", g.NEGATIVE))
    }
    return flow.add("VAEDecode", vae=vae, samples=g.ksampler(flow, model, texts, g.empty(flow)))[0]


def images(outcome, *names):
    return [Image.fromarray((outcome[name].reshape(64, 64, 3) * 255).round().byte().numpy()) for name in names]


def last_preview(host, kind, name):
    return panels(max(host.base.glob(f"output/{kind}/sample/{name}-step*.png")))


def test_the_trainers_model_and_text_encoder_draw_what_its_preview_shows(host, folder, name):
    flow = Flow()
    models = g.ours(flow)
    text = flow.add("AnimaTextEncoderSettings", text_encoder=models.text_encoder, learning_rate=0.02)[0]
    options = {"text_training": text, "previews": g.previews(flow, models, at_start=False)}
    exact = flow.add("AnimaAdapterSettings", save_precision="fp32")[0]
    trained = g.trained(flow, models.model, g.cached(flow, models, name), name, adapter=exact, **options)
    for key, encoder in (("frozen", models.text_encoder), ("trained", trained[4])):
        latent = g.euler(flow, trained[0], g.prompts(flow, models._replace(text_encoder=encoder)))
        flow.keep(**{key: flow.add("WanVAEDecode", vae=models.vae, latent=latent)[0]})
    frozen, adapted = images(host.run(flow), "frozen", "trained")
    (preview,) = last_preview(host, "loras", name)
    assert levels_apart(preview, adapted) <= 2 and levels_apart(preview, frozen) > 10


def test_a_run_that_trains_no_text_encoder_blocks_a_node_that_wants_one(host, folder, name):
    flow = Flow()
    models = g.ours(flow)
    trained = g.trained(flow, models.model, g.cached(flow, models, name), name, steps=1)
    shown = flow.add("PreviewAny", source=flow.add("Qwen3T5Encode", text_encoder=trained[4], text="a")[0])
    outputs = host.run(flow).history["outputs"]
    assert str(trained.id) in outputs and str(shown.id) not in outputs


@pytest.mark.slow
def test_the_stock_lora_loader_applies_a_qwen3_lora(host, stock_files, folder, name):
    flow = Flow()
    models = g.stock(flow, stock_files)
    text = flow.add("AnimaTextEncoderSettings", text_encoder=models.text_encoder, only=True)[0]
    options = {"text_training": text, "previews": g.previews(flow, models, at_start=False)}
    exact = flow.add("AnimaAdapterSettings", save_precision="fp32")[0]
    trained = g.trained(flow, models.model, g.cached(flow, models, name), name, steps=2, adapter=exact, **options)
    flow.keep(own=stock_image(flow, trained[0], trained[4], models.vae))
    assert levels_apart(*images(host.run(flow), "own"), last_preview(host, "loras", name)[0]) <= 2
    flow = Flow()
    models, strengths = g.stock(flow, stock_files), {"strength_model": 1.0, "strength_clip": 1.0}
    loader = flow.add(
        "LoraLoader", model=models.model, clip=models.text_encoder, lora_name=f"{name}.safetensors", **strengths
    )
    flow.keep(base=stock_image(flow, *models), lora=stock_image(flow, loader[0], loader[1], models.vae))
    outcome = host.run(flow)
    base, adapted = (levels_apart(last_preview(host, "loras", name)[0], one) for one in images(outcome, "base", "lora"))
    assert adapted <= 2 and base > 5 * max(adapted, 2) and "not loaded" not in outcome.log.lower()


@pytest.mark.parametrize(
    "widgets",
    [
        {"control": "image", "inpainting": "masked_input", "aspp": True},
        pytest.param({"control": "edges", "resblocks": 2}, marks=pytest.mark.slow),
    ],
    ids=["inpainting", "edges"],
)
def test_the_stock_nodes_apply_an_lllite(host, stock_files, folder, name, widgets):
    flow, image = Flow(), put(host.base / f"input/{name}.png")
    models = g.stock(flow, stock_files)
    every_layer = "self_attn_q_pre,self_attn_kv_pre,cross_attn_q_pre,mlp_fc1_pre"
    previews = g.previews(flow, models, prompts=f"{g.PROMPT} --i {image.name}", at_start=False)
    inputs = {"model": models.model, "cache": g.cached(flow, models, name)[0], "previews": previews}
    trained = flow.add(
        "AnimaTrainLLLite", **inputs, **widgets, name=name, steps=3, learning_rate=0.01, target_layers=every_layer
    )
    patch, shown = flow.add("ModelPatchLoader", name=trained[1])[0], flow.add("LoadImage", image=image.name)[0]
    control = {"image": flow.add("Canny", image=shown, low_threshold=0.2, high_threshold=0.4)[0]}
    if "inpainting" in widgets:
        nothing, middle = (flow.add("SolidMask", value=v, width=side, height=side)[0] for v, side in ((0, 64), (1, 32)))
        mask = flow.add("MaskComposite", destination=nothing, source=middle, x=16, y=16, operation="add")
        control = {"image": shown, "mask": mask[0]}
    steered = flow.add("AnimaLLLiteApply", model=models.model, model_patch=patch, **control)[0]
    flow.keep(base=stock_image(flow, *models), steered=stock_image(flow, steered, *models[1:]))
    outcome = host.run(flow)
    result = last_preview(host, "model_patches", name)[1]
    base, applied = (levels_apart(result, one) for one in images(outcome, "base", "steered"))
    assert applied <= 2 and base > 10, (applied, base)


def test_a_slider_learns_from_the_datasets_control_directory(host, folder, name):
    (other := host.base / f"input/{name}_other").mkdir()
    for image in folder.glob("*.png"):
        put(other / image.name)
    flow = Flow()
    models = g.ours(flow)
    slider = flow.add("AnimaSliderSettings", text_encoder=models.text_encoder, pairs=True)[0]
    cache, previews = g.cached(flow, models, name, control_directory=other.name), g.previews(flow, models, steps=1)
    g.trained(flow, models.model, cache, name, steps=2, slider=slider, previews=previews)
    host.run(flow)
    row = last_preview(host, "loras", name)
    assert len(row) == 5 and levels_apart(row[0], row[4]) > 5


def euler_from_the_library(monkeypatch, wan_files, files, lora, vae, start=None):
    """Three Euler steps at shift 5, whose sigmas are 1, 0.909 and 0.715, with a training's own modules."""
    family = open_model(files[0])[0]
    monkeypatch.setattr(type(family), "sampler", Sampler())
    model, *other = (family.load(open_model(file)[1]) for file in files)
    codec, encoder = (
        load_codec(vae, CPU, space=family.latent_space),
        WAN.load_text_encoder(wan_files.umt5, CPU, {}, Recorder()),
    )
    texts = [[text] for text in encoder.encode([PROMPT, NEGATIVE], literal=False)]
    controls = [family.control_encoder(codec, None).encode(to_pixels(Image.open(start))[:, 0], 5)] if start else []
    experts = Experts(model, other[0], 0.9) if other else None
    with attached(model, read_lora(open_weights(lora), family, model)):
        empty, settings = empty_latents(family, 64, 32, 1, 5), SampleSettings(3, 5, 5, seed=7)
        return codec, codec.denormalise(
            generate(family, model, *texts, empty, settings, controls=controls, experts=experts)
        )


def stock_latents(flow, models, lora, conditioning, latent):
    """As ComfyUI's templates chain them: the last model takes the last step."""
    ranges = [(0, 2), (2, 3)] if len(models) == 2 else [(0, 3)]
    for model, (first, last) in zip(models, ranges, strict=True):
        shifted = flow.add("ModelSamplingSD3", model=g.with_lora(flow, model, lora) if lora else model, shift=5)[0]
        steps = {"steps": 3, "start_at_step": first, "end_at_step": last, "add_noise": "disable" if first else "enable"}
        sampler = {"noise_seed": 7, "cfg": 5.0, "sampler_name": "euler", "scheduler": "simple"}
        more = {"return_with_leftover_noise": "enable", "latent_image": latent, **conditioning}
        latent = flow.add("KSamplerAdvanced", model=shifted, **steps, **sampler, **more)[0]
    return latent


def stock_texts(flow):
    texts = {"positive": PROMPT, "negative": NEGATIVE}
    return {name: flow.add("CLIPTextEncode", clip=flow.text_encoder, text=text)[0] for name, text in texts.items()}


@pytest.mark.parametrize("kind", [pytest.param("t2v", marks=pytest.mark.slow), "i2v"])
def test_one_lora_for_both_experts(host, wan, wan_files, video_folder, name, kind, monkeypatch, record_property):
    files = [wan_files.model_22(f"{kind}_{noise}") for noise in ("low", "high")]
    low, high = (host.add_model("diffusion_models", file) for file in files)
    flow = WanFlow(wan, "t2v", low)
    other = flow.add("UNETLoader", unet_name=high)[0]
    g.trained(flow, flow.model, flow.cache(name), name, steps=4, high_noise_model=other, timestep_boundary=0.5)
    host.run(flow)
    flow, start = WanFlow(wan, "t2v", low), put(host.base / f"input/{name}.png", (64, 32)) if kind == "i2v" else None
    image = {"start_image": flow.add("LoadImage", image=start.name)[0]} if start else {}
    video = flow.add("WanImageToVideo", **stock_texts(flow), vae=flow.vae, width=64, height=32, length=5, **image)
    models, texts = (
        [flow.add("UNETLoader", unet_name=high)[0], flow.model],
        {"positive": video[0], "negative": video[1]},
    )
    flow.keep(
        **{
            k: stock_latents(flow, models, v, texts, video[2])
            for k, v in (("base", ""), ("lora", f"{name}.safetensors"))
        }
    )
    outcome, lora = host.run(flow), host.base / f"output/loras/{name}.safetensors"
    _, want = euler_from_the_library(monkeypatch, wan_files, files, lora, wan_files.vae, start)
    record_property("error", found := error(outcome["lora"], want))
    assert found < 1e-4 and error(outcome["base"], want) > 0.01 and "not loaded" not in outcome.log.lower()


@pytest.mark.slow
@pytest.mark.parametrize("has_start", [False, True], ids=["t2v", "i2v"])
def test_the_5b_with_its_vae_at_full_size(
    host, wan, wan_files, video_folder, name, has_start, monkeypatch, record_property
):
    model, vae = wan_files.model_22("5b"), wan_files.vae_22(160, 256)
    files = wan | {"t2v": host.add_model("diffusion_models", model), "vae": host.add_model("vae", vae)}
    flow, start = WanFlow(files, "t2v"), put(host.base / f"input/{name}.png", (64, 32)) if has_start else None
    g.trained(flow, flow.model, flow.cache(name), name, steps=4, image_to_video=has_start)
    host.run(flow)
    flow = WanFlow(files, "t2v")
    texts, image = stock_texts(flow), {"start_image": flow.add("LoadImage", image=start.name)[0]} if start else {}
    empty = flow.add("Wan22ImageToVideoLatent", vae=flow.vae, width=64, height=32, length=5, **image)[0]
    base, sampled = (stock_latents(flow, [flow.model], lora, texts, empty) for lora in ("", f"{name}.safetensors"))
    frames = flow.add("VAEDecode", vae=flow.vae, samples=sampled)[0]
    prompt = flow.add("WanVideoPrompt", text_encoder=flow.text_encoder, prompt=PROMPT, width=64, height=32, frames=5)
    own = flow.add("WanUniPCSampler", model=flow.model, **texts, latent=empty if start else prompt[2], steps=2)[0]
    flow.keep(own=own, own_frames=flow.add("WanVAEDecode", vae=flow.vae, latent=sampled)[0])
    flow.keep(base=base, lora=sampled, frames=frames, again=flow.add("VAEEncode", vae=flow.vae, pixels=frames)[0])
    outcome, lora = host.run(flow), host.base / f"output/loras/{name}.safetensors"
    codec, want = euler_from_the_library(monkeypatch, wan_files, [model], lora, vae, start)
    pixels = outcome["frames"].permute(3, 0, 1, 2)[None] * 2 - 1
    pairs = (
        (outcome["lora"], want),
        (codec.decode_raw(outcome["lora"]), pixels),
        (codec.encode_raw(pixels), outcome["again"]),
        (outcome["own_frames"], outcome["frames"]),
    )
    assert outcome["own"].shape == want.shape and (error(outcome["own"][:, :, 0], want[:, :, 0]) < 1e-3) == has_start
    record_property("errors", errors := [error(*pair) for pair in pairs])
    assert max(errors) < 1e-4 and error(outcome["base"], want) > 0.01 and "not loaded" not in outcome.log.lower()

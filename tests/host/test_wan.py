import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from anima_core.data.media.images import fit, to_pixels
from anima_core.evaluation.grid import ClipRow, Heading, grid_frames
from anima_core.families import open_model
from anima_core.families.generate import empty_latents, generate
from anima_core.families.wan.family import NEGATIVE, WAN
from anima_core.families.wan.text_encoder import HIDDEN
from anima_core.families.wan_vae.latents import denormalise
from anima_core.methods.lora.keys import read_lora
from anima_core.methods.lora.layers import attached
from anima_core.pipeline.file_models import load_codec
from anima_core.runs.log import read_losses
from anima_core.sampling.euler import SampleSettings
from anima_core.weights.tensor_file import open_weights

from ..conformance.kit import error, tensors_of
from ..helpers import Recorder, put, random_lora
from ..videos import read_video
from ..wan.kit import CLIP_SIZES, CPU, UMT5_SIZES, scaled_fp8
from .graphs import cached, ours, shipped, trained, with_lora
from .server import Flow

pytestmark = pytest.mark.host
PROMPT, SETTINGS = "a (red:1.3) square\nmoves", SampleSettings(3, 5, 5, seed=7)
SMALL = {
    "CLIPLoader": ("ProbeSmallUmt5", "umt5", UMT5_SIZES),
    "CLIPVisionLoader": ("ProbeSmallClipVision", "clip", CLIP_SIZES),
}


class WanFlow(Flow):
    def __init__(self, wan, kind, model=None, **loader):
        super().__init__()
        self.model = self.add("UNETLoader", unet_name=model or wan[kind], **loader)[0]
        self.text_encoder, clip = (self.add(k, clip_name=wan[n], sizes=json.dumps(s))[0] for k, n, s in SMALL.values())
        self.vae = self.add("VAELoader", vae_name=wan["vae"])[0]
        self.vision = {"clip_vision": clip} if kind == "i2v" else {}

    def cache(self, path, with_vision=True):
        videos = self.add("AnimaVideoSettings", frames="5, 9")[0]
        dataset = self.add("AnimaDataset", path=path, resolution=32, videos=videos)[0]
        encoders = {"text_encoder": self.text_encoder, "vae": self.vae, **(self.vision if with_vision else {})}
        return self.add("AnimaCacheDataset", dataset=dataset, **encoders)

    def prompt(self, image=None, **inputs):
        start = {"start_image": self.add("LoadImage", image=image)[0], "vae": self.vae, **self.vision} if image else {}
        inputs = {"prompt": PROMPT, "width": 48, "height": 32, "frames": 9, **start, **inputs}
        return self.add("WanVideoPrompt", text_encoder=self.text_encoder, **inputs)

    def unipc(self, model, prompt):
        texts = {"positive": prompt[0], "negative": prompt[1], "latent": prompt[2]}
        return self.add("WanUniPCSampler", model=model, **texts, steps=SETTINGS.steps, seed=SETTINGS.seed)[0]


@pytest.fixture
def start(host, name):
    return put(host.base / f"input/{name}.png", (48, 32))


def from_the_library(wan_files, kind, start, lora=None, prompt=PROMPT, model=None):
    """With our own encoders, network and adapter layers, as a training has them."""
    encoder = WAN.load_text_encoder(wan_files.umt5, CPU, {}, Recorder())
    texts = [[text] for text in encoder.encode([prompt, NEGATIVE], literal=False)]
    control = WAN.control_encoder(
        load_codec(wan_files.vae, CPU), WAN.load_image_encoder(wan_files.clip, CPU, Recorder())
    )
    controls = [control.encode(to_pixels(fit(Image.open(start), (48, 32)))[:, 0], 9)] if kind == "i2v" else []
    model = WAN.load_quantized(open_model(model or wan_files.model(kind))[1], "off")
    with attached(model, read_lora(open_weights(lora), WAN, model) if lora else {}):
        return denormalise(generate(WAN, model, *texts, empty_latents(WAN, 48, 32, 1, 9), SETTINGS, controls=controls))


@pytest.mark.parametrize(
    ("kind", "adapter"),
    [
        ("t2v", {}),
        ("i2v", {}),
        ("i2v", {"key_style": "kohya", "kind": "lokr"}),
        ("t2v", {"key_style": "kohya", "kind": "loha", "dora": True}),
    ],
)
def test_the_stock_loader_gives_the_trained_output(
    host, wan, wan_files, video_folder, start, name, kind, adapter, record_property
):
    flow = WanFlow(wan, kind)
    trained(flow, flow.model, flow.cache(name), name, steps=4, adapter=flow.add("AnimaAdapterSettings", **adapter)[0])
    host.run(flow)
    flow = WanFlow(wan, kind)
    prompt = flow.prompt(start.name if kind == "i2v" else None)
    flow.keep(
        base=flow.unipc(flow.model, prompt), lora=flow.unipc(with_lora(flow, flow.model, f"{name}.safetensors"), prompt)
    )
    outcome = host.run(flow)
    want = from_the_library(wan_files, kind, start, host.base / f"output/loras/{name}.safetensors")
    record_property("error", found := error(outcome["lora"], want))
    assert found < 2e-4 and error(outcome["base"], want) > 0.01
    assert "not loaded" not in outcome.log.lower() and "error" not in outcome.log.lower()


@pytest.mark.parametrize("kind", ["t2v", "i2v"])
def test_comparing_a_runs_checkpoints_gives_clips_side_by_side(host, wan, wan_files, start, name, kind):
    flow, lora = WanFlow(wan, kind), host.base / f"models/loras/{name}.safetensors"
    save_file(random_lora(wan_files.model(kind), "comfyui"), lora)
    inputs = {"text_encoder": flow.text_encoder, "vae": flow.vae, "width": 48, "height": 32, "frames": 9, **flow.vision}
    drawing = {"prompts": f"cat --i {start.name}", "steps": 3, "cfg": 5.0, "seed": 7}
    node = flow.add("AnimaCompareCheckpoints", model=flow.model, run=name, **inputs, **drawing)
    flow.add("SaveVideo", video=node[3], filename_prefix=node[2], format="mp4", codec="h264")
    prompt = flow.prompt(start.name if kind == "i2v" else None, prompt="cat")
    for column, model in (("base", flow.model), ("lora", with_lora(flow, flow.model, lora.name))):
        flow.keep(**{column: flow.add("WanVAEDecode", vae=flow.vae, latent=flow.unipc(model, prompt))[0]})
    flow.keep(grid=node[0])
    outcome = host.run(flow)
    base, adapted = ([Image.fromarray((f * 255).round().byte().numpy()) for f in outcome[k]] for k in ("base", "lora"))

    def levels_apart(*clips):
        label = outcome.text(node).partition(":")[0]
        frames = grid_frames(name, [Heading("base model"), Heading(label)], [ClipRow("cat", clips)])
        return np.abs(np.stack(list(frames)) - outcome["grid"].numpy() * 255).max()

    assert len(outcome["grid"]) == 9 and levels_apart(base, adapted) < 3 < levels_apart(base, base)
    assert len(list((host.base / "output").glob(f"{name}_checkpoints*.mp4"))) == 1


def test_our_encoders_and_mask_are_the_hosts_also_past_512_tokens(host, wan, wan_files, start):
    flow, long = WanFlow(wan, "i2v"), "(fox:0.8) " + "a green cat, " * 150
    own, image = flow.prompt(start.name, prompt=long), flow.add("LoadImage", image=start.name)[0]
    texts = [flow.add("CLIPTextEncode", clip=flow.text_encoder, text=text)[0] for text in (long, NEGATIVE)]
    features = flow.add("CLIPVisionEncode", **flow.vision, image=image, crop="none")[0]
    inputs = {"positive": texts[0], "negative": texts[1], "vae": flow.vae, "clip_vision_output": features}
    stock = flow.add("WanImageToVideo", **inputs, start_image=image, width=48, height=32, length=9)
    flow.keep(text=texts[0], own=flow.unipc(flow.model, own), stock=flow.unipc(flow.model, stock))
    outcome = host.run(flow)
    (text,) = WAN.load_text_encoder(wan_files.umt5, CPU, {}, Recorder()).encode([long], literal=False)
    assert len(text[HIDDEN]) > 512 and error(text[HIDDEN], outcome["text"]["rows"][0]) < 1e-5
    want = from_the_library(wan_files, "i2v", start, prompt=long)
    assert error(outcome["stock"], want) < 2e-4 and error(outcome["own"], want) < 2e-4


def test_a_preview_is_the_samplers_video_and_has_its_65_frames(host, wan, video_folder, start, name):
    flow = WanFlow(wan, "i2v")
    drawing = {"prompts": f"cat --i {start.name} --f 65\nfox", "steps": 3, "cfg": 5.0, "seed": 7, "at_start": False}
    inputs = {"text_encoder": flow.text_encoder, "vae": flow.vae, "width": 48, "height": 32, "frames": 9}
    other = flow.add("ImageInvert", image=flow.add("LoadImage", image=start.name)[0])[0]
    previews = flow.add("AnimaPreviewSettings", **inputs, **drawing, start_image=other)[0]
    node = trained(flow, flow.model, flow.cache(name), name, steps=2, previews=previews)
    prompts = flow.prompt(start.name, prompt="cat", frames=65), flow.prompt(start.name, prompt="fox", start_image=other)
    flow.keep(
        **{
            str(n): flow.add("VAEDecode", samples=flow.unipc(node[0], p), vae=flow.vae)[0]
            for n, p in enumerate(prompts)
        }
    )
    outcome = host.run(flow)
    shown = outcome.history["outputs"][str(node.id)]["images"]
    for index, frames in enumerate((65, 9)):
        video = read_video(host.base / "output" / shown[index]["subfolder"] / shown[index]["filename"])
        got, want = (
            np.array([frame.convert("L") for frame in video]),
            outcome[str(index)] @ torch.tensor([76.2, 149.7, 29.1]),
        )
        assert len(video) == frames and np.abs(got - want.numpy()).mean() < 5
    written = (host.base / f"output/loras/{name}.run.toml").read_text()
    assert wan["clip"] in written and "\ndit = " in written


@pytest.mark.parametrize("stored", ["bf16", "fp8", "fp8_scaled"])
def test_a_training_shares_the_hosts_weights(host, wan, wan_files, video_folder, start, name, stored, tmp_path):
    tensors, file = tensors_of("wan_t2v_small"), tmp_path / f"{name}.safetensors"
    narrow = {key: t.to(torch.float8_e4m3fn) if t.ndim == 2 else t for key, t in tensors.items()}
    save_file({"bf16": tensors, "fp8": narrow, "fp8_scaled": scaled_fp8(tensors)}[stored], file)
    flow = WanFlow(
        wan,
        "t2v",
        host.add_model("diffusion_models", file),
        weight_dtype="fp8_e4m3fn" if stored == "fp8" else "default",
    )
    share, node = flow.add("ProbeSharedShare", model=flow.model), trained(flow, flow.model, flow.cache(name), name)
    flow.keep(lora=flow.unipc(node[0], flow.prompt()))
    outcome = host.run(flow)
    want = from_the_library(wan_files, "t2v", start, host.base / f"output/loras/{name}.safetensors", model=file)
    assert float(outcome.text(share)) > 0.95 and error(outcome["lora"], want) < (2e-4 if stored == "bf16" else 0.2)


@pytest.mark.parametrize("stored", ["bf16", "fp8_scaled"])
def test_it_shares_them_under_loras_too(host, wan, wan_files, video_folder, start, name, stored, tmp_path):
    """The result is that of a run on a file with those LoRAs merged in."""
    tensors, file = tensors_of("wan_t2v_small"), tmp_path / f"{name}.safetensors"
    save_file(scaled_fp8(tensors) if stored == "fp8_scaled" else tensors, file)
    save_file(random_lora(file), host.base / f"models/loras/{name}_under.safetensors")
    flow = WanFlow(wan, "t2v", host.add_model("diffusion_models", file))
    model = with_lora(flow, flow.model, f"{name}_under.safetensors")
    model = flow.add("LoraLoaderModelOnly", model=model, lora_name=f"{name}_under.safetensors", strength_model=-0.4)[0]
    flow.add("AnimaSaveCheckpoint", model=model, name=f"{name}_merged", precision="fp32")
    share, dora = flow.add("ProbeSharedShare", model=model), {"dora": True, "save_precision": "fp32"}
    trained(flow, model, flow.cache(name), name, steps=3, adapter=flow.add("AnimaAdapterSettings", **dora)[0])
    assert float(host.run(flow).text(share)) > 0.9
    flow = WanFlow(wan, "t2v", f"{name}_merged.safetensors")
    trained(
        flow, flow.model, flow.cache(name), f"{name}_b", steps=3, adapter=flow.add("AnimaAdapterSettings", **dora)[0]
    )
    host.run(flow)
    got, want = (read_losses(host.base / f"output/loras/{run}.log.jsonl") for run in (name, f"{name}_b"))
    assert got == pytest.approx(want, rel=1e-3 if stored == "fp8_scaled" else 1e-5)


def test_a_fine_tune_and_the_lora_tools_serve_it(host, wan, wan_files, video_folder, start, name):
    flow = WanFlow(wan, "t2v")
    recipe = {"steps": 2, "learning_rate": 0.001, "modulation_lr": 0, "weights": "fp32", "save_precision": "fp32"}
    tuned = flow.add("AnimaFineTune", model=flow.model, cache=flow.cache(name)[0], name=name, **recipe)[0]
    flow.add("AnimaExtractLoRA", base=flow.model, tuned=tuned, rank=256, name=name, key_style="kohya", precision="fp32")
    flow.keep(tuned=flow.unipc(tuned, flow.prompt()))
    want = host.run(flow)["tuned"]
    file = host.base / f"output/diffusion_models/{name}.safetensors"
    assert error(want, from_the_library(wan_files, "t2v", start, model=file)) < 2e-4

    flow, lora = WanFlow(wan, "t2v"), f"{name}.safetensors"
    applied, prompt = flow.add("AnimaApplyLoRA", model=flow.model, lora_name=lora)[0], flow.prompt()
    flow.add("AnimaSaveCheckpoint", model=applied, name=f"{name}_saved", precision="fp32")
    report = flow.add("AnimaInspectLoRA", lora_name=lora)
    flow.keep(ours=flow.unipc(applied, prompt), stock=flow.unipc(with_lora(flow, flow.model, lora), prompt))
    outcome = host.run(flow)
    assert max(error(outcome[how], want) for how in ("ours", "stock")) < 1e-3 and "not loaded" not in outcome.log
    assert "stock loader applies it" in outcome.text(report) and open_model(file.with_stem(f"{name}_saved"))[0] is WAN


@pytest.mark.parametrize(
    ("kind", "build", "message"),
    [
        (
            "i2v",
            lambda f, name: trained(f, f.model, f.cache(name, with_vision=False), name),
            "as a node's clip_vision",
        ),
        ("i2v", lambda f, name: f.keep(a=f.unipc(f.model, f.prompt())), "Give Wan Video Prompt a start_image"),
        ("t2v", lambda f, name: f.keep(a=f.unipc(f.model, f.prompt(f"{name}.png"))), "takes no start image"),
        ("t2v", lambda f, name: f.keep(a=f.prompt(frames=10)[0]), "such as 9 or 13"),
        ("t2v", lambda f, name: trained(f, ours(f).model, f.cache(name), name), "the wan family's text encoder"),
        ("t2v", lambda f, name: f.keep(a=f.unipc(ours(f).model, f.prompt())), "needs a Wan model"),
        ("t2v", lambda f, name: cached(f, ours(f), name), "connect Anima Video Settings"),
        ("t2v", lambda f, name: f.keep(a=f.add("Qwen3T5Encode", text_encoder=f.text_encoder)[0]), "needs Anima's"),
        (
            "t2v",
            lambda f, name: f.keep(
                a=f.add("AnimaPreviewSettings", text_encoder=f.text_encoder, vae=f.vae, prompts="a --i ../../x.png")[0]
            ),
            "outside the folders that workflows may read",
        ),
    ],
)
def test_a_mistake_is_named(host, wan, video_folder, start, name, kind, build, message):
    flow = WanFlow(wan, kind)
    build(flow, name)
    assert message in host.run(flow, fails=True).error


def test_load_anima_names_the_nodes_that_a_wan_file_needs(host, wan):
    flow = Flow()
    loader = flow.add("AnimaLoader", model=wan["t2v"], text_encoder=wan["umt5"], vae=wan["vae"])
    flow.add("AnimaSaveCheckpoint", model=loader[0])
    assert "Load Diffusion Model" in host.run(flow, fails=True).error


def test_another_variant_is_refused_by_name(host, wan, video_folder, name, tmp_path):
    file = tmp_path / f"{name}.safetensors"
    save_file(tensors_of("wan_i2v_small") | {"img_emb.emb_pos": torch.zeros(1, 514, 1280)}, file)
    flow = WanFlow(wan, "i2v", host.add_model("diffusion_models", file))
    trained(flow, flow.model, flow.cache(name), name)
    assert "FLF2V" in host.run(flow, fails=True).error


def on_small_models(template, wan, name):
    prompt = shipped(
        template,
        UNETLoader={"unet_name": wan["i2v" if "image" in template else "t2v"]},
        VAELoader={"vae_name": wan["toy_vae"]},
        LoadImage={"image": f"{name}.png"},
        PrimitiveString={"value": name},
        AnimaDataset={"path": name, "resolution": 32},
        AnimaVideoSettings={"frames": "9"},
        AnimaTrainLoRA={"steps": 2, "rank": 2},
        AnimaPreviewSettings={"steps": 1},
        WanVideoPrompt={"width": 32, "height": 32},
        WanUniPCSampler={"steps": 2},
    )
    for node in (node for node in prompt.values() if node["class_type"] in SMALL):
        kind, file, sizes = SMALL[node["class_type"]]
        node |= {"class_type": kind, "inputs": {"clip_name": wan[file], "sizes": json.dumps(sizes)}}
    return prompt


@pytest.mark.parametrize("template", ["train_wan_text_to_video", "train_wan_image_to_video"])
def test_the_template_runs_on_small_models(host, wan, video_folder, start, name, template):
    outcome = host.run(on_small_models(template, wan, name))
    saved = (file for output in outcome.history["outputs"].values() for file in output.get("images", ()))
    (video,) = (file["filename"] for file in saved if file["filename"].startswith("wan_lora"))
    assert len(read_video(host.base / "output" / video)) == 33 and "no effect" not in outcome.log.lower()
    assert len(list(host.base.glob(f"output/loras/sample/{name}-*.mp4"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("template", ["train_wan_22_experts", "train_wan_22_5b"])
def test_the_wan_22_template_runs_on_small_models(host, wan, wan_files, video_folder, name, template):
    def added(kind):
        return host.add_model("diffusion_models", wan_files.model_22(kind))

    files = {"t2v": added("t2v_low")}
    if "5b" in template:
        files = {"t2v": added("5b"), "toy_vae": host.add_model("vae", wan_files.vae_22(160, 256))}
    prompt = on_small_models(template, wan | files, name)
    for node in (node for node in prompt.values() if node["_meta"]["title"] == "High-noise expert"):
        node["inputs"]["unet_name"] = added("t2v_high")
    assert "no effect" not in host.run(prompt).log.lower()
    assert len(list(host.base.glob(f"output/loras/sample/{name}-*.mp4"))) == 2


@pytest.mark.browser
@pytest.mark.parametrize("vue", [False, True])
@pytest.mark.slow
def test_previews_play_in_the_panel(host, wan, video_folder, start, name, canvas, vue):
    page = canvas(vue)
    page.page.evaluate(
        "(prompt) => app.loadApiJson(prompt, 'wan')", on_small_models("train_wan_text_to_video", wan, name)
    )
    page.look_at("AnimaTrainLoRA")
    page.run()
    page.wait_for_state("finished")
    host.wait_until_idle()
    for attempt in range(2):
        video = "document.querySelector('.anima-panel video')"
        page.page.wait_for_function(
            f"{video}?.src.includes('step000002') && {video}.currentTime > 0.2 && !{video}.paused"
        )
        assert page.page.evaluate(f"[{video}.videoWidth, {video}.duration]") == [32, 9 / 16]
        if not attempt:
            page.change_and_undo("AnimaTrainLoRA")

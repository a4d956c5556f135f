"""The template `train_auto` on the full-size stand-ins, from bare photographs to a zip, and then the stock nodes."""

import re
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
from PIL import Image

from anima_core import AnimaError
from anima_core.evaluation.scoring.store import stored_report
from anima_core.jobs.captioners import model_folder
from anima_core.jobs.download import download_embedder
from anima_core.weights.tensor_file import open_weights

from ..conformance.kit import error
from ..helpers import REHEARSED_ON, Recorder
from . import graphs as g
from .server import Flow

pytestmark = [pytest.mark.host, pytest.mark.full_size]
CAPTIONER = "HuggingFaceTB/SmolVLM-256M-Instruct"
ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not (REHEARSED_ON or torch.cuda.is_available()), reason="no GPU")]


@pytest.fixture
def own_host(new_host, where):
    host = new_host() if where == "cpu" else new_host(flags=(), machine=REHEARSED_ON)
    yield host
    host.stop()


@pytest.mark.parametrize(
    ("where", "limit_gb"), [("cpu", 0), pytest.param("gpu", 0, marks=ON_A_GPU), pytest.param("gpu", 6, marks=ON_A_GPU)]
)
def test_train_auto_then_the_stock_loader_and_ksampler(own_host, stand_in, record_property, where, limit_gb):
    host, photographs = own_host, pytest.importorskip("skimage.data")
    side = 128 if where == "cpu" else 64 if REHEARSED_ON else 1024
    if limit_gb and REHEARSED_ON:
        limit_gb = 4  # so small an image would fit 6 GB with nothing streamed
    files = {
        "model": host.add_model("diffusion_models", stand_in("anima_2b")),
        "text_encoder": host.add_model("text_encoders", stand_in("qwen3_06b")),
        "vae": host.add_model("vae", stand_in("vae")),
    }
    (folder := host.base / "input/photographs").mkdir()
    for subject in ("astronaut", "chelsea", "coffee", "rocket"):
        photograph = Image.fromarray(getattr(photographs, subject)())
        photograph.resize([3 * length for length in photograph.size]).save(folder / f"{subject}.jpg")
    try:
        shutil.copytree(model_folder(CAPTIONER, Recorder()), host.base / "models/captioners/small")
        shutil.copytree(download_embedder(Recorder()), host.base / "models/clip_vision/dinov2")
    except AnimaError as failure:
        pytest.skip(str(failure))
    widgets = {"path": "photographs", "trigger_word": "zork", "steps": 4, "resolution": side, "captioner": "small"}
    widgets |= {"name": "my_subject", "force": True}  # random weights learn no likeness
    prompt = g.shipped("train_auto", AnimaLoader=files, AnimaAutoLoRA=widgets)
    inputs = next(node for node in prompt.values() if node["class_type"] == "AnimaAutoLoRA")["inputs"]
    flow = Flow()
    flow.add("AnimaMemorySettings", memory_limit_gb=limit_gb)
    flow.add("AnimaEvaluationSettings", encoder="dinov2", images=2, steps=1, screening_images=1)
    prompt["memory"], prompt["evaluation"] = flow.for_api(host.schemas).values()
    prompt["evaluation"]["inputs"] |= {name: inputs[name] for name in ("text_encoder", "vae")}
    inputs |= {name: [name, 0] for name in ("memory", "evaluation")}
    start = time.monotonic()
    outcome = host.run(prompt, seconds=7200)
    assert len(list(folder.glob("*.txt"))) == 4 and "photographs" in outcome.log
    record_property("train_auto_s", round(time.monotonic() - start))
    record_property("device", re.search(r"Device: (.*)", host.log())[1].strip())
    record_property("plan", re.search(r"Memory plan: (.*)", outcome.log)[1].strip())
    if sys.platform == "linux":
        record_property("ram", re.search(r"VmHWM:\s*(.*)", Path(f"/proc/{host.process.pid}/status").read_text())[1])
    (archive,) = host.base.glob("output/anima_published/my_subject-step*.zip")
    shutil.unpack_archive(archive, host.base / "models/loras")
    packed = open_weights(host.base / "models/loras/my_subject/my_subject.safetensors")
    assert (
        packed.digest()
        == open_weights(stored_report(host.base / "output/loras/my_subject.safetensors").recommended).digest()
    )
    record_property("learning_rate", rate := float(packed.metadata["ss_learning_rate"]))
    assert 2e-5 <= rate <= 1e-4 and packed.metadata["modelspec.trigger_phrase"] == "zork"
    assert not re.search("not loaded|in place of|failed|left out", outcome.log), outcome.log
    assert "streamed" in outcome.log or not limit_gb

    if where == "cpu":  # the stock model and its copy under a LoRA would take 16 GB in fp32, beside ours
        host.stop()
        host.start(("--cpu", "--fp16-unet"))
    flow = Flow()
    models = g.stock(flow, files)
    strengths = {
        "lora_name": str(Path("my_subject/my_subject.safetensors")),
        "strength_model": 1.0,
        "strength_clip": 1.0,
    }
    loader = flow.add("LoraLoader", model=models.model, clip=models.text_encoder, **strengths)
    texts = {name: flow.add("CLIPTextEncode", clip=loader[1], text=name)[0] for name in ("positive", "negative")}
    for name, model in (("base", models.model), ("trained", loader[0])):
        flow.keep(**{name: g.ksampler(flow, model, texts, g.empty(flow, side, side), steps=1)})
    sampled = host.run(flow, seconds=3600)
    record_property("lora_effect", f"{(effect := error(sampled['trained'], sampled['base'])):.1e}")
    assert 0 < effect < 1 and "not loaded" not in sampled.log.lower()

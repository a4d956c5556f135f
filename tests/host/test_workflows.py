import itertools
import json
import sys
import time

import pytest
from PIL import Image

from anima_core.demo.drawings import CONCEPT
from anima_core.demo.recognise import recognise
from tools.workflows.__main__ import FOLDER, workflow_files
from tools.workflows.templates import TEMPLATES

from .graphs import MINIATURE

pytestmark = pytest.mark.host


def shipped(name, **changes):
    """A workflow's API copy, with some inputs of some kinds of node replaced."""
    prompt = json.loads((FOLDER / f"api/{name}.json").read_text(encoding="utf-8"))
    for node in prompt.values():
        node["inputs"] |= changes.get(node["class_type"], {})
    return prompt


def pictures(host, outcome, prefix):
    saved = (image for output in outcome.history["outputs"].values() for image in output.get("images", ()))
    names = (image["filename"] for image in saved if image["type"] == "output")
    return [Image.open(host.base / "output" / name) for name in names if name.startswith(prefix)]


def test_the_files_match_their_templates_and_todays_nodes(host):
    files = workflow_files(host.schemas)
    assert set(FOLDER.rglob("*.json")) == set(files)
    for path, content in files.items():
        assert json.loads(path.read_text(encoding="utf-8")) == content, "run python -m tools.workflows"


@pytest.mark.parametrize("template", TEMPLATES)
def test_no_nodes_overlap(template):
    nodes = json.loads((FOLDER / f"{template}.json").read_text(encoding="utf-8"))["nodes"]
    for a, b in itertools.combinations(nodes, 2):
        first, second = (sorted((a, b), key=lambda node: node["pos"][axis]) for axis in (0, 1))
        apart = first[0]["pos"][0] + first[0]["size"][0] < first[1]["pos"][0]
        assert apart or second[0]["pos"][1] + second[0]["size"][1] + 30 < second[1]["pos"][1]


@pytest.mark.parametrize("template", ["text_to_image", "image_to_image", "train_lora"])
def test_it_runs_on_the_miniature(host, folder, name, template):
    Image.open(folder / "0.png").save(host.base / "input/example.png")
    prompt = shipped(
        template,
        AnimaLoader=MINIATURE,
        EmptyLatentImage={"width": 64, "height": 64},
        AnimaDataset={"path": name, "resolution": 64},
        AnimaTrainLoRA={"steps": 4, "name": name},
    )
    (picture,) = pictures(host, host.run(prompt), "anima")
    assert picture.size == (64, 64) and len(set(picture.tobytes())) > 20
    assert (host.base / f"output/loras/{name}.safetensors").exists() == (template == "train_lora")


def test_the_demo_runs_as_shipped_and_learns(host):
    outcome = host.run(shipped("demo"), seconds=900)
    before, after = (
        [recognise(picture).subject == CONCEPT for picture in pictures(host, outcome, prefix)]
        for prefix in ("demo_before", "demo_after")
    )
    assert (len(before), sum(before)) == (4, 0) and sum(after) >= 3


def test_every_node_explains_itself(host):
    ours = {name: s for name, s in host.schemas.items() if s["category"].startswith("Anima")}
    assert len(ours) >= 10
    for name, schema in ours.items():
        assert schema["description"] and all(schema["output_tooltips"]), name
        for part in ("required", "optional"):
            for key, (kind, options) in schema["input"].get(part, {}).items():
                assert options.get("tooltip") and (kind != "FLOAT" or options.get("step")), (name, key)
    assert ours["AnimaTrainLoRA"]["input"]["required"]["seed"][1]["control_after_generate"] == "fixed"


@pytest.mark.full_size
def test_train_lora_at_full_size_on_photographs(new_host, stand_in):
    photographs = pytest.importorskip("skimage.data")
    host = new_host()
    files = {
        "model": host.add_model("diffusion_models", stand_in("anima_2b")),
        "text_encoder": host.add_model("text_encoders", stand_in("qwen3_06b")),
        "vae": host.add_model("vae", stand_in("vae")),
    }
    folder = host.base / "input/my_character"
    folder.mkdir()
    for subject in ("astronaut", "chelsea", "coffee", "rocket"):
        Image.fromarray(getattr(photographs, subject)()).save(folder / f"{subject}.jpg")
        (folder / f"{subject}.txt").write_text(f"my_character, photograph, {subject}")
    prompt = shipped(
        "train_lora",
        AnimaLoader=files,
        AnimaDataset={"resolution": 256},
        AnimaTrainLoRA={"steps": 4},
        AnimaPreviewSettings={"steps": 1, "at_start": False},
        EmptyLatentImage={"width": 256, "height": 256},
        AnimaEulerSampler={"steps": 4},
    )
    start = time.monotonic()
    outcome = host.run(prompt, seconds=3600)
    print(f"{time.monotonic() - start:.0f} s")
    if sys.platform == "linux":
        with open(f"/proc/{host.process.pid}/status") as status:
            print(next(line for line in status if line.startswith("VmHWM")))
    assert pictures(host, outcome, "anima")[0].size == (256, 256)
    assert "not loaded" not in outcome.log.lower()
    assert (host.base / "output/loras/my_character.safetensors").exists()

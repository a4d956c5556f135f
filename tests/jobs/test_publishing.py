import base64
import io
import json

import pytest
import torch
from huggingface_hub import ModelCard
from PIL import Image, ImageChops
from safetensors.torch import load_file, save_file

from anima_core.demo import miniature
from anima_core.jobs.publishing.metadata import holds_a_path
from anima_core.weights.tensor_file import open_weights

from ..helpers import random_lora

MODELS = "--model", miniature.MODEL, "--text-encoder", miniature.TEXT_ENCODER, "--vae", miniature.VAE


def test_a_runs_checkpoint_becomes_a_folder_with_no_path_in_it(anima, run_file, tmp_path):
    anima(
        "train", run_file("trigger_word = 'zork (z)'\nsave_every_n_steps = 2\nema_decay = 0.9\npreservation_weight = 1")
    )
    lora, out, name = tmp_path / "out/mine-step000002.safetensors", tmp_path / "page", "mine-step000002"
    anima("publish", lora, "--out", out, "--steps", 2, "--author", "<b>me</b>", "--description", "# One\n\n- two")
    files = {path.relative_to(out).as_posix(): path for path in out.rglob("*.*")}
    own = (f"{name}.{end}" for end in ("safetensors", "preview.png", "json"))
    assert files.keys() == {"README.md", *own, *(f"samples/0{n}.png" for n in "1234")}
    assert not any(
        str(part).encode() in f.read_bytes() for f in files.values() for part in (tmp_path, miniature.WEIGHTS)
    )
    published = open_weights(out / lora.name)
    assert published.digest() == open_weights(lora).digest() and "anima_run_id" not in published.metadata
    kind, _, data = published.metadata["modelspec.thumbnail"].partition(",")
    assert kind == "data:image/jpeg;base64" and Image.open(io.BytesIO(base64.b64decode(data))).format == "JPEG"
    assert published.metadata["modelspec.trigger_phrase"] == "zork (z)" and "picture a" in str(published.metadata)
    card = ModelCard.load(out / "README.md")
    assert (card.data.base_model, card.data.license) == ("circlestone-labs/Anima", "other")
    assert card.data.widget[1]["output"]["url"] == "samples/02.png" and card.data.instance_prompt == "zork (z)"
    wanted = (
        "# mine\n",
        r"by \<b\>me\</b\>",
        "\\# One\n\n\\- two",
        "non-commercial",
        "| Steps | 2 |",
        "| EMA decay | 0.9 |",
    )
    assert [text for text in (*wanted, "| Preservation weight | 1 |") if text not in card.text] == []

    sample = Image.open(out / "samples/02.png")
    inputs = {k: v for node in json.loads(sample.info["prompt"]).values() for k, v in node["inputs"].items()}
    prompt, negative = card.data.widget[1]["text"], inputs["text"]
    assert sample.info["parameters"].startswith(prompt) and r"zork \(z\)" in prompt and inputs["lora_name"] == lora.name
    settings = [word for key in ("width", "height", "seed", "steps", "cfg") for word in (f"--{key}", inputs[key])]
    anima(
        "sample",
        *MODELS,
        "--lora",
        out / lora.name,
        "--prompt",
        prompt,
        "--negative",
        negative,
        *settings,
        "--out",
        "a.png",
    )
    assert max(ImageChops.difference(Image.open("a.png"), sample).tobytes()) <= 1 and sample.size == (64, 64)
    assert "is not an empty folder" in anima("publish", lora, "--out", out, status=2).err


@pytest.mark.parametrize("strip", [False, True])
def test_another_trainers_paths_are_dropped_and_its_tags_if_asked(anima, tmp_path, strip):
    metadata = {
        "ss_sd_model_name": "C:\\Users\\secret\\anima.safetensors",
        "ss_tag_frequency": json.dumps({"/home/secret/10_folder": {"own tag": 3}}),
        "ss_dataset_dirs": json.dumps({"10_folder": {"img_count": 3}}),
        "ss_datasets": json.dumps([{"image_dir": "D:\\secret\\10_folder"}]),
        "ss_training_comment": "see ~/secret/notes",
        "training_info": "secret",
    }
    tensors = {
        f"transformer.{k.removeprefix('diffusion_model.')}": t
        for k, t in random_lora(miniature.MODEL, "comfyui").items()
    }
    save_file(tensors, "theirs.safetensors", metadata)
    flags = "theirs.safetensors", "--out", "page", "--trigger-word", "zork", "--name", "v1.0", *["--strip-tags"] * strip
    assert "Give --model" in anima("publish", *flags, status=2).err and not list(tmp_path.glob("*page*"))
    said = anima("publish", *flags, "--no-samples").err
    assert "ss_training_comment" in said and "Its keys are renamed" in said
    everything = b"".join(path.read_bytes() for path in (tmp_path / "page").iterdir())
    assert b"secret" not in everything and (b"own tag" in everything) == (b"10_folder" in everything) != strip
    stored = open_weights(tmp_path / "page/v1.0.safetensors").metadata
    assert "zork" in stored["ss_tag_frequency"] and stored["ss_sd_model_name"] == "anima.safetensors"
    torch.testing.assert_close(load_file("page/v1.0.safetensors"), random_lora(miniature.MODEL, "comfyui"))


def test_a_link_or_a_slash_is_no_path():
    assert not any(map(holds_a_path, ("https://huggingface.co/a/b", "anima-preview/lora", "fate/stay night", ":/ a/b")))
    assert all(map(holds_a_path, ("/home/me/a", "x=C:/a", '["\\\\\\\\nas\\\\a"]', "in ../me/a", "/My Drive/a")))


def test_a_wan_lora_keeps_its_thumbnail_and_gets_its_own_licence(anima, wan_files, tmp_path):
    thumbnail = {"modelspec.thumbnail": "data:image/jpeg;base64,/9j/4AAQ/2wBD"}
    save_file(random_lora(wan_files.model("t2v")), "wan.safetensors", thumbnail)
    assert "No samples are drawn for Wan 2.1" in anima("publish", "wan.safetensors", "--out", "page").err
    assert thumbnail.items() <= open_weights(tmp_path / "page/wan.safetensors").metadata.items()
    assert ModelCard.load(tmp_path / "page/README.md").data.license == "apache-2.0"

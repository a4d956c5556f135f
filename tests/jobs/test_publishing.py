import base64
import hashlib
import io
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants
from PIL import Image, ImageChops
from safetensors.torch import load_file, save_file

from anima_core import AnimaError
from anima_core.demo import miniature
from anima_core.families.wan.model_cards import wan_card
from anima_core.jobs.publishing import publishing
from anima_core.jobs.publishing.archive import write_archive
from anima_core.jobs.publishing.metadata import holds_a_path
from anima_core.jobs.publishing.publication import Publication
from anima_core.jobs.publishing.settings import PublishSettings
from anima_core.pipeline.pipeline import Pipeline
from anima_core.runs.lora_file import LoraFile
from anima_core.weights.tensor_file import open_weights

from .. import kills
from ..helpers import draw_pictures, random_lora
from .publishing_kit import give_scores

MODELS = "--model", miniature.MODEL, "--text-encoder", miniature.TEXT_ENCODER, "--vae", miniature.VAE
SMALL = *MODELS, "--steps", 1, "--width", 32, "--height", 32
LICENSE = """A made-up licence, laid out like the real one.

3. Distribution.
- b. show this (in a “Notice” file, say) (the “Attribution Notice”):

“Made-up first line.
MADE-UP SECOND LINE.”

- c. and “more”.
"""


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    """An empty cache, and no hub."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def publish(anima):
    """Publishes a random LoRA with some metadata. Returns the notes, the card and the published metadata."""

    def publish(metadata, *flags, out="page"):
        save_file(random_lora(miniature.MODEL), "a.safetensors", metadata)
        said = anima("publish", "a.safetensors", "--out", out, *(flags or ["--no-samples"])).err
        return said, ModelCard.load(Path(out, "README.md")), open_weights(Path(out, "a.safetensors")).metadata

    return publish


def digest(path):
    return open_weights(Path(path)).digest()


def everything_in(folder):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*.*"))


def workflow_inputs(path):
    return {k: v for node in json.loads(Image.open(path).info["prompt"]).values() for k, v in node["inputs"].items()}


def test_a_runs_checkpoint_becomes_a_folder_with_no_path_in_it(anima, run_file, tmp_path):
    anima(
        "train", run_file("trigger_word = 'zork (z)'\nsave_every_n_steps = 2\nema_decay = 0.9\npreservation_weight = 1")
    )
    lora, out, name = tmp_path / "out/mine-step000002.safetensors", tmp_path / "page", "mine"
    anima("publish", lora, "--out", out, "--steps", 2, "--author", "<b>me</b>", "--description", "# One\n\n- two")
    files = {path.relative_to(out).as_posix(): path for path in out.rglob("*.*")}
    own = (f"{name}.{end}" for end in ("safetensors", "preview.png", "json"))
    assert files.keys() == {"README.md", "NOTICE.txt", *own, *(f"samples/0{n}.png" for n in "1234")}
    private = tmp_path, miniature.WEIGHTS, "pictures", "picture a", "step000002"
    assert [part for part in private if str(part).encode() in everything_in(out)] == []
    published = open_weights(out / "mine.safetensors")
    assert published.digest() == open_weights(lora).digest() and "anima_run_id" not in published.metadata
    kind, _, data = published.metadata["modelspec.thumbnail"].partition(",")
    assert kind == "data:image/jpeg;base64" and Image.open(io.BytesIO(base64.b64decode(data))).format == "JPEG"
    assert published.metadata["modelspec.trigger_phrase"] == "zork (z)"
    card = ModelCard.load(out / "README.md")
    assert (card.data.base_model, card.data.license) == ("circlestone-labs/Anima", "other")
    assert card.data.widget[1]["output"]["url"] == "samples/02.png" and card.data.instance_prompt == r"zork \(z\)"
    assert json.loads((out / "mine.json").read_text())["activation text"] == r"zork \(z\)"
    wanted = (
        "# mine\n",
        r"by \<b\>me\</b\>",
        "\\# One\n\n\\- two",
        "non-commercial",
        r"Write `zork \(z\)` in your prompt.",
        "| Steps | 2 |",
        "| EMA decay | 0.9 |",
    )
    assert [text for text in (*wanted, "| Preservation weight | 1 |") if text not in card.text] == []

    sample = Image.open(out / "samples/02.png")
    inputs = workflow_inputs(out / "samples/02.png")
    prompt, negative = card.data.widget[1]["text"], inputs["text"]
    assert sample.info["parameters"].startswith(prompt) and r"zork \(z\)" in prompt
    assert inputs["lora_name"] == "mine.safetensors" and ", safe, " in prompt and "nsfw, explicit" in negative
    model_hash = hashlib.sha256(miniature.MODEL.read_bytes()).hexdigest()[:10]
    assert f", Model hash: {model_hash}, Model: {miniature.MODEL.stem}, " in sample.info["parameters"]
    settings = [word for key in ("width", "height", "seed", "steps", "cfg") for word in (f"--{key}", inputs[key])]
    anima(
        "sample",
        *MODELS,
        "--lora",
        out / "mine.safetensors",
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


@pytest.mark.parametrize("with_tags", [False, True])
def test_only_listed_fields_are_kept_and_the_tags_only_on_request(anima, tmp_path, with_tags):
    tags = {"/home/secret/10_folder": {"own tag": 3, "from:/home/secret/a": 1}, "secret": {"own tag": 1, "other": 2}}
    metadata = {
        "ss_sd_model_name": "C:\\Users\\secret\\anima.safetensors",
        "ss_tag_frequency": json.dumps(tags),
        "ss_dataset_dirs": json.dumps({"10_secret": {"img_count": 3}}),
        "ss_datasets": json.dumps([{"image_dir": "D:\\secret\\10_folder"}]),
        "ss_training_comment": "for secret, of 12 Elm Street",
        "ss_output_name": "secret",
        "ss_optimizer": "torch.optim.AdamW(log='secret')",
        "ss_lr_scheduler": "file:secret",
        "ss_seed": "7",
        "ss_not_yet_invented": "secret",
        "modelspec.merged_from": "secret",
        "modelspec.description": "made from <D:/secret>",
        "modelspec.author": "Me",
        "training_info": "secret",
    }
    tensors = {
        f"transformer.{k.removeprefix('diffusion_model.')}": t
        for k, t in random_lora(miniature.MODEL, "comfyui").items()
    }
    save_file(tensors, "theirs.safetensors", metadata)
    flags = ["theirs.safetensors", "--out", "page", "--trigger-word", "zork | brix", "--name", "v1.0"]
    assert "Give --model" in anima("publish", *flags, status=2).err and not list(tmp_path.glob("*page*"))
    said = anima("publish", *flags, "--no-samples", *(["--no-strip-tags"] if with_tags else [])).err
    assert "modelspec.description" in said and "Its keys are renamed" in said
    assert b"secret" not in everything_in("page")
    stored = open_weights(tmp_path / "page/v1.0.safetensors").metadata
    (counts,) = json.loads(stored["ss_tag_frequency"]).values()  # LoRA Manager reads only the first folder
    assert counts == ({"zork": 4, "brix": 4, "own tag": 4, "other": 2} if with_tags else {"zork": 1, "brix": 1})
    kept = {"ss_sd_model_name": "anima.safetensors", "ss_optimizer": "torch.optim.AdamW", "ss_seed": "7"}
    assert (kept | {"modelspec.author": "Me"}).items() <= stored.items()
    torch.testing.assert_close(load_file("page/v1.0.safetensors"), random_lora(miniature.MODEL, "comfyui"))


def test_a_link_or_a_slash_is_no_path():
    plain = "https://huggingface.co/a/b", "anima-preview/lora", "fate/stay night", ":/ a/b", r"a \(b\) \(c\)"
    assert list(filter(holds_a_path, plain)) == []
    paths = "/home/me/a", "x=C:/a", r"\\nas\a", "in ../me/a", "/My Drive/a", "x:/home/me", "<C:\\a>", "~/a", r"a\me\b"
    assert [path for path in paths if not holds_a_path(path)] == []


def test_damaged_metadata_is_passed_over(publish):
    keys = "ss_tag_frequency", "anima_triggers", "anima_slider", "anima_recipe", "modelspec.thumbnail"
    for number, text in enumerate(("[1]", '{"a": 1}', "[" * 5000, "x,y")):
        _, card, metadata = publish(dict.fromkeys(keys, text), out=f"page{number}")
        assert "no trigger word" in card.text and not metadata.keys() & set(keys)


def test_a_thumbnail_keeps_only_its_pixels(publish):
    exif = Image.Exif()
    exif[270] = "secret"
    Image.new("RGB", (8, 8), "red").save(buffer := io.BytesIO(), "JPEG", exif=exif, comment="secret")
    metadata = publish(
        {"modelspec.thumbnail": f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"}
    )[2]
    data = base64.b64decode(metadata["modelspec.thumbnail"].partition(",")[2])
    assert b"secret" not in data and Image.open(io.BytesIO(data)).getpixel((0, 0))[0] > 240


@pytest.mark.parametrize("caption_words", ["true", "false"])
def test_each_folders_trigger_stays_whole(anima, run_file, tmp_path, caption_words):
    subsets = [
        f"[[datasets.subsets]]\nimage_dir = '{draw_pictures(tmp_path / name, 1, seed=name)}'\ntrigger_word = '{word}'"
        for name, word in (("jane_doe", "knko"), ("john_roe", "knko, maidfit"))
    ]
    Path("data.toml").write_text("\n".join(["[[datasets]]\nresolution = 32", *subsets]))
    run = run_file(f"dataset_config = 'data.toml'\nmetadata_caption_words = {caption_words}")
    anima("train", run)
    anima("publish", run, "--out", "page", *SMALL)
    for folder in ("out", "page"):
        metadata = open_weights(Path(folder, "mine.safetensors")).metadata
        assert {"knko", "knko, maidfit"} <= next(iter(json.loads(metadata["ss_tag_frequency"]).values())).keys()
        assert metadata["modelspec.trigger_phrase"] == "knko, maidfit" and "jane_doe" not in str(metadata)
    card = ModelCard.load("page/README.md")
    assert "- `knko`\n- `knko, maidfit`" in card.text
    assert ["maidfit" in sample["text"] for sample in card.data.widget] == [False, True, False, True]


@pytest.mark.parametrize(
    ("phrase", "tags", "wanted"),
    [
        ("knko, maidfit", {"a": {"knko, maidfit": 3, "knko": 3, "solo": 1}}, "Write `knko, maidfit` in"),
        ("knko, maidfit", {}, "Write `knko, maidfit` in"),
        ("zuno, brix", {"a": {"zuno": 3, "brix": 1}, "b": {"brix": 2}, "reg": {"dog": 9}}, "- `zuno`\n- `brix`\n"),
    ],
)
def test_an_older_files_triggers_are_grouped_by_its_folders(publish, phrase, tags, wanted):
    assert wanted in publish({"modelspec.trigger_phrase": phrase, "ss_tag_frequency": json.dumps(tags)})[1].text


def test_our_prompts_keep_their_negative_and_a_typed_prompt_its_rating(publish):
    ours = publish({}, *SMALL, "--negative", "hats")[1].data.widget
    assert all(one["parameters"]["negative_prompt"].endswith("nsfw, explicit, hats") for one in ours)
    (typed,) = publish({}, *SMALL, "--prompt", "sensitive, beach", out="other")[1].data.widget
    assert (
        "sensitive" not in typed["parameters"]["negative_prompt"] and "nsfw" in typed["parameters"]["negative_prompt"]
    )


def test_a_sliders_card_says_so_and_its_samples_show_its_range(anima, run_file, publish):
    anima("train", run_file("slider_positive = \"it's night\"\nslider_negative = 'day'\nslider_prompts = ['secret']"))
    anima("publish", "run.toml", "--out", "slider", *SMALL)
    samples = sorted(Path("slider/samples").iterdir())
    assert [workflow_inputs(path)["strength_model"] for path in samples] == [-2, -1, 0, 1, 2]
    assert len({workflow_inputs(path)["seed"] for path in samples}) == 1 and b"secret" not in everything_in("slider")
    assert len({Image.open(path).tobytes() for path in samples}) == 5
    assert "<lora:mine:-2>" in Image.open(samples[0]).info["parameters"]
    older = {"anima_recipe": open_weights(Path("out/mine.safetensors")).metadata["anima_recipe"]}
    for text in (ModelCard.load("slider/README.md").text, publish(older)[1].text):
        assert "from -2 to 2" in text and "Positive strengths move towards `it's night`" in text
        assert "Negative strengths move towards `day`" in text


@pytest.mark.parametrize(
    ("metadata", "width", "title", "advice"),
    [
        ({"modelspec.architecture": "wan2.1/lora"}, 5120, "Wan", ""),
        ({"ss_sd_model_name": "wan2.1_t2v_14B.safetensors", "ss_max_timestep": "900"}, 5120, "Wan 2.1", ""),
        ({}, 1536, "Wan 2.1", ""),
        ({}, 3072, "Wan 2.2 TI2V-5B", ""),
        ({"ss_sd_model_name": "wan2.2_t2v_high_noise_14B.safetensors"}, 5120, "Wan 2.2 A14B", "high-noise expert"),
        ({"ss_max_timestep": "875.0"}, 5120, "Wan 2.2 A14B", "low-noise expert"),
        ({"ss_sd_model_name": "low_noise.safetensors", "ss_timestep_boundary": "0.9"}, 5120, "Wan 2.2 A14B", "both"),
    ],
)
def test_a_wan_card_names_the_version_that_the_file_shows(metadata, width, title, advice):
    card = wan_card(metadata, {"blocks.0.self_attn.q": (width, width)})
    assert card.title == title and advice in card.advice and bool(card.advice) == bool(advice)


@pytest.mark.parametrize(
    "metadata",
    [
        {"modelspec.architecture": "wan2.2-ti2v-5b/lora"},
        {"modelspec.architecture": "wan2.1/lora", "anima_recipe": '{"setting experts boundary": "0.875"}'},
    ],
)
def test_a_wan_22_lora_gets_its_own_name_and_licence(anima, wan_files, metadata):
    save_file(random_lora(wan_files.model("t2v")), "wan.safetensors", metadata)
    said = anima("publish", "wan.safetensors", "--out", "page").err
    assert "No samples are drawn for Wan 2.2" in said and "licence" not in said
    assert ModelCard.load("page/README.md").data.license == "apache-2.0"
    assert b"wan2.1" not in everything_in("page").lower().replace(b" ", b"")


def test_the_licence_is_fetched_once_and_its_notice_is_quoted(publish, monkeypatch):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path == "/circlestone-labs/Anima/resolve/main/LICENSE.md" else 404)
            for header in {"X-Repo-Commit": "a" * 40, "ETag": "b", "Content-Length": len(LICENSE.encode())}.items():
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(LICENSE.encode())

    said = publish({}, out="never_online")[0]
    assert "could not be fetched" in said and "blob/main/LICENSE.md" in said and "top of NOTICE.txt" in said
    with HTTPServer(("127.0.0.1", 0), Hub) as server, monkeypatch.context() as online:
        address = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        online.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address)
        online.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        fetched = publish({}, out="online")
        server.shutdown()
    for out, (said, card, _) in {"online": fetched, "offline": publish({}, out="offline")}.items():
        notice = Path(out, "NOTICE.txt").read_text()
        assert Path(out, "LICENSE.md").read_bytes() == LICENSE.encode() and "Before you share" not in said
        assert notice.startswith("Made-up first line.\n\nMADE-UP SECOND LINE.\n\nThis LoRA modifies")
        assert "directly by CircleStone Labs" in notice and notice in card.text
    next(Path("hub").rglob("LICENSE.md")).write_text("A later version, in other words.")
    assert "read LICENSE.md, and paste" in publish({}, out="later")[0] and Path("later/LICENSE.md").exists()


@pytest.fixture
def trained(anima, run_file, tmp_path):
    """The second run under the name `mine`, with checkpoints at steps 1 and 2."""
    run = run_file("trigger_word = 'zork'\nsave_every_n_steps = 1")
    anima("train", run, "--seed", 1, "--max_train_steps", 1)
    anima("train", run)
    return tmp_path / "out/mine_2.safetensors"


def test_train_names_both_files_and_publish_takes_the_recommended_one(anima, trained):
    best = trained.with_stem("mine_2-step000002")
    assert "no scores" in anima("publish", "run.toml", "--out", "unscored", "--no-samples").err
    assert digest("unscored/mine.safetensors") == digest(trained)
    give_scores(trained, 0.6, 0.9, 0.7)
    said = anima("train", "run.toml")
    assert said.err.endswith(f"from step 2:\n{best}\nThe final weights:\n") and said.out == f"{trained}\n"
    for number, run in enumerate(("run.toml", "out/mine_2.run.toml", "out/mine_2.run.json")):
        assert best.name in anima("publish", run, "--out", number, "--no-samples").err
        assert digest(f"{number}/mine.safetensors") == digest(best)
    anima("publish", "out/mine.run.toml", "--out", "first", "--no-samples")
    assert digest("first/mine.safetensors") == digest("out/mine.safetensors")

    save_file(random_lora(miniature.MODEL), best, dict(open_weights(best).metadata))
    assert "no longer holds the weights" in anima("publish", "run.toml", "--out", "page", status=2).err
    trained.with_suffix(".scores.json").unlink()
    trained.unlink()
    assert "is not finished" in anima("publish", "run.toml", "--out", "page", status=2).err
    Path("new.toml").write_text(Path("run.toml").read_text().replace("'mine'", "'new'"))
    assert "Train it first" in anima("publish", "new.toml", "--out", "page", status=2).err


def test_what_has_learned_nothing_is_refused_unless_forced(anima, trained):
    def refusal(source):
        said = anima("publish", source, "--out", "page", "--no-samples", status=2).err
        assert "learned nothing" in said and "--force" in said and not Path("page").exists()
        return said

    give_scores(trained, 0.5, None, 0.5)
    (copy := trained.with_stem("renamed")).write_bytes(trained.read_bytes())
    for source in ("run.toml", trained, copy, trained.with_stem("mine_2-step000002")):
        assert "No checkpoint looks more like the dataset" in refusal(source)
    assert "Recommended" not in anima("train", "run.toml").err
    anima("publish", "run.toml", "--out", "forced", "--no-samples", "--force")
    give_scores(trained, 0.5, 0.9, 0.7)
    assert "recommend mine_2-step000002" in refusal(trained.with_stem("mine_2-step000001"))
    give_scores(trained, 0.5, None, None)  # it was scored early, and has trained on
    anima("publish", "run.toml", "--out", "later", "--no-samples")
    assert digest("later/mine.safetensors") == digest("forced/mine.safetensors") == digest(trained)


def test_a_file_that_is_replaced_meanwhile_changes_neither_weights_nor_samples(publish, monkeypatch):
    publish({}, *SMALL, "--prompt", "a star", out="calm")
    sample = Pipeline.sample

    def replacing(*arguments):
        save_file({key: 3 * tensor for key, tensor in load_file("a.safetensors").items()}, "b.safetensors")
        Path("b.safetensors").replace("a.safetensors")
        return sample(*arguments)

    monkeypatch.setattr(Pipeline, "sample", replacing)
    publish({}, *SMALL, "--prompt", "a star")
    assert digest("page/a.safetensors") == digest("calm/a.safetensors") != digest("a.safetensors")
    assert Path("page/samples/01.png").read_bytes() == Path("calm/samples/01.png").read_bytes()


def test_a_zip_is_named_by_its_run_and_an_identical_one_is_reused(trained, tmp_path, observer):
    def pack(lora, **settings):
        job = Publication(LoraFile(lora), PublishSettings(**settings), observer, [trained.parent])
        return write_archive(job, tmp_path / "zips", None)

    first = pack(best := trained.with_stem("mine_2-step000002"))
    written = first.stat().st_mtime_ns
    assert first.name.startswith("mine_2-step000002-") and "mine/mine.safetensors" in zipfile.ZipFile(first).namelist()
    (copy := tmp_path / best.name).write_bytes(best.read_bytes())
    assert pack(best) == pack(copy) == first and first.stat().st_mtime_ns == written
    assert (
        pack(best, title="Other").name.startswith("mine_2-step000002-") and len(list(first.parent.glob("*.zip"))) == 2
    )
    first.write_bytes(first.read_bytes()[:100])
    assert zipfile.ZipFile(pack(best)).testzip() is None
    with pytest.raises(AnimaError, match="no longer holds"):
        Publication(LoraFile(best, digest(trained)), PublishSettings(), observer)


@pytest.mark.parametrize("as_zip", [False, True])
def test_a_kill_leaves_all_or_nothing_and_the_next_start_tidies(tmp_path, observer, as_zip):
    save_file(random_lora(miniature.MODEL), lora := tmp_path / "a.safetensors")
    (parent := tmp_path / "published").mkdir()

    def job(name):
        if as_zip:
            return write_archive(Publication(LoraFile(lora), PublishSettings(name=name), observer), parent, None)
        return publishing.publish_lora(lora, parent / name, prompts=None)

    *states, end = kills.states_during(lambda: job("first"), parent, tmp_path / "states")
    whole = kills.visible(end).keys()
    folder = {name for name in whole if not name.endswith(".zip")}
    assert any(map(kills.litter, states))
    for state in states:
        kills.restore(state, parent)
        assert kills.visible(parent).keys() in (set(), folder, whole)
        job("second")
        assert whole & kills.visible(parent).keys() in (set(), whole) and not kills.litter(parent)

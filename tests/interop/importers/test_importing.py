"""What holds for every tool, and the command."""

import json
import re
from pathlib import Path

import pytest

from anima_core import AnimaError
from anima_core.demo import miniature
from anima_core.interop.importers import import_config, other_tool
from anima_core.interop.importers.models import ANIMA_FILES
from anima_core.interop.run_file import read_run_file
from anima_core.jobs.download import PUBLISHED
from anima_core.jobs.importing import import_to_file
from anima_core.weights.tensor_file import open_weights

from ...kills import litter, restore, states_during, visible
from .configs import edited, onetrainer, pipe, run_of, says, toolkit, written

each_tool = pytest.mark.parametrize("make", [pipe, onetrainer, toolkit])


def problems_of(path):
    with pytest.raises(AnimaError) as raised:
        import_config(path)
    return str(raised.value)


@each_tool
def test_the_written_run_file_is_the_imported_run(tmp_path, make):
    run = import_to_file(make(tmp_path), Path("new/my.v2.toml")).run
    notes = []
    assert read_run_file(tmp_path / "new/my.v2.toml", notes.append) == run and not notes


@each_tool
def test_the_report_names_every_key(tmp_path, make):
    extra = (
        {"learning_rte": 3, "cloud": {}}
        if make is onetrainer
        else {"model": "learning_rte" + " =:"[1 + (make is toolkit)] + " 3"}
    )
    imported = import_config(path := make(tmp_path, **extra))
    text = re.sub(r"--\w+", "", path.read_text())
    keys = set(re.findall(r"(\w+)\"?(?: ?=|:) ", text)) - {"network", "train", "model", "sample"}
    assert len(keys) > 8 and not keys - set(re.findall(r"\w+", imported.report()))
    assert says(imported.no_counterpart, "Unknown", "learning_rte")


@each_tool
@pytest.mark.parametrize("how", ["bom", "crlf", "utf-16", "upper keys", "upper name", "txt"])
def test_a_config_reads_the_same_however_it_is_saved(tmp_path, make, how):
    clean = run_of(path := make(tmp_path))
    for file in list(tmp_path.iterdir()):
        text = file.read_text()
        if how == "upper keys":
            text = re.sub(
                r"\w+(?=\"?(?: =|:))|^\[.*|anima(?=[',])|lora|flowmatch", lambda m: m[0].upper(), text, flags=re.M
            )
        text = text.replace("\n", "\r\n") if how == "crlf" else text
        file.write_bytes(text.encode({"bom": "utf-8-sig", "utf-16": "utf-16"}.get(how, "utf-8")))
        file.rename(file.with_name(file.name.upper()) if how == "upper name" else file)
    path = path.with_name(path.name.upper()) if how == "upper name" and not path.exists() else path
    assert run_of(path.rename(f"{path}.txt") if how == "txt" else path) == clean


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "config:\n\tprocess: []", r"not valid YAML.*line 2.*not tabs"),
        ("a.json", '{"path": "C:\\my data"}', r"not valid JSON.*line 1.*forward slashes"),
        ("a.json", '{"epochs": 3,\n}', "comma after the last entry"),
        ("a.yaml", "config:\xa0\n  name: a", "no-break spaces"),
        ("a.yaml", "", "not a training config"),
        ("a.yaml", "config: {process: 3}", "one training process"),
        ("a.json", '[{"path": "foxes"}]', "only a list of concepts"),
        ("a.toml", "[[directory]]\npath = 'foxes'", "diffusion-pipe's dataset file"),
    ],
)
def test_other_files_get_their_cause(tmp_path, name, text, cause):
    assert re.search(cause, problems_of(written(tmp_path / name, text)))


@pytest.mark.parametrize(
    ("make", "edit", "key"),
    [
        (pipe, ("type = 'anima'", ""), "model.type"),
        (pipe, ("[model]", "[modle]"), "model.type"),
        (onetrainer, ('"model_type": "ANIMA",', ""), "model_type"),
        (toolkit, ("  process:", "  processes:"), "config.process"),
    ],
)
def test_a_config_without_its_main_key_is_told_so(anima, tmp_path, make, edit, key):
    path = edited(make(tmp_path), edit)
    for command in (["import", path, "--out", "run.toml"], ["check", path], ["train", path]):
        assert f"It needs {key}." in anima(*command, status=2).err


def test_a_run_file_with_some_keys_of_another_tool_stays_one(run_file):
    assert not other_tool(run_file("gradient_clipping = 1\npipeline_stages = 1\ntrain_dtype = 1\npeft_type = 1"))


def test_all_problems_come_at_once_under_the_configs_own_keys(tmp_path):
    parts = {"train": "batch_size: 0, timestep_type: bell", "data": "control_path: x", "network": "dropout: 1"}
    message = problems_of(edited(toolkit(tmp_path, **parts), ("2e-4", "fast"), ("steps: 900", "steps: 9, STEPS: 9")))
    wanted = ("train.batch_size is 0", "'bell'", "control_path", "from network.dropout", "lr is 'fast'", "set twice")
    assert "6 problems" in message and all(words in message for words in wanted)


@each_tool
def test_secrets_are_never_copied(tmp_path, make):
    secrets = {
        pipe: {"optimizer": "hub_token = 'S3CRET'\n[monitoring]\nenable_wandb = true\nwandb_api_key = 'S3CRET'"},
        onetrainer: {"secrets": {"huggingface_token": "S3CRET"}, "cloud": {"install_cmd": "S3CRET"}},
        toolkit: {"process": "save: {hf_token: S3CRET, new_key: S3CRET}"},
    }
    report = import_to_file(make(tmp_path, **secrets[make]), tmp_path / "new/run.toml").report()
    assert not says([report, *(file.read_text() for file in (tmp_path / "new").iterdir())], "S3CRET")


def test_further_files_are_read_only_through_locate(tmp_path):
    def locate(path, file):
        if path.suffix == ".toml":
            raise AnimaError("not allowed")
        return path

    imported = import_config(pipe(tmp_path), locate)
    assert imported.run.sources[0].folder == Path("path/to/images") and says(imported.to_do, "foxes.toml")


def test_other_tool(tmp_path, run_file):
    assert [other_tool(make(tmp_path)) for make in (pipe, onetrainer, toolkit)] == [
        "diffusion-pipe",
        "OneTrainer",
        "ai-toolkit",
    ]
    gui = written(tmp_path / "gui.json", json.dumps({"model_type": "anima", "LoRA_type": "Standard"}))
    assert not any(map(other_tool, (run_file(), gui, tmp_path / "missing.yaml", tmp_path)))


def test_the_stand_in_models_are_those_that_download_fetches():
    assert set(ANIMA_FILES.values()) == {Path("models", file.path) for file in PUBLISHED}


def test_only_an_unchanged_import_is_replaced(tmp_path):
    out, data = tmp_path / "run.toml", written(tmp_path / "run.dataset.toml", "mine")
    import_to_file(onetrainer(tmp_path), out)
    import_to_file(onetrainer(tmp_path, epochs=3, resolution="768"), out)
    run = read_run_file(out, pytest.fail)
    assert (run.settings.epochs, run.sources[0].buckets.resolution, data.read_text()) == (3, (768, 768), "mine")
    assert len(list(tmp_path.glob("run*"))) == 4
    with pytest.raises(AnimaError, match="exists already"):
        import_to_file(out, out)
    before = edited(out, ("epochs = 3", "epochs = 4")).read_text()
    with pytest.raises(AnimaError, match="exists already"):
        import_to_file(onetrainer(tmp_path), out)
    assert out.read_text() == before


def test_a_killed_import_leaves_the_old_run_or_the_new_one_and_the_next_one_tidies(tmp_path):
    out = tmp_path / "home/run.toml"
    configs = onetrainer(tmp_path), toolkit(tmp_path)
    old, new = (import_config(config, fill_in=True).run for config in configs)
    assert old.sources != new.sources and old.settings.previews != new.settings.previews
    import_to_file(configs[0], out)
    states = states_during(lambda: import_to_file(configs[1], out), out.parent, tmp_path)
    finished = visible(out.parent)
    assert set(finished) == {"run.toml", "run.dataset.toml", "run.prompts.json"}
    for state in states:
        restore(state, out.parent)
        assert read_run_file(out, print) in (old, new)
        import_to_file(configs[1], out)
        assert visible(out.parent) == finished and not litter(out.parent)


def test_paths_of_another_machine_stay_as_they_are(tmp_path):
    imported = import_to_file(onetrainer(tmp_path, concepts=[{"path": "Q:\\my foxes"}]), tmp_path / "run.toml")
    assert 'image_dir = "Q:/my foxes"' in (tmp_path / "run.dataset.toml").read_text()
    assert says(imported.to_do, "do not exist", "Q:/my foxes")


def test_a_run_file_is_imported_too(tmp_path, run_file):
    path = run_file("clip_skip = 2")
    imported = import_to_file(path, tmp_path / "ours.toml")
    assert imported.tool == "sd-scripts" and says(imported.no_counterpart, "clip_skip")
    assert says(imported.carried, "network_dim") and not says(imported.carried, "clip_skip")
    assert read_run_file(tmp_path / "ours.toml", pytest.fail).settings == read_run_file(path, print).settings


def test_a_run_file_from_another_machine_needs_none_of_its_files(tmp_path):
    keys = "network_dim = 8\ndataset_config = 'Q:/sets/foxes.toml'\nsample_prompts = 'Q:/sets/prompts.txt'"
    path = written(tmp_path / "theirs/run.toml", keys)
    imported = import_to_file(path, tmp_path / "ours.toml")
    assert all(
        says(imported.to_do, words) for words in ("foxes.toml", "prompts.txt", "no qwen3, vae", "path/to/images")
    )
    written(path.with_name("foxes.toml"), "[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'foxes'")
    written(path.with_name("prompts.txt"), "a fox")
    run = import_to_file(path, tmp_path / "ours.toml").run
    assert (run.sources[0].folder, run.settings.previews.prompts[0].prompt) == (Path("foxes"), "a fox")


def test_the_command_writes_a_run_that_trains(tmp_path, anima, pictures):
    files = {"dit": miniature.MODEL, "vae": miniature.VAE, "llm": miniature.TEXT_ENCODER}
    models = [(f"'{name}.safetensors'", f"'{file}'") for name, file in files.items()]
    path = edited(pipe(tmp_path, top="max_steps = 1"), *models, ("bfloat16", "float32"), ("= 2\n", "= 1\n"))
    edited(tmp_path / "foxes.toml", ("512", "64"), ("'foxes'", f"'{pictures}'"))
    out = anima("import", path, "--out", "run.toml").out
    assert all(title in out for title in ("Carried over from diffusion-pipe:", "Differs:"))
    assert "Before you train" not in out
    anima("train", "run.toml")
    names = " ".join(open_weights(tmp_path / "runs/fox/fox.safetensors").entries)
    assert "adaln_modulation" in names and "llm_adapter" in names

import json
import shlex
from pathlib import Path

import pytest

from anima_core.cli.commands import main
from anima_core.interop.flags import parse_flags
from anima_core.interop.run_file import read_run_file
from anima_core.interop.run_keys import RUN_KEYS

from .test_problems import LEAST, LORA, MODELS, SUBSET


def flags(line):
    return parse_flags(shlex.split(line))[1]


@pytest.mark.parametrize(
    ("line", "plain", "values"),
    [
        ("run.toml --learning_rate 1e-4", ["run.toml"], {"learning_rate": "1e-4"}),
        ("--logit-mean -0.5 run.toml", ["run.toml"], {"logit_mean": "-0.5"}),
        ("--flip_aug run.toml --random_crop False", ["run.toml"], {"flip_aug": True, "random_crop": False}),
        ("--output_name=true --flip_aug=false", [], {"output_name": "true", "flip_aug": False}),
        ("--network_args a=1 'b=2 3' run.toml", ["run.toml"], {"network_args": ["a=1", "b=2 3"]}),
        ("--cache_latents run.toml --clip_skip 2", ["run.toml"], {"cache_latents": True, "clip_skip": 2}),
        ("--dataset_config set.toml --config_file run", [], {"dataset_config": "set.toml", "config_file": "run"}),
    ],
)
def test_a_command_line_is_split_as_sd_scripts_splits_it(line, plain, values):
    assert parse_flags(shlex.split(line)) == (plain, values)


def test_every_key_is_a_flag():
    for key in RUN_KEYS.known:
        assert list(parse_flags([f"--{key}=1"])[1]) == [key]


def test_a_flag_displaces_what_would_win_over_it(read_config):
    file = f"{MODELS}{LORA}unet_lr = 1\nmax_train_epochs = 9\nuse_8bit_adam = true\ndit = 'a'\ndataset_config = 'x'"
    typed = "--learning_rate 1e-4 --max_train_steps 7 --optimizer_type Lion --train_data_dir b --dit_path c"
    run = read_config(file, **flags(f"{typed} --seed 9007199254740993 --extra_resolutions 512 768"))
    s = run.settings
    assert (s.optimizer.learning_rate, s.optimizer.kind, s.steps, s.epochs, s.seed) == (
        1e-4,
        "lion",
        7,
        None,
        2**53 + 1,
    )
    assert run.files.model == Path("c") and [one.folder for one in run.sources] == [Path("b")] * 3


def test_a_flag_that_a_dataset_overrules_is_named(read_config, observer):
    run = read_config(f"{MODELS}{LORA}{SUBSET}resolution = 256", **flags("--resolution 512 --flip_aug"))
    assert run.sources[0].pictures.flip and observer.notes == [
        "No effect from --resolution: the dataset's own resolution wins."
    ]


def test_bad_flags_are_listed_with_the_files_problems(refusal):
    message = refusal(LEAST + "sede = 1", **flags("--network_dim big --learnig_rate 1"))
    assert all(cause in message for cause in ("3 problems", "'seed'", "network_dim is 'big'", "'learning_rate'"))


def test_an_sd_scripts_command_line_trains_what_its_run_file_does(anima, run_file):
    file = run_file()
    words = [f"--{line.replace(' = ', '=', 1)}".replace("'", "") for line in file.read_text().splitlines() if line]
    words.remove("--learning_rate=0.01")
    result = Path(anima("train", *words, "--cache_latents", "--learning_rate", "3e-4").out.strip())
    assert read_run_file(result.with_suffix(".run.toml"), print).settings.optimizer.learning_rate == 3e-4
    assert "already finished" in anima("train", "--config_file", file.with_suffix(""), "--learning_rate=3e-4").err
    items = json.loads(anima("check", "--resolution", "48", file, "--json").out)["items"]
    assert items and all(max(item["bucket"]) < 64 for item in items)


def test_a_folder_is_checked_with_the_flags_that_concern_it(anima, pictures):
    said = anima("check", pictures, "--dataset_repeats", "3", "--learning_rate", "1", "--json")
    assert {item["repeats"] for item in json.loads(said.out)["items"]} == {3}
    assert "No effect from learning_rate" in said.err
    assert "Did you mean 'flip_aug'" in anima("check", pictures, "--flip_agu", status=2).err


@pytest.mark.parametrize("command", ["train", "cache", "check"])
def test_another_tools_config_is_sent_to_anima_import(tmp_path, capsys, command):
    (tmp_path / "job.yaml").write_text("job: extension\nconfig:\n  process:\n    - type: sd_trainer\n")
    assert main([command, str(tmp_path / "job.yaml")]) == 2
    assert "a config of ai-toolkit. `anima import" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "Name a run file"),
        ("train anima_train_network.py --seed 1", "Leave out anima_train_network.py"),
        ("train run.toml --output_name my lora", "needs quotes"),
        ("train run.toml --seed", "--seed needs a value"),
        ("train --seed 1", "the command line has 3 problems"),
        ("prune cache --seed 1", "unrecognized arguments: --seed 1"),
    ],
)
def test_a_wrong_command_line_says_why(capsys, line, message):
    assert main(line.split()) == 2 and message in capsys.readouterr().err

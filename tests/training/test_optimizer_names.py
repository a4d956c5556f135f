"""Naming an optimizer and its arguments, which needs no training."""

import json
import shlex
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from anima_core.base import installing
from anima_core.base.errors import AnimaError, MissingPackage
from anima_core.interop.arguments import optimizer_arguments, optimizer_kind, spelled_literals
from anima_core.interop.run_file import read_run_file
from anima_core.training.optim.kinds import KINDS
from anima_core.training.optim.loading import load_class
from anima_core.training.optim.settings import OptimizerSettings

from .kit import named

SPELLINGS = {
    "AdamW": ["", " adamw ", "torch.optim.adamw.AdamW"],
    "Adafactor": ["AdaFactor", "transformers.Adafactor", "transformers.optimization.Adafactor"],
    "AdamW8bit": ["bnb.optim.AdamW8bit", "bitsandbytes.optim.adamw.AdamW8bit"],
    "CAME": ["Came", "came_pytorch.CAME.CAME"],
    "Lion": ["lion_pytorch.lion_pytorch.Lion"],
    "lion_pytorch.cautious_lion.Lion": [],
    "torch.optim.Adafactor": [],
    "torch.optim.RMSprop": ["RMSProp"],
    "pytorch_optimizer.CAME": ["pytorch_optimizer.optimizer.came.CAME"],
    "pytorch_optimizer.ofalaterversion": ["pytorch_optimizer.OfALaterVersion"],
    "prodigyplus.ProdigyPlusScheduleFree": [
        "ProdigyPlusScheduleFree",
        "prodigyplus.prodigy_plus_schedulefree.ProdigyPlusScheduleFree",
    ],
    "dadaptation.experimental.DAdaptAdamPreprint": ["DAdaptation", "DAdaptAdamPreprint"],
    "dadaptation.DAdaptLion": ["DAdaptLion"],
    "bitsandbytes.optim.PagedAdEMAMix8bit": ["PagedAdEMAMix8bit"],
    "schedulefree.RAdamScheduleFree": ["RAdamScheduleFree"],
    "adv_optm.AdamW_adv": ["adv_optm.optim.AdamW_adv.AdamW_adv"],
    "SGDNesterov8bit": [],
    "LoraEasyCustomOptimizer.came.CAME": ["LoraEasyCustomOptimizer.CAME"],
}


def built(name, arguments=""):
    return named(name, arguments).build([nn.Parameter(torch.ones(2, 2))])


@pytest.mark.parametrize("title", SPELLINGS)
def test_all_spellings_are_one_kind(title):
    (kind,) = {optimizer_kind(case(name)) for name in (title, *SPELLINGS[title]) for case in (str, str.upper)}
    assert KINDS[kind].title == title


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("subprocess.Popen", "No other class is imported"),
        ("pytorch_optimizer_evil.CAME", "No other class is imported"),
        ("transformers.Trainer", "No other class is imported"),
        ("Prodgy", "Prodigy, if you mean that"),
        ("torch.optim.lr_scheduler.StepLR", "no optimizer named steplr"),
        ("torch.optim.Optimizer", "no optimizer named"),
        ("torch.optim.Adamm", "Did you mean torch.optim.Adam"),
        ("LBFGS", "closure"),
        ("pytorch_optimizer.SophiaH", "second derivatives"),
        ("schedulefree.ScheduleFreeWrapper", "wraps another"),
        ("torchao.optim.AdamW8bit", "AdamW8bit is the same algorithm"),
    ],
)
def test_other_names_are_refused_with_the_reason(name, message):
    with pytest.raises(AnimaError, match=message):
        OptimizerSettings(kind=name)


def test_a_run_file_is_checked_without_the_package_and_training_gives_the_command(
    anima, run_file, monkeypatch, tmp_path
):
    path = run_file("optimizer_type = 'ProdigyPlusScheduleFree'\noptimizer_args = ['eps=None', 'anything=2']")
    monkeypatch.setitem(sys.modules, "prodigyplus", None)
    monkeypatch.setattr(sys, "executable", "/opt/my python/python")
    command = anima("train", path, status=2).err.split("Install it with: ")[1]
    words = [word for word in shlex.split(command) if word != "-s"]
    assert words == ["/opt/my python/python", "-m", "pip", "install", "prodigy-plus-schedule-free"]
    assert not (tmp_path / "out").exists()
    anima("check", path)


def test_the_command_for_the_portable_build(monkeypatch):
    python = r"D:\AI & art\python_embeded\python.exe"
    portable = SimpleNamespace(executable=python, platform="win32", flags=SimpleNamespace(no_user_site=1))
    monkeypatch.setattr(installing, "sys", portable)
    assert installing.install_command("adv-optm") == f'"{python}" -s -m pip install adv-optm'


@pytest.mark.parametrize("entry", ["", ".", "{}"])
def test_nothing_is_imported_from_the_working_directory(tmp_path, monkeypatch, entry):
    settings = named("prodigyplus.ProdigyPlusScheduleFree")
    (tmp_path / "library").mkdir()
    for module in ("absent_optimizers.py", "library/__init__.py"):  # this class's constructor looks for `library`
        (tmp_path / module).write_text("open('ran', 'w').close()")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry.format(tmp_path), *sys.path])
    settings.build([nn.Parameter(torch.ones(2))])
    with pytest.raises(MissingPackage, match="absent, which is not installed"):
        load_class("Adam", "absent_optimizers", "Adam", "absent")
    assert not (tmp_path / "ran").exists()


def test_arguments_of_every_type_reach_the_class_and_the_rest_are_its_defaults():
    plus = built("prodigyplus.ProdigyPlusScheduleFree", "eps=None prodigy_steps=9 factored=false").defaults
    assert [plus[name] for name in ("eps", "prodigy_steps", "factored", "betas")] == [None, 9, False, (0.9, 0.99)]
    assert built("torch.optim.Adafactor", "eps=(None, 0.01)").defaults["eps"] == (None, 0.01)
    assert built("pytorch_optimizer.FAdam", "fim_dtype=torch.bfloat16").fim_dtype == torch.bfloat16
    assert built("pytorch_optimizer.Lion", "cautious=True").defaults["cautious"] is True
    assert built("AdamW", "maximize=True foreach=True").defaults["maximize"] is True
    nesterov = [built("SGDNesterov", arguments).defaults for arguments in ("", "momentum=0.5")]
    assert [(one["nesterov"], one["momentum"]) for one in nesterov] == [(True, 0.9), (True, 0.5)]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("SGD", "betas=0.9,0.99 nesterov=Flase", "nesterov must be True or False.* no argument 'betas'.* momentum"),
        ("AdamW", "fused=os.system", "fused must be True or False"),
        ("SGD", "momentum=high", "momentum must be a number"),
        ("SGD", "lr=1", "Set learning_rate"),
        ("SGD", "momentum={1}", "must be a number, True, False, None, text or a tuple"),
        ("pytorch_optimizer.Ranger21", "", "needs the argument num_iterations"),
        ("LoraEasyCustomOptimizer.adan.Adan", "update_strategy=grams", "no argument 'update_strategy'"),
    ],
)
def test_wrong_arguments_are_named(name, arguments, message):
    with pytest.raises(AnimaError, match=message):
        named(name, arguments)


def test_a_stand_in_and_arguments_without_effect_are_noted():
    assert named("pytorch_optimizer.CAME", "eps1=1e-20").notes() == []
    assert named("pytorch_optimizer.CAME", "eps=1e-8").notes()[0].endswith("no effect: eps.")
    stand_in, idle = named("Came", "update_strategy=cautious state_storage_device=cpu").notes()
    assert "Another implementation" in stand_in and idle.endswith("no effect: state_storage_device.")


def test_arguments_are_written_as_they_are_read(run_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "optimi", None)
    given = {"a": None, "b": "1", "c": "it's two", "d": (1,), "e": ((1, 2), "x"), "f": float("inf"), "g": (), "h": 3}
    settings = OptimizerSettings(0.01, (0.5, 0.6), kind="OPTIMI.adan", arguments=tuple(given.items()))
    written = spelled_literals(settings.given_arguments)
    path = run_file(f"optimizer_type = '{KINDS[settings.kind].title}'\noptimizer_args = {json.dumps(written)}")
    assert read_run_file(path, print).settings.optimizer == settings
    assert OptimizerSettings(0.01, kind="optimi.Adan", **optimizer_arguments(" ".join(written))) == settings

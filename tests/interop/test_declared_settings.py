"""What follows from declaring a setting: its checks, its run-file key and its place in the run's identity."""

import math
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest
import torch

from anima_core.base import values
from anima_core.base.errors import AnimaError
from anima_core.base.keys import declared_keys, gather
from anima_core.base.settings import Settings, help_texts, setting
from anima_core.base.toml_file import toml_lines, tomllib
from anima_core.interop import run_settings
from anima_core.interop.run_keys import RUN_KEYS
from anima_core.sampling.flow import NoiseSettings
from anima_core.training.identity import identify
from anima_core.training.optim.settings import OptimizerSettings
from anima_core.training.settings import TrainSettings

from ..helpers import ROOT


@dataclass(frozen=True)
class Dial(Settings):
    strength: float = setting(1.0, key="dial_strength", gt=0, le=4)
    """How far it
    turns."""
    dial_mode: str = setting("both", choices=("both", "up"), aliases={"positive": "up"})
    dial_passes: int = 2
    dial_log_every: int | None = setting(None, gt=0, affects_result=False)


@dataclass(frozen=True)
class Anchor(Settings):
    anchor_weight: float = 0.5


@dataclass(frozen=True)
class Optimizer(OptimizerSettings):
    floor: float = setting(0.0, key="lr_floor", ge=0)


@dataclass(frozen=True)
class Extended(TrainSettings):
    optimizer: Optimizer = field(default_factory=Optimizer)
    dial: Dial = field(default_factory=Dial)
    anchor: Anchor | None = None


@pytest.fixture
def read(monkeypatch):
    monkeypatch.setattr(run_settings, "TrainSettings", Extended)
    keys = replace(RUN_KEYS, fields={**RUN_KEYS.fields, **declared_keys("train", Extended)})

    def read(text):
        given = {"network_dim": 4} | tomllib.loads(text)
        return run_settings.read_settings(gather(given, keys, print), lambda path: path, print)

    return read


def written(settings):
    return "\n".join(toml_lines(run_settings.settings_values(settings, Path("prompts.json")), Path.as_posix))


def test_new_settings_at_their_defaults_change_no_identity(read, cache_of, pictures):
    data = cache_of(pictures)
    for settings in (read(""), read("dial_log_every = 5")):
        assert identify("base", data, settings, torch.float32) == identify("base", data, TrainSettings(), torch.float32)


@pytest.mark.parametrize(
    ("line", "difference"),
    [
        ("lr_floor = '1e-3'", "optimizer floor was not set and is now 0.001"),
        ("dial_strength = 2", "dial strength was not set and is now 2"),
        ("dial_mode = 'Positive'", "dial_mode was not set and is now 'up'"),
        ("dial_passes = 3", "dial_passes was not set and is now 3"),
        ("anchor_weight = 0.5", "anchor was not set and is now on"),
    ],
)
def test_a_new_setting_is_read_written_back_and_makes_a_new_run(read, cache_of, pictures, line, difference):
    settings, data = read(line), cache_of(pictures)
    assert read(written(settings)) == settings != read("")
    before, after = (identify("base", data, one, torch.float32) for one in (read(""), settings))
    assert after.key != before.key and difference in after.differences(before.recipe)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dial_strength = 5", "strength (dial_strength) must be above 0 and at most 4, not 5.0."),
        ("dial_mode = 'down'", "dial_mode is 'down', but must be one of: both, up, positive."),
        ("dial_passes = true", "dial_passes is True, but must be a whole number."),
        ("lr_floor = -1", "floor (lr_floor) must be 0 or more, not -1.0."),
        ("network_dropout = 1", "dropout (network_dropout) must be from 0 to below 1, not 1.0."),
    ],
)
def test_a_bad_value_names_the_key_and_what_to_write(read, line, message):
    with pytest.raises(AnimaError) as caught:
        read(line)
    assert str(caught.value) == message


def test_ranges_hold_in_python_too_except_where_a_setting_is_unused():
    assert NoiseSettings(huber_c=0) and OptimizerSettings(cycles=0, max_grad_norm=math.inf)
    for changes in ({"huber_c": 0, "loss_type": "huber"}, {"huber_c": math.nan}, {"logit_mean": math.inf}):
        with pytest.raises(AnimaError, match=next(iter(changes))):
            NoiseSettings(**changes)


def test_two_settings_cannot_share_a_key():
    @dataclass(frozen=True)
    class Twice(Extended):
        again: Anchor | None = None

    with pytest.raises(TypeError, match="anchor_weight"):
        declared_keys("train", Twice)


def test_the_help_text_is_the_fields_docstring():
    assert help_texts(Dial) == {"strength": "How far it turns."}


@pytest.mark.parametrize(
    ("parser", "given", "want"),
    [
        (values.number, " 1e-4 ", 1e-4),
        (values.number, 2, 2.0),
        (values.integer, "1e3", 1000),
        (values.integer, "１２", 12),
        (values.integer, 2**64 - 1, 2**64 - 1),
        (values.limit, "inf", math.inf),
        (values.integers, "17, 33", (17, 33)),
        (values.size, "1024x768", (1024, 768)),
        (values.sizes, [512, "768,512"], [(512, 512), (768, 512)]),
        (values.text, "caf\udce9", "caf\udce9"),
    ],
)
def test_accepted_spellings(parser, given, want):
    assert repr(parser(given)) == repr(want)


def test_declaring_settings_loads_no_torch():
    program = "import sys, anima_core.base.settings; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).strip() == "False"

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

from anima_core.adapters.settings import LoraSettings, Targets
from anima_core.base.errors import AnimaError, Cancelled
from anima_core.interop.run_file import read_run_file
from anima_core.training import range_test
from anima_core.training.checkpoints.run_files import metadata_of
from anima_core.training.objectives.preservation import Preservation
from anima_core.training.optim.settings import OptimizerSettings
from anima_core.training.range_test import best_rate, rate_for_run
from anima_core.training.schedule import Schedule
from anima_core.training.settings import TrainSettings

from ..helpers import Recorder
from .kit import DROPOUTS, Failing, logged, same

AUTO = OptimizerSettings(auto_rate=True)
SMALL = LoraSettings(4, 4, targets=Targets(blocks="5"))


@pytest.fixture
def short(monkeypatch):
    monkeypatch.setattr(range_test, "STEPS", 2)


def rate_of(trained):
    return logged(trained)[0]["learning_rate"]


@pytest.mark.parametrize("best", [3e-7, 2e-5, 1e-3, 1.4e-3, 0.3])
@pytest.mark.parametrize("beyond", [math.nan, 1.6, math.inf])
def test_the_search_finds_the_lowest_loss_from_either_side(best, beyond):
    def loss(rate):
        away = math.log2(rate / best)
        return 1 - 0.5 / (1 + away**2 / 8) if away < 2 else beyond

    assert best_rate(loss, 1) == pytest.approx(best, rel=0.05)


def test_the_search_passes_rates_that_are_lost_in_rounding():
    assert best_rate(lambda rate: {0.008: 0.9, 0.016: 0.8, 0.032: 0.9}.get(rate, 1), 1) == pytest.approx(0.016)


@pytest.mark.parametrize("loss", [1, 2])
def test_a_loss_that_no_rate_lowers_is_an_error(loss):
    with pytest.raises(AnimaError, match="No best learning rate"):
        best_rate(lambda rate: loss, 1)


def test_the_rate_follows_the_samples_and_the_schedule():
    items = [SimpleNamespace(repeats=8, shape=1, source=SimpleNamespace(batch_size=None))]

    def rate(processes=1, optimizer=AUTO, **changes):
        return rate_for_run(0.01, Schedule(items, TrainSettings(optimizer=optimizer, **changes), processes))

    assert rate(steps=2000) == rate(epochs=250) == 0.001
    assert rate(steps=8000) == rate(steps=2000, batch_size=4) == rate(2, steps=2000, accumulation=2) == 0.0005
    assert rate(steps=2000, batch_size=64) == rate(steps=2000, batch_size=8)
    assert rate(steps=2000, optimizer=replace(AUTO, schedule="cosine")) == 0.002
    assert [rate(steps=2000, preservation=Preservation(w)) for w in (0.25, 0.5, 9)] == [0.002, 0.003, 0.003]
    assert rate(steps=1) == 0.01


def test_it_trains_as_the_rate_that_it_states_and_resumes_without_measuring(run, short, observer, monkeypatch):
    changes = {"lora": replace(SMALL, dora=True, **DROPOUTS), "batch_size": 2}
    auto = replace(AUTO, ema_decay=0.5, warmup=2)
    run("a", optimizer=auto, stop_at=1, **changes)
    monkeypatch.setattr(range_test, "best_rate", None)
    resumed = run("a", optimizer=auto, **changes)
    rate = float(metadata_of(resumed.path)["ss_learning_rate"])
    assert f"The automatic learning rate is {rate:g}." in observer.notes
    assert same(resumed, run("b", optimizer=replace(auto, auto_rate=False, learning_rate=rate), **changes))
    flags = {"pretrained_model_name_or_path": "m", "qwen3": "q", "vae": "v"}
    assert read_run_file(resumed.path.with_suffix(".run.toml"), print, flags=flags).settings.optimizer == auto
    assert rate_of(run("a", optimizer=auto, steps=4, **changes)) == rate_of(resumed)


def test_it_measures_the_adapter_at_hand(run, short):
    weak, strong = (run(str(alpha), optimizer=AUTO, steps=1, lora=replace(SMALL, alpha=alpha)) for alpha in (1, 32))
    assert 3 < rate_of(weak) / rate_of(strong) < 40


def test_a_cancel_while_measuring_saves_nothing(run, short, tmp_path):
    with pytest.raises(Cancelled):
        run(optimizer=AUTO, observer=Recorder((range_test.STAGE, 3)))
    assert not [*tmp_path.glob("*.state"), *tmp_path.glob("a*.safetensors")]


def test_a_model_that_gives_nan_is_named(run, short):
    with pytest.raises(AnimaError, match="before any training"):
        run(optimizer=AUTO, family=Failing(range(99)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TrainSettings(lora=None, optimizer=AUTO), "is for adapters"),
        (lambda: replace(AUTO, kind="prodigy"), "Prodigy finds its own"),
        (lambda: TrainSettings(lora=LoraSettings(targets=Targets(rates=((".*", 1e-4),))), optimizer=AUTO), "freeze"),
    ],
)
def test_what_it_cannot_go_with(make, message):
    with pytest.raises(AnimaError, match=message):
        make()

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from anima_core.base.errors import AnimaError, Cancelled
from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.families.anima.config import AnimaConfig
from anima_core.families.anima.dit import AnimaDiT
from anima_core.families.anima.family import ANIMA
from anima_core.families.profile import Profile
from anima_core.interop.run_file import read_run_file
from anima_core.methods.lora.settings import LoraSettings, Targets
from anima_core.runs.files import metadata_of
from anima_core.training import range_test
from anima_core.training.objectives.base import SumOfObjectives
from anima_core.training.optim.settings import OptimizerSettings
from anima_core.training.range_test import best_rate, scaled_range, share_for_run
from anima_core.training.schedule import Schedule
from anima_core.training.settings import TrainSettings

from ..helpers import Recorder
from .kit import DROPOUTS, Failing, logged, same

AUTO = OptimizerSettings(auto_rate=True)
SMALL = LoraSettings(4, 4, targets=Targets(blocks="5"))
WIDE = 1e-7, 10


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

    assert best_rate(loss, 1, *WIDE) == pytest.approx(best, rel=0.05)


def test_the_search_passes_rates_that_are_lost_in_rounding():
    losses = {0.008: 0.9, 0.016: 0.8, 0.032: 0.9}
    assert best_rate(lambda rate: losses.get(round(rate, 9), 1), 1, *WIDE) == pytest.approx(0.016)


@pytest.mark.parametrize("loss", [1, 2])
def test_a_loss_that_no_rate_lowers_is_an_error_if_the_model_states_no_range(run, short, monkeypatch, loss):
    monkeypatch.setattr(range_test, "best_rate", lambda _, __, *limits: best_rate(lambda rate: loss, 1, *limits))
    with pytest.raises(AnimaError, match="No best learning rate"):
        run(optimizer=AUTO, lora=SMALL)


def test_the_published_models_state_a_range_and_the_toy_model_none():
    with torch.device("meta"):
        published = ANIMA.profile(AnimaDiT(AnimaConfig(depth=1))).rates
    assert published == scaled_range(published, LoraSettings(32, 32)) == (2e-5, 1e-4)
    assert scaled_range(published, LoraSettings(8, 8)) == (4e-5, 2e-4)
    assert scaled_range(published, LoraSettings(32, 128)) == scaled_range(published, LoraSettings(8, 8, plus_ratio=16))
    assert ANIMA.profile(ANIMA.skeleton(open_model(miniature.MODEL)[1])).rates is None


@pytest.mark.parametrize(
    ("stated", "rate", "said"), [((2e-5, 1e-4), 1e-4, "higher"), ((1, 5), 1, "lower"), ((1e-5, 1), None, None)]
)
def test_the_rate_stays_in_the_models_range_and_the_run_says_when_that_decided(
    run, observer, monkeypatch, stated, rate, said
):
    monkeypatch.setattr(type(ANIMA), "profile", lambda *given: Profile(ANIMA.prompts, stated))
    chosen = rate_of(run(optimizer=AUTO, steps=1, lora=replace(SMALL, alpha=32)))
    if said:
        assert chosen == rate and f"the test preferred a {said} rate" in observer.text
    else:
        assert stated[0] < chosen < stated[1] and "range decided" not in observer.text


def test_it_scores_only_samples_and_noise_that_it_has_not_trained(run, short, monkeypatch):
    seeds = {True: set(), False: set()}
    losses = SumOfObjectives.losses

    def watched(objective, denoiser, batch):
        seeds[torch.is_grad_enabled()].update(batch.seeds)
        return losses(objective, denoiser, batch)

    monkeypatch.setattr(SumOfObjectives, "losses", watched)
    run(optimizer=AUTO, steps=1, lora=SMALL)
    assert len(seeds[False]) == 10 and not seeds[False] & seeds[True]


def test_the_rate_follows_the_samples_and_the_schedule():
    items = [SimpleNamespace(repeats=8, shape=1, source=SimpleNamespace(batch_size=None))]

    def rate(processes=1, optimizer=AUTO, weight=0, **changes):
        schedule = Schedule(items, TrainSettings(optimizer=optimizer, **changes), processes)
        return round(0.01 * share_for_run(schedule, weight), 4)

    assert rate(steps=2000) == rate(epochs=250) == 0.001
    assert rate(steps=8000) == rate(steps=2000, batch_size=4) == rate(2, steps=2000, accumulation=2) == 0.0005
    assert rate(steps=2000, batch_size=64) == rate(steps=2000, batch_size=8)
    assert rate(steps=2000, optimizer=replace(AUTO, schedule="cosine")) == 0.002
    assert [rate(steps=2000, weight=w) for w in (0.25, 0.5, 9)] == [0.002, 0.003, 0.003]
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

import math

import pytest
import torch

from anima_core.base.errors import AnimaError, Cancelled
from anima_core.families.anima.family import ANIMA
from anima_core.families.generate import empty_latents, generate
from anima_core.sampling.euler import SampleSettings, guided
from anima_core.sampling.flow import NoiseSettings

from ..conformance.kit import error
from ..helpers import Recorder

LEVELS = torch.tensor([0.1, 0.25, 0.5, 0.75, 0.9])
NORMAL = torch.distributions.Normal(0, 1).icdf(LEVELS)


def mode(u):
    return 1 - u - 1.29 * (torch.cos(math.pi * u / 2) ** 2 - 1 + u)


# A shift by k multiplies the odds of sigma by k, so each density's quantiles have a closed form.
@pytest.mark.parametrize(
    ("settings", "tokens", "log_odds"),
    [
        (NoiseSettings("uniform", discrete_flow_shift=3), 256, LEVELS.logit()),
        (NoiseSettings("sigmoid", 1.5, discrete_flow_shift=3), 256, 1.5 * NORMAL),
        (NoiseSettings("shift", 1.5, 3), 256, 1.5 * NORMAL + math.log(3)),
        (NoiseSettings("flux_shift"), 256, NORMAL + 0.5),
        (NoiseSettings("flux_shift"), 4096, NORMAL + 1.15),
        (NoiseSettings("sigma", discrete_flow_shift=3), 256, LEVELS.logit() + math.log(3)),
        (NoiseSettings("sigma", 1, 1, "logit_normal", 0.5, 2), 256, 2 * NORMAL - 0.5),
        (NoiseSettings("sigma", weighting_scheme="mode"), 256, (1 - mode(LEVELS)).logit()),
    ],
)
def test_timestep_densities(settings, tokens, log_odds):
    sigmas = settings.draw_sigmas(200_000, tokens, torch.Generator().manual_seed(0))
    assert sigmas.quantile(LEVELS).tolist() == pytest.approx(log_odds.sigmoid().tolist(), abs=4e-3)


@pytest.mark.parametrize(
    ("scheme", "want"), [("sigma_sqrt", [16, 4]), ("cosmap", [3.2 / math.pi, 4 / math.pi]), ("mode", [1, 1])]
)
def test_loss_weights(scheme, want):
    settings = NoiseSettings(weighting_scheme=scheme)
    assert settings.loss_weights(torch.tensor([0.25, 0.5])).tolist() == pytest.approx(want)
    assert settings.loss_weights(torch.tensor([0.0, 1.0])).isfinite().all()


def test_the_schedule():
    assert SampleSettings(4, shift=3).sigmas().tolist() == pytest.approx([1, 0.9, 0.75, 0.5, 0])
    assert SampleSettings(3, shift=1).sigmas().tolist() == pytest.approx([1, 0.667, 0.334, 0])
    assert torch.equal(SampleSettings(3, denoise=0.3).sigmas(), SampleSettings(10).sigmas()[-4:])


def test_there_is_no_negative_pass_at_cfg_1():
    assert guided(lambda x, sigma: x + 1, pytest.fail, 1)(torch.zeros(1), None) == 1


def test_each_item_of_a_batch_follows_its_own_prompt(small):
    def sample(positive):
        return generate(
            ANIMA, small.model, positive, small.texts[:1], empty_latents(ANIMA, 32, 32, 2), SampleSettings(2)
        )

    mixed, first, second = sample(small.texts), sample(small.texts[:1]), sample(small.texts[1:])
    assert max(error(mixed[0], first[0]), error(mixed[1], second[1])) < 1e-5 < error(mixed[1], first[1])


def test_a_lower_denoise_keeps_more_of_the_picture(small):
    start = small.want["latents"]
    results = (
        generate(ANIMA, small.model, small.texts, small.texts, start, SampleSettings(2, denoise=d))
        for d in (0, 0.1, 0.6)
    )
    none, little, much = (error(result, start) for result in results)
    assert 0 == none < little < much


def test_sampling_stops_within_a_step(small):
    observer = Recorder(stop_at=("Sampling", 2))
    with pytest.raises(Cancelled):
        generate(
            ANIMA, small.model, small.texts, small.texts, small.want["latents"], SampleSettings(), observer=observer
        )
    assert observer.reached["Sampling"] == 2


@pytest.mark.parametrize("bad", [{"steps": 0}, {"cfg": math.nan}, {"shift": 0}, {"denoise": 1.1}, {"seed": -1}])
def test_bad_settings_are_named(bad):
    with pytest.raises(AnimaError, match=next(iter(bad))):
        SampleSettings(**bad)

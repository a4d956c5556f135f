import pytest
import torch

from anima_core.families import family_of
from anima_core.families.wan.config import WanConfig
from anima_core.families.wan.family import WAN
from anima_core.runtime.upcasting import upcast
from anima_core.sampling.euler import SampleSettings, guided
from anima_core.sampling.unipc import unipc, unipc_sigmas
from anima_core.weights.lazy import Weights

from ..wan.kit import CPU, WanCase
from .kit import error, layout

each_kind = pytest.mark.parametrize("kind", ["t2v", "i2v"])


@each_kind
def test_velocity(stand_in, kind, record_property):
    case = WanCase(stand_in, kind)
    record_property("error", found := error(case.velocity()[0], case.want["velocity"]))
    assert found < 1e-5


@each_kind
def test_unipc(stand_in, kind, record_property):
    case, timesteps = WanCase(stand_in, kind), []

    def velocity_for(name):
        def velocity(x, sigma):
            timesteps.append(round(float(sigma) * 1000, 2))
            return WAN.velocity(case.model, x, sigma, case.condition([case.text(name)]))

        return velocity

    sigmas = unipc_sigmas(SampleSettings(6, shift=5))
    got = unipc(guided(velocity_for("context"), velocity_for("negative"), 5), case.want["noise"][None], sigmas)
    assert error(sigmas, case.want["unipc_sigmas"]) < 1e-6 and timesteps[::2] == case.want["unipc_timesteps"].tolist()
    record_property("error", found := error(got[0], case.want["unipc"]))
    assert found < 1e-5


@each_kind
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
def test_velocity_in_half_precision(stand_in, kind, dtype, tolerance):
    case = WanCase(stand_in, kind, dtype=dtype)
    with upcast(CPU, dtype):
        assert error(case.velocity()[0], case.want["velocity"]) < tolerance


@pytest.mark.parametrize(
    ("name", "config"),
    [("wan_t2v_1_3b", WanConfig()), ("wan_i2v_14b", WanConfig(5120, 13824, 40, image_width=1280))],
)
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_the_full_size_layouts_load_with_no_key_left_over(name, config, prefix):
    shapes = layout(name)
    stored = Weights.of({prefix + key: torch.empty(shape, device="meta") for key, shape in shapes.items()})
    model = family_of(stored).load(WAN.own_weights(stored), "meta")
    assert model.config == config and {key: list(p.shape) for key, p in model.named_parameters()} == shapes

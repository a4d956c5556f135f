"""Replaying, and half precision on a CPU without it."""

import gc

import pytest
import torch
import torch.nn.functional as F

from anima_core.runtime import upcasting as widening
from anima_core.runtime.activations.recomputing import lean, recompute, replayed
from anima_core.runtime.counting import ByteCounter

from ..conformance.kit import Case, error


def chain(x, weight):
    """Cheap steps on each other's results, one of which is used twice and through a view."""
    h = recompute(torch.mul, recompute(F.gelu, x), weight[0])
    return (h @ weight).tanh() * (h.T[:64].T @ weight[:64])


@pytest.mark.parametrize("how", [lean, replayed])
@pytest.mark.parametrize("needs", [(True, True), (False, True), (True, False)])
def test_gradients_are_the_same_to_the_bit(how, needs):
    generator = torch.Generator().manual_seed(0)
    args = [torch.randn(128, 128, generator=generator).requires_grad_(need) for need in needs]
    wanted = [arg for arg in args if arg.requires_grad]
    want, got = (torch.autograd.grad(y.sum(), wanted) for y in (chain(*args), how(chain, args)))
    assert all(map(torch.equal, got, want))


@pytest.mark.parametrize("how", [lean, replayed])
@pytest.mark.parametrize("ends", [True, False], ids=["backward", "abandoned"])
def test_nothing_waits_for_the_garbage_collector(how, ends):
    x, weight = torch.randn(2, 128, 128).requires_grad_()
    gc.disable()
    try:
        with ByteCounter() as counter:
            total = how(chain, (x * 1, weight)).sum()
            assert counter.live > x.nbytes
            if ends:
                torch.autograd.grad(total, weight)
                assert counter.live <= 2 * x.nbytes
            del total
        assert counter.live == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_widened_products_are_rounded_once(monkeypatch, mode):
    monkeypatch.setattr(widening, "has_half_arithmetic", lambda device, dtype: False)
    x, weight = torch.randn(2, 1, 2, 32, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    for work in (lambda a, b: F.linear(a, b[0, 0]), F.conv2d, lambda a, b: F.scaled_dot_product_attention(a, b, b)):
        with mode(), widening.upcast(x.device, x.dtype):
            got = work(x, weight)
        assert torch.equal(got, work(x.float(), weight.float()).bfloat16())


@pytest.mark.parametrize("is_native", [True, False])
def test_bf16_gives_the_recorded_velocity_with_either_kind_of_kernel(stand_in, monkeypatch, is_native):
    monkeypatch.setattr(widening, "has_half_arithmetic", lambda device, dtype: is_native)
    case = Case(stand_in, dtype=torch.bfloat16)
    with widening.upcast(torch.device("cpu"), case.dtype):
        assert error(case.velocity(), case.want["velocity"]) < 3e-2

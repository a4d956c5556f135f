"""The hand-written forward and backward passes, against autograd on the plain formulas."""

import pytest
import torch
import torch.nn.functional as F

from anima_core.families.positions import angles, rotate, rotation, rotation_matrices
from anima_core.methods.lora.layers import LoraLinear
from anima_core.methods.lora.updates import LoRAWeights
from anima_core.runtime import matmul
from anima_core.runtime.layers import Linear, RMSNorm
from anima_core.runtime.lora_matmul import linears

from ..conformance.kit import error


def assert_alike(got, want, leaves, tolerance=1e-5):
    weights = [torch.randn(one.shape) for one in want]
    results = [
        [*outputs, *torch.autograd.grad(sum((y * w).sum() for y, w in zip(outputs, weights, strict=True)), leaves)]
        for outputs in (got, want)
    ]
    assert max(error(a, b.detach()) for a, b in zip(*results, strict=True)) < tolerance


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("tokens", [5, 1200], ids=["cast again", "casts saved"])
@pytest.mark.parametrize("ranks", [(2,), (2, 2, 2), (2, 3)])
@pytest.mark.parametrize(("has_bias", "strength", "frozen"), [(False, 1, 0), (True, -0.5, 1)])
def test_lora_layers_together(dtype, tolerance, tokens, ranks, has_bias, strength, frozen):
    x, layers = torch.randn(2, tokens, 16, requires_grad=True), []
    for rank in ranks:
        base = Linear(16, 24, bias=has_bias).requires_grad_(False)
        layers.append(LoraLinear(base, LoRAWeights(torch.randn(rank, 16), torch.randn(24, rank), 1)))
        layers[-1].strength = strength
    for layer in layers[:frozen]:
        layer.requires_grad_(False)
    want = [F.linear(x, one.base.weight + strength * one.inner.delta(), one.base.bias) for one in layers]
    leaves = [x, *(parameter for layer in layers[frozen:] for parameter in (layer.down, layer.up))]
    assert_alike(linears(x.to(dtype), *layers), want, leaves, tolerance)


def test_rms_norm_also_of_zero_rows():
    norm, x = RMSNorm(8, 1e-6), torch.randn(2, 5, 8).index_fill(1, torch.tensor([4]), 0).requires_grad_()
    norm.weight.data.normal_()
    assert_alike([norm(x)], [F.rms_norm(x, [8], norm.weight, 1e-6)], [x, norm.weight])


def test_rotating_halves_by_angles_or_by_matrices():
    x, by = torch.randn(2, 5, 3, 8, requires_grad=True), rotation(angles(5, 8, 100, torch.device("cpu")))
    (cos, sin), (a, b) = by, x.chunk(2, dim=-1)
    want = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
    assert_alike([rotate(x, by), rotate(x, rotation_matrices(by, x.dtype))], [want, want], [x])


@torch.no_grad()
def test_a_large_fp32_matmul_on_a_cpu(monkeypatch):
    monkeypatch.setattr(matmul, "_LARGE", 0)
    x, weight = torch.randn(2, 5, 16), torch.randn(24, 16).bfloat16()
    assert error(matmul.matmul(x, weight), x @ weight.float().T) < 1e-6

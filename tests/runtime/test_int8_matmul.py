"""int8 matmuls on a CPU, and the trial that decides on them."""

import pytest
import torch
from torch import nn

from anima_core.runtime import int8_matmul, int8_trial
from anima_core.runtime.devices.backend import Cpu
from anima_core.runtime.int8_matmul import int8_linear
from anima_core.runtime.int8_trial import use_int8_matmuls
from anima_core.runtime.layers import Linear
from anima_core.runtime.quantizing import quantized

from ..conformance.kit import error

CPU = torch.device("cpu")


def errors(dtype, size=1.0):
    """Of the output and the gradient, without the channels that the outliers themselves are in."""
    torch.manual_seed(0)
    weight = torch.randn(256, 256) * 0.02
    weight[:4] = weight[:, :4] = 0
    values, scale = quantized(weight, "int8")
    x, grad = torch.randn(2, 2, 20, 256)
    x[..., :4] *= 200
    grad[..., :4] *= 200
    exact = values.float() * scale
    given = x.to(dtype).requires_grad_()
    y = int8_linear(given, values, scale)
    y.backward((grad * size).to(dtype))
    return error(y.detach().float(), x @ exact.T), error(given.grad.float() / size, grad @ exact)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e-9), (torch.bfloat16, 1e-9), (torch.float16, 1e-2)])
def test_outliers_cost_the_other_channels_nothing(dtype, size):
    assert max(errors(dtype, size)) < 0.012


def test_they_would_without_their_own_path(monkeypatch):
    monkeypatch.setattr(int8_matmul, "OUTLIERS", 0)
    assert errors(torch.float32)[0] > 0.3


def layer_of(outputs=64):
    layer = Linear(64, outputs, bias=False).requires_grad_(False)
    layer.weight, layer.weight_scale = (nn.Parameter(part, False) for part in quantized(layer.weight, "int8"))
    return layer


@pytest.mark.parametrize(("seconds", "is_used"), [((2, 1), True), ((1, 2), False)])
def test_a_gpu_takes_them_only_if_they_are_faster(monkeypatch, seconds, is_used):
    monkeypatch.setattr(Cpu, "is_gpu", True)
    monkeypatch.setattr(int8_trial.time, "perf_counter", iter([0, seconds[0], 0, seconds[1]]).__next__)
    said = use_int8_matmuls(layer := layer_of(), 32, CPU, torch.float32, False)
    assert layer.uses_int8_matmul == is_used and f"{seconds[0] / seconds[1]:.2f} times the speed" in said


@pytest.mark.parametrize("kernel", [lambda a, b: a.int() @ b.int() * 2, None], ids=["wrong", "missing"])
def test_a_bad_kernel_is_not_used(monkeypatch, kernel):
    monkeypatch.setattr(torch, "_int_mm", kernel)
    assert "not used" in use_int8_matmuls(layer := layer_of(), 32, CPU, torch.float32, False)
    assert not layer.uses_int8_matmul

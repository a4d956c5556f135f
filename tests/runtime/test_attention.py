"""Choosing a kernel. The libraries need a GPU, so modules with their documented signatures stand in for them."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from anima_core.families.padding import batch_context
from anima_core.runtime.attention import Attend, Kernel, choose_kernel, chunked, use_kernel
from anima_core.runtime.counting import ByteCounter

from ..conformance.kit import error

CPU = torch.device("cpu")


def heads_first(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def tokens_first(q, k, v):
    return heads_first(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


def sageattn(q, k, v, tensor_layout="HND"):
    return (tokens_first if tensor_layout == "NHD" else heads_first)(q, k, v).detach()


@pytest.fixture
def libraries(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_func=tokens_first))
    monkeypatch.setitem(sys.modules, "xformers.ops", SimpleNamespace(memory_efficient_attention=tokens_first))
    monkeypatch.setitem(sys.modules, "sageattention", SimpleNamespace(sageattn=sageattn))


@pytest.mark.parametrize("name", ["flash_attn", "xformers", "sage"])
def test_a_library_that_works_is_used(small, libraries, observer, name):
    kernel, calls = choose_kernel(name, CPU, torch.float32, False, observer.note), []
    use_kernel(small.model.blocks, kernel._replace(mix=lambda *qkv: calls.append(name) or kernel.mix(*qkv)))
    assert error(small.velocity(), small.want["velocity"]) < 1e-5
    assert (kernel.name, len(calls), observer.notes) == (name, 2, [])


def test_one_that_cannot_be_used_gives_way_with_the_reason(libraries, observer, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    monkeypatch.setitem(sys.modules, "xformers.ops", SimpleNamespace(memory_efficient_attention=lambda q, k, v: q))
    reasons = {"flash_attn": "not installed", "xformers": "wrong results", "sage": "sampling only", "cudnn": "on cpu"}
    for name, reason in reasons.items():
        assert choose_kernel(name, CPU, torch.bfloat16, True, observer.note).name == "flash"
        assert f"flash in place of {name}" in observer.notes[-1] and reason in observer.notes[-1]


@pytest.mark.parametrize("at_once", [1, 40, 200, 1 << 25])
@pytest.mark.parametrize("mask", [None, torch.arange(7) < torch.tensor([[3], [7]]), torch.randn(2, 7)])
def test_math_gives_pytorchs_result_and_gradients_in_chunks_of_any_size(monkeypatch, at_once, mask):
    monkeypatch.setattr(chunked, "SCORES_AT_ONCE", at_once)
    inputs = [torch.randn(2, tokens, 3, 8, requires_grad=True) for tokens in (11, 7, 7)]
    got, want = chunked.chunked_attention(*inputs, mask), Attend()(*inputs, mask)
    grads = (torch.autograd.grad(result, inputs, want.detach()) for result in (got, want))
    assert max(error(got, want), *map(error, *grads)) < 1e-5


def test_a_gpu_gets_no_mask_unless_a_caption_is_longer_than_the_padding():
    rows = torch.empty(2, 600, 8, device="meta")
    assert batch_context(rows[:, :512], [3, 512]).mask is None and batch_context(rows, [600, 600]).mask is None
    assert batch_context(rows, [3, 600]).mask is not None


def test_a_kernel_never_sees_a_mask_and_split_gives_it_one_item():
    attend, seen, x = Attend(), [], torch.randn(3, 5, 2, 8)
    attend.kernel = Kernel("spy", lambda *qkv: seen.append(len(qkv[0])) or tokens_first(*qkv), split=True)
    assert error(attend(x, x, x), tokens_first(x, x, x)) < 1e-6
    assert error(attend(x, x, x, (torch.arange(5) < 3).expand(3, 5)), tokens_first(x, x[:, :3], x[:, :3])) < 1e-6
    assert seen == [1, 1, 1]


def test_math_never_holds_all_the_scores(monkeypatch):
    monkeypatch.setattr(chunked, "SCORES_AT_ONCE", 1 << 15)
    x, mix = torch.randn(1, 1024, 2, 8, requires_grad=True), choose_kernel("math", CPU, torch.float32, True, print).mix
    with ByteCounter() as counter:
        mix(x, x, x).sum().backward()
    assert counter.peak < 2 * 1024 * 1024 * 4 / 4

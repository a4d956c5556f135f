"""Every memory plan gives the recorded gradients."""

import pytest

from anima_core.families import open_model
from anima_core.families.anima.context import HIDDEN
from anima_core.families.anima.family import ANIMA
from anima_core.families.anima.text_encoder import hidden_states, load_qwen3, quantizable
from anima_core.runtime.quantizing import fill_quantized

from ..helpers import HAS_COMPILER
from .kit import PLANS, TOKENS, Case, error, plan


@pytest.fixture(
    scope="module",
    params=[pytest.param("anima_small", id="small"), pytest.param("anima_2b", id="2b", marks=pytest.mark.full_size)],
)
def case(request, stand_in):
    return Case(stand_in, request.param)


@pytest.mark.parametrize("name", PLANS)
def test_eager(case, observer, name):
    errors = case.planned_errors(plan(name, len(case.model.blocks)), observer.note)
    print(f"largest error: {max(errors):.1e}")
    assert max(errors) < 1e-4 and PLANS[name][1] in observer.text


@pytest.mark.skipif(not HAS_COMPILER, reason="torch.compile needs a C++ compiler")
@pytest.mark.slow
@pytest.mark.xdist_group("compiler")
@pytest.mark.parametrize("name", PLANS)
def test_compiled(case, observer, name):
    errors = case.planned_errors(plan(name, len(case.model.blocks), compile=True), observer.note)
    print(f"largest error: {max(errors):.1e}")
    assert max(errors) < 1e-4 and "blocks are compiled" in observer.text and "failed" not in observer.text


@pytest.mark.parametrize("attention", [{"attention": "math"}, {"attention": "flash"}, {"split_attention": True}])
@pytest.mark.parametrize("name", ["lean", "checkpointed"])
def test_attention(case, observer, monkeypatch, name, attention):
    monkeypatch.setattr("anima_core.runtime.attention.chunked.SCORES_AT_ONCE", 5000)
    errors = case.planned_errors(plan(name, len(case.model.blocks), **attention), observer.note)
    assert max(errors) < 1e-4 and "in place of" not in observer.text


@pytest.mark.full_size
@pytest.mark.parametrize(("kind", "tolerance"), [("int8", 0.02), ("fp8", 0.1)])
def test_what_8_bits_cost_at_full_size(stand_in, observer, kind, tolerance):
    case = Case(stand_in, "anima_2b")
    model = ANIMA.load_quantized(open_model(stand_in("anima_2b"))[1], kind, observer=observer)
    qwen3, weights = load_qwen3(stand_in("qwen3_06b"), "cpu")
    fill_quantized(qwen3, weights, quantizable(qwen3), kind, observer=observer)
    (hidden,) = hidden_states(qwen3, [TOKENS[0]["prompt"]["qwen3"]])
    errors = error(case.velocity(model), case.want["velocity"]), error(hidden, case.texts[0][HIDDEN])
    print(observer.text, "Velocity {:.2%}, hidden states {:.2%}".format(*errors))
    assert errors[0] < tolerance and errors[1] < 2 * tolerance

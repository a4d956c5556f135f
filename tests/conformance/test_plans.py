"""Every memory plan gives the recorded gradients."""

import pytest

from ..helpers import HAS_COMPILER
from .kit import PLANS, Case, plan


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
@pytest.mark.xdist_group("compiler")
@pytest.mark.parametrize("name", PLANS)
def test_compiled(case, observer, name):
    errors = case.planned_errors(plan(name, len(case.model.blocks), compile=True), observer.note)
    print(f"largest error: {max(errors):.1e}")
    assert max(errors) < 1e-4 and "blocks are compiled" in observer.text and "failed" not in observer.text


@pytest.mark.parametrize("attention", [{"attention": "math"}, {"attention": "flash"}, {"split_attention": True}])
@pytest.mark.parametrize("name", ["lean", "checkpointed"])
def test_attention(case, observer, monkeypatch, name, attention):
    monkeypatch.setattr("anima_core.runtime.attention._SCORES_AT_ONCE", 5000)
    errors = case.planned_errors(plan(name, len(case.model.blocks), **attention), observer.note)
    assert max(errors) < 1e-4 and "in place of" not in observer.text

"""Runs give the release's weights: nearly on any machine, and bit for bit where its arithmetic is the same."""

from functools import cache

import pytest

from . import recording
from .recording import RECORDED, recorded

RUNS = {**recorded("trainings"), "resumed": recorded("resumed")}
LOSS_TOLERANCE = 1e-3
WEIGHT_TOLERANCE = 5e-3  # as a share of the norm


class Steps(recording.LiveRun):
    def __init__(self):
        super().__init__()
        self.trained = []

    def numbers(self, step, values):
        super().numbers(step, values)
        self.trained += [step] * ("loss" in values)


def resumed(work):
    recording.copy_folder(RECORDED / "paused", work / "paused", work, restore=True)
    steps = Steps()
    result = recording.resume(work, steps)
    assert steps.trained == [3, 4, 5]
    return result


@pytest.fixture(scope="module")
def result_of(work):
    return cache(lambda name: resumed(work) if name == "resumed" else recording.training_case(work, name))


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_the_released_result(result_of, name):
    got, want = result_of(name), RUNS[name]
    for part in ("name", "layout", "written"):
        assert got[part] == want[part]
    assert {key: got["metadata"].get(key) for key in want["metadata"]} == want["metadata"]
    assert got["losses"] == pytest.approx(want["losses"], rel=LOSS_TOLERANCE)
    for kind, values in want["projections"].items():
        assert got["projections"][kind] == pytest.approx(values, abs=WEIGHT_TOLERANCE * values[0]), kind


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_the_released_bits(result_of, name):
    if recording.arithmetic() != recorded("arithmetic"):
        pytest.skip("this CPU or PyTorch rounds differently from the one that recorded")
    assert (result_of(name)["losses"], result_of(name)["sha256"]) == (RUNS[name]["losses"], RUNS[name]["sha256"])

"""Runs give the first release's weights up to rounding, and the pinned bits where the arithmetic is the same.

After a change of rounding that is meant, `python -m tests.released.test_weights` pins the bits again.
"""

import json
import tempfile
from functools import cache
from pathlib import Path

import pytest

from anima_core.weights.metadata import TAGS_KEY

from . import recording
from .expected import as_read, recorded
from .recording import RECORDED

RUNS = {**recorded("trainings"), "resumed": recorded("resumed")}
BITS = Path(__file__).with_name("bits.json")
LOSS_TOLERANCE = 1e-3
WEIGHT_TOLERANCE = 5e-3  # as a share of the norm


class Steps(recording.LiveRun):
    def __init__(self):
        super().__init__()
        self.trained = []

    def on_log(self, step, values):
        super().on_log(step, values)
        self.trained += [step] * ("loss" in values)


def resumed(work):
    recording.copy_folder(RECORDED / "paused", work / "paused", work, restore=True)
    steps = Steps()
    result = recording.resume(work, steps)
    assert steps.trained == [3, 4, 5]
    return result


def trained(work, name):
    return resumed(work) if name == "resumed" else recording.training_case(work, name)


@pytest.fixture(scope="module")
def result_of(work):
    return cache(lambda name: trained(work, name))


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_the_released_result(result_of, name):
    got, want = result_of(name), RUNS[name]
    assert (got["name"], got["layout"]) == (want["name"], want["layout"])
    assert as_read(got["written"]) == as_read(want["written"])
    tags = want["metadata"][TAGS_KEY].replace('"pictures"', '"dataset"').replace("(plain)", "plain")
    metadata = want["metadata"] | {TAGS_KEY: tags}  # tags are counted without their folder's name and their weights
    assert {key: got["metadata"].get(key) for key in metadata} == metadata
    assert got["losses"] == pytest.approx(want["losses"], rel=LOSS_TOLERANCE)
    for kind, values in want["projections"].items():
        assert got["projections"][kind] == pytest.approx(values, abs=WEIGHT_TOLERANCE * values[0]), kind


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_the_pinned_bits(result_of, name):
    pinned = json.loads(BITS.read_bytes())
    if recording.arithmetic() != pinned["arithmetic"]:
        pytest.skip("this CPU or PyTorch rounds differently from the one that recorded")
    assert result_of(name)["sha256"] == pinned["runs"][name]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, recording.one_thread():
        inputs = recording.write_inputs(Path(folder).resolve())
        runs = {name: trained(inputs, name)["sha256"] for name in RUNS}
        BITS.write_text(json.dumps({"arithmetic": recording.arithmetic(), "runs": runs}, indent=1) + "\n")

"""Saving, previewing and finishing on request, and what a screen is told."""

import json
import math
import random
from dataclasses import replace

import pytest

from anima_core.base.errors import AnimaError, Cancelled
from anima_core.pipeline.prompts import Prompt
from anima_core.runs.files import checkpoints_of, metadata_of
from anima_core.training.callbacks.base import RunStart
from anima_core.training.callbacks.curve import MAX_POINTS, Curve
from anima_core.training.callbacks.live import LiveRun
from anima_core.training.settings import OutputSettings, PreviewSettings, SaveSettings
from anima_core.weights.metadata import About

from .kit import Failing, logged, same

AT_THE_END = PreviewSettings(prompts=(Prompt("a red star", sample_steps=1),), at_start=False)


class Pressing(LiveRun):
    """Presses buttons during some steps."""

    def __init__(self, presses=None):
        super().__init__()
        self.presses = presses or {}

    def on_log(self, step, values):
        super().on_log(step, values)
        for request in self.presses.pop(step, "").split():
            self.ask(request)


def test_save_and_preview_are_met_at_once_and_leave_the_result_alone(run, tmp_path):
    live = Pressing({1: "save", 2: "preview preview", 3: "save preview"})
    steered = run(steps=5, previews=AT_THE_END, live=live)
    assert same(steered, run("plain", steps=5))
    assert list(checkpoints_of(steered.path)) == [1, 3] and same(checkpoints_of(steered.path)[3], run("short"))
    view = live.snapshot()
    assert list(live.previews()) == [2, 3, 5] and not view["asked"]
    assert view["notes"] == ["Saved a-step000001.safetensors.", "Saved a-step000003.safetensors."]
    assert "activations" in view["plan"] and [point[0] for point in view["loss"]] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("minimal", [False, True])
def test_a_checkpoint_that_was_asked_for_is_never_pruned(run, tmp_path, minimal):
    output = OutputSettings(tmp_path, "a", about=About(minimal=minimal))
    trained = run(steps=7, saving=SaveSettings(2, keep_last=1), output=output, live=Pressing({1: "save", 2: "save"}))
    assert list(checkpoints_of(trained.path)) == [1, 2, 6]


def test_a_run_that_is_finished_early_stays_finished_until_its_steps_change(run, tmp_path, observer):
    live = Pressing({2: "finish preview"})
    early = run(steps=5, previews=AT_THE_END, live=live)
    assert early.path.name == "a.safetensors" and len(early.losses) == 2 and same(early, run("short", steps=2))
    assert list(live.previews()) == [2] and "Finished early, at step 2 of 5" in live.snapshot()["notes"][-1]

    assert run(steps=5).reused and "finished early, at step 2 of 5" in observer.notes[-1]
    anew = run(steps=5, output=OutputSettings(tmp_path, "a", key_style="kohya"))
    assert anew.path.name == "a_2.safetensors" and metadata_of(anew.path)["ss_steps"] == "2"
    assert same(run(steps=6), run("whole", steps=6))


def test_nothing_is_saved_on_request_after_a_step_that_failed(run):
    trained = run(family=Failing({2}), steps=5, live=Pressing({2: "save finish"}))
    assert list(checkpoints_of(trained.path)) == [3] and len(logged(trained)) == 3


def test_a_request_at_the_last_step_changes_nothing(run):
    trained = run(live=Pressing({3: "save finish"}))
    assert not checkpoints_of(trained.path) and "anima_planned_steps" not in metadata_of(trained.path)


def test_pause_saves_and_the_resumed_run_shows_all_that_came_before(run, tmp_path, cache_of, pictures):
    settings = {"steps": 4, "previews": replace(AT_THE_END, every_steps=1)}
    settings["data"] = cache_of(pictures, validation_split=0.25)
    with pytest.raises(Cancelled):
        run(live=Pressing({2: "pause"}), **settings)
    left_over = tmp_path / "sample/a-step000009-01-seed0.png"
    left_over.write_bytes(b"")
    live = Pressing()
    assert same(run(live=live, **settings), run("whole", **settings))
    view = live.snapshot()
    assert [point[0] for point in view["loss"]] == list(live.previews()) == [1, 2, 3, 4]
    assert [point[0] for point in view["validation"]] == [0, 3, 4] and view["best_step"] in (3, 4)

    extended = Pressing()
    run(live=extended, **settings | {"steps": 5})
    assert [own[0].name[:3] for own in extended.previews().values()] == ["a-s"] * 3 + ["a_2"] * 2


def test_requests_that_cannot_be_met_are_refused(tmp_path):
    live = LiveRun()
    with pytest.raises(AnimaError, match="first step"):
        live.ask("save")
    live.on_run_start(RunStart(tmp_path / "a.safetensors", 0, 10, 1, ()))
    for request, message in (("preview", "no prompts"), ("delete", "must be one of")):
        with pytest.raises(AnimaError, match=message):
            live.ask(request)
    live.ask("pause")
    live.end("paused")
    assert not live.should_stop()
    with pytest.raises(AnimaError, match="Press Run"):
        live.ask("pause")


def test_the_speed_leaves_out_slow_starts_and_previews(tmp_path):
    now = [0.0]
    live = LiveRun(clock=lambda: now[0])
    live.on_run_start(RunStart(tmp_path / "a.safetensors", 0, 201, 1, ()))
    for step in range(1, 102):
        now[0] += 500 if step == 1 else 12 if step % 10 == 0 else 2
        live.on_log(step, {"loss": 1.0, "learning_rate": 1e-4})
    view = live.snapshot()
    assert view["seconds_per_step"] == 2


def test_a_snapshot_stays_small_and_true_at_100_000_steps():
    live, rng = LiveRun(), random.Random(0)

    def truth(step):
        return 0.3 - step / 1e6

    for step in range(1, 100_001):
        live.on_log(step, {"loss": truth(step) + rng.uniform(-0.2, 0.2), "learning_rate": 1e-4})
        if step % 10 == 0:
            live.on_log(step, {"validation_loss": 0.1 if step == 54_320 else 0.2})
    view = live.snapshot()
    assert len(json.dumps(view)) < 30_000 and view["loss"][-1][0] == view["validation"][-1][0] == 100_000
    assert max(abs(smoothed - truth(step)) for step, _, smoothed in view["loss"]) < 0.006
    assert view["best_step"] == 54_320 and [54_320, 0.1] in view["validation"]


@pytest.mark.parametrize("count", [1, MAX_POINTS, MAX_POINTS + 1, 5 * MAX_POINTS + 3])
def test_a_curve_counts_every_finite_step_once(count):
    curve, rng = Curve(), random.Random(count)
    losses = [rng.random() for _ in range(count)]
    for step, loss in enumerate([*losses, math.nan], 1):
        curve.add(step, loss)
    points = curve.points()
    assert len(points) <= MAX_POINTS and points[-1].step == count
    for start, point in zip([0, *(point.step for point in points)], points, strict=False):
        assert point.loss == pytest.approx(sum(losses[start : point.step]) / (point.step - start))

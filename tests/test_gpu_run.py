"""`python tools/run.py gpu`: how it judges and records its parts. Rehearsing them all takes too long for the suite."""

import json

import psutil
import pytest

from tools import gpu_run


@pytest.fixture
def run_part(tmp_path, monkeypatch):
    """Runs a Python command in place of a part's own, and returns the exit status and that part's summary."""

    def run_part(part, *arguments):
        monkeypatch.setattr(gpu_run, "commands", lambda part, args: [gpu_run.Command("one", list(arguments), {})])
        status = gpu_run.main([part, "--rehearse", "--out", str(tmp_path / "results")])
        return status, json.loads((tmp_path / "results/summary.json").read_text())[part]["one"]

    return run_part


def test_parts_that_run_separately_add_their_figures_to_one_summary(run_part, tmp_path):
    status, doctor = run_part("doctor", "-c", "print('{\"checks\": []}')")
    assert (status, doctor["outcome"], doctor["checks"]) == (0, "passed", [])
    assert run_part("benchmark", "-c", "raise SystemExit('no such kernel')")[0] == 1
    assert "no such kernel" in (tmp_path / "results/benchmark.log").read_text()
    assert json.loads((tmp_path / "results/summary.json").read_text())["doctor"]["one"] == doctor


def test_a_benchmark_that_has_no_time_for_our_step_fails(run_part):
    rows = {"rows": [{"who": "ours", "way": "lean", "times": []}]}
    assert run_part("benchmark", "-c", f"print({json.dumps(rows)!r})")[1]["outcome"] == "failed"


def test_tests_that_all_skip_are_not_called_passed(run_part, tmp_path):
    (file := tmp_path / "test_one.py").write_text("import pytest\ndef test_it(): pytest.skip('no GPU')")
    status, result = run_part("compile", "-m", "pytest", "-p", "no:cacheprovider", str(file))
    assert (status, result["outcome"], result["skipped"]) == (0, "skipped", {"test_it": "no GPU"})


def test_a_part_that_runs_out_of_time_is_ended(run_part, monkeypatch):
    monkeypatch.setattr(gpu_run, "REHEARSAL_SECONDS", 0)
    earlier = set(psutil.Process().children())
    status, result = run_part("doctor", "-c", "import time; time.sleep(600)")
    assert (status, result["outcome"]) == (1, "timed out")
    assert not psutil.wait_procs(set(psutil.Process().children()) - earlier, timeout=60)[1]

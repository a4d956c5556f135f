"""Everything that needs a GPU, offline, in parts of under 9 minutes each. Start it as `python tools/run.py gpu`.

Each part writes PART.log into the folder, and its outcome and figures into summary.json there. Without a GPU it is a
rehearsal at small sizes: the tests run on a simulated machine, and the rest on the CPU. That is slower.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TextIO
from xml.etree import ElementTree

import psutil
import torch

ROOT = Path(__file__).resolve().parents[1]
PARTS = ("doctor", "tests-native", "tests-async", "compile", "benchmark", "comfyui")
PART_SECONDS, REHEARSAL_SECONDS = 530, 3600
NATIVE, ASYNC = "native", "cudaMallocAsync"
_SIMULATED = {NATIVE: "RTX 4090, native", ASYNC: "RTX 4090"}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled", "PYTHONUNBUFFERED": "1"}


class Command(NamedTuple):
    name: str
    arguments: list[str]
    """Python's. Unless it is pytest, it prints JSON."""
    env: dict[str, str]


def commands(part: str, args: argparse.Namespace) -> Iterator[Command]:
    def pytest(name: str, allocator: str, *selection: str) -> Command:
        simulated = {"ANIMA_SIMULATE": _SIMULATED[allocator]} if args.rehearse else {}
        own = {} if part == "comfyui" else under(allocator)  # ComfyUI chooses for itself
        return Command(name, ["-m", "pytest", "-v", "-p", "no:cacheprovider", *selection], own | simulated)

    def under(allocator: str) -> dict[str, str]:
        return {"PYTORCH_CUDA_ALLOC_CONF": f"backend:{allocator}"} if is_nvidia else {}

    is_nvidia = bool(torch.version.cuda) and not args.rehearse
    allocators = [NATIVE, ASYNC] if is_nvidia else [NATIVE]
    device = ["--device", "cpu"] * args.rehearse
    if part == "doctor":
        yield from (Command(one, ["-m", "anima_core", "doctor", "--json", *device], under(one)) for one in allocators)
    elif part == "compile":
        yield from (pytest(one, one, "tests/gpu", "-k", "compiled") for one in allocators)
    elif part == "benchmark":
        peer = ["--sd-scripts", str(args.sd_scripts.resolve())] if args.sd_scripts else []
        small = ["--blocks", "1", "--pixels", "64", "--rounds", "1"] * args.rehearse
        yield Command("compare", ["benchmarks/compare.py", "--json", "--verbose", *peer, *device, *small], {})
    elif part == "comfyui":
        yield pytest("train_auto", ASYNC, "tests/host/test_main_job.py", "-m", "gpu")
    elif (allocator := ASYNC if part == "tests-async" else NATIVE) in allocators or args.rehearse:
        yield pytest(allocator, allocator, "tests/gpu", "-k", "not compiled")


def _test_results(report: Path) -> dict[str, Any]:
    results: dict[str, Any] = {"passed": 0, "failed": [], "skipped": {}, "figures": {}}
    for case in ElementTree.parse(report).iter("testcase"):
        if (skipped := case.find("skipped")) is not None:
            results["skipped"][case.get("name")] = skipped.get("message")
        elif case.find("failure") is None and case.find("error") is None:
            results["passed"] += 1
        else:
            results["failed"].append(case.get("name"))
        if figures := {one.get("name"): one.get("value") for one in case.iter("property")}:
            results["figures"][case.get("name")] = figures
    return results


def _wait(process: psutil.Popen, deadline: float) -> str:
    """Return its outcome. Whatever it has started ends with it, so that the next part has the whole GPU."""
    try:
        return "failed" if process.wait(max(deadline - time.monotonic(), 0)) else "passed"
    except psutil.TimeoutExpired:
        return "timed out"
    finally:
        with suppress(psutil.NoSuchProcess):
            for one in (*process.children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    one.kill()


def run(command: Command, log: TextIO, deadline: float) -> dict[str, Any]:
    print(*(f"{name}={value!r}" for name, value in command.env.items()), "python", *command.arguments, file=log)
    log.flush()
    is_pytest, started = "pytest" in command.arguments, time.monotonic()
    with tempfile.TemporaryDirectory() as folder, (printed := Path(folder, "printed")).open("w") as stdout:
        report = Path(folder, "report.xml")
        more = [f"--junitxml={report}", "-o", "junit_family=xunit1", f"--basetemp={folder}/tests"] * is_pytest
        process = psutil.Popen(
            [sys.executable, *command.arguments, *more],
            cwd=ROOT,
            env={**os.environ, **_OFFLINE, **command.env},
            stdout=log if is_pytest else stdout,
            stderr=log,
        )
        result = {"outcome": _wait(process, deadline), "seconds": round(time.monotonic() - started)}
        with suppress(OSError, ValueError, ElementTree.ParseError):  # it ended early, and the log says why
            result |= _test_results(report) if is_pytest else json.loads(printed.read_text())
    rows: Any = result.get("rows", ())
    if any(row["who"] != "diffusers" and not row["times"] and row["way"] not in ("whole", "compiled") for row in rows):
        result["outcome"] = "failed"  # those two ways may not fit, or have no compiler
    elif result["outcome"] == "passed" and result.get("passed") == 0:
        result["outcome"] = "skipped"
    return result


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("run.py gpu", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; default: all")
    parser.add_argument("--out", type=Path, default=Path("gpu_results"), metavar="DIR", help="default: gpu_results")
    parser.add_argument("--sd-scripts", type=Path, metavar="DIR", help="a checkout to benchmark beside")
    parser.add_argument("--rehearse", action="store_true", help="also where there is a GPU")
    args = parser.parse_args(arguments)
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"{min(unknown)} is no part. They are: {', '.join(PARTS)}")
    if args.sd_scripts and not (args.sd_scripts / "library/anima_models.py").exists():
        parser.error(f"{args.sd_scripts} is no checkout of sd-scripts: it lacks library/anima_models.py")
    args.rehearse |= not any(module.is_available() for module in (torch.cuda, torch.xpu, torch.backends.mps))
    if args.rehearse:
        print("This is a rehearsal on the CPU. Its figures say nothing about a GPU.")
    args.out.mkdir(parents=True, exist_ok=True)
    file, outcomes = args.out / "summary.json", []
    summary = json.loads(file.read_text()) if file.exists() else {}
    for part in args.parts or PARTS:
        deadline = time.monotonic() + (REHEARSAL_SECONDS if args.rehearse else PART_SECONDS)
        summary[part] = {"is_rehearsal": args.rehearse}
        with (args.out / f"{part}.log").open("w") as log:
            for command in commands(part, args):
                summary[part][command.name] = result = run(command, log, deadline)
                file.write_text(json.dumps(summary, indent=1))
                outcomes.append(result["outcome"])
                print(f"{part}, {command.name}: {result['outcome']} in {result['seconds']} s", flush=True)
    print(f"The figures and logs are in {args.out}.")
    return int(not set(outcomes) <= {"passed", "skipped"})


if __name__ == "__main__":
    sys.exit(main())

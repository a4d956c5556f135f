"""Libraries that take turns at a task, each in its own process."""

from __future__ import annotations

import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .setup import Setup

Row = dict[str, Any]


class Worker:
    def __init__(self, module: str, setup: Setup, checkout: Path | None, verbose: bool) -> None:
        places = checkout.glob("*venv/[bS]*/python*") if checkout else ()
        python = next((str(path) for path in places if path.name in ("python", "python.exe")), sys.executable)
        script, more = Path(__file__).parent / "worker.py", [str(checkout)] if checkout else []
        self.process = subprocess.Popen(
            [python, str(script), module, json.dumps(asdict(setup)), *more],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if verbose else subprocess.DEVNULL,
            text=True,
        )

    def ask(self, **request: Any) -> Row:
        assert self.process.stdin and self.process.stdout
        try:
            print(json.dumps(request), file=self.process.stdin, flush=True)
            return json.loads(self.process.stdout.readline())
        except (OSError, ValueError):
            return {"failure": "its process ended, or time ran out; see --verbose"}


def task_rows(
    task: str, ways: Mapping[str, Sequence[str]], workers: Mapping[str, Worker], flops: float, rounds: int, until: float
) -> Iterator[Row]:
    rows: dict[tuple[str, str], Row] = {(who, way): {"times": []} for who in workers for way in ways.get(who, ())}
    rates, last = [], 0.0
    for number in range(rounds):
        if number and time.monotonic() + last > until:
            break
        started = time.monotonic()
        rates.append(workers["ours"].ask(task="rate").get("rate", math.nan))
        for (who, way), row in sorted(rows.items(), key=lambda pair: pair[0][1] == "compiled"):
            if "failure" not in row:
                print(f"{task}, round {number + 1}: {who} {way}", file=sys.stderr)
                row |= workers[who].ask(task=task, way=way, with_memory=not number)
                row["times"] += [row.pop("seconds")] if "seconds" in row else []
        last = (time.monotonic() - started) / (1 if number else 2)  # the first round also compiles and counts
    for worker in workers.values():
        worker.ask(task="")
    floor = flops / max(rates)
    for (who, way), row in rows.items():
        middle = {"seconds": statistics.median(row["times"]), "floor_s": floor} if row["times"] else {}
        yield {"task": task, "who": who, "way": way, **middle, **row}


def table(rows: list[Row]) -> Iterator[str]:
    yield "| Task | Who | Seconds | Spread | Times the floor | Peak GB | Saved KiB per token and block |"
    yield "|---|---|---|---|---|---|---|"
    for row in rows:
        cells = [row.get("failure", ""), "", "", "", ""]
        if times := row["times"]:
            saved = row.get("saved_kib_per_token_block")
            cells = [f"{row['seconds']:.3g}", f"{(max(times) - min(times)) / row['seconds']:.0%} in {len(times)}"]
            cells[1] += f", then: {row['failure']}" if "failure" in row else ""
            cells += [
                f"{row['seconds'] / row['floor_s']:.2f}",
                f"{row['peak_gb']:.2f}",
                f"{saved:.1f}" if saved else "",
            ]
        yield f"| {row['task']} | {', '.join(filter(None, (row['who'], row['way'])))} | {' | '.join(cells)} |"

"""The commands `anima runs` and `anima tidy`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from .terminal import Terminal


def runs(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..runs.overview import overview

    summaries = overview(args.folder)
    if args.json:
        print(json.dumps({"runs": [summary.as_json() for summary in summaries]}, indent=1))
    else:
        print("\n\n".join(summary.as_text() for summary in summaries) or f"There is no run in {args.folder}.")


def tidy(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..jobs import tidying
    from ..runs.overview import run_folders

    result = tidying.tidy(run_folders(args.folder.absolute()), args.yes)
    print(*result.paths, result.as_text(), sep="\n")
    if result.paths and not args.yes:
        print("Nothing was deleted. To do that, add --yes.")


def add_commands(commands: Any) -> None:
    for job, summary, flag, meaning in (
        (runs, "say what has become of each run in a folder, and where its LoRA is", "--json", "print it as JSON"),
        (tidy, "delete finished runs' states and unchosen checkpoints", "--yes", "without it, only show what would go"),
    ):
        parser = commands.add_parser(job.__name__, help=summary, description=summary)
        parser.set_defaults(job=job)
        parser.add_argument("folder", type=Path, metavar="DIR")
        parser.add_argument(flag, action="store_true", help=meaning)

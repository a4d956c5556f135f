"""The `anima stills` command."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from ..base.errors import require
from .signals import stopping_on_signals
from .terminal import Terminal


def stills(args: argparse.Namespace, terminal: Terminal) -> bool:
    from ..jobs.stills import save_stills

    for video in args.videos:
        require(not video.is_dir(), f"{video} is a folder. Name the videos in it.")
        require(video.is_file(), f"{video} does not exist.")
    with stopping_on_signals(terminal.ask_to_stop):
        saved, failures = save_stills(args.videos, args.out, terminal)
    require(len(failures) < len(args.videos), " ".join(failures))
    for failure in failures:
        terminal.note(failure)
    if args.json:
        print(json.dumps({"stills": list(map(str, saved))}, indent=1))
    elif saved:
        print(*saved, sep="\n")
    else:
        print(f"There is no new still: each shot is blank, or in {args.out} already.")
    return bool(failures)


def add_command(commands: Any) -> None:
    summary = "save the sharpest frame of each shot of videos or animations, but none that is blank or a repeat"
    parser = commands.add_parser("stills", help=summary, description=summary)
    parser.set_defaults(job=lambda args, terminal: int(stills(args, terminal)))
    parser.add_argument("videos", type=Path, nargs="+", metavar="VIDEO")
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="no file in it is overwritten")
    parser.add_argument("--json", action="store_true", help="print their paths as JSON")

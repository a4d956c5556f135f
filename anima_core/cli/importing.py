"""The `anima import` command."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from .terminal import Terminal


def import_config(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..jobs.importing import import_to_file

    print(import_to_file(args.config, args.out).report())
    print(f"\nThe run file is {args.out}. `anima check` shows what it would train.")


def add_command(commands: argparse._SubParsersAction[Any]) -> None:
    summary = "translate a config of diffusion-pipe, OneTrainer, ai-toolkit or sd-scripts into a run file"
    parser = commands.add_parser("import", help=summary, description=summary)
    parser.set_defaults(job=import_config)
    parser.add_argument("config", type=Path, metavar="CONFIG", help="a TOML, JSON or YAML file")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="RUN.toml", help="its dataset file and prompts go beside it"
    )

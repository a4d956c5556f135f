"""The `anima caption` command."""

from __future__ import annotations

import argparse
from typing import Any

from .signals import stopping_on_signals
from .terminal import Terminal

_SETTINGS = (
    ("general-threshold", float, "P", "a tagger's least probability of a general tag; default: 0.35"),
    ("character-threshold", float, "P", "and of a character's name; 1 writes none; default: 0.85"),
    ("leave-out", str, "TAGS", "tags that are never written, between commas; * stands for any text"),
    ("instruction", str, "TEXT", "what a vision-language model is asked"),
    ("max-tokens", int, "N", "its longest answer; default: 120"),
    ("batch-size", int, "N", "default: 8, or fewer if memory runs out"),
)


def caption(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..data.captioning.settings import CaptionerSettings
    from ..jobs.captioning_files import caption_folder, undo_edit

    if args.undo:
        return print(undo_edit(args.folder, terminal))
    given = {key: getattr(args, key) for key in (name.replace("-", "_") for name, *_ in _SETTINGS)}
    settings = CaptionerSettings(rating=args.rating, **{key: one for key, one in given.items() if one is not None})
    with stopping_on_signals(terminal.ask_to_stop):
        print(caption_folder(args.folder, args.model, settings, args.overwrite, args.device, terminal))


def add_command(commands: Any) -> None:
    summary = "write a .txt caption for each image that has none; run it again to resume"
    parser = commands.add_parser("caption", help=summary, description=summary)
    parser.set_defaults(job=caption)
    option = parser.add_argument
    option("folder", metavar="FOLDER", help="or a dataset TOML")
    option(
        "--model",
        metavar="NAME",
        help="a WD v3 tagger, or a vision-language model such as HuggingFaceTB/SmolVLM-256M-Instruct, as a hub name "
        "or a folder; default: SmilingWolf/wd-vit-tagger-v3",
    )
    for name, kind, metavar, text in _SETTINGS:
        option(f"--{name}", type=kind, metavar=metavar, help=text)
    option("--no-rating", dest="rating", action="store_false", help="leave out a tagger's safety tag")
    option("--device", default="auto", help="such as cpu, cuda:1, xpu or mps")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--overwrite", action="store_true", help="also replace captions; the old ones are kept for --undo")
    either("--undo", action="store_true", help="undo the folder's last captioning, or its last change in the editor")

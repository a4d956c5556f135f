"""The `anima publish` command."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from .terminal import Terminal

_TEXTS = {
    "trigger-word": "the words that call it up; put | between those of different subjects; default: the LoRA's own",
    "title": "default: the LoRA's own",
    "author": "your name, as it should be shown",
    "description": "a few words on what it draws",
    "name": "the published file's name; default: the name that it was trained under",
}
_SAMPLING = {
    "negative": ("negative_prompt", str, "common faults and adult ratings"),
    "width": ("width", int, "the one that it was trained at"),
    "height": ("height", int, "the same"),
    "steps": ("sample_steps", int, "30"),
    "cfg": ("scale", float, "4"),
    "seed": ("seed", int, "0"),
}
_MODELS = "model", "text_encoder", "vae", "qwen3_tokenizer", "t5_tokenizer"


def publish(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..jobs.publishing.publishing import publish_lora
    from ..jobs.publishing.settings import PublishSettings

    given = {name: value for name, value in vars(args).items() if value is not None}
    texts = {key: given.get(key, "") for key in (name.replace("-", "_") for name in _TEXTS)}
    settings = PublishSettings(strip_tags=args.strip_tags, force=args.force, **texts)
    prompts = "\n".join(args.prompt or ())
    sampling = {field: given[name] for name, (field, _, _) in _SAMPLING.items() if name in given}
    models = {name: given[name] for name in _MODELS if name in given}
    wanted = None if args.no_samples else prompts
    print(*publish_lora(args.lora, args.out, settings, wanted, sampling, models, args.device, terminal), sep="\n")


def add_command(commands: Any) -> None:
    summary = "make a folder to upload: a LoRA with its samples, model card and licence; nothing is uploaded"
    parser = commands.add_parser("publish", help=summary, description=summary)
    parser.set_defaults(job=publish)
    option = parser.add_argument
    option("lora", type=Path, metavar="RUN.toml|LORA", help="of a run, the checkpoint that its scores recommend")
    option("--out", type=Path, required=True, metavar="FOLDER", help="a new or empty folder")
    for name, text in _TEXTS.items():
        option(f"--{name}", metavar="TEXT", help=text)
    tags = "--no-strip-tags puts the dataset's tags and their counts into the metadata; default: only the triggers"
    option("--strip-tags", action=argparse.BooleanOptionalAction, default=True, help=tags)
    option("--force", action="store_true", help="publish it even if its scores say that it has learned nothing")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--prompt", action="append", metavar="P", help="a sample's, with [trigger]; repeat it; default: ours")
    either("--no-samples", action="store_true", help="draw none, which needs no model")
    for name, (_, kind, default) in _SAMPLING.items():
        option(f"--{name}", type=kind, help=f"default: {default}")
    for name in _MODELS:
        option(f"--{name.replace('_', '-')}", type=Path, metavar="F", help="default: that of the LoRA's run")
    option("--device", default="auto", help="such as cpu, cuda:1, xpu or mps")

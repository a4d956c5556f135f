"""The LoRAs of `anima sample`, each with its own options."""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..base.errors import require
from .lora import add_strength_options

if TYPE_CHECKING:
    from ..jobs.sampling import AppliedLora


class _AppendAfterLora(argparse.Action):
    """Keeps each value with the index of the --lora before it, or of the first."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option: str | None = None) -> None:
        index = max(len(namespace.lora) - 1, 0)
        namespace.lora_options = [*namespace.lora_options, (self.dest, index, value)]


def add_lora_options(parser: argparse.ArgumentParser) -> None:
    summary = "of any kind and key style; repeat it for more, each followed by its own --lora-... options"
    parser.add_argument("--lora", type=Path, action="append", default=[], metavar="F", help=summary)
    parser.set_defaults(lora_options=[])
    add_strength_options(partial(parser.add_argument, action=_AppendAfterLora), "lora-")


def _for_each_lora(args: argparse.Namespace, name: str) -> list[Any]:
    """An option that is given once for every LoRA goes to them in order. Otherwise it is for the one before it."""
    given = [(index, value) for dest, index, value in args.lora_options if dest == name]
    if len(given) == len(args.lora):
        return [value for _, value in given]
    own = dict(given)
    require(len(own) == len(given), f"--{name.replace('_', '-')} is given twice for one --lora.")
    return [own.get(index, getattr(args, name)) for index in range(len(args.lora))]


def applied_loras(args: argparse.Namespace) -> list[AppliedLora]:
    from ..jobs.sampling import AppliedLora
    from ..methods.lora.strengths import Strengths

    require(args.lora or not args.lora_options, "The --lora-... options need --lora.")
    options = (_for_each_lora(args, name) for name in ("lora_strength", "lora_blocks", "lora_made_for"))
    return [
        AppliedLora(path, Strengths(strength, blocks), made_for)
        for path, strength, blocks, made_for in zip(args.lora, *options, strict=True)
    ]

"""The `anima lora` commands."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..base.errors import require
from .terminal import Terminal

if TYPE_CHECKING:
    from ..families.contract import Family
    from ..jobs.lora import Target
    from ..methods.lora.keys import AdapterFile

_PRECISIONS = ("fp32", "bf16", "fp16")
_BLOCKS_HELP = 'strengths for blocks and layer groups, such as "0-13=0.5, 20=0, mlp=0.8"'


def _opened(args: argparse.Namespace) -> tuple[AdapterFile, Family[Any]]:
    from ..methods.lora.files import open_any_adapter

    return open_any_adapter(args.lora)


def _target(args: argparse.Namespace) -> Target:
    from ..jobs.lora import Target

    return Target(args.out, args.style, args.precision)


def inspect(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..jobs.lora import inspect_file

    print(inspect_file(args.lora, args.json))


def convert(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..jobs import lora as lora_jobs

    print(lora_jobs.convert(*_opened(args), _target(args)))


def remap(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..families import DEFAULT_FAMILY
    from ..jobs import lora as lora_jobs
    from ..methods.lllite.files import is_lllite
    from ..weights.tensor_file import open_weights

    if is_lllite(stored := open_weights(args.lora)):
        print(lora_jobs.remap_lllite(stored, DEFAULT_FAMILY, args.out, args.to_blocks, args.made_for))
    else:
        print(lora_jobs.remap(*_opened(args), _target(args), args.to_blocks, args.made_for))


def resize(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..jobs import lora as lora_jobs

    print(lora_jobs.resize(*_opened(args), _target(args), lora_jobs.Budget(args.rank, args.keep), terminal))


def merge(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..families import open_model
    from ..jobs import lora as jobs
    from ..methods.lora.files import open_adapter
    from ..methods.lora.strengths import Strengths
    from ..weights.pretrained import open_file

    encoder = args.text_encoder
    require(bool(encoder) == bool(args.text_encoder_out), "--text-encoder and --text-encoder-out go together.")
    require(args.out != args.text_encoder_out, "--out and --text-encoder-out name the same file.")
    family, base = open_model(args.model, args.llm_adapter)
    strengths = Strengths(args.strength, args.blocks)
    target = jobs.Target(args.out, precision=args.precision)
    file = open_adapter(args.lora, family, family.skeleton(base))
    if encoder:
        print(jobs.merge_text(open_file(encoder), file, strengths, args.text_encoder_out, terminal))
    if file.layers or not encoder:
        print(jobs.merge(family, base, file, strengths, target, terminal, args.made_for))


def extract(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..families import open_model
    from ..jobs import lora as lora_jobs

    family, base = open_model(args.model, args.llm_adapter)
    _, tuned = open_model(args.tuned)
    budget = lora_jobs.Budget(args.rank, args.keep)
    print(lora_jobs.extract(family, base, tuned, _target(args), budget, args.device, terminal))


def add_strength_options(option: Callable[..., object], prefix: str = "") -> None:
    option(f"--{prefix}strength", type=float, default=1.0, metavar="X", help="default: %(default)s")
    option(f"--{prefix}blocks", default="", metavar="RULES", help=_BLOCKS_HELP)
    _add_made_for(option, prefix)


def _add_made_for(option: Callable[..., object], prefix: str = "") -> None:
    summary = "the number of blocks that the LoRA was trained on; default: detected from its file"
    option(f"--{prefix}made-for", type=int, default=0, metavar="N", help=summary)


def add_commands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(job: Callable[..., None], summary: str, source: str = "lora") -> Callable[..., object]:
        subparser = commands.add_parser(job.__name__, help=summary, description=summary)
        subparser.set_defaults(job=job)
        option = subparser.add_argument
        option(source, type=Path, metavar=source.upper())
        if job is not inspect:
            option("--out", type=Path, required=True, metavar="X.safetensors", help="a new file")
            usual = {merge: "bf16", convert: "fp32", remap: "fp32"}.get(job)
            option("--precision", choices=_PRECISIONS, default=usual, help=f"default: {usual or 'that of the source'}")
        if job not in (inspect, merge):
            option("--style", choices=("comfyui", "kohya"), default="comfyui", help="key format; default: %(default)s")
        if job in (merge, extract):
            option("--model", type=Path, required=True, metavar="F", help="the base model")
            option("--llm-adapter", type=Path, metavar="F", help="if it is not in that model's file")
        if job in (resize, extract):
            option("--rank", type=int, required=True, metavar="N")
            option("--keep", type=float, default=1.0, metavar="X", help="share of each layer's change to keep")
        return option

    command(inspect, "show a LoRA's contents, and whether ComfyUI loads it")("--json", action="store_true")
    command(convert, "write a LoRA of any style with keys that ComfyUI loads")
    option = command(remap, "move a LoRA or an LLLite between the models of 28, 40 and 52 blocks")
    option("--to-blocks", type=int, default=40, metavar="N", help="default: %(default)s")
    _add_made_for(option)
    command(resize, "reduce a LoRA's rank")
    option = command(merge, "write a checkpoint with a LoRA merged in")
    add_strength_options(option)
    option("--text-encoder", type=Path, metavar="F", help="for a LoRA with Qwen3 layers")
    option("--text-encoder-out", type=Path, metavar="X.safetensors", help="a new file")
    option = command(extract, "make a LoRA of the difference between a fine-tune and its base model", "tuned")
    option("--device", default="auto", help="such as cpu or cuda:1")

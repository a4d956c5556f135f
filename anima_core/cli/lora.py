"""The `anima lora` commands."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..base.errors import require
from .terminal import Terminal

if TYPE_CHECKING:
    from ..adapters.keys import AdapterFile
    from ..families.contract import Family
    from ..jobs.lora import Target

_PRECISIONS = ("fp32", "bf16", "fp16")
_BLOCKS_HELP = 'further factors, such as "0-13=0.5, 20=0, mlp=0.8"'


def _opened(args: argparse.Namespace) -> tuple[AdapterFile, Family[Any]]:
    from ..jobs.lora import open_any_adapter

    return open_any_adapter(args.lora)


def _target(args: argparse.Namespace) -> Target:
    from ..jobs.lora import Target

    return Target(args.out, args.style, args.precision)


def inspect(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..adapters.report import adapter_facts, adapter_report

    print(json.dumps(adapter_facts(*_opened(args)), indent=1) if args.json else adapter_report(*_opened(args)))


def convert(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..jobs import lora as lora_jobs

    print(lora_jobs.convert(*_opened(args), _target(args)))


def remap(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..jobs import lora as lora_jobs

    print(lora_jobs.remap(*_opened(args), _target(args), args.to_blocks, args.made_for))


def resize(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..adapters.editing import Budget
    from ..jobs import lora as lora_jobs

    print(lora_jobs.resize(*_opened(args), _target(args), Budget(args.rank, args.keep), terminal))


def merge(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..adapters.files import open_adapter
    from ..adapters.strengths import Strengths
    from ..families import open_model
    from ..jobs import lora as lora_jobs
    from ..weights.tensor_file import open_weights

    require(
        bool(args.text_encoder) == bool(args.text_encoder_out), "--text-encoder and --text-encoder-out go together."
    )
    require(args.out != args.text_encoder_out, "--out and --text-encoder-out name the same file.")
    lora_jobs.require_new(args.out)
    (family, base), strengths = open_model(args.model, args.llm_adapter), Strengths(args.strength, args.blocks)
    file = open_adapter(args.lora, family, family.skeleton(base))
    if args.text_encoder:
        print(lora_jobs.merge_text(open_weights(args.text_encoder), file, strengths, args.text_encoder_out, terminal))
    if file.layers or not args.text_encoder:
        print(lora_jobs.merge(family, base, file, strengths, args.out, args.precision, terminal, args.made_for))


def extract(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..adapters.editing import Budget
    from ..families import open_model
    from ..jobs import lora as lora_jobs
    from ..runtime.devices import pick_device

    (family, base), (_, tuned) = open_model(args.model, args.llm_adapter), open_model(args.tuned)
    budget, device = Budget(args.rank, args.keep), pick_device(args.device)
    print(lora_jobs.extract(family, base, tuned, _target(args), budget, device, terminal))


def add_strength_options(option: Callable[..., object], prefix: str = "") -> None:
    option(f"--{prefix}strength", type=float, default=1.0, metavar="X", help="default: %(default)s")
    option(f"--{prefix}blocks", default="", metavar="RULES", help=_BLOCKS_HELP)
    _add_made_for(option, prefix)


def _add_made_for(option: Callable[..., object], prefix: str = "") -> None:
    summary = "the number of blocks that the LoRA was trained on; default: judged from its file"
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
            option(
                "--precision",
                choices=_PRECISIONS,
                default="bf16" if job is merge else "fp32",
                help="default: %(default)s",
            )
        if job not in (inspect, merge):
            option("--style", choices=("comfyui", "kohya"), default="comfyui", help="of the keys; default: %(default)s")
        if job in (merge, extract):
            option("--model", type=Path, required=True, metavar="F", help="the base model")
            option("--llm-adapter", type=Path, metavar="F", help="if it is not in that model's file")
        if job in (resize, extract):
            option("--rank", type=int, required=True, metavar="N")
            option(
                "--keep", type=float, default=1.0, metavar="X", help="lower a layer's rank while it keeps this share"
            )
        return option

    command(inspect, "say what a LoRA holds, and whether ComfyUI loads it")("--json", action="store_true")
    command(convert, "write a LoRA of any style with keys that ComfyUI loads")
    option = command(remap, "move a 28-block LoRA onto the layers of the 40-block model")
    option("--to-blocks", type=int, default=40, metavar="N", help="default: %(default)s")
    _add_made_for(option)
    command(resize, "reduce a LoRA's rank")
    option = command(merge, "write a checkpoint with a LoRA merged in")
    add_strength_options(option)
    option("--text-encoder", type=Path, metavar="F", help="for a LoRA with Qwen3 layers")
    option("--text-encoder-out", type=Path, metavar="X.safetensors", help="a new file")
    option = command(extract, "make a LoRA of the difference between a fine-tune and its base model", "tuned")
    option("--device", default="auto", help="such as cpu or cuda:1")

"""The `anima lora` commands."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..base.errors import AnimaError, require
from ..base.subjects import SUBJECT_KINDS
from .terminal import Terminal

if TYPE_CHECKING:
    from ..families.contract import Family
    from ..jobs.blending import Ingredient
    from ..jobs.lora import Target
    from ..methods.lora.keys import AdapterFile

_PRECISIONS = ("fp32", "bf16", "fp16")
_INGREDIENT = re.compile(
    r"(?P<file>(?:[A-Za-z]:(?=[\\/]))?[^:]*)(?::(?P<strength>[^:]*)(?::(?P<rules>.*))?)?", re.DOTALL
)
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


def _ingredient(typed: str) -> Ingredient:
    from ..jobs.blending import Ingredient
    from ..methods.lora.strengths import Strengths

    match = _INGREDIENT.fullmatch(typed)
    assert match
    try:
        strength = float(match["strength"] or 1)
    except ValueError:
        raise AnimaError(f"{typed} has no number as its strength. Write it like a.safetensors:0.7.") from None
    return Ingredient(Path(match["file"]), Strengths(strength, match["rules"] or ""))


def blend(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..families import open_model
    from ..jobs import blending
    from ..jobs.lora import Target

    require(args.rank is None or args.rank > 0, "--rank must be at least 1.")
    ingredients = list(map(_ingredient, args.loras))
    out = args.out if args.out.suffix else args.out.with_suffix(".safetensors")
    base = open_model(args.model)[1] if args.model else None
    print(blending.blend(ingredients, Target(out, args.style, args.precision), args.rank or 0, base, terminal))


def profile(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..data.media.buckets import Buckets
    from ..data.sources.captions import CaptionSettings
    from ..data.sources.dataset import Source
    from ..data.sources.scan import scan
    from ..evaluation.settings import EvaluationSettings
    from ..jobs import profiling
    from ..pipeline.file_models import FileModels
    from ..pipeline.model_files import ModelFiles
    from ..pipeline.pipeline import Pipeline
    from ..runs.lora_file import LoraFile

    lora = LoraFile(args.lora)
    trigger = next(iter(lora.usage.triggers), "") if args.trigger is None else args.trigger
    dataset = scan([Source(args.images, Buckets(lora.size or (512, 512)), captions=CaptionSettings(trigger))], terminal)
    files = ModelFiles(args.model, None, args.text_encoder, args.vae, args.qwen3_tokenizer, args.t5_tokenizer)
    settings = EvaluationSettings(images=args.seeds, kind=args.kind, encoder=args.encoder)
    found = profiling.profile(
        args.lora, Pipeline(FileModels(files, args.device, terminal)), dataset, settings, terminal
    )
    print(json.dumps(found.as_json(), indent=1) if args.json else found.as_text())


def _add_blend(commands: Any) -> None:
    summary = "write one LoRA that equals several, each at its strength and with its block rules"
    parser = commands.add_parser("blend", help=summary, description=summary)
    parser.set_defaults(job=blend)
    option = parser.add_argument
    option("loras", nargs="+", metavar="LORA[:STRENGTH[:RULES]]", help="such as a.safetensors:0.7:0-13=0.5,mlp=0")
    option("--out", type=Path, required=True, metavar="X.safetensors", help="a new file")
    option("--rank", type=int, metavar="N", help="cut it to this rank; default: exact")
    option("--precision", choices=_PRECISIONS, default="fp32", help="default: %(default)s")
    option("--style", choices=("comfyui", "kohya"), default="comfyui", help="key format; default: %(default)s")
    option("--model", type=Path, metavar="F", help="the base model, which a DoRA needs")


def _add_profile(commands: Any) -> None:
    from .sampling import add_tokenizer_options

    summary = "score any LoRA, whole and with each group of blocks or layers switched off"
    parser = commands.add_parser("profile", help=summary, description=summary)
    parser.set_defaults(job=profile)
    option = parser.add_argument
    option("lora", type=Path, metavar="LORA")
    option("--images", type=Path, required=True, metavar="FOLDER", help="a few of its subject")
    option("--trigger", metavar="WORD", help="default: the one that the file names")
    option("--kind", choices=SUBJECT_KINDS, default="auto", help="default: a character, or without a trigger a style")
    for name in ("--model", "--text-encoder", "--vae"):
        option(name, type=Path, required=True, metavar="F")
    add_tokenizer_options(option)
    option("--seeds", type=int, default=4, metavar="N", help="each gives three images; default: %(default)s")
    option("--encoder", type=Path, metavar="DIR", help="a DINOv2 folder; default: facebook/dinov2-small")
    option("--device", default="auto", help="such as cpu or cuda:1")
    option("--json", action="store_true")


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
    _add_blend(commands)
    _add_profile(commands)

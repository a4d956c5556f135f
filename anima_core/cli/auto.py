"""The `anima auto` command."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..base.errors import AnimaError, require
from ..base.subjects import SUBJECT_KINDS
from . import sampling
from .signals import stopping_on_signals
from .terminal import Terminal

if TYPE_CHECKING:
    from ..jobs.auto.job import AutoResult
    from ..pipeline.model_files import ModelFiles

_MODELS = "model", "text_encoder", "vae"


def _model_files(args: argparse.Namespace, terminal: Terminal) -> ModelFiles:
    """Fetch the published files of those that are not given."""
    from ..jobs.download import PUBLISHED, download_models
    from ..pipeline.model_files import ModelFiles

    paths = {name: getattr(args, name) for name in _MODELS}
    for path in filter(None, paths.values()):
        require(path.exists(), f"{path} does not exist.")
    if missing := {name: file for name, file in zip(_MODELS, PUBLISHED, strict=True) if not paths[name]}:
        require(
            bool(args.models),
            "Give --model, --text-encoder and --vae, or --models DIR to fetch the published files into (5.6 GB).",
        )
        paths |= zip(missing, download_models(args.models, terminal, list(missing.values())), strict=True)
    tokenizers = {name: getattr(args, name) for name in ("qwen3_tokenizer", "t5_tokenizer")}
    return ModelFiles(**{name: path and path.absolute() for name, path in (paths | tokenizers).items()})


def _show_batch(outcomes: Mapping[str, AutoResult | AnimaError | None], out: Path, as_json: bool) -> bool:
    from ..runs.overview import RunSummary, summary_of

    summaries = []
    for name, outcome in outcomes.items():
        if isinstance(outcome, AnimaError):
            summaries.append(RunSummary(name, "failed", str(outcome)))
        elif outcome:
            summaries.append(replace(summary_of(outcome.run, [out]), name=name))
        else:
            summaries.append(RunSummary(name, "captioned", "Check its captions, and give the same command again."))
    if as_json:
        runs = [one.as_json() | {"lora": one.recommended and str(one.recommended)} for one in summaries]
        print(json.dumps({"runs": runs}, indent=1))
    else:
        print("\n\n".join(one.as_text() for one in summaries))
    return not any(isinstance(outcome, AnimaError) for outcome in outcomes.values())


def make_lora(args: argparse.Namespace, folder: str | None, keys: dict[str, Any], terminal: Terminal) -> bool:
    """Returns whether it has ended as asked: in a zip, or in captions to review."""
    from ..jobs.auto.request import Places, Request
    from ..jobs.datasets import path_as_typed

    require(bool(folder), "Name a folder of images. See `anima auto --help`.")
    images = path_as_typed(str(folder)).absolute()
    out = args.out.absolute()
    require(images.is_dir(), f"There is no folder {images}.")
    require(not out.resolve().is_relative_to(images.resolve()), f"--out is inside {images}, so it would be trained.")
    require(args.steps is None or args.steps > 0, "--steps must be at least 1.")
    options = {
        name: getattr(args, name) for name in ("trigger", "name", "captioner", "review", "force", "each", "one_subject")
    }
    request = Request(images, args.kind, steps=args.steps or 0, keys=keys, **options)

    from ..jobs.auto.batch import for_each_subfolder
    from ..jobs.auto.job import auto_lora
    from ..pipeline.file_models import FileModels

    places = Places(out, out / "cache", out)
    with redirect_stdout(sys.stderr), stopping_on_signals(terminal.ask_to_stop):
        models = FileModels(_model_files(args, terminal), args.device, terminal)
        make = partial(auto_lora, models=models, places=places, observer=terminal)
        outcomes = for_each_subfolder(request, models, places, terminal, make) if request.each else None
        result = None if outcomes else make(request)
    if outcomes:
        return _show_batch(outcomes, out, args.json)
    if result is None:
        terminal.note(f"The captions are written. Check them in {images}, and give the same command again.")
        if args.json:
            print(json.dumps({"lora": None, "zip": None}))
        return True
    if args.json:
        print(json.dumps(result.as_json(), indent=1))
    else:
        ending = f"To share it: {result.zip}" if result.zip else "It is not packed. To pack it anyway, add --force."
        print(result.report.as_text(), "", f"The LoRA: {result.lora.path}", ending, sep="\n")
    return bool(result.zip)


def add_options(option: Callable[..., object]) -> None:
    option("--kind", required=True, choices=SUBJECT_KINDS, help="a concept is a pose, a layout or a thing")
    option("--trigger", default="", metavar="WORD", help="calls it up in prompts; a style without one is always on")
    option("--each", action="store_true", help="one LoRA for each subfolder, whose name is its trigger word")
    option("--one-subject", action="store_true", help="train subfolders together even if they look different")
    option("--out", type=Path, required=True, metavar="DIR", help="for the run, its cache and the zip")
    option("--steps", type=int, metavar="N", help="default: the recipe's, for this many images")
    option("--name", default="", help="the LoRA's; default: the trigger word")
    option("--models", type=Path, metavar="DIR", help="fetch the published model files into this folder, once")
    for name in _MODELS:
        option(f"--{name.replace('_', '-')}", type=Path, metavar="F", help="in place of the published one")
    sampling.add_tokenizer_options(option)
    option(
        "--captioner", default="", metavar="MODEL", help="a hub name or a folder; default: one that suits the images"
    )
    option("--review", action="store_true", help="stop after writing captions, so that you can check them")
    option("--force", action="store_true", help="pack it even if it has learned nothing")
    option("--device", default="auto", help="such as cpu, cuda:1, xpu or mps")
    option("--json", action="store_true", help="print the result as JSON, with lora and zip")

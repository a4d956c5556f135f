"""The `anima sample` command."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..base.errors import require
from .lora import add_strength_options
from .terminal import Terminal


class _AppendAfterLora(argparse.Action):
    """Keeps each value with the index of the --lora before it, or of the first."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option: str | None = None) -> None:
        index = max(len(namespace.lora) - 1, 0)
        namespace.lora_options = [*namespace.lora_options, (self.dest, index, value)]


def _add_lora_options(parser: argparse.ArgumentParser) -> None:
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


def sample(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..jobs.sampling import prompt_for, sample_to_file
    from ..methods.lora.settings import LoraSettings
    from ..pipeline.file_models import FileModels
    from ..pipeline.model_files import LoadOptions, ModelFiles
    from ..pipeline.pipeline import Pipeline

    require(args.lora or not args.lora_options, "The --lora-... options need --lora.")
    options = [_for_each_lora(args, name) for name in ("lora_strength", "lora_blocks", "lora_made_for")]
    names = "model high_noise_model llm_adapter text_encoder vae qwen3_tokenizer t5_tokenizer".split()
    paths = {name: getattr(args, name) for name in names}
    files = ModelFiles(**paths, text_quantization=args.quantize_text_encoder, image_encoder=args.clip)
    pipeline = Pipeline(
        FileModels(files, args.device, terminal), LoadOptions(args.dtype, args.attention, args.quantize)
    )
    for path, strength, rules, made_for in zip(args.lora, *options, strict=True):
        pipeline = pipeline.with_result(path, strength, rules, made_for, LoraSettings)
    sampler = pipeline.models.family.sampler
    given = {name: value for name, value in vars(args).items() if value is not None}
    settings = replace(sampler.usual, **{key: given[key] for key in ("steps", "cfg", "shift", "seed") if key in given})
    size = given.get("width", sampler.size[0]), given.get("height", sampler.size[1])
    frames = given.get("frames", sampler.frames if args.out.suffix.lower() == ".mp4" else 1)
    prompt = prompt_for(given.get("negative", sampler.negative), size, settings, frames, args.image)
    sample_to_file(pipeline, replace(prompt, prompt=args.prompt), args.out, args.save_latents, terminal)
    print(args.out)


def add_tokenizer_options(option: Callable[..., object]) -> None:
    for name in ("--qwen3-tokenizer", "--t5-tokenizer"):
        option(name, type=Path, metavar="DIR", help="default: the text encoder's own, or else the hub's")


def add_command(commands: Any) -> None:
    parser = commands.add_parser("sample", help="make an image or a video", description="make an image or a video")
    parser.set_defaults(job=sample)
    option = parser.add_argument
    for name in ("--model", "--text-encoder", "--vae"):
        option(name, type=Path, required=True, metavar="F")
    option("--prompt", required=True, metavar="P", help="in ComfyUI's syntax")
    option("--negative", metavar="P", help="default: none for Anima, and a list of common faults for Wan")
    _add_lora_options(parser)
    option("--high-noise-model", type=Path, metavar="F", help="Wan 2.2's second expert; --model is the low-noise one")
    option("--llm-adapter", type=Path, metavar="F", help="if it is not in the model's file")
    option("--out", type=Path, required=True, metavar="X.png", help="or X.mp4")
    for name, kind, default in (
        ("width", int, "1024, or 832 for Wan"),
        ("height", int, "1024, or 480 for Wan"),
        ("steps", int, "30"),
        ("cfg", float, "4, or 5 for Wan"),
        ("shift", float, "3, or 5 for Wan"),
        ("seed", int, "0"),
    ):
        option(f"--{name}", type=kind, help=f"default: {default}")
    option("--frames", "--f", type=int, metavar="N", help="4n + 1; default: 33 for an .mp4")
    option("--image", "--i", type=Path, metavar="F", help="the start image, for image-to-video")
    option("--clip", type=Path, metavar="F", help="CLIP vision, for image-to-video")
    option("--dtype", choices=("auto", "fp32", "bf16", "fp16"), default="auto")
    option("--device", default="auto", help="such as cpu, cuda:1, xpu or mps")
    option(
        "--attention", default="auto", metavar="K", help="flash, cudnn, efficient, flash_attn, xformers, sage or math"
    )
    for name, what in (("--quantize", "the model"), ("--quantize-text-encoder", "the text encoder")):
        option(name, choices=("off", "int8", "fp8"), default="off", help=f"store {what} in 8 bits")
    add_tokenizer_options(option)
    option("--save-latents", type=Path, metavar="X.safetensors", help="also write the normalised latents")

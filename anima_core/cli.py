"""The `anima` command. Each job imports what it needs, so that `--help` does not wait for PyTorch."""

from __future__ import annotations

import argparse
import io
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from . import __version__
from .errors import AnimaError, require
from .terminal import Terminal

USER_ERROR, INTERRUPTED = 2, 130


def demo(args: argparse.Namespace, terminal: Terminal) -> None:
    from .demo.install import install_demo
    from .demo.run import run_demo

    print(install_demo(args.comfyui) if args.comfyui else run_demo(args.out, terminal).summary())


def download(args: argparse.Namespace, terminal: Terminal) -> None:
    from .download import download_models

    print(*download_models(args.models_dir, terminal), sep="\n")


def check(args: argparse.Namespace, terminal: Terminal) -> None:
    from .data.scan import scan
    from .formats.dataset_file import read_dataset
    from .formats.toml_file import clean_path

    path = Path(args.dataset) if Path(args.dataset).exists() else clean_path(args.dataset)
    dataset = scan(read_dataset(path, terminal.note, {"resolution": args.resolution}), terminal)
    if args.json:
        items = [
            {"path": str(i.path), "caption": i.caption, "width": i.size[0], "height": i.size[1]}
            | {"bucket": i.bucket, "repeats": i.repeats}
            for i in dataset.items
        ]
        problems = [{"path": str(problem.path), "message": problem.message} for problem in dataset.problems]
        print(json.dumps({"items": items, "problems": problems}, indent=1))
    elif dataset.items:
        print(dataset.report())
    dataset.require_items()


def cache(args: argparse.Namespace, terminal: Terminal) -> None:
    from .formats.run_file import read_run_file
    from .jobs import cache_run

    data = cache_run(read_run_file(args.run_file, terminal.note), terminal)
    for warning in data.dataset.warnings():
        terminal.note(warning)
    print(data.report())


def train(args: argparse.Namespace, terminal: Terminal) -> None:
    from .formats.run_file import read_run_file
    from .jobs import train_run

    print(train_run(read_run_file(args.run_file, terminal.note), terminal).path)


def sample(args: argparse.Namespace, terminal: Terminal) -> None:
    from .data.images import png_bytes, to_image
    from .formats.files import write_bytes
    from .formats.run_file import ModelFiles
    from .formats.tensor_file import write_weights
    from .formats.weights import Weights
    from .jobs import sample_files
    from .sampling.euler import SampleSettings

    require(args.out.suffix.lower() == ".png", f"--out must name a .png file, not {args.out}.")
    inputs = [path.resolve() for path in (args.model, args.text_encoder, args.vae, args.lora, args.llm_adapter) if path]
    require(not args.save_latents or args.save_latents.resolve() not in inputs, "--save-latents names a model's file.")
    latents, pixels = sample_files(
        ModelFiles(args.model, args.llm_adapter, args.text_encoder, args.vae, args.qwen3_tokenizer, args.t5_tokenizer),
        [args.prompt],
        args.negative,
        (args.width, args.height),
        SampleSettings(args.steps, args.cfg, args.shift, seed=args.seed),
        lora=args.lora,
        precision=args.dtype,
        device=args.device,
        observer=terminal,
    )
    if args.save_latents:
        write_weights(args.save_latents, Weights.of({"latents": latents}), {})
    write_bytes(args.out, png_bytes(to_image(pixels[0])))
    print(args.out)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise AnimaError(f"{message}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="anima", description="Cache, train and sample Anima models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(job: Callable[[argparse.Namespace, Terminal], None], summary: str) -> Callable[..., object]:
        subparser = commands.add_parser(job.__name__, help=summary, description=summary)
        subparser.set_defaults(job=job)
        return subparser.add_argument

    option = command(demo, "teach a toy model a new thing, with no download or GPU")
    option("--out", type=Path, default=Path("anima_demo"), metavar="DIR", help="default: %(default)s")
    option("--comfyui", type=Path, metavar="DIR", help="only put the toy model and its dataset into this ComfyUI")

    option = command(download, "fetch the three published model files (5.6 GB, non-commercial licence)")
    option("models_dir", type=Path, metavar="MODELS_DIR", help="such as ComfyUI/models")

    option = command(check, "show what would be trained")
    option("dataset", metavar="DATASET", help="a folder, or a dataset TOML")
    option("--resolution", type=int, default=1024, metavar="N", help="unless the TOML has one; default: %(default)s")
    option("--json", action="store_true", help="print every item and problem")

    command(cache, "encode a run's pictures and captions")("run_file", type=Path, metavar="RUN.toml")
    command(train, "cache what is missing, and train")("run_file", type=Path, metavar="RUN.toml")

    option = command(sample, "make a picture")
    for name in ("--model", "--text-encoder", "--vae"):
        option(name, type=Path, required=True, metavar="F")
    option("--prompt", required=True, metavar="P", help="in ComfyUI's syntax")
    option("--negative", default="", metavar="P")
    option("--lora", type=Path, metavar="F")
    option("--llm-adapter", type=Path, metavar="F", help="if it is not in the model's file")
    option("--out", type=Path, required=True, metavar="X.png")
    for name, default in (("width", 1024), ("height", 1024), ("steps", 30), ("cfg", 4.0), ("shift", 3.0), ("seed", 0)):
        option(f"--{name}", type=type(default), default=default, help="default: %(default)s")
    option("--dtype", choices=("auto", "fp32", "bf16", "fp16"), default="auto")
    option("--device", default="auto", help="such as cpu, cuda:1 or mps")
    for name in ("--qwen3-tokenizer", "--t5-tokenizer"):
        option(name, type=Path, metavar="DIR", help="default: the text encoder's own, or else the hub's")
    option("--save-latents", type=Path, metavar="X.safetensors", help="also write the normalised latents")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a caption may hold characters that the console lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = _parser().parse_args(argv)
        with Terminal() as terminal:
            args.job(args, terminal)
    except (AnimaError, OSError) as error:
        print("anima:", " ".join(str(error).splitlines()), file=sys.stderr)
        return USER_ERROR
    except KeyboardInterrupt:
        print("anima: interrupted.", file=sys.stderr)
        return INTERRUPTED
    return 0

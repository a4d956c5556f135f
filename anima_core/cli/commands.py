"""The `anima` command. Each job imports what it needs, so that `--help` does not wait for PyTorch."""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from .. import __version__
from ..base.errors import AnimaError, Cancelled, require
from . import lora as lora_cli
from .signals import stopping_on_signals
from .terminal import Terminal

if TYPE_CHECKING:
    from ..data.sources.dataset import Source

CHECK_FAILED, USER_ERROR, INTERRUPTED = 1, 2, 130


def demo(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..demo.install import install_demo
    from ..demo.run import run_demo

    print(install_demo(args.comfyui) if args.comfyui else run_demo(args.out, terminal).summary())


def download(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..jobs.download import download_models

    print(*download_models(args.models_dir, terminal), sep="\n")


def doctor(args: argparse.Namespace, terminal: Terminal) -> int:
    from ..doctor.run import diagnose_with_files
    from ..training.run import ModelFiles

    for path in filter(None, (args.model, args.text_encoder, args.vae)):
        require(path.exists(), f"{path} does not exist.")
    files = ModelFiles(args.model, None, args.text_encoder, args.vae, args.qwen3_tokenizer, args.t5_tokenizer)
    report = diagnose_with_files(files, Path(), args.device, terminal)
    print(json.dumps(report.as_json(), indent=1) if args.json else report.as_text())
    return 0 if report.ok else CHECK_FAILED


def _check_sources(args: argparse.Namespace, terminal: Terminal) -> tuple[Sequence[Source], Path, int | None, int]:
    """The sources, the cache folder, the batch size and the accumulation."""
    from ..base.paths import as_on_disk
    from ..base.values import clean_path
    from ..data.sources.index import user_cache_folder
    from ..interop.dataset_file import is_run_file, read_dataset

    path = Path(args.dataset) if os.path.exists(args.dataset) else as_on_disk(clean_path(args.dataset))
    if not is_run_file(path):
        given = {"resolution": args.resolution, "target_frames": args.frames}
        defaults = {key: value for key, value in given.items() if value is not None}
        return read_dataset(path, terminal.note, defaults), user_cache_folder(), None, 1
    from ..interop.run_file import read_run_file

    run = read_run_file(path, terminal.note)
    return run.sources, run.cache_folder, run.settings.batch_size, run.settings.accumulation


def check(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..base.files import require_replaceable, write_bytes
    from ..base.marks import SHEET, marked
    from ..data.media.clips import USUAL_FRAMES, ClipSettings
    from ..data.media.images import png_bytes
    from ..data.sources.report import as_json
    from ..data.sources.scan import NO_CLIPS, scan
    from ..data.sources.sheet import MAX_IMAGES, contact_sheet

    require(args.batch_size is None or args.batch_size > 0, "--batch-size must be at least 1.")
    require(0 < args.sheet_pictures <= MAX_IMAGES, f"--sheet-images must be from 1 to {MAX_IMAGES}.")
    require(not args.sheet or args.sheet.suffix.lower() == ".png", f"--sheet must name a .png file, not {args.sheet}.")
    sources, cache_folder, batch_size, accumulation = _check_sources(args, terminal)
    for folder in (source.folder.resolve() for source in sources if args.sheet and source.subfolders):
        require(folder not in args.sheet.resolve().parents, f"--sheet is inside {folder}, so it would be trained.")
    if args.sheet:
        require_replaceable(args.sheet, marked(SHEET))
    dataset = scan(sources, terminal, cache_folder)
    if not dataset.items and os.path.isdir(args.dataset) and any(p.message == NO_CLIPS for p in dataset.problems):
        terminal.note(f"The folder has only videos, which are shown as clips of {USUAL_FRAMES} frames. See --frames.")
        dataset = scan([replace(one, clips=ClipSettings((USUAL_FRAMES,))) for one in sources], terminal, cache_folder)
    if args.json:
        print(json.dumps(as_json(dataset), indent=1))
    elif dataset.items:
        print(dataset.report(args.batch_size or batch_size, accumulation))
    dataset.require_items()
    if args.sheet:
        sheet = contact_sheet(dataset, args.sheet_pictures, terminal)
        write_bytes(args.sheet, png_bytes(sheet, SHEET), overwrite=marked(SHEET))
    if not args.json:
        print(f"The contact sheet is {args.sheet}." if args.sheet else "To see the crops, add --sheet sheet.png.")


def cache(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..interop.run_file import read_run_file
    from ..jobs.caching import cache_run
    from ..training.distributed.torchrun import own_device, own_share

    share = own_share()
    note = terminal.note if share.rank == 0 else lambda message: None
    run = read_run_file(args.run_file, note)
    caching = replace(run.caching, sd_scripts=args.sd_scripts or run.caching.sd_scripts)
    data = cache_run(replace(run, caching=caching, device=own_device(run.device)), terminal, share)
    for warning in data.dataset.warnings():
        note(warning)
    print(data.report())


def prune(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..data.cache.prune import prune as prune_cache
    from ..data.cache.usage import records_of
    from ..interop.run_file import read_run_file

    folder, keep = args.cache, []
    if args.cache.is_file():
        run = read_run_file(args.cache, lambda message: None)
        folder, keep = run.cache_folder, records_of(run.cache_folder, run.sources)
        require(bool(keep), f"{folder} has no record of this run's dataset. Run `anima cache {args.cache}` first.")
    print(prune_cache(folder, args.days, keep, args.dry_run, terminal).report())


def train(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..interop.run_file import read_run_file
    from ..jobs.runs import train_run
    from ..runtime.devices import pick_device
    from ..training.distributed.torchrun import joined_processes, own_device, own_share

    is_main_process = own_share().rank == 0
    run = read_run_file(args.run_file, terminal.note if is_main_process else lambda message: None)
    run = replace(run, device=own_device(run.device))
    with (
        joined_processes(pick_device(run.device), run.patience_minutes) as team,
        stopping_on_signals(terminal.ask_to_stop),
    ):
        trained = train_run(run, terminal, team)
    if is_main_process:
        print(trained.path)


def sample(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..adapters.strengths import Strengths
    from ..base.files import require_replaceable
    from ..base.marks import LATENTS, SAMPLE, marked
    from ..data.media.video_output import IMAGE_SUFFIX, VIDEO_SUFFIX, write_sample
    from ..families import open_model
    from ..jobs.sampling import sample_files
    from ..training.run import ModelFiles
    from ..weights.lazy import Weights
    from ..weights.tensor_file import write_weights

    suffix = args.out.suffix.lower()
    require(suffix in (IMAGE_SUFFIX, VIDEO_SUFFIX), f"--out must name a .png file, or an .mp4, not {args.out}.")
    named = args.model, args.text_encoder, args.vae, args.lora, args.llm_adapter, args.clip
    inputs = [path.resolve() for path in named if path]
    require(not args.save_latents or args.save_latents.resolve() not in inputs, "--save-latents names a model's file.")
    require(not args.image or args.image.resolve() != args.out.resolve(), "--out names the start image.")
    require_replaceable(args.out, marked(SAMPLE))
    if args.save_latents:
        require(args.save_latents.resolve() != args.out.resolve(), "--save-latents and --out name the same file.")
        require_replaceable(args.save_latents, marked(LATENTS))
    strengths = Strengths(args.lora_strength, args.lora_blocks)
    require(args.lora or (strengths == Strengths() and not args.lora_made_for), "The --lora-... options need --lora.")
    family = open_model(args.model, args.llm_adapter)[0]
    sampler, given = family.sampler, {name: value for name, value in vars(args).items() if value is not None}
    require(suffix == IMAGE_SUFFIX or bool(family.frame_rate), f"--out must name a .png file, not {args.out}.")
    frames = given.get("frames", sampler.frames if suffix == VIDEO_SUFFIX else 1)
    require(frames == 1 or suffix == VIDEO_SUFFIX, f"{frames} frames need a video model, and an .mp4 file as --out.")
    paths = args.model, args.llm_adapter, args.text_encoder, args.vae, args.qwen3_tokenizer, args.t5_tokenizer
    latents, pixels = sample_files(
        ModelFiles(*paths, text_quantization=args.quantize_text_encoder, image_encoder=args.clip),
        [args.prompt],
        given.get("negative", sampler.negative),
        (given.get("width", sampler.size[0]), given.get("height", sampler.size[1])),
        replace(sampler.usual, **{name: given[name] for name in ("steps", "cfg", "shift", "seed") if name in given}),
        lora=args.lora,
        strengths=strengths,
        made_for=args.lora_made_for,
        precision=args.dtype,
        device=args.device,
        observer=terminal,
        attention=args.attention,
        quantize=args.quantize,
        frames=frames,
        image=args.image,
    )
    if args.save_latents:
        write_weights(
            args.save_latents, Weights.of({"latents": latents}), {"comment": LATENTS}, overwrite=marked(LATENTS)
        )
    write_sample(args.out, pixels[0], family.frame_rate, mark=SAMPLE)
    print(args.out)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise AnimaError(f"{message}. See `{self.prog} --help`.")


def _add_tokenizer_options(option: Callable[..., object]) -> None:
    for name in ("--qwen3-tokenizer", "--t5-tokenizer"):
        option(name, type=Path, metavar="DIR", help="default: the text encoder's own, or else the hub's")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="anima", description="Cache, train and sample Anima and Wan 2.1 models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(job: Callable[[argparse.Namespace, Terminal], int | None], summary: str) -> Callable[..., object]:
        subparser = commands.add_parser(job.__name__, help=summary, description=summary)
        subparser.set_defaults(job=job)
        return subparser.add_argument

    option = command(demo, "teach a toy model a new thing, with no download or GPU")
    option("--out", type=Path, default=Path("anima_demo"), metavar="DIR", help="default: %(default)s")
    option("--comfyui", type=Path, metavar="DIR", help="only put the toy model and its dataset into this ComfyUI")

    option = command(doctor, "check in about two minutes that this machine trains correctly, with no download")
    option("--json", action="store_true", help="print the report as JSON")
    option("--device", default="auto", help="such as cpu, cuda:1, xpu or mps")
    for name in ("--model", "--text-encoder", "--vae"):
        option(name, type=Path, metavar="F", help="also check this file; with all three, draw anima_doctor.png")
    _add_tokenizer_options(option)

    option = command(download, "fetch the three published model files (5.6 GB, non-commercial licence)")
    option("models_dir", type=Path, metavar="MODELS_DIR", help="such as ComfyUI/models")

    option = command(check, "show what would be trained")
    option("dataset", metavar="DATASET", help="a folder, a dataset TOML, a metadata JSON or JSONL, or a run file")
    option("--resolution", type=int, metavar="N", help="unless the TOML has one; default: 1024")
    option("--frames", metavar="N,N", help="take videos too, as clips of these lengths, unless the TOML has its own")
    option("--json", action="store_true", help="print every item and problem")
    option("--batch-size", type=int, metavar="N", help="for counting steps")
    option("--sheet", type=Path, metavar="X.png", help="draw the images as they will be cropped, with their captions")
    option("--sheet-pictures", type=int, default=48, metavar="N", help="the most to draw; default: %(default)s")

    option = command(cache, "encode a run's images and captions; under torchrun, the processes split the work")
    option("run_file", type=Path, metavar="RUN.toml")
    option("--sd-scripts", choices=("off", "reuse", "write"), help="its .npz files; replaces sd_scripts_cache")

    option = command(prune, "delete cache entries that no recent dataset and no running job needs")
    option("cache", type=Path, metavar="CACHE", help="a cache folder, or a run file, whose own dataset then stays")
    option("--days", type=float, default=30, metavar="N", help="what counts as recent; default: %(default)s")
    option("--dry-run", action="store_true", help="only say what would be deleted")

    option = command(train, "cache what is missing, and train or resume; under torchrun, the processes train together")
    option("run_file", type=Path, metavar="RUN.toml")

    summary = "inspect, convert, remap, resize, merge or extract a LoRA"
    lora_cli.add_commands(commands.add_parser("lora", help=summary, description=summary))

    option = command(sample, "make an image or a video")
    for name in ("--model", "--text-encoder", "--vae"):
        option(name, type=Path, required=True, metavar="F")
    option("--prompt", required=True, metavar="P", help="in ComfyUI's syntax")
    option("--negative", metavar="P", help="default: none for Anima, and a list of common faults for Wan")
    option("--lora", type=Path, metavar="F", help="of any kind and key style")
    lora_cli.add_strength_options(option, "lora-")
    option("--llm-adapter", type=Path, metavar="F", help="if it is not in the model's file")
    option("--out", type=Path, required=True, metavar="X.png", help="or X.mp4")
    for name, kind, usual in (
        ("width", int, "1024, or 832 for Wan"),
        ("height", int, "1024, or 480 for Wan"),
        ("steps", int, "30"),
        ("cfg", float, "4, or 5 for Wan"),
        ("shift", float, "3, or 5 for Wan"),
        ("seed", int, "0"),
    ):
        option(f"--{name}", type=kind, help=f"default: {usual}")
    option("--frames", "--f", type=int, metavar="N", help="4n + 1; default: 33 for an .mp4")
    option("--image", "--i", type=Path, metavar="F", help="the start image, for image-to-video")
    option("--clip", type=Path, metavar="F", help="CLIP vision, for image-to-video")
    option("--dtype", choices=("auto", "fp32", "bf16", "fp16"), default="auto")
    option("--device", default="auto", help="such as cpu, cuda:1, xpu or mps")
    option(
        "--attention", default="auto", metavar="K", help="flash, cudnn, efficient, flash_attn, xformers, sage or math"
    )
    for name, what in (("--quantize", "the model"), ("--quantize-text-encoder", "the text encoder")):
        option(name, choices=("off", "int8", "fp8"), default="off", help=f"hold {what} in 8 bits")
    _add_tokenizer_options(option)
    option("--save-latents", type=Path, metavar="X.safetensors", help="also write the normalised latents")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a caption may hold characters that the console lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    terminal = Terminal()
    try:
        args = _parser().parse_args(argv)
        with terminal:
            return args.job(args, terminal) or 0
    except (AnimaError, OSError) as error:
        print("anima:", " ".join(str(error).splitlines()), file=sys.stderr)
        return USER_ERROR
    except (KeyboardInterrupt, Cancelled):
        print("anima: interrupted.", file=sys.stderr)
        return 128 + terminal.stop_signal if terminal.stop_signal else INTERRUPTED

"""The `anima` command. Each job imports what it needs, so that `--help` does not wait for PyTorch."""

from __future__ import annotations

import argparse
import io
import json
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from .. import __version__
from ..base.errors import AnimaError, Cancelled, ManyProblems, require
from ..base.subjects import SUBJECT_KINDS
from . import auto as auto_cli
from . import captioning, importing, publishing, runs, sampling, stills, tables
from . import lora as lora_cli
from .parser import Parser
from .signals import stopping_on_signals
from .terminal import Terminal

CHECK_FAILED = 1
USER_ERROR = 2
INTERRUPTED = 130
_KEYS_AS_FLAGS = (
    "Any run-file key is a flag, and overrides the run file: --learning_rate 1e-4, --flip_aug, --flip_aug false, "
    "--network_args rank_dropout=0.1 blocks=0-13. With enough flags, no file is needed. --config_file F names it too."
)
_TRY = (
    "a run-file key and its values, such as learning_rate=auto,1e-4 or optimizer_args.weight_decay=0,0.1; repeat it "
    "for more keys; put a value that has commas in brackets or quotes"
)


def demo(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..demo.install import install_demo
    from ..demo.run import run_demo

    print(install_demo(args.comfyui) if args.comfyui else run_demo(args.out, terminal).summary())


def download(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..jobs.download import download_models

    print(*download_models(args.models_dir, terminal), sep="\n")


def doctor(args: argparse.Namespace, terminal: Terminal) -> int:
    from ..doctor.run import diagnose_with_files
    from ..pipeline.model_files import ModelFiles

    for path in filter(None, (args.model, args.text_encoder, args.vae)):
        require(path.exists(), f"{path} does not exist.")
    files = ModelFiles(args.model, None, args.text_encoder, args.vae, args.qwen3_tokenizer, args.t5_tokenizer)
    report = diagnose_with_files(files, Path(), args.device, terminal)
    print(json.dumps(report.as_json(), indent=1) if args.json else report.as_text())
    return 0 if report.ok else CHECK_FAILED


def auto(args: argparse.Namespace, terminal: Terminal) -> int:
    folder, keys = _file_and_flags(args, "a folder of images")
    return 0 if auto_cli.make_lora(args, folder, keys, terminal) else CHECK_FAILED


def check(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..jobs.checking import check_dataset

    named, flags = _file_and_flags(args, "a folder or file to check")
    _add_flag(flags, "resolution", "--resolution", args.resolution)
    _add_flag(flags, "target_frames", "--frames", args.frames)
    sheet = args.sheet
    for text in check_dataset(
        named, flags, args.batch_size, sheet, args.sheet_pictures, args.json, terminal, args.kind
    ):
        print(text)
    if not args.json:
        print(f"The contact sheet is {sheet}." if sheet else "To see the crops, add --sheet sheet.png.")


def cache(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..jobs.launching import cache_run_file

    named, flags = _file_and_flags(args, "a run file")
    _add_flag(flags, "sd_scripts_cache", "--sd-scripts", args.sd_scripts)
    print(cache_run_file(Path(named) if named else None, flags, terminal))


def prune(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..jobs.pruning import prune_cache

    print(prune_cache(args.cache, args.days, args.dry_run, terminal))


def train(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..jobs.launching import launched
    from ..jobs.training import train_run
    from ..runs.folder import RunFolder

    named, flags = _file_and_flags(args, "a run file")
    file = Path(named) if named else None
    with launched(file, flags, terminal) as (run, distributed), stopping_on_signals(terminal.ask_to_stop):
        trained = train_run(run, terminal, distributed)
    if not distributed.is_main_process:
        return
    report = RunFolder(trained.path).current_report()
    if report and report.has_learned:
        print(f"Recommended by its scores, from {report.best.label}:\n{report.recommended}", file=sys.stderr)
    print("The final weights:", file=sys.stderr, flush=True)
    print(trained.path)  # scripts read this one path


def evaluate(args: argparse.Namespace, terminal: Terminal) -> None:
    from .evaluating import evaluate_file

    named, flags = _file_and_flags(args, "a run file")
    evaluate_file(Path(named) if named else None, flags, args.json, terminal)


def sweep(args: argparse.Namespace, terminal: Terminal) -> int:
    from ..jobs.sweeps.running import sweep_run_file

    named, flags = _file_and_flags(args, "a run file")
    job = partial(sweep_run_file, Path(named) if named else None, args.tries, terminal, flags)
    return 0 if tables.show(job, args.json, terminal) else CHECK_FAILED


def compare(args: argparse.Namespace, terminal: Terminal) -> None:
    from ..interop.flags import parse_flags
    from ..jobs.sweeps.comparing_runs import compare_runs

    named, flags = parse_flags([word for word in args.words if word != "--"])
    tables.show(partial(compare_runs, list(map(Path, named)), terminal, flags, args.out), args.json, terminal)


def _file_and_flags(args: argparse.Namespace, wanted: str) -> tuple[str | None, dict[str, Any]]:
    """Split the words that argparse left over into the one file and run-file keys, as sd-scripts takes them."""
    files = [word for word in args.words if word != "--"]
    flags = dict[str, Any]()
    if any(word.startswith("--") for word in files):
        from ..interop.flags import parse_flags

        files, flags = parse_flags(files)
    if config := flags.pop("config_file", None):
        files.append(config if Path(config).is_file() or config.lower().endswith(".toml") else f"{config}.toml")
    see = f"See `anima {args.job.__name__} --help`."
    require(bool(files or flags), f"Name {wanted}. {see}")
    for script in (name for name in files if name.endswith(".py")):
        raise AnimaError(f"Leave out {script}: `anima {args.job.__name__}` takes its place.")
    require(len(files) <= 1, f"Name one file, not {' and '.join(files)}. A value with spaces needs quotes. {see}")
    return next(iter(files), None), flags


def _add_flag(flags: dict[str, Any], key: str, option: str, value: Any) -> None:
    """Add the value of an option that is another name for a run-file key."""
    if value is not None:
        require(flags.setdefault(key, value) == value, f"{option} and --{key} set the same thing. Give only one.")


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="anima", description="Cache, train and sample Anima and Wan models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(job: Callable[..., int | None], summary: str, file: str = "") -> Callable[..., object]:
        """A command with a `file` also takes run-file keys as flags, which argparse leaves over."""
        subparser = commands.add_parser(job.__name__, help=summary, description=summary)
        subparser.set_defaults(job=job, takes_keys=bool(file))
        if file:
            subparser.usage = f"%(prog)s [{file}] [options] [--KEY VALUE ...]"
            subparser.epilog = _KEYS_AS_FLAGS
        return subparser.add_argument

    auto_cli.add_options(command(auto, "make a LoRA of a folder of images: caption, train, choose and pack", "FOLDER"))

    option = command(demo, "train a LoRA on a toy model, with no download or GPU")
    option("--out", type=Path, default=Path("anima_demo"), metavar="DIR", help="default: %(default)s")
    option("--comfyui", type=Path, metavar="DIR", help="only put the toy model and its dataset into this ComfyUI")

    option = command(doctor, "check in about two minutes that this machine trains correctly, with no download")
    option("--json", action="store_true", help="print the report as JSON")
    option("--device", default="auto", help="such as cpu, cuda:1, xpu or mps")
    for name in ("--model", "--text-encoder", "--vae"):
        option(name, type=Path, metavar="F", help="also check this file; with all three, generate anima_doctor.png")
    sampling.add_tokenizer_options(option)

    option = command(download, "fetch the three published model files (5.6 GB, non-commercial licence)")
    option("models_dir", type=Path, metavar="MODELS_DIR", help="such as ComfyUI/models")

    stills.add_command(commands)
    captioning.add_command(commands)

    option = command(check, "show what a folder, dataset file or run file would train, and what to fix", "DATASET")
    option("--kind", default="", choices=SUBJECT_KINDS, help="also name the images that do not show the subject")
    option("--resolution", metavar="N", help="unless a dataset TOML has one; default: 1024")
    option("--frames", metavar="N,N", help="take videos too, as clips of these lengths, unless a dataset TOML has them")
    option("--json", action="store_true", help="print every item and problem")
    option("--batch-size", type=int, metavar="N", help="used to count the steps per epoch")
    option(
        "--sheet", type=Path, metavar="X.png", help="save a contact sheet of the cropped images, with their captions"
    )
    option(
        "--sheet-pictures", type=int, default=48, metavar="N", help="the most images on the sheet; default: %(default)s"
    )

    option = command(
        cache, "encode a run's images and captions; under torchrun, the processes split the work", "RUN.toml"
    )
    option("--sd-scripts", choices=("off", "reuse", "write"), help="its .npz caches; overrides sd_scripts_cache")

    option = command(prune, "delete cache entries that no recent dataset and no running job needs")
    option("cache", type=Path, metavar="CACHE", help="a cache folder, or a run file, whose entries are then kept")
    option("--days", type=float, default=30, metavar="N", help="what counts as recent; default: %(default)s")
    option("--dry-run", action="store_true", help="only say what would be deleted")

    command(
        train, "cache what is missing, and train or resume; under torchrun, the processes train together", "RUN.toml"
    )

    importing.add_command(commands)

    option = command(evaluate, "score a run's checkpoints by their images, and recommend one", "RUN.toml")
    option("--json", action="store_true", help="print the scores as JSON")

    option = command(sweep, "train every combination of some settings, and compare the runs", "RUN.toml")
    option("--try", dest="tries", action="append", required=True, metavar="KEY=A,B", help=_TRY)
    option("--json", action="store_true", help="print the table as JSON")

    option = command(compare, "compare finished runs, named by their results or run files", "RUN RUN ...")
    option("--out", type=Path, metavar="DIR", help="for the table and the grid; default: the first run's folder")
    option("--json", action="store_true", help="print the table as JSON")

    publishing.add_command(commands)
    runs.add_commands(commands)

    summary = "inspect, convert, remap, resize, merge, extract, blend or profile LoRAs"
    lora_cli.add_commands(commands.add_parser("lora", help=summary, description=summary))

    sampling.add_command(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a caption may hold characters that the console lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    terminal = Terminal()
    try:
        args, words = (parser := _parser()).parse_known_args(argv)
        if words and not getattr(args, "takes_keys", False):
            parser.error(f"unrecognized arguments: {' '.join(words)}")
        args.words = words
        with terminal:
            return args.job(args, terminal) or 0
    except (AnimaError, OSError) as error:
        print(
            "anima:", error if isinstance(error, ManyProblems) else " ".join(str(error).splitlines()), file=sys.stderr
        )
        return USER_ERROR
    except (KeyboardInterrupt, Cancelled):
        print("anima: interrupted.", file=sys.stderr)
        return 128 + terminal.stop_signal if terminal.stop_signal else INTERRUPTED

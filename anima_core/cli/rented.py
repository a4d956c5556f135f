"""What an exported run's script starts, in its folder: get the models, train, and pack what there is to take home.

Its arguments go to `anima train`.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..base.errors import AnimaError, require
from ..demo import miniature
from ..interop.run_file import read_run_file
from ..jobs.export.fetch_models import fetch_models
from ..jobs.export.manifest import Manifest
from ..jobs.export.packing import pack_results
from . import commands
from .terminal import Terminal


def _say(text: str) -> None:
    with suppress(OSError):  # the terminal may have hung up
        print(text, file=sys.stderr)


def _train(folder: Path, arguments: Sequence[str], terminal: Terminal) -> int:
    manifest = Manifest.read(folder)
    output = folder / "output"
    run = read_run_file(folder / manifest.run_file, lambda note: None)
    is_moved = any(argument.replace("-", "_").startswith("__output_d") for argument in arguments)
    require(
        not is_moved and folder / run.settings.output.folder == output,
        "output_dir must stay output, where the run's progress is. To use another disk, move this whole folder.",
    )
    fetch_models(folder, manifest, run, miniature.WEIGHTS, terminal)
    try:
        return commands.main(["train", f"./{manifest.run_file}", *arguments])
    finally:
        if runs := pack_results(output, folder / manifest.results_name, terminal):
            if not (last := runs[-1]).is_finished:
                _say(f"{last.result.stem} is saved at step {last.resumes_at()}. Continue it here, or at home.")
            _say(f"Take home {folder / manifest.results_name}, and drop it on ComfyUI's canvas.")


def main(arguments: Sequence[str]) -> int:
    try:
        with Terminal() as terminal:
            return _train(Path.cwd(), arguments, terminal)
    except (AnimaError, OSError) as error:
        _say(f"anima: {error}")
        return commands.USER_ERROR
    except KeyboardInterrupt:
        _say("anima: interrupted.")
        return commands.INTERRUPTED


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

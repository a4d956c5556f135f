"""The script and the instructions in an exported run. The script holds no user's text."""

from __future__ import annotations

from .manifest import Manifest

SCRIPT_NAME = "train.sh"
SCRIPT = """\
#!/bin/sh
# Installs Anima Nodes from this folder, downloads the models, trains, and packs the results. See README.txt.
set -eu
cd -- "$(dirname -- "$0")"

# .venv borrows the packages of the machine's own Python, so that its PyTorch is used and nothing there changes.
if [ ! -f .venv/installed ] || [ "$(cat .venv/installed)" != "$(pwd; cat requirements.txt)" ] ||
    ! .venv/bin/python -c "" 2>/dev/null; then
    for candidate in python python3; do
        if [ -z "${PYTHON:-}" ] && "$candidate" -c "import torch" 2>/dev/null; then PYTHON=$candidate; fi
    done
    "${PYTHON:-python3}" - <<'END'
import os, sys
if sys.version_info < (3, 10):
    sys.exit("Anima Nodes needs Python 3.10 or later. Name one, as in: PYTHON=python3.12 sh train.sh")
if os.path.realpath(sys.prefix) == os.path.realpath(".venv"):
    sys.exit("This folder's .venv must be made anew, but it is active. Run deactivate, and start again.")
import glob, importlib.util, venv
venv.create(".venv", clear=True, symlinks=True, with_pip=not importlib.util.find_spec("pip"))
with open(os.path.join(glob.glob(".venv/lib/*/site-packages")[0], "borrowed.pth"), "w") as file:
    for folder in filter(os.path.isdir, filter(os.path.isabs, sys.path)):
        file.write("import site; site.addsitedir(%a)\\n" % folder)
END
    echo "Installing Anima Nodes into .venv"
    PYTHONPATH= .venv/bin/python -m pip install --quiet --disable-pip-version-check -r requirements.txt
    (pwd; cat requirements.txt) > .venv/installed
fi

unset PYTHONPATH
exec .venv/bin/python -m anima_core.cli.rented "$@"
"""


def instructions(manifest: Manifest, folders: list[str]) -> str:
    """`folders` are those of a dataset that was left out."""
    own = [f"  {model.described()}" for model in manifest.models if not model.source] + [f"  {one}" for one in folders]
    bring = ["Put these files of yours into this folder first:", *own, ""] if own else []
    start = f"It resumes from step {manifest.step}." if manifest.step else "It trains from the beginning."
    lines = [
        f"{manifest.name}, exported from Anima Nodes. {start}",
        "",
        *bring,
        "On a Linux machine with Python 3.10 or later, run:",
        "",
        f"  sh {SCRIPT_NAME}",
        "",
        "That installs the copy of Anima Nodes that is in this folder, downloads the published models, and trains.",
        "Ctrl-C saves and stops, and the same command resumes. To keep it running after you log out:",
        "",
        f"  nohup sh {SCRIPT_NAME} > train.log 2>&1 &",
        "",
        f"When it ends or stops, take {manifest.results_name} home, and drop it on ComfyUI's canvas.",
        "",
        "Without sh, as on Windows, run in this folder:",
        "",
        "  python -m pip install -r requirements.txt",
        "  python -m anima_core.cli.rented",
        "",
    ]
    return "\n".join(lines)

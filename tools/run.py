"""Sets up `.venv` in the checkout, then runs the demo, the tests or the GPU's checks. It needs only Python 3.10."""

from __future__ import annotations

import argparse
import hashlib
import importlib.util
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
OLDEST_PYTHON = (3, 10)
GPU_RUN_NEEDS = ("torch", "transformers", "safetensors", "PIL", "psutil", "pydantic", "sentencepiece", "pytest")


def run(module: str, *arguments: str, cwd: Path | None = ROOT) -> int:
    return subprocess.call([str(PYTHON), "-m", module, *arguments], cwd=cwd)


def install(*arguments: str) -> None:
    if run("pip", "install", "--disable-pip-version-check", *arguments):
        sys.exit("pip could not install the requirements; its reason is above. Run this command again to retry.")


def create_venv() -> None:
    """If this Python has PyTorch, the new environment borrows it, and installs nothing into its folder."""
    try:
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    except (subprocess.CalledProcessError, SystemExit):
        PYTHON.unlink(missing_ok=True)
        sys.exit("This Python cannot make a virtual environment. On Debian and Ubuntu, install python3-venv.")
    torch = importlib.util.find_spec("torch")
    if torch and torch.origin:
        packages = next(VENV.glob("[Ll]ib/**/site-packages"))
        (packages / "borrowed_torch.pth").write_text(f"{Path(torch.origin).parents[1]}\n")


def set_up(extras: str, cpu: bool) -> None:
    if not PYTHON.exists():
        create_venv()
    wanted = hashlib.sha256(b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "requirements.txt")))
    done = VENV / f"installed-{wanted.hexdigest()[:16]}{extras}"
    if not done.exists():
        if cpu:
            install("torch", "--index-url", CPU_INDEX)
        install("--editable", f".{extras}")
        done.touch()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False, add_help="gpu" not in sys.argv[1:2])
    parser.add_argument("job", choices=("demo", "test", "slow", "gpu"), help="further options go to that job")
    parser.add_argument("--cpu", action="store_true", help="if PyTorch has to be installed, take its small CPU build")
    args, rest = parser.parse_known_args()
    if sys.version_info < OLDEST_PYTHON:
        parser.error(f"Python 3.10 or later is needed, and this is {sys.version.split()[0]}")
    if args.job == "gpu":
        is_ready = all(map(importlib.util.find_spec, GPU_RUN_NEEDS))  # a rented machine may have no network
        if not is_ready:
            set_up("[dev]", args.cpu)
        return subprocess.call([sys.executable if is_ready else PYTHON, ROOT / "tools/gpu_run.py", *rest])
    set_up("" if args.job == "demo" else "[dev]", args.cpu)
    if args.job == "demo":
        return run("anima_core", "demo", *rest, cwd=None)
    if not rest and (cores := os.cpu_count() or 1) > 1:  # the models are too small to keep several threads busy
        rest = ["--numprocesses", "2", "--dist", "loadgroup"]
        os.environ.setdefault("OMP_NUM_THREADS", str(min(cores // 2, 4)))
    if args.job == "slow":
        return run("pytest", "-m", "slow and not full_size and not exhaustive", *rest)
    checks = (("ruff", "check"), ("ruff", "format", "--check"), ("mypy",), ("pytest", *rest))
    failed = [" ".join(check) for check in checks if run(*check)]
    print(f"Failed: {', '.join(failed)}" if failed else "All checks passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(int(main()))

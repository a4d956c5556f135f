"""Telling the user how to install a package."""

from __future__ import annotations

import re
import shlex
import sys


def install_command(requirement: str, *options: str) -> str:
    """The command that installs a package into this Python, as typed in a POSIX shell or in Windows' cmd."""
    isolated = (
        ["-s"] if sys.flags.no_user_site else []
    )  # as in ComfyUI's portable build, which ignores the user's packages
    words = [sys.executable, *isolated, "-m", "pip", "install", *options, requirement]
    if sys.platform != "win32":
        return shlex.join(words)
    return " ".join(word if re.fullmatch(r"[\w.:\\-]+", word) else f'"{word}"' for word in words)

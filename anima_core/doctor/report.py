"""The doctor's findings, as JSON and as text for a bug report."""

from __future__ import annotations

import getpass
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..base.errors import some_of

_PATH = re.compile(r"""(?<![\w<>/.:])(?:[A-Za-z]:[\\/]|\\\\|~?/(?=[^\s/]+/))[^'"\n]*?(?=['"\n]|[:,;)]\s|\)?\.?$)""")
"""It runs up to the next quote or clause, since a folder's name may hold spaces."""


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str


def anonymous(text: str, stand_ins: Mapping[str, str] | None = None) -> str:
    """Take out paths and the user's name. `stand_ins` has further private texts, and what to write for them."""
    private = {str(folder): "<folder>" for folder in (Path.home(), Path.cwd(), Path(sys.prefix)) if folder.name}
    for secret, public in sorted((stand_ins or {}).items(), key=lambda pair: -len(pair[0])):
        text = text.replace(secret, public)
    text = _PATH.sub("<path>", text)
    for secret, public in private.items():
        text = text.replace(secret, public)
    with suppress(OSError, KeyError, ImportError):  # a container may have no name for its user
        text = re.sub(rf"\b{re.escape(getpass.getuser())}\b", "<user>", text, flags=re.IGNORECASE)
    return text


@dataclass
class Report:
    system: dict[str, str] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)
    """What was measured, for programs."""
    has_gpu: bool = False

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)

    @property
    def verdict(self) -> str:
        if failed := [check.name for check in self.checks if not check.ok]:
            count = f"{len(failed)} of {len(self.checks)} checks failed"
            return f"{count}: {some_of(failed)}. Please paste this text into a bug report."
        if self.has_gpu:
            return f"All {len(self.checks)} checks passed. This GPU is ready for training."
        return f"All {len(self.checks)} checks passed, but on the CPU, which is too slow for any but the toy model."

    def as_json(self) -> dict[str, Any]:
        checks = [check._asdict() for check in self.checks]
        return {"ok": self.ok, "verdict": self.verdict, "system": self.system, "checks": checks, **self.figures}

    def as_text(self) -> str:
        system = (f"{name}: {value}" for name, value in self.system.items())
        checks = (f"{'[ok]' if check.ok else '[FAILED]'} {check.name}: {check.detail}" for check in self.checks)
        return "\n".join(["Anima doctor", *system, "", *checks, "", self.verdict])

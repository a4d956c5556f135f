"""Comments that we embed in images, videos and latents, so that a later job knows that it may replace them."""

from __future__ import annotations

import os
from pathlib import Path

from .files import Proof

SAMPLE, LATENTS, SHEET = (f"Anima Nodes: {kind}" for kind in ("sample", "latents", "sheet"))
MASK = "Anima Nodes: painted mask"
_END_BYTES = 4096
"""PNG's text and a safetensors header are at the start, and MP4's comment is at the end."""


def preview_mark(run_id: str) -> str:
    return f"Anima Nodes: preview of run {run_id}"


def marked(mark: str) -> Proof:
    def has_mark(path: Path) -> bool:
        with path.open("rb") as file:
            start = file.read(_END_BYTES)
            file.seek(max(os.fstat(file.fileno()).st_size - _END_BYTES, 0))
            return mark.encode() in start or mark.encode() in file.read()

    return has_mark

"""A comparison's files: `<stem>.sweep.txt`, `.json`, and `.png` or `.mp4`. A user's file keeps its name."""

from __future__ import annotations

import glob
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..base.files import Proof, may_write, write_bytes
from ..base.hashing import key_of
from ..base.marks import SHEET, marked
from .table import Table

_KEPT_OF_A_NAME = 20
"""A long name is shortened in its files."""
_SIGNATURE = "\n\nAnima Nodes: comparison "


def _is_unedited(path: Path) -> bool:
    """The text ends in its own hash, so a table that a user has added notes to is kept."""
    body, _, digest = path.read_bytes().decode(errors="replace").rpartition(_SIGNATURE)
    return digest.strip() == key_of(body)[:8]


def _is_table(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(64).translate(None, b" \r\n").startswith(b'{"anima_comparison":1,')


def _write(stem: Path, suffix: str, data: bytes, is_own: Proof) -> Path:
    names = (stem.with_name(f"{stem.name}{(f'.{n}' if n > 1 else '')}.sweep{suffix}") for n in range(1, 10_000))
    write_bytes(path := next(one for one in names if may_write(one, is_own)), data, overwrite=is_own)
    return path


def write_json(stem: Path, table: Table) -> Path:
    return _write(stem, ".json", json.dumps(table.as_json(), indent=1).encode(), _is_table)


def write_text(stem: Path, table: Table) -> Path:
    body = table.as_text().encode(errors="replace").decode()
    return _write(stem, ".txt", f"{body}{_SIGNATURE}{key_of(body)[:8]}\n".encode(), _is_unedited)


def write_grid(stem: Path, suffix: str, data: bytes) -> Path:
    """`data` has the mark of a sheet."""
    return _write(stem, suffix, data, marked(SHEET))


def _stored(folder: Path, name: str) -> Iterator[Table]:
    for path in folder.glob(f"{glob.escape(name[:_KEPT_OF_A_NAME])}*.sweep.json"):
        with suppress(OSError, ValueError):
            if _is_table(path):
                table = Table.model_validate_json(path.read_bytes())
                table.saved_at = path.stat().st_mtime
                yield table


def latest_table(folder: Path, name: str) -> Table | None:
    """Read the table that was last saved under this name. A sweep saves it after each run."""
    own = (table for table in _stored(folder, name) if table.name == name)
    return max(own, key=lambda table: table.saved_at, default=None)

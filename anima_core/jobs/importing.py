"""Writing another tool's config as a run file."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from ..base.errors import require, some_of
from ..base.files import Proof, may_write, unused, write_bytes
from ..base.hashing import key_of
from ..base.paths import readable
from ..base.toml_file import absolute
from ..families import likely_family
from ..interop.importers import Imported, import_config
from ..interop.run_file import write_run

_MARK = b"# Importing again replaces these files only while they are unchanged: "
_MARK_LINE = re.compile(b"^" + _MARK + rb"(.*)\n", re.MULTILINE)


def _digest(data: bytes) -> str:
    return key_of(_MARK_LINE.sub(b"", data).hex())[:12]


def _unchanged_since_import(run_file: Path) -> Proof:
    """The run file's last line has the digests of all files of its import, so that no edit is ever lost."""
    mark = _MARK_LINE.search(run_file.read_bytes()) if run_file.is_file() else None
    digests = mark[1].decode(errors="replace").split() if mark else []
    return lambda file: _digest(file.read_bytes()) in digests


def _with_missing_paths(imported: Imported) -> Imported:
    files, sources = imported.run.files, imported.run.sources
    paths = (files.model, files.text_encoder, files.vae, files.image_encoder, *(source.folder for source in sources))
    missing = dict.fromkeys(path.as_posix() for path in paths if path and not os.path.exists(path))
    lines = [f"These paths do not exist on this machine: {some_of(missing, 8)}."] * bool(missing)
    return replace(imported, to_do=[*imported.to_do, *lines])


def import_to_file(config: Path, out: Path) -> Imported:
    """Translate a config into the run file `out`, with its dataset file and its prompts beside it."""
    require(out.suffix.lower() == ".toml", f"A run file's name ends in .toml, but {out} does not.")
    imported, is_own = _with_missing_paths(import_config(config, fill_in=True)), _unchanged_since_import(out)
    require(
        may_write(out, is_own) and not (out.exists() and out.samefile(config)),
        f"{out} exists already, and is not an unchanged result of another import. Choose another name, or delete it.",
    )
    written: dict[Path, str] = {}

    def spell(path: Path) -> str:
        """A path that is not on this machine stays as the config has it."""
        return absolute(path) if os.path.exists(path) else readable(path.as_posix())

    def write(path: Path, data: bytes) -> Path:
        if path == out.with_suffix(".run.toml"):
            path, data = out, data + _MARK + " ".join([*written.values(), _digest(data)]).encode() + b"\n"
        else:
            path = unused(out.parent, out.stem, path.name.removeprefix(out.stem), overwrite=is_own)
        write_bytes(path, data, overwrite=is_own)
        written[path] = _digest(data)
        return path

    notes = replace(imported, carried=[], to_do=[]).report()
    remark = f"Imported from {imported.tool}'s {config.name!r}.\n\n{notes}"
    run = replace(imported.run, files=replace(imported.run.files, remark=remark))
    write_run(out, run, spell, likely_family(run.files.model, run.family), write)
    return imported

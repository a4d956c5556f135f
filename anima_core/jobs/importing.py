"""Writing another tool's config as a run file."""

from __future__ import annotations

import glob
import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..base.errors import require, some_of
from ..base.files import delete, may_write, sweep, unused, write_bytes
from ..base.hashing import key_of
from ..base.paths import readable
from ..base.toml_file import absolute
from ..families import likely_family
from ..interop.importers import Imported, import_config
from ..interop.run_file import write_run
from ..training.run import Run

_MARK = b"# Importing again replaces these files only while they are unchanged: "
_DIGEST_LENGTH = 12
_MARK_LINE = re.compile(b"^" + _MARK + rb"(.*)\n", re.MULTILINE)


def _digest(data: bytes) -> str:
    return key_of(_MARK_LINE.sub(b"", data).hex())[:_DIGEST_LENGTH]


def _marked_digests(run_file: Path) -> list[str]:
    """The run file's last line has the digests of all files of its import, so that no edit is ever lost."""
    mark = _MARK_LINE.search(run_file.read_bytes()) if run_file.is_file() else None
    return mark[1].decode(errors="replace").split() if mark else []


def _spell(path: Path) -> str:
    """A path that is not on this machine stays as the config has it."""
    return absolute(path) if os.path.exists(path) else readable(path.as_posix())


class _Import:
    """Replaces an earlier import so that, wherever it is killed, the run file names files that belong to it.

    The run file is first switched to interim copies of the new dataset and prompts, and then to their usual names.
    """

    def __init__(self, out: Path) -> None:
        self.out = out
        self.earlier = _marked_digests(out)
        self.written: list[str] = []

    def is_own(self, file: Path) -> bool:
        return _digest(file.read_bytes()) in (*self.earlier, *self.written)

    def _is_interim(self, file: Path) -> bool:
        return file.name.startswith(f"{self.out.stem}.{_digest(file.read_bytes())}.")

    def _write(self, path: Path, data: bytes, is_interim: bool) -> Path:
        out = self.out
        ending = path.name.removeprefix(out.stem)
        digest = _digest(data)
        self.written.append(digest)
        if ending == ".run.toml":
            path = out
            owned = [*self.earlier, *self.written] if is_interim else self.written
            data += _MARK + " ".join(dict.fromkeys(owned)).encode() + b"\n"
        elif is_interim:
            path = out.with_name(f"{out.stem}.{digest}{ending}")
        else:
            path = unused(out.parent, out.stem, ending, overwrite=self.is_own)
        write_bytes(path, data, overwrite=self.is_own)
        return path

    def write(self, run: Run) -> None:
        out = self.out
        family = likely_family(run.files.model, run.family)
        sweep(out.parent)
        write_run(out, run, _spell, family, partial(self._write, is_interim=True))
        self.earlier += self.written
        self.written = []
        write_run(out, run, _spell, family, partial(self._write, is_interim=False))
        for file in list(out.parent.glob(f"{glob.escape(out.stem)}.{'?' * _DIGEST_LENGTH}.*")):
            delete(file, self._is_interim)


def _with_missing_paths(imported: Imported) -> Imported:
    files = imported.run.files
    sources = imported.run.sources
    models = files.model, files.high_noise_model, files.text_encoder, files.vae, files.image_encoder
    paths = (*models, *(source.folder for source in sources))
    missing = dict.fromkeys(path.as_posix() for path in paths if path and not os.path.exists(path))
    lines = [f"These paths do not exist on this machine: {some_of(missing, 8)}."] if missing else []
    return replace(imported, to_do=[*imported.to_do, *lines])


def import_to_file(config: Path, out: Path) -> Imported:
    """Translate a config into the run file `out`, with its dataset file and its prompts beside it."""
    require(out.suffix.lower() == ".toml", f"A run file's name ends in .toml, but {out} does not.")
    imported = _with_missing_paths(import_config(config, fill_in=True))
    files = _Import(out)
    require(
        may_write(out, files.is_own) and not (out.exists() and out.samefile(config)),
        f"{out} exists already, and is not an unchanged result of another import. Choose another name, or delete it.",
    )
    notes = replace(imported, carried=[], to_do=[]).report()
    remark = f"Imported from {imported.tool}'s {config.name!r}.\n\n{notes}"
    run = replace(imported.run, files=replace(imported.run.files, remark=remark))
    files.write(run)
    return imported

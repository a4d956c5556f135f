"""What only Windows does to files and consoles, with its errors as Python raises them there."""

import errno
import io
import os
import platform
import sys
import time
from pathlib import Path

import pytest

from anima_core.base import files
from anima_core.base.errors import AnimaError
from anima_core.cli.terminal import Terminal


def windows_error(number, path):
    error = PermissionError(errno.EACCES, "Access is denied", str(path))
    error.winerror = number
    return error


@pytest.fixture
def waited(monkeypatch):
    pauses = []
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr(time, "sleep", pauses.append)
    return pauses


def test_a_virus_scanner_may_read_a_large_new_file_for_half_a_minute(tmp_path, waited, monkeypatch):
    def scanned(source, target, rename=os.replace):
        if sum(waited) < 30:
            raise windows_error(32, source)
        rename(source, target)

    monkeypatch.setattr(os, "replace", scanned)
    files.write_bytes(tmp_path / "a", b"new")
    assert (tmp_path / "a").read_bytes() == b"new"


@pytest.mark.parametrize("overwrite", [True, False])
def test_a_refused_rename_names_the_cause_and_leaves_things_as_they_were(tmp_path, waited, monkeypatch, overwrite):
    def refuse(source, target):
        raise windows_error(5, source)

    if overwrite:
        (tmp_path / "a").write_bytes(b"old")
    monkeypatch.setattr(os, "replace", refuse)
    with (
        pytest.raises(AnimaError, match="another program has it open"),
        files.atomic(tmp_path / "a", overwrite) as file,
    ):
        file.write(b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"] * overwrite and sum(waited) < 5


@pytest.mark.parametrize("name", ["con", "NUL.txt", "aux .png", "COM¹", "lpt9.a.b", "CONOUT$"])
def test_the_names_of_devices_are_refused(name):
    with pytest.raises(AnimaError, match="Windows reserves it"):
        files.require_file_name("The name", name)
    files.require_file_name("The name", f"my {name}")


@pytest.mark.parametrize("has_long_paths", [False, True])
def test_a_path_that_would_be_too_long_later_is_refused_at_the_start(
    anima, run_file, tmp_path, monkeypatch, has_long_paths
):
    def limited(path, *args, real=Path.open, **options):
        if len(str(path)) >= 260 and not has_long_paths:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))
        return real(path, *args, **options)

    name, file = "n" * min(258 - len(f"{tmp_path}/out/.dataset.toml"), 180), run_file()
    folder = tmp_path / "out".ljust(258 - len(f"{tmp_path}//{name}.dataset.toml"), "t")
    file.write_text(file.read_text().replace("'mine'", repr(name)).replace(str(tmp_path / "out"), str(folder)))
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr(Path, "open", limited)
    told = anima("train", file, status=0 if has_long_paths else 2).err
    assert ("Windows allows 259" in told) != has_long_paths == any(folder.glob("*.log.jsonl"))
    assert not any(folder.glob("*.tmp*"))


def test_a_console_that_is_gone_ends_no_run(monkeypatch):
    class Gone(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(sys, "stderr", Gone())
    with Terminal() as terminal:
        terminal.progress("Training", 0, 3)
        terminal._bar.delay = terminal._bar.mininterval = 0
        terminal.progress("Training", 1, 3)
        terminal.note("a note")
    assert not terminal.should_stop()


def test_a_console_with_a_code_page_shows_any_name(tmp_path, monkeypatch, anima, pictures):
    console = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", console)
    anima("check", pictures, "--resolution", 64, "--sheet", tmp_path / "初音.png")
    console.flush()
    assert rb"\u521d\u97f3.png" in console.buffer.getvalue()

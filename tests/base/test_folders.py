"""Writing several files at once: a kill leaves all or none, and the next start tidies."""

import os

import pytest

from anima_core.base.errors import AnimaError
from anima_core.base.files import atomic_files, atomic_folder, sweep, work_folder, write_bytes

from ..kills import litter, restore, states_during, visible

NEW = {"a.log": b"log", "a.weights": b"weights", "sample/a.png": b"png"}


def fill(writing):
    with writing as folder:
        for name, data in NEW.items():
            write_bytes(folder / name, data)


@pytest.mark.parametrize("exists", [False, True])
def test_a_folder_appears_whole(tmp_path, exists):
    home = tmp_path / "home"
    (home / "out" if exists else home).mkdir(parents=True)
    for state in states_during(lambda: fill(atomic_folder(home / "out")), home, tmp_path):
        restore(state, home)
        assert visible(home / "out") in ({}, NEW)
        sweep(home)
        assert not litter(home)
    assert visible(home / "out") == NEW


def test_the_working_directory_is_filled_and_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill(atomic_folder(tmp_path))
    assert sorted(os.listdir()) == ["a.log", "a.weights", "sample"]


def test_files_are_added_all_or_none(tmp_path):
    home = tmp_path / "home"
    write_bytes(home / "sample/old.png", b"old")
    old = visible(home)
    for state in states_during(lambda: fill(atomic_files(home, last="a.log")), home, tmp_path):
        restore(state, home)
        assert "a.log" not in visible(home) or visible(home) == old | NEW
        sweep(home)
        assert visible(home) in (old, old | NEW) and not litter(home)
    assert visible(home) == old | NEW


@pytest.mark.parametrize("writing", [atomic_files, atomic_folder])
def test_nothing_is_replaced(tmp_path, writing):
    write_bytes(tmp_path / "out/a.weights", b"mine")
    with pytest.raises(AnimaError, match="out"):
        fill(writing(tmp_path / "out"))
    assert visible(tmp_path) == {"out/a.weights": b"mine"} and not litter(tmp_path)


def test_a_work_folder_in_use_is_not_swept(tmp_path):
    with work_folder(tmp_path) as work:
        write_bytes(work / "data/a", b"a")
        os.utime(work, (0, 0))
        sweep(tmp_path)
        assert visible(work) == {"data/a": b"a"}


def test_a_made_up_work_folder_is_not_completed_through_a_link(tmp_path):
    planted = tmp_path / "download/.0123456789ab.tmp/committed/link/new.txt"
    write_bytes(planted, b"x")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "download/link").symlink_to(tmp_path / "elsewhere")
    for path in (planted, *planted.parents[:3]):
        os.utime(path, (0, 0))
    sweep(tmp_path / "download")
    assert not planted.exists() and not list((tmp_path / "elsewhere").iterdir())

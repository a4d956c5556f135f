"""An unchanged image is not opened again, and a changed one always is."""

import os
import time
from collections import Counter

import pytest
from PIL import Image

from anima_core.base.errors import Cancelled
from anima_core.data.sources import index
from anima_core.data.sources.dataset import Source
from anima_core.data.sources.scan import scan

from ..helpers import Recorder, draw_pictures


@pytest.fixture
def check(pictures, tmp_path, monkeypatch):
    """Scans as if the files had settled, and gives how many were read and how many decoded."""
    calls = Counter()

    def counted(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: calls.update([name]) or real(*arguments))

    counted(index.Index, "learn")
    counted(index, "decode_layers")

    def check(observer=None, settled=True):
        calls.clear()
        monkeypatch.setattr(index, "_CLOCK_GRAIN_NS", -1 if settled else 10**12)
        check.dataset = scan([Source(pictures)], observer or Recorder(), tmp_path / "cache")
        return calls["learn"], calls["decode_layers"]

    return check


def test_only_new_content_is_decoded(check, pictures):
    assert (check(), check()) == ((4, 4), (0, 0))
    assert check.dataset == scan([Source(pictures)])
    (pictures / "0.png").rename(pictures / "renamed.png")
    assert check() == (1, 0)
    Image.new("RGB", (99, 64)).save(pictures / "1.png")
    assert check() == (1, 1) and check.dataset.items[0].size == (99, 64)


@pytest.mark.skipif(os.name == "nt", reason="Python on Windows reports no time of change")
def test_an_edit_that_keeps_the_size_and_the_date_is_noticed(check, pictures):
    Image.new("RGB", (64, 64), "red").save(path := pictures / "a.bmp")
    check()
    before, status = check.dataset.items[-1].digest, path.stat()
    time.sleep(0.02)
    Image.new("RGB", (64, 64), "blue").save(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert check() == (1, 1) and check.dataset.items[-1].digest != before


def test_a_file_that_was_just_written_is_hashed_again(check):
    assert (check(settled=False), check(), check()) == ((4, 4), (4, 0), (0, 0))


def test_a_stopped_check_keeps_its_work_and_a_damaged_index_is_rebuilt(check, pictures, tmp_path):
    draw_pictures(pictures, 30)
    with pytest.raises(Cancelled):
        check(Recorder(stop_at=("Checking images", 5)))
    assert 0 < check()[1] <= 25
    (file,) = (tmp_path / "cache/index").glob("*.json")
    file.write_bytes(file.read_bytes()[:-30])
    assert (check()[0], check()) == (30, (0, 0))


def test_a_cache_folder_that_cannot_be_written_does_not_stop_the_check(check, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert check() == (4, 4)

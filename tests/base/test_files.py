import errno
import hashlib
import os
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from anima_core.base import files
from anima_core.base.errors import AnimaError, Cancelled
from anima_core.base.text_file import CHARDET, read_text
from anima_core.weights.lazy import Weights
from anima_core.weights.tensor_file import open_weights, payload_hash, write_weights

from ..helpers import ROOT, Recorder

TENSORS = {
    "scalar": torch.tensor(2.5),
    "odd": torch.arange(3, dtype=torch.bfloat16),
    "long": torch.arange(6).view(2, 3),
    "flags": torch.tensor([True, False, True]),
    "none": torch.zeros(0, 4),
    "初音": torch.ones(2, 2, dtype=torch.float16),
}


def same(got, want):
    return got.keys() == want.keys() and all(
        got[k].dtype == t.dtype and torch.equal(got[k], t) for k, t in want.items()
    )


def test_our_files_and_the_safetensors_librarys_are_interchangeable(tmp_path):
    tensors = TENSORS | {"turned": torch.arange(6.0).view(2, 3).T}
    write_weights(tmp_path / "ours", Weights.of(tensors), {"note": "é"})
    assert same(load_file(tmp_path / "ours"), tensors)
    with safe_open(tmp_path / "ours", "pt") as file:
        assert file.metadata() == {"format": "pt", "note": "é"}
    save_file(TENSORS, tmp_path / "theirs")
    assert same(open_weights(tmp_path / "theirs").tensors(), TENSORS)


def test_the_payload_hash_is_that_of_the_bytes_after_the_header(tmp_path):
    write_weights(tmp_path / "file", Weights.of(TENSORS), {})
    data = (tmp_path / "file").read_bytes()
    assert (
        payload_hash(Weights.of(TENSORS)) == hashlib.sha256(data[8 + int.from_bytes(data[:8], "little") :]).hexdigest()
    )


def test_a_file_that_is_replaced_while_open_is_noticed(tmp_path):
    save_file(TENSORS, tmp_path / "file")
    weights = open_weights(tmp_path / "file")
    save_file({"odd": torch.zeros(999)}, tmp_path / "file")
    with pytest.raises(AnimaError, match="changed while"):
        weights.read("odd")


def test_an_opened_file_is_neither_held_nor_mapped_and_may_have_any_name_in_its_metadata(tmp_path):
    write_weights(tmp_path / "file", Weights.of(TENSORS), {"name": "caf\udcc3\udca9"})
    weights, process = open_weights(tmp_path / "file"), psutil.Process()
    tensors = weights.tensors()
    held = [*process.open_files(), *getattr(process, "memory_maps", list)()]
    assert str(tmp_path / "file") not in {one.path for one in held}
    assert same(tensors, TENSORS) and weights.metadata["name"] == "café"


def test_a_stopped_write_or_a_full_disk_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(Cancelled):
        write_weights(path, Weights.of(TENSORS), {}, Recorder(stop_at=("Saving", 2)))

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(AnimaError, match=r"Cannot write .*file: No space left"):
        write_weights(path, Weights.of(TENSORS), {})
    assert [p.read_bytes() for p in tmp_path.iterdir()] == [b"old"]


def test_a_rename_is_retried_while_another_program_holds_the_file(tmp_path, monkeypatch):
    refusals, rename = [PermissionError()] * 2, os.replace

    def held(source, target):
        if refusals:
            raise refusals.pop()
        rename(source, target)

    monkeypatch.setattr(os, "replace", held)
    files.write_bytes(tmp_path / "file", b"new")
    assert (tmp_path / "file").read_bytes() == b"new" and not refusals


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_unicode_text_needs_no_guess(tmp_path, encoding, end):
    (tmp_path / "a").write_bytes(f"1girl, 初音ミク 🌸{end}café".encode(encoding))
    assert read_text(tmp_path / "a") == ("1girl, 初音ミク 🌸\ncafé", None)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("a naïve café, Pokémon", "cp1252"),
        ("1girl, 青い髪の少女", "cp932"),
        ("1girl, 蓝色头发的女孩", "gbk"),
        ("1girl, 파란 머리 소녀", "cp949"),
    ],
)
def test_a_code_page_is_guessed_and_reported(tmp_path, text, encoding):
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a") == (text, encoding)


def test_a_given_encoding_replaces_the_guess_but_not_unicode(tmp_path):
    for text, encoding in (("девушка", "cp1251"), ("1girl, Я", "cp1251"), ("девушка", "utf-8"), ("кот", "utf-16")):
        (tmp_path / "a").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "a", "cp1251") == (text, None)


def test_a_code_page_is_found_far_into_a_long_file(tmp_path):
    text = '{"caption": "a cat"}\n' * 20_000 + "1girl, 青い髪の少女"
    (tmp_path / "a").write_bytes(text.encode("cp932"))
    assert read_text(tmp_path / "a") == (text, "cp932")


@pytest.mark.parametrize("chardet", [None, SimpleNamespace(detect=lambda data: {})], ids=["missing", "old"])
def test_without_chardet_utf8_is_read_and_other_files_name_the_pip_command(tmp_path, monkeypatch, chardet):
    monkeypatch.setitem(sys.modules, "chardet", chardet)
    for encoding in ("utf-8", "utf-8-sig"):
        (tmp_path / "a").write_bytes("café".encode(encoding))
        assert read_text(tmp_path / "a") == ("café", None)
    (tmp_path / "a").write_bytes("café".encode("cp1252"))
    with pytest.raises(AnimaError, match="a is not UTF-8") as caught:
        read_text(tmp_path / "a")
    assert f'"{sys.executable}" -m pip install "{CHARDET}"' in str(caught.value)
    assert CHARDET in (ROOT / "requirements.txt").read_text().split()

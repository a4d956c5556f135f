"""Caches and runs of the release keep their names, and run files their meaning."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from . import recording
from .expected import as_read, recorded
from .recording import RECORDED, cache_run, read_run


@pytest.fixture(scope="module")
def plain(work):
    return cache_run(read_run(work, {}))


@pytest.mark.parametrize("name", recorded("datasets"))
def test_a_dataset_keeps_its_cache_keys_and_its_runs_identity(work, name):
    assert recording.dataset_case(work, name) == recorded("datasets")[name]


def test_wan_clips_keep_their_cache_keys_and_their_runs_identity(work):
    got, want = recording.wan_case(work), recorded("wan")
    assert got | {"written": as_read(got["written"])} == want | {"written": as_read(want["written"])}


def test_a_released_cache_is_reused_whole(work):
    folder = shutil.copytree(RECORDED / "cache", work / "stored")
    before = {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*.safetensors")}
    data = cache_run(read_run(work, recording.STORED_CACHE, cache="stored"))
    assert data.encoded == (0, 0) and data.files() == set(before)
    assert {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*.safetensors")} == before


def test_a_new_cache_holds_what_the_released_one_does(work):
    data = cache_run(read_run(work, recording.STORED_CACHE, cache="new"))
    for path in data.files():
        released = load_file(RECORDED / "cache" / path.relative_to(data.folder))
        torch.testing.assert_close(load_file(path), released, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("name", recorded("identities"))
def test_settings_keep_their_identity_and_recipe(work, plain, name):
    assert recording.identity_of(read_run(work, recording.SETTINGS[name]), plain) == recorded("identities")[name]


@pytest.mark.parametrize("name", recorded("written"))
def test_the_written_run_file_keeps_its_meaning(work, name):
    assert as_read(recording.written_case(work, name)) == as_read(recorded("written")[name])

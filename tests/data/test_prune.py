import os
import subprocess
import sys
import time

import pytest
import torch

from anima_core.base.errors import AnimaError
from anima_core.data.cache.prune import prune
from anima_core.data.intake.given import store_images

from ..helpers import ROOT, draw_pictures


def entries(data):
    return set(data.folder.rglob("*.safetensors"))


def age(paths, days):
    for path in paths:
        os.utime(path, (time.time() - days * 86400,) * 2)


def test_superseded_entries_go_and_every_recent_dataset_stays(cache_of, pictures, tmp_path):
    cache_of(pictures)
    other = cache_of(draw_pictures(tmp_path / "other", 2, seed=1))
    (pictures / "0.txt").write_text("edited")
    (pictures / "1.png").unlink()
    data = cache_of(pictures)
    before, foreseen = entries(data), prune(data.folder, dry_run=True)
    assert foreseen.entries == 3 and entries(data) == before
    pruned = prune(data.folder)
    assert (pruned.freed, entries(data)) == (foreseen.freed, data.files() | other.files())
    assert pruned.left == sum(path.stat().st_size for path in entries(data))


def test_a_dataset_goes_when_it_has_not_been_used_for_long(cache_of, pictures, tmp_path):
    data = cache_of(pictures)
    cache_of(draw_pictures(tmp_path / "other", 2, seed=1))
    age(data.folder.rglob("*"), 40)
    cache_of(pictures)
    assert prune(data.folder, days=50).entries == 0
    assert prune(data.folder).entries == 4 and entries(data) == data.files()


def test_only_our_own_files_are_touched(cache_of, pictures):
    folder = cache_of(pictures).folder
    foreign = [folder / name for name in ("my_lora.safetensors", "latents/mine.safetensors", "text/notes.tmp")]
    abandoned, in_progress = (folder / f"latents/.{digit * 12}.tmp" for digit in "01")
    for path in (*foreign, abandoned, in_progress):
        path.write_text("x")
    age([*foreign, abandoned], 99)
    assert prune(folder, days=0).entries == 9
    assert all(path.exists() for path in (*foreign, in_progress)) and not abandoned.exists()


def test_what_a_job_is_using_stays_and_a_pruned_handle_says_so(cache_of, pictures):
    data = cache_of(pictures)
    with data.in_use():
        assert prune(data.folder, days=0).entries == 0
    assert prune(data.folder, days=0).entries == 9
    with pytest.raises(AnimaError, match=r"9 entries .* cache the dataset again"), data.in_use():
        pass


def test_another_process_holds_its_entries_until_it_dies(cache_of, pictures):
    data = cache_of(pictures)
    program = (
        "import sys, pathlib; from anima_core.data.cache.usage import holding\n"
        "from anima_core.base.callbacks import QUIET\n"
        "with holding(pathlib.Path(sys.argv[1]), [pathlib.Path(sys.argv[2])], QUIET): print(flush=True); input()"
    )
    command = [sys.executable, "-c", program, data.folder, data.empty_text]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        prune(data.folder, days=0)
        assert entries(data) == {data.empty_text}
        other.kill()
    prune(data.folder, days=0)
    assert not entries(data) and not list((data.folder / "held").glob("*.json"))


def test_pictures_from_tensors_stay_while_their_dataset_does(cache_of, tmp_path):
    used, unused, fresh = (store_images(tmp_path / "cache", [torch.rand(64, 64, 3)], ["x"]) for _ in range(3))
    cache_of(used)
    age([used, unused], 40)
    prune(tmp_path / "cache")
    assert (used.exists(), unused.exists(), fresh.exists()) == (True, False, True)


def test_the_command_keeps_a_run_files_own_dataset(anima, run_file):
    anima("cache", run_file("flip_aug = true"))
    assert "Run `anima cache" in anima("prune", run_file(), status=2).err
    anima("cache", "run.toml")
    assert "Would delete 0 " in anima("prune", "out/cache", "--dry-run").out
    assert "Deleted 4 " in anima("prune", "run.toml", "--days", 0).out
    assert "0 images, 0 texts" in anima("cache", "run.toml").out

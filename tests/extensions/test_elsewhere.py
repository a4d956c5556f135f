"""Each kind of run on a simulated GPU, and on another machine."""

import pytest
from PIL import Image
from safetensors.torch import save_file

from anima_core.cli import rented
from anima_core.demo import miniature
from anima_core.jobs.export.returning import Destination, take_back_zip

from ..devices.kit import process_state
from ..helpers import draw_pictures, random_lora
from ..jobs.test_export import export, incoming, paused, unpacked
from ..training.kit import same
from .kit import PREVIEW, levels_apart

KINDS = {
    "text_encoder": {"train_text_encoder": True},
    "prompt_slider": {"slider_positive": "red", "slider_sampling_steps": 1, "train_data_dir": None},
    "lllite": {"network_module": None, "conditioning_data_dir": "controls", "lllite_cond_in_channels": 4},
}


@pytest.fixture(params=KINDS)
def kind(request, tmp_path):
    draw_pictures(tmp_path / "controls", 4, seed=1)
    return KINDS[request.param] | {"resolution": 32}


def test_a_small_gpu_gives_the_cpus_losses_and_previews(runs, kind, tmp_path, simulate):
    save_file(random_lora(miniature.MODEL), turbo := tmp_path / "turbo.safetensors")
    settings = kind | PREVIEW | {"max_train_steps": 2, "preview_lora": turbo, "preview_lora_steps": 1}
    want, simulation = runs(**settings), simulate("RTX 2060")
    before = process_state(simulation)
    got = runs("b", **settings, blocks_to_swap=4, cpu_offload_checkpointing=True)
    assert process_state(simulation) == before and "in fp16" in runs.observer.text
    assert got.losses == pytest.approx(want.losses, rel=0.05)
    assert levels_apart(*(Image.open(runs.previews(name)[0]) for name in "ab")) < 32


def test_a_paused_run_ends_elsewhere_and_comes_back_to_its_folder(runs, kind, tmp_path, monkeypatch):
    straight = runs("straight", **kind)
    paused(run := runs.read(**kind), 2)
    monkeypatch.chdir(there := unpacked(export(run, tmp_path).archive, tmp_path / "rented"))
    assert rented.main([]) == 0
    home = Destination(tmp_path / "home", tmp_path / "scratch")
    (arrival,) = take_back_zip(incoming(there / "a-trained.zip"), home).runs
    result = arrival.run.result
    assert same(result, straight) and result.parent.name == ("model_patches" if run.settings.lllite else "loras")

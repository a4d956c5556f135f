import json

import pytest
from safetensors.torch import save_file

from anima_core.base.errors import AnimaError
from anima_core.data.sources.scan import scan
from anima_core.demo import miniature
from anima_core.interop.bundle import write_bundle
from anima_core.interop.run_file import read_run_file

from ..helpers import draw_pictures, put, random_lora
from ..training.kit import same


def test_an_exported_folder_trains_the_same_run_elsewhere(anima, run_file, pictures, tmp_path, monkeypatch):
    draw_pictures(pictures / "3_inner thing", 2, seed=5)
    for index in range(4):
        put(tmp_path / f"masks/{index}.png")
    (pictures / "0_0064x0064_anima.npz").write_bytes(b"large")
    (tmp_path / "prompts.txt").write_text("a star --s 1")
    save_file(random_lora(miniature.MODEL), "start.safetensors")
    more = "conditioning_data_dir = 'masks'\nsample_prompts = 'prompts.txt'\nnetwork_weights = 'start.safetensors'\n"
    run = read_run_file(run_file(f"{more}validation_split = 0.2"), print)
    anima("train", "run.toml")
    write_bundle(tmp_path / "bundle", run, scan(run.sources))

    rented = (tmp_path / "bundle").rename(tmp_path / "rented")
    pictures.rename(tmp_path / "gone")
    assert not any(str(tmp_path) in file.read_text() for file in rented.glob("*.toml")) and not list(
        rented.rglob("*.npz")
    )
    for kind, file in (
        ("diffusion_models", miniature.MODEL),
        ("text_encoders", miniature.TEXT_ENCODER),
        ("vae", miniature.VAE),
    ):
        (rented / "models" / kind).mkdir(parents=True)
        (rented / "models" / kind / file.name).write_bytes(file.read_bytes())
    monkeypatch.chdir(rented)
    anima("train", "mine.run.toml")
    assert same(rented / "output/mine.safetensors", tmp_path / "out/mine.safetensors")


def test_an_export_that_would_differ_is_refused_and_leaves_nothing(run_file, pictures, tmp_path):
    (listing := pictures / "list.json").write_text(json.dumps({str(pictures / "0.png"): {"caption": "a"}}))
    run = read_run_file(run_file(f"in_json = '{listing}'"), print)
    with pytest.raises(AnimaError, match="full paths"):
        write_bundle(tmp_path / "bundle", run, scan(run.sources))
    assert not (tmp_path / "bundle").exists()


def test_an_export_takes_pefts_settings_along(run_file, tmp_path):
    (peft := tmp_path / "peft").mkdir()
    save_file(random_lora(miniature.MODEL), peft / "adapter_model.safetensors")
    (peft / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 16}')
    lora = peft / "adapter_model.safetensors"
    run = read_run_file(run_file(f"network_weights = '{lora}'\nbase_weights = '{lora}'"), print)
    write_bundle(tmp_path / "bundle", run, scan(run.sources))
    again = read_run_file(tmp_path / "bundle/mine.run.toml", print)
    assert all(
        path.with_name("adapter_config.json").exists() for path in (again.settings.lora.start, again.files.merged[0][0])
    )

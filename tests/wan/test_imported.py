"""Other tools' Wan 2.2 configs, trained on the stand-ins."""

from dataclasses import replace

import pytest

from anima_core import train_run
from anima_core.weights.tensor_file import open_weights

from ..interop.importers.configs import edited, run_of, toolkit


@pytest.mark.parametrize("arch", ["wan22_14b", "wan22_5b"])
def test_an_imported_run_trains(wan_files, videos, tmp_path, monkeypatch, arch):
    monkeypatch.chdir(tmp_path)
    path = toolkit(
        tmp_path, data="num_frames: 5, do_i2v: true", train="unload_text_encoder: true, disable_sampling: true"
    )
    edits = ("arch: anima", f"arch: {arch}"), ("foxes", videos.name), ("[512, 768]", "[32]"), ("steps: 900", "steps: 1")
    run = run_of(edited(path, *edits))
    if arch == "wan22_5b":
        files = replace(run.files, model=wan_files.model_22("5b"), vae=wan_files.vae_22())
    else:
        experts = {"model": wan_files.model_22("t2v_low"), "high_noise_model": wan_files.model_22("t2v_high")}
        files = replace(run.files, vae=wan_files.toy_vae, **experts)
    trained = train_run(replace(run, files=replace(files, text_encoder=wan_files.umt5)))
    assert any("blocks.1.ffn" in key for key in open_weights(trained.path).entries)

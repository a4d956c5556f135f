"""Preservation and the automatic learning rate, from their widgets to the run file and back."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from anima_core.cli import rented
from anima_core.demo import miniature
from anima_core.interop.run_file import read_run_file
from anima_core.training.objectives.preservation import Preservation
from anima_core.weights.tensor_file import open_weights

from ..conformance.kit import error
from . import graphs as g
from .server import Flow
from .test_configs import LORA, Dropped

pytestmark = pytest.mark.host
TYPED = 'a blue star\r\n\r\n# not this\r\n  a "red" ring, 赤  \r\n'


def preserved(flow, models, **settings):
    return flow.add("AnimaPreservationSettings", text_encoder=models.text_encoder, **{"ratio": 1.0, **settings})[0]


def test_it_changes_the_lora_and_the_exported_run_repeats_it(host, folder, name, tmp_path, monkeypatch):
    flow = Flow()
    models = g.ours(flow)
    cache, options = g.cached(flow, models, name, resolution=32), preserved(flow, models, weight=30.0, prompts=TYPED)
    export = flow.add("AnimaExportRun", train_here_too=True)[0]
    flow.keep(
        kept=g.trained(flow, models.model, cache, name, preservation=options, export=export)[1],
        plain=g.trained(flow, models.model, cache, f"{name}_plain")[1],
    )
    got = host.run(flow)
    kept, wanted = got["kept"], Preservation(30, ("a blue star", 'a "red" ring, 赤'), 1)
    assert read_run_file(host.base / f"output/loras/{name}.run.toml", pytest.fail).settings.preservation == wanted
    assert max(error(got["plain"][key], kept[key]) for key in kept) > 0.1

    shutil.unpack_archive(host.base / f"output/anima_runs/{name}.zip", tmp_path)
    monkeypatch.chdir(tmp_path / name)
    assert rented.main([]) == 0
    there = load_file(tmp_path / name / f"output/{name}.safetensors")
    assert max(error(there[key], kept[key]) for key in kept) < 2e-2


def test_another_text_encoder_than_the_caches_is_refused(host, folder, name):
    halved = {key: tensor / 2 for key, tensor in load_file(miniature.TEXT_ENCODER).items()}
    metadata = open_weights(miniature.TEXT_ENCODER).metadata
    save_file(halved, host.base / f"models/text_encoders/{name}.safetensors", dict(metadata))
    flow = Flow()
    models, other = g.ours(flow), g.ours(flow, text_encoder=f"{name}.safetensors")
    g.trained(flow, models.model, g.cached(flow, models, name), name, preservation=preserved(flow, other))
    assert "Anima Preservation Settings has another text encoder" in host.run(flow, fails=True).error


def test_an_automatic_rate_with_prodigy_is_refused_when_it_is_queued(host, folder, name):
    flow = Flow()
    models, prodigy = g.ours(flow), flow.add("AnimaOptimizerSettings", optimizer="Prodigy")[0]
    options = {"optimizer": prodigy, "auto_learning_rate": True, "preservation": preserved(flow, models)}
    g.trained(flow, models.model, g.cached(flow, models, name), name, **options)
    ((node, _, message),) = host.run(flow, fails=True).refusals
    assert node == "AnimaTrainLoRA" and "Turn auto_learning_rate off" in message


def test_a_dropped_run_file_gets_both(host, folder, name):
    config = f"""{LORA}train_data_dir = '{folder}'\nresolution = 32\noutput_name = '{name}'\nmax_train_steps = 2
        network_dim = 2\nlearning_rate = "auto"\npreservation_weight = 0.5\npreservation_ratio = 0.25
        preservation_prompts = "keep.txt" """
    dropped = Dropped(host, config, keep_txt=f"\ufeff{TYPED}")
    assert dropped.notes.keys() == {"Ready", "What differs", "Carried over"}, dropped.notes
    assert 'learning_rate = "auto"' in dropped.notes["Carried over"]
    trainer = dropped["AnimaTrainLoRA"]
    assert trainer["auto_learning_rate"] and trainer["learning_rate"] == 2e-5
    wanted = {"weight": 0.5, "ratio": 0.25, "prompts": 'a blue star\na "red" ring, 赤'}
    assert wanted.items() <= dropped["AnimaPreservationSettings"].items() and "preservation" in trainer

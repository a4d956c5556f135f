import gc
import os
import shutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from anima_core.cli.commands import main
from anima_core.data.cache.settings import CacheSettings
from anima_core.data.media.buckets import Buckets
from anima_core.data.sources.dataset import Source
from anima_core.data.sources.scan import scan
from anima_core.demo import miniature
from anima_core.families.anima.text_encoder import Qwen3Encoder
from anima_core.jobs.caching import cache_dataset
from anima_core.pipeline.file_models import load_codec
from anima_core.runtime.memory import free_device_memory
from anima_core.training.memory import planner

from .conformance.kit import Case, StandIns
from .helpers import HOST_DIR, HeldModels, Recorder, draw_pictures
from .simulated import MACHINES, Simulation
from .surveys import remembering
from .tiers import mark_tiers
from .wan.kit import WanFiles

os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")  # C++ without SIMD compiles much sooner, also in the host
planner.survey = remembering(planner.survey)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    mark_tiers(items)
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.xdist_group("gpu"))
        elif item.get_closest_marker("host"):  # each process has a host of its own, and a file's tests share runs
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
        elif "trained" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("processes"))


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Each run ends with a collection, which would otherwise walk all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_user_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ANIMA_INDEX_DIR", str(tmp_path_factory.getbasetemp() / "user_cache"))


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand_ins")
    yield StandIns(folder)
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def wan_files(stand_in):
    return WanFiles(stand_in)


@pytest.fixture
def small(stand_in):
    return Case(stand_in)


@pytest.fixture(scope="session")
def tokenizer_folders():
    """The real tokenizers are other people's data, so they are borrowed from a folder or from the host."""
    if named := os.environ.get("ANIMA_TOKENIZERS"):
        return {"qwen3": Path(named) / "qwen3", "t5": Path(named) / "t5"}
    folder = HOST_DIR / "comfy/text_encoders"
    if not folder.is_dir():
        pytest.skip("the real tokenizers need a ComfyUI, or ANIMA_TOKENIZERS with the folders qwen3 and t5")
    return {"qwen3": folder / "qwen25_tokenizer", "t5": folder / "t5_tokenizer"}


@pytest.fixture(scope="session")
def encoder():
    return Qwen3Encoder.load(miniature.TEXT_ENCODER)


@pytest.fixture(scope="session")
def codec():
    return load_codec(miniature.VAE, torch.device("cpu"))


@pytest.fixture
def observer():
    return Recorder()


@pytest.fixture
def pictures(tmp_path):
    return draw_pictures(tmp_path / "pictures", 4)


@pytest.fixture
def anima(capsys, tmp_path, monkeypatch):
    """The command, run in the test's folder."""
    monkeypatch.chdir(tmp_path)

    def anima(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return anima


@pytest.fixture
def run_file(tmp_path, pictures):
    """Writes a short LoRA run on the miniature, with further lines."""

    def write(more=""):
        (tmp_path / "run.toml").write_text(
            f"pretrained_model_name_or_path = '{miniature.MODEL}'\nqwen3 = '{miniature.TEXT_ENCODER}'\n"
            f"vae = '{miniature.VAE}'\ntrain_data_dir = '{pictures}'\nresolution = 64\nnetwork_dim = 4\n"
            f"learning_rate = 0.01\nmax_train_steps = 3\noutput_dir = '{tmp_path / 'out'}'\n"
            f"output_name = 'mine'\n{more}",
            encoding="utf-8",
        )
        return tmp_path / "run.toml"

    return write


@pytest.fixture
def cache_of(tmp_path, encoder, codec):
    def cache(folder, encoder=encoder, codec=codec, observer=None, settings=None, **options):
        dataset = scan([Source(folder, **{"buckets": Buckets((64, 64)), **options})])
        settings, observer = CacheSettings(**settings or {}), observer or Recorder()
        return cache_dataset(dataset, HeldModels(encoder=encoder, codec=codec), tmp_path / "cache", settings, observer)

    return cache


@pytest.fixture
def simulate():
    """The rest of the test runs on this machine."""
    with ExitStack() as stack:

        def enter(name, **changes):
            simulation = stack.enter_context(Simulation(replace(MACHINES[name], **changes)).entered())
            stack.callback(free_device_memory)
            return simulation

        yield enter

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from anima_core.base.toml_file import toml_lines
from anima_core.demo import miniature
from anima_core.evaluation.scoring.scorer import Scoreboard
from anima_core.evaluation.scoring.store import BASE, DATASET
from anima_core.interop.run_file import read_run_file

from ..helpers import draw_pictures, with_depth
from .kit import quick, tiny_dinov2


@pytest.fixture(scope="package")
def shared(tmp_path_factory):
    """Run-file values for a one-block model and three images."""
    folder = tmp_path_factory.mktemp("evaluation")
    save_file(with_depth(load_file(miniature.MODEL), 1), folder / "shallow.safetensors")
    return quick(tiny_dinov2(folder / "dinov2")) | {
        "pretrained_model_name_or_path": folder / "shallow.safetensors",
        "qwen3": miniature.TEXT_ENCODER,
        "vae": miniature.VAE,
        "train_data_dir": draw_pictures(folder / "pictures", 3),
        "cache_dir": folder / "cache",
        "trigger_word": "zuno",
        "resolution": 16,
        "network_dim": 2,
        "learning_rate": 0.01,
        "max_train_steps": 3,
        "save_every_n_steps": 1,
        "output_name": "mine",
    }


@pytest.fixture
def run_with(shared, tmp_path):
    """Writes `run.toml`, and reads it. None leaves a key out."""

    def write(**changes):
        (tmp_path / "run.toml").write_text("\n".join(toml_lines(shared | {"output_dir": tmp_path / "out"} | changes)))
        return read_run_file(tmp_path / "run.toml", lambda note: None)

    return write


@pytest.fixture
def drawn(monkeypatch):
    """Lists what has been sampled: `base`, or `checkpoint`."""
    found, add = [], Scoreboard.add_images

    def adding(board, digest, *rest):
        samples = add(board, digest, *rest)
        found.extend([BASE if digest == BASE else "checkpoint"] * (digest != DATASET))
        return samples

    monkeypatch.setattr(Scoreboard, "add_images", adding)
    return found


@pytest.fixture(autouse=True)
def blank_sheet(request, monkeypatch):
    """Drawing the sheet takes longer than these runs do. A test that looks at it asks for `sheet`."""
    if "sheet" not in request.fixturenames:
        monkeypatch.setattr("anima_core.evaluation.scoring.scorer.score_sheet", lambda *given: Image.new("L", (1, 1)))


@pytest.fixture
def sheet():
    return lambda report: Image.open(report.sheet)

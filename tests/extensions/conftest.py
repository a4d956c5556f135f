import json
from dataclasses import replace

import pytest

from anima_core import read_run_file, train_run
from anima_core.base.errors import Cancelled
from anima_core.demo import miniature

from ..helpers import Recorder
from ..training.kit import same


class Runs:
    """Short runs of the toy model, from run files. None leaves a key out."""

    def __init__(self, folder, pictures, observer):
        self.folder, self.pictures, self.observer = folder, pictures, observer

    def read(self, name="a", **changes):
        values = {
            "pretrained_model_name_or_path": miniature.MODEL,
            "qwen3": miniature.TEXT_ENCODER,
            "vae": miniature.VAE,
            "train_data_dir": self.pictures,
            "resolution": 64,
            "network_module": "networks.lora_anima",
            "learning_rate": 0.003,
            "max_train_steps": 3,
            "output_dir": self.folder / "out",
            "output_name": name,
            "sample_at_first": False,
        }
        lines = (f"{k} = {json.dumps(v, default=str)}\n" for k, v in (values | changes).items() if v is not None)
        (file := self.folder / f"{name}.toml").write_text("".join(lines), encoding="utf-8")
        return read_run_file(file, self.observer.note)

    def __call__(self, name="a", **changes):
        return train_run(self.read(name, **changes), self.observer)

    def assert_resumes(self, trained, **changes):
        """From the run file that it wrote, and under the smallest memory plan."""
        with pytest.raises(Cancelled):
            train_run(self.read("stopped", **changes), Recorder(("Training", 2)))
        run = read_run_file(self.folder / "out/stopped.run.toml", self.observer.note)
        memory = replace(run.settings.memory, offload_activations=True, streamed_blocks=6)
        assert same(trained, train_run(replace(run, settings=replace(run.settings, memory=memory)), self.observer))
        assert "step 2" in self.observer.text and "cannot be counted" not in self.observer.text

    def previews(self, name="a"):
        return sorted((self.folder / "out/sample").glob(f"{name}-step*.png"))


@pytest.fixture
def runs(tmp_path, pictures, observer):
    return Runs(tmp_path, pictures, observer)

from anima_core import LiveRun, TrainSettings
from anima_core.training.optim.settings import OptimizerSettings

from ..helpers import put
from .kit import same


class Asking(LiveRun):
    def on_log(self, step, values):
        super().on_log(step, values)
        if step == 2:
            self.ask_to_try("a red star", 7)


def test_a_tried_prompt_is_drawn_beside_the_base_models_and_changes_no_bit(run):
    settings = {"optimizer": OptimizerSettings(0.02, ema_decay=0.9)}
    tried = run("tried", live=(live := Asking()), **settings)
    base, own = live.tried.images
    assert live.tried[:3] == ("a red star", 7, 2) and base != own and not live.snapshot()["asked"]
    assert same(tried.path, run(**settings).path)


def test_a_prompt_that_cannot_be_drawn_costs_a_note(run):
    def decode(latents):
        raise RuntimeError("out of memory")

    assert run(live=(live := Asking()), decode=decode).path.exists()
    assert not live.tried.images and "the run goes on" in "".join(live.snapshot()["notes"])


def test_a_changed_dataset_is_named_with_the_weights_to_go_on_from(run, pictures, observer):
    first = run(steps=1).path
    put(pictures / "new.png", caption="a star")
    run(steps=1)
    assert "1 image was added" in observer.text and f"--network_weights {first}" in observer.text
    run(steps=1, seed=TrainSettings.seed + 1)
    assert observer.text.count("--network_weights") == 1

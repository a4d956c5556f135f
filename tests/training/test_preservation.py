from dataclasses import replace

import pytest
import torch

from anima_core.base.errors import AnimaError
from anima_core.base.hashing import key_of
from anima_core.base.toml_file import toml_lines
from anima_core.data.batches import Sample, load_batch
from anima_core.data.sources.triggers import triggers_of
from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.families.profile import Profile
from anima_core.families.prompt_style import PromptStyle
from anima_core.families.supplied_prompts import PRESERVED
from anima_core.interop.run_file import read_run_file
from anima_core.jobs import upgrade
from anima_core.jobs.caching import cache_preserved
from anima_core.methods.lora.settings import LoraSettings, Targets
from anima_core.runs.files import metadata_of
from anima_core.sampling.flow import NoiseSettings
from anima_core.training import range_test
from anima_core.training.callbacks.base import Callback
from anima_core.training.memory.survey import survey
from anima_core.training.objectives.preservation import Preservation
from anima_core.training.objectives.preserved_prompts import preserved_prompts, usual_prompts
from anima_core.training.optim.settings import OptimizerSettings
from anima_core.training.settings import TrainSettings
from anima_core.training.setup import trainable_for

from ..conformance.kit import PLANS, plan
from ..data.test_triggers import dataset_of
from ..helpers import HeldModels
from .kit import DROPOUTS, Failing, logged, same

ON = Preservation(1, ("a blue star on a grey background", "a red circle"), ratio=1)
STRONG, SMALL = replace(ON, weight=20), LoraSettings(4, 4, targets=Targets(blocks="4-5"))


@pytest.fixture
def data(pictures, cache_of, encoder):
    return cache_preserved(cache_of(pictures), ON, HeldModels(encoder=encoder))


class Drift(Callback):
    """Measures how far the result is from the frozen model, on a batch that it has not trained."""

    def __init__(self, data):
        self.data = data

    def on_train_end(self, trainer):
        like = load_batch(self.data, [Sample(0, seed) for seed in range(8)], NoiseSettings(), 16)
        with torch.no_grad(), trainer.evaluating():
            self.value = float(ON.losses(trainer.denoiser, ON.batch_for(self.data, 0, like, 8)).sum())


def test_it_holds_other_prompts_still_while_the_dataset_is_learned(run, data):
    changes = {"data": data, "steps": 10, "optimizer": OptimizerSettings(5e-3), "lora": SMALL}
    plain, held = Drift(data), Drift(data)
    runs = run("plain", callbacks=[plain], **changes), run("held", callbacks=[held], preservation=STRONG, **changes)
    assert 0 < held.value < plain.value / 3
    assert runs[0].losses[:2] == runs[1].losses[:2]  # the second step's has a preservation loss, which is not logged


@pytest.mark.parametrize("names", [("smallest",), pytest.param(tuple(PLANS), marks=pytest.mark.slow)])
def test_every_plan_gives_the_same_bits_and_so_does_resuming(run, data, card, names):
    lora = LoraSettings(2, 2, targets=Targets(blocks="4-5", llm_adapter=True), **DROPOUTS)
    changes = {"data": data, "lora": lora, "preservation": replace(ON, ratio=0.7), "steps": 3}
    run("resumed", stop_at=2, **changes)
    resumed = run("resumed", **changes)
    assert all(same(resumed, run(name, memory=plan(name, 6), **changes)) for name in names)
    assert "blue star" not in str(metadata_of(resumed.path))


@pytest.mark.parametrize(("size", "accumulation"), [(1, 1), (4, 1), (16, 1), (1, 16)])
def test_the_weight_of_a_step_does_not_depend_on_how_many_samples_it_has(data, size, accumulation):
    like, usual = load_batch(data, [Sample(0, 0)] * size, NoiseSettings(), 16), Preservation(2)
    batches = list(filter(None, (usual.batch_for(data, step, like, size * accumulation) for step in range(100))))
    assert sum(float(batch.loss_weights.sum()) for batch in batches) == pytest.approx(200)
    assert sum(len(batch.latents) for batch in batches) == min(15 * size * accumulation, 100 * size)


def test_the_plan_leaves_room_for_gradients_that_wait_for_a_second_pass(data):
    family, base = open_model(miniature.MODEL)
    model, batch = family.skeleton(base), load_batch(data, [Sample(0, 0)], NoiseSettings(), 16)
    with trainable_for(family, model.requires_grad_(False), TrainSettings(lora=SMALL)):
        held, accumulated = (
            survey(family, model, batch, TrainSettings(lora=SMALL, **changes), torch.float32).resident
            for changes in ({"preservation": ON}, {"accumulation": 2})
        )
    assert held == accumulated


def test_a_step_is_skipped_if_only_its_preservation_is_not_finite(run, data):
    entries = logged(
        run(
            data=data,
            lora=SMALL,
            preservation=ON,
            family=Failing(range(5, 7)),
            memory=replace(plan("whole", 6), attention="math"),
        )
    )
    assert [entry["loss"] is None for entry in entries] == [False, True, False]


def test_the_usual_prompts_are_the_captions_without_any_trigger_and_the_built_in_list():
    dataset = dataset_of({"a": ["[trigger], 1girl, hat", "1girl, with Bob"]}, "ann")
    dataset += dataset_of({"b": ["1boy"]}, "bob")
    dataset += dataset_of({"c": ["apron"]}, "ann, maid")
    triggers = triggers_of(dataset)
    prompts = preserved_prompts(triggers, (), usual_prompts(triggers, Profile(PromptStyle())), pytest.fail)
    assert set(prompts) == {"1girl, hat", "1girl, with", "1boy", "apron", "", *PRESERVED}
    assert sum(prompt in PRESERVED for prompt in prompts) == len(PRESERVED) == 4 * prompts.count("1boy")
    assert key_of(upgrade._LISTED) == "2f4c0833038d468a9868806628d97a42"


def test_prompts_with_a_trigger_are_never_preserved():
    notes = []
    triggers = triggers_of(dataset_of({"a": ["hat", "coat"]}, "ann"))
    assert preserved_prompts(triggers, ("a dog", "Ann at home", "[trigger]"), PRESERVED, notes.append) == ["a dog"]
    assert notes[0].startswith("2 of preservation_prompts")
    with pytest.raises(AnimaError, match="Every one of"):
        preserved_prompts(triggers, ("ann",), PRESERVED, notes.append)


def test_without_a_trigger_only_listed_prompts_are_preserved(run, data, encoder, observer, monkeypatch):
    assert [text for text, _ in data.extra_texts] == list(ON.prompts)
    monkeypatch.setattr(range_test, "STEPS", 2)
    unlisted = replace(ON, prompts=())
    data = cache_preserved(data, unlisted, HeldModels(encoder=encoder), observer)
    assert "always on, and nothing is preserved" in observer.text
    changes = {"data": data, "lora": SMALL, "optimizer": OptimizerSettings(auto_rate=True)}
    assert same(run("a", preservation=unlisted, **changes), run("b", **changes))


def run_file(folder, **values):
    files = {"pretrained_model_name_or_path": miniature.MODEL, "qwen3": miniature.TEXT_ENCODER, "vae": miniature.VAE}
    values = files | {"train_data_dir": folder, "resolution": 64, "network_dim": 4, "preservation_weight": 1} | values
    (folder / "run.toml").write_text("\n".join(toml_lines(values)), encoding="utf-8")
    return read_run_file(folder / "run.toml", print)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_prompts_come_from_a_file_as_people_save_it_or_from_a_list(tmp_path, encoding):
    (tmp_path / "keep.txt").write_bytes("# mine\r\n 猫, café \r\n\r\na dog".encode(encoding))
    from_file, listed = (run_file(tmp_path, preservation_prompts=one) for one in ("keep.txt", ["猫, café", "a dog"]))
    assert from_file.settings.preservation == listed.settings.preservation == Preservation(1, ("猫, café", "a dog"))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"preservation_prompts": "gone.txt"}, "preservation_prompts.*gone.txt"),
        ({"preservation_prompts": "empty.txt"}, "empty.txt has no prompt"),
        ({"preservation_prompts": [1]}, "a list of texts"),
        ({"preservation_prompts": "many.txt"}, "100,000 prompts, and the limit is 10,000"),
        ({"preservation_weight": 0, "slider_prompts": "many.txt"}, "slider_prompts has 100,000 prompts"),
        ({"preservation_weight": -1}, "0 or more"),
        ({"network_dim": None}, "a full fine-tune has none"),
    ],
)
def test_bad_settings_are_named(tmp_path, values, message):
    (tmp_path / "empty.txt").write_text("\n")
    (tmp_path / "many.txt").write_text("a dog\n" * 100_000)
    with pytest.raises(AnimaError, match=message):
        run_file(tmp_path, **values)

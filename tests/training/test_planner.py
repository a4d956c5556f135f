"""Choosing a plan, stepping down, and what the plans cost."""

from dataclasses import replace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from anima_core.base.callbacks import QUIET
from anima_core.base.errors import AnimaError
from anima_core.data.media.buckets import Buckets
from anima_core.families.anima.config import AdapterConfig, AnimaConfig
from anima_core.families.anima.dit import AnimaDiT
from anima_core.families.anima.family import ANIMA, Anima
from anima_core.families.generate import generate, sampling_memory
from anima_core.methods.finetune.settings import FineTuneSettings
from anima_core.methods.lora.settings import LoraSettings, Targets
from anima_core.pipeline.prompts import Prompt
from anima_core.runtime import memory
from anima_core.runtime.plans import MemoryPlan
from anima_core.sampling.euler import SampleSettings
from anima_core.training.memory.pace import Pace
from anima_core.training.memory.settings import MemorySettings
from anima_core.training.memory.survey import largest_batch
from anima_core.training.settings import PreviewSettings, TrainSettings
from benchmarks.rig import ours
from benchmarks.rig.counted import as_a_card, counted_peak
from benchmarks.rig.setup import Setup

from ..conformance.kit import PLANS, plan
from ..helpers import Recorder, put
from .kit import ADAPTERS, DROPOUTS, Failing, out_of_memory, same

DEPTH, CPU = 6, torch.device("cpu")


@pytest.mark.parametrize("kind", ADAPTERS)
def test_every_factor_moves_the_same_to_the_bit_under_every_plan(run, card, kind):
    names = PLANS if kind == "lora" else ("whole", "lean", "smallest")
    lora = replace(ADAPTERS[kind], **DROPOUTS)
    first, *others = (run(n, steps=2, batch_size=4, lora=lora, memory=plan(n, DEPTH, precision="bf16")) for n in names)
    assert all(same(first, other) for other in others)
    assert all(tensor.any() for tensor in load_file(first.path).values())


@pytest.mark.parametrize(
    "changes",
    [
        {"lora": LoraSettings(4, 4, targets=Targets(blocks="2-3"))},
        {"lora": LoraSettings(4, 4, targets=Targets(llm_adapter=True, modulation=True))},
        {"accumulation": 2, "previews": PreviewSettings(1, prompts=(Prompt("a star", sample_steps=2),))},
        {"lora": None},
    ],
    ids=["some_blocks", "all_layers", "accumulation_and_previews", "full"],
)
def test_other_runs_are_the_same_under_small_plans(run, card, tmp_path, changes):
    partly = MemorySettings(lean_activations=True, checkpointed_blocks=3, offload_activations=True)
    partly = replace(partly, streamed_blocks=4 if changes.get("lora", True) else None)
    assert same(run("a", memory=plan("whole", DEPTH), **changes), run("b", memory=partly, **changes))
    for picture in (tmp_path / "sample").glob("a-*"):
        assert Image.open(picture).tobytes() == Image.open(picture.with_name("b" + picture.name[1:])).tobytes()


def test_the_plan_is_stated_before_the_first_step_and_follows_the_free_memory(run, card, monkeypatch):
    said = []
    for number, free in enumerate((1e9, 17e6, 12e6, 1e3)):
        monkeypatch.setattr(memory, "free_memory", lambda device, free=10**9 if number == 1 else int(free): free)
        stopper = run(f"{number}", batch_size=4, stop_at=0, memory=MemorySettings(limit_gb=free / 1e9))
        said.append(stopper.text)
    assert "Memory plan: all activations kept. It takes about" in said[0] and "of 1 GB free" in said[0]
    assert "checkpointed" in said[1] and "of 17 MB free" in said[1] and "may not fit" not in said[1]
    assert "streamed from RAM" in said[2] and "may not fit" not in said[2]
    assert "all 6 blocks streamed" in said[3] and "That may not fit" in said[3]


def test_the_plan_leaves_room_for_previews(run):
    previews = PreviewSettings(prompts=(Prompt("a star", width=4096, height=4096),), at_start=False)
    told = run(stop_at=0, previews=previews, memory=MemorySettings(limit_gb=0.1)).text
    assert "That may not fit" in told and "may not fit" not in run(stop_at=0, memory=MemorySettings(limit_gb=0.1)).text


def test_a_cpu_is_not_offered_plans_that_only_move_memory(run):
    assert "Memory plan: all 6 blocks checkpointed. It" in run(stop_at=0, memory=MemorySettings(limit_gb=1e-6)).text


def test_needless_checkpointing_is_pointed_out(run, observer):
    run(steps=1, memory=MemorySettings(gradient_checkpointing=True))
    assert "Left to the planner, the same run would be faster, with all activations kept" in observer.text


def test_the_ladder_keeps_what_is_set_by_hand():
    plans = MemorySettings().plans(4)
    assert plans[:3] == [MemoryPlan(), MemoryPlan(True), MemoryPlan(True, 1)]
    assert plans[-3:] == [MemoryPlan(True, 4, True, streamed) for streamed in (0, 3, 4)]
    assert {p.checkpointed for p in MemorySettings(gradient_checkpointing=False).plans(4)} == {0}
    assert {p.checkpointed for p in MemorySettings("auto", True, checkpointed_blocks=2).plans(4)} == {2}
    assert {p.streamed for p in MemorySettings(streamed_blocks=0).plans(4)} == {0}
    assert not any(
        p.lean or p.offloaded for p in MemorySettings(lean_activations=False, offload_activations=False).plans(4)
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"streamed_blocks": 7}, "blocks_to_swap is 7, but the model has only 6"),
        ({"checkpointed_blocks": -1}, "blocks_to_checkpoint must be 0 or more"),
        ({"gradient_checkpointing": False, "checkpointed_blocks": 2}, "needs gradient_checkpointing"),
        ({"gradient_checkpointing": False, "offload_activations": True}, "Only checkpointed blocks"),
        ({"limit_gb": -1}, "memory_limit_gb must be above 0"),
        ({"attention": "fast"}, "must be one of: auto, flash"),
    ],
)
def test_impossible_settings_are_named(run, changes, message):
    with pytest.raises(AnimaError, match=message):
        run(memory=MemorySettings(**changes))


def failing_backward(velocity):
    velocity.register_hook(out_of_memory)
    return velocity


@pytest.mark.parametrize("fault", [out_of_memory, failing_backward])
def test_out_of_memory_steps_down_and_repeats_the_batch(run, card, observer, fault):
    settings = {"steps": 4, "accumulation": 2, "batch_size": 2, "lora": replace(ADAPTERS["lora"], **DROPOUTS)}
    troubled = run(family=Failing({4, 5, 8, 11}, fault), **settings)
    assert observer.text.count("ran out of memory, so the run goes on") == 4 and "streamed" in observer.notes[-1]
    untroubled = run("b", **settings)
    assert same(troubled, untroubled) and troubled.losses == untroubled.losses


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"retry": False}, "Turn on gradient checkpointing"),
        ({"gradient_checkpointing": False}, "to the planner"),
        ({}, "Free some"),
    ],
)
def test_when_no_plan_is_left_the_error_says_what_to_change(run, settings, remedy):
    family = Failing(range(2, 99), out_of_memory)
    with pytest.raises(AnimaError, match=f"out of memory.*{remedy}"):
        run(family=family, memory=MemorySettings(**settings))
    assert (family.count == 2) == ("retry" in settings)


def test_a_model_that_cannot_be_counted_is_checkpointed(run, observer):
    class Opaque(Anima):
        def velocity(self, model, noisy, *args):
            return super().velocity(model, noisy * bool(noisy.any()), *args)

    assert same(run(family=Opaque()), run("b", observer=Recorder()))
    assert "cannot be counted" in observer.text and "all 6 blocks checkpointed" in observer.text


def test_the_plan_is_for_the_largest_batch_that_will_come(tmp_path, cache_of):
    for name, size in (("a", (128, 128)), ("b", (96, 96)), ("c", (96, 96)), ("d", (96, 96))):
        put(tmp_path / f"mixed/{name}.png", size, "a star")
    data = cache_of(tmp_path / "mixed", buckets=Buckets((128, 128), enabled=True, no_upscale=True, step=32))
    shapes = [largest_batch(data, TrainSettings(batch_size=size), 16).latents.shape for size in (1, 8)]
    assert shapes == [(1, 16, 1, 16, 16), (3, 16, 1, 12, 12)]


def narrow_model(setup):
    config = AnimaConfig(width=256, mlp_width=1024, modulation_rank=32, depth=DEPTH, adapter=AdapterConfig(depth=0))
    with torch.device("meta"):
        model = AnimaDiT(replace(config, adapter=replace(config.adapter, width=64, vocabulary=32000)))
    return setup.filled(model)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in PLANS),
        ("lean", {"lora": ADAPTERS["lokr_dora"]}),
        ("lean", {"lora": None, "fine_tune": FineTuneSettings()}),
        ("checkpointed", {"accumulation": 2}),
    ],
)
def test_the_estimate_is_within_15_percent_of_the_counted_bytes(name, changes):
    setup = Setup(DEPTH, 512)
    model, batch = narrow_model(setup), ours.batch(setup)
    settings = TrainSettings(**{"lora": LoraSettings(8, 8), "memory": plan(name, DEPTH), **changes})
    with as_a_card(), ours.training(model, batch, settings, CPU, setup.dtype) as (planner, trainer):

        def steps():
            for example in (ours.batch(Setup(DEPTH, 16)), batch):
                planner.step(trainer, [example] * settings.accumulation, 1e-4)

        assert planner.costs.peak(planner.plan) == pytest.approx(counted_peak(steps, model, CPU, setup.dtype), rel=0.15)


@pytest.mark.parametrize("together", [False, True])
def test_the_estimate_for_sampling_is_within_15_percent(together):
    setup, texts = Setup(2, 1024), [ours.caption()]
    model, start = narrow_model(setup), setup.latents()
    del model.blocks[2:]
    model.config = replace(model.config, depth=2)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    counted = counted_peak(
        lambda: generate(ANIMA, model, texts, texts, start, SampleSettings(1), setup.dtype, QUIET, together),
        model,
        CPU,
        setup.dtype,
    )
    assert weights + sampling_memory(ANIMA, model, start.shape, setup.dtype, together) == pytest.approx(
        counted, rel=0.15
    )


def test_a_lasting_slowdown_is_warned_of_once(observer):
    pace = Pace(observer.note)
    for kind, seconds in [("small", 30), *[("small", 1), ("large", 4)] * 5, ("small", 9), ("small", 9), ("large", 4)]:
        pace.record(kind, seconds)
    assert not observer.notes
    for kind, seconds in [("small", 9), ("large", 40)] * 9:
        pace.record(kind, seconds)
    assert len(observer.notes) == 1 and "from 1 s to 9 s" in observer.text and "Sysmem Fallback" in observer.text

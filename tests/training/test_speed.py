"""Work that a step does not do, and compiling. Nothing here is timed."""

import os
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from anima_core import Callback, NoiseSettings, OptimizerSettings, Prompt, Source, scan
from anima_core.base.paths import user_cache_folder
from anima_core.data.cache.building import build_cache
from anima_core.data.media.buckets import Buckets
from anima_core.data.sources.captions import CaptionSettings
from anima_core.families.anima.family import ANIMA, Anima
from anima_core.jobs import fitting
from anima_core.methods.lora.settings import LoraSettings, Targets
from anima_core.pipeline.denoiser import Denoiser
from anima_core.runtime import compiling
from anima_core.runtime.compiling import lasting_cache
from anima_core.runtime.counting import ByteCounter
from anima_core.runtime.devices import Backend
from anima_core.training.memory import auto_compile, texts
from anima_core.training.memory.auto_compile import with_compile_decided
from anima_core.training.memory.settings import MemorySettings
from anima_core.training.objectives.preservation import Preservation
from anima_core.training.schedule import Schedule
from anima_core.training.settings import PreviewSettings, TrainSettings
from benchmarks.rig import ours
from benchmarks.rig.setup import Setup

from ..conformance.kit import error, plan
from ..helpers import put
from .kit import ADAPTERS, DROPOUTS, flat, same

CPU, META = torch.device("cpu"), torch.device("meta")


def test_a_lean_block_keeps_at_most_50_kib_for_each_token_at_the_real_width():
    setup = Setup(2, 512, "meta")
    model, batch = ours.dit(setup), ours.batch(setup)
    settings, levels = TrainSettings(lora=LoraSettings(32, 32), memory=plan("lean", 2)), []
    with ours.training(model, batch, settings, META, setup.dtype) as (_, trainer), ByteCounter() as counter:
        for block in model.blocks:
            block.register_forward_hook(lambda *unused: levels.append(counter.live))
        trainer.losses(batch)
    texts_keys_and_values = 2 * 512 * 2048 * 2
    assert 48 < (levels[1] - levels[0] - texts_keys_and_values) / 1024 / setup.tokens <= 49


def matmul_flops(small, name):
    settings = TrainSettings(lora=LoraSettings(4, 4), memory=plan(name, 2))
    with ours.training(small.model, small.batch, settings, CPU, torch.float32) as (_, trainer):
        with FlopCounterMode(display=False) as counter:
            trainer.backward([small.batch])
        return counter.get_total_flops()


def test_a_lean_block_repeats_no_matmul(small):
    assert matmul_flops(small, "whole") == matmul_flops(small, "lean") < matmul_flops(small, "checkpointed")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.seen.append((operation.overloadpacket.__name__, args))
        return operation(*args, **(kwargs or {}))


def test_a_checkpointed_block_does_not_repeat_its_last_matmul():
    setup = Setup(1, 512, "meta")
    model, batch = ours.dit(setup), ours.batch(setup)
    settings = TrainSettings(lora=LoraSettings(32, 32), memory=plan("checkpointed", 1))
    with ours.training(model, batch, settings, META, setup.dtype) as (_, trainer), Operations() as operations:
        trainer.losses(batch).sum().backward()
    weights = [args[2].shape for name, args in operations.seen if name == "addmm_" and not args[2].is_contiguous()]
    assert (weights.count((2048, 8192)), weights.count((8192, 2048))) == (2, 1)


def test_no_value_is_read_before_the_update_is_queued(small, monkeypatch):
    with ours.training(small.model, small.batch, TrainSettings(), CPU, torch.float32) as (planner, trainer):
        planner.step(trainer, [small.batch], 1e-3)
        tolist = torch.Tensor.tolist
        with Operations() as operations:
            monkeypatch.setattr(torch.Tensor, "tolist", lambda x: operations.seen.append(("tolist", ())) or tolist(x))
            planner.step(trainer, [small.batch] * 2, 1e-3)
    waits = ("_local_scalar_dense", "tolist", "nonzero", "equal", "_fused_adamw_")
    assert [name for name, _ in operations.seen if name in waits] == ["_fused_adamw_", "tolist"]


class Counting(Anima):
    def __init__(self):
        self.adapted, self.given_gradients = 0, set()

    def load(self, *args):
        def count(adapter, inputs):
            self.adapted += not inputs[0].is_meta

        def look(block, inputs):
            self.given_gradients |= {x.requires_grad for x in inputs if torch.is_tensor(x)}

        model = super().load(*args)
        model.llm_adapter.register_forward_pre_hook(count)
        model.blocks[0].register_forward_pre_hook(look)
        return model


def test_a_frozen_llm_adapter_runs_once_for_each_caption_and_frozen_inputs_take_no_gradient(run, monkeypatch):
    families = [Counting() for _ in range(3)]
    remembered = run("a", families[0], steps=12, memory=MemorySettings(gradient_checkpointing=True))
    run("b", families[1], steps=12, lora=LoraSettings(4, 4, targets=Targets(llm_adapter=True)))
    monkeypatch.setattr(texts, "MAX_BYTES", 0)
    assert same(remembered, run("c", families[2], steps=12))
    assert [family.adapted for family in families] == [4, 12, 12] and families[0].given_gradients == {False}


@pytest.fixture
def graphs(monkeypatch):
    """Traces and splits the graphs as inductor would get them, without the minutes that making kernels takes."""
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    return counter


def test_one_graph_serves_all_blocks_buckets_and_captions(run, cache_of, tmp_path, graphs, observer, card):
    for number, size in enumerate([(64, 64), (96, 64), (64, 128), (128, 128)]):
        put(tmp_path / f"mixed/{number}.png", size, "a star" + ", red" * number)
    data = cache_of(tmp_path / "mixed", buckets=Buckets((128, 128), enabled=True, no_upscale=True, step=32))
    memory = MemorySettings(checkpointed_blocks=2, offload_activations=True, streamed_blocks=5, attention="flash")
    compiled = run(data=data, steps=4, memory=replace(memory, compile=True))
    assert graphs.frame_count == 1 and "failed" not in observer.text
    assert error(flat(compiled), flat(run("b", data=data, steps=4))) < 1e-3


@pytest.mark.parametrize("int8", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_preservation_at_another_size_and_previews_make_no_further_graph(
    run, cache_of, pictures, graphs, observer, int8
):
    data = cache_of(pictures, buckets=Buckets((128, 128)), captions=CaptionSettings("zuno"))
    previews = PreviewSettings(2, prompts=(Prompt("a", width=32, height=32, sample_steps=1),))
    memory = MemorySettings(compile=True, quantize="int8" if int8 else "off", int8_matmul=int8)
    run(data=data, steps=4, preservation=Preservation(1, ratio=0.5, size=96), previews=previews, memory=memory)
    kinds_of_block = 1 + int8  # the first and the last stay as they are
    assert graphs.frame_count == kinds_of_block and "failed" not in observer.text and "not used" not in observer.text


@pytest.mark.parametrize("name", ["lean", "checkpointed"])
def test_int8_matmuls_give_nearly_the_plain_gradients(run, name, observer):
    plain = replace(plan(name, 6), quantize="int8")
    sgd = OptimizerSettings(0.1, kind="torch.optim.SGD")
    results = [run(str(on), steps=1, optimizer=sgd, memory=replace(plain, int8_matmul=on)) for on in (True, False)]
    ups = ([t for key, t in load_file(one.path).items() if "lora_B" in key] for one in results)
    assert 0 < error(*(torch.cat([t.flatten() for t in own]) for own in ups)) < 0.05 and ": used" in observer.text


def test_on_windows_a_run_says_what_compiling_lacks_before_it_tries(run, graphs, observer, monkeypatch):
    monkeypatch.setattr(compiling, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.delenv("CXX", raising=False)
    run(memory=MemorySettings(compile=True), steps=1)
    assert graphs.frame_count == 0 and "needs Visual Studio's cl.exe" in observer.text


def test_high_noise_takes_the_smallest_copy_that_it_may(pictures, encoder, codec, tmp_path):
    sources = [Source(pictures, Buckets((side, side))) for side in (128, 112, 96, 64)]
    data = build_cache(scan(sources), encoder, codec, tmp_path / "cache")

    def trained(is_on):
        settings = TrainSettings(steps=150, noise=NoiseSettings(smaller_at_high_noise=is_on))
        steps = Schedule(data.dataset.items, settings).load(data, 16, 0, 0)
        return [(float(batch.sigma), batch.images, 8 * batch.latents.shape[-1]) for (batch,) in steps]

    changes = set()
    for (sigma, image, side), (*same_sample, smaller) in zip(trained(False), trained(True), strict=True):
        assert same_sample == [sigma, image]
        changes.add((side, smaller, (sigma > 0.5) + (0.65 <= sigma <= 0.95)))
    assert {one for one in changes if one[0] != one[1]} == {(128, 112, 1), (128, 96, 2), (112, 96, 2)}


def test_the_time_left_counts_all_drawing_from_the_start(run, monkeypatch):
    """A step takes 2 s, and a preview 20 s, which is what its passes would take."""
    now = [0.0]
    prompt = Prompt("a", width=64, height=64, sample_steps=23, scale=1)

    class Clock(Callback):
        said = ()

        def on_log(self, step, values):
            now[0] += 500 if step == 1 else 2

        def on_preview(self, *given):
            now[0] += 20

        def on_time_left(self, seconds):
            self.said = (*self.said, now[0] + seconds)

    monkeypatch.setattr(fitting, "Meter", partial(fitting.Meter, lambda: now[0]))
    run(steps=6, previews=PreviewSettings(4, prompts=(prompt,), at_start=False), callbacks=[clock := Clock()])
    assert clock.said == pytest.approx([now[0]] * 5)


@pytest.mark.parametrize(
    ("asked", "has_triton", "steps", "compiles"),
    [(None, True, 1100, True), (None, True, 900, False), (None, False, 1100, False), (False, True, 1100, False)],
)
def test_a_long_run_compiles_by_itself_unless_it_says_off(monkeypatch, asked, has_triton, steps, compiles):
    monkeypatch.setattr(Backend, "has_triton", lambda backend: has_triton)
    setup, settings = Setup(28, 1024, "meta"), TrainSettings(memory=MemorySettings(compile=asked))
    denoiser = Denoiser(ANIMA, ours.dit(setup), META, setup.dtype)
    assert with_compile_decided(settings, denoiser, ours.batch(setup), steps).memory.compile is compiles


def test_a_resumed_run_compiles_as_its_start_did(run, graphs, observer, monkeypatch):
    monkeypatch.setattr(Backend, "has_triton", lambda backend: True)
    monkeypatch.setattr(auto_compile, "_LEAST_WORK", 5e7)
    assert "compiled" in run(steps=4, stop_at=3).text
    resumed = run(steps=4)
    assert "compiled" in observer.text and same(resumed, run("b", steps=4))
    assert "compiled" not in run("c", steps=1, stop_at=0).text


@pytest.mark.parametrize("earlier", [None, "/tmp/torchinductor_me", "/my/kernels"])
def test_compiled_kernels_go_to_a_lasting_folder_unless_one_is_set(monkeypatch, earlier):
    monkeypatch.setattr(os, "environ", {"TORCHINDUCTOR_CACHE_DIR": earlier} if earlier else {})
    with lasting_cache():
        used = os.environ["TORCHINDUCTOR_CACHE_DIR"]
    assert used == (earlier if earlier == "/my/kernels" else str(user_cache_folder() / "compiled"))
    assert os.environ.get("TORCHINDUCTOR_CACHE_DIR") == earlier


def test_chunked_attention_compiles_to_one_graph(run, graphs, observer):
    compiled, eager = run(memory=MemorySettings(compile=True, attention="math")), run("b")
    assert graphs.frame_count == 1 and "failed" not in observer.text and error(flat(compiled), flat(eager)) < 1e-3


@pytest.mark.parametrize(
    "kind", ["lora", "full", *(pytest.param(k, marks=pytest.mark.slow) for k in ("lokr_dora", "loha"))]
)
def test_every_kind_compiles_to_one_graph_with_its_dropout(run, graphs, observer, kind):
    settings = {"batch_size": 2, "lora": replace(ADAPTERS[kind], **DROPOUTS) if kind in ADAPTERS else None}
    compiled, eager = run(memory=MemorySettings(compile=True), **settings), run("b", **settings)
    assert graphs.frame_count == 1 and "failed" not in observer.text
    assert compiled.losses == pytest.approx(eager.losses, rel=1e-4)


def test_without_a_compiler_the_run_is_eager_and_says_so(run, observer):
    torch._dynamo.reset()
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        assert same(run(memory=MemorySettings(compile=True)), run("b"))
    assert observer.text.count("Compiling failed, so the run goes on without it") == 1


def test_a_backward_graph_that_fails_falls_back_too(run, observer, monkeypatch):
    def compile_badly(forward, **options):
        def fail(grad):
            raise RuntimeError("no kernel image")

        def compiled(*args):
            (result := forward(*args)).register_hook(fail)
            return result

        return compiled

    monkeypatch.setattr(torch, "compile", compile_badly)
    assert same(run(memory=MemorySettings(compile=True)), run("b")) and "no kernel image" in observer.text

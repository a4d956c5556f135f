"""What single GPUs, drivers and versions do, and what a run does about it."""

import math
from dataclasses import replace

import pytest
import torch

from anima_core.data.media.buckets import Buckets
from anima_core.families.anima.family import Anima
from anima_core.families.wan_vae.codec import WanCodec
from anima_core.families.wan_vae.loading import load_vae, vae_dtype
from anima_core.methods.lora.editing import Budget, extracted
from anima_core.runtime import streaming
from anima_core.runtime.devices import pick_device
from anima_core.runtime.memory import capped, free_memory, is_out_of_memory
from anima_core.runtime.precision import compute_dtype
from anima_core.runtime.transfer import ram_like
from anima_core.sampling.unipc import unipc
from anima_core.training.memory.settings import MemorySettings
from anima_core.training.settings import TrainSettings
from anima_core.weights.lazy import Weights
from anima_core.weights.tensor_file import open_weights
from benchmarks.rig import ours
from benchmarks.rig.setup import Setup

from ..conformance.kit import error, expected, plan
from ..helpers import Recorder, put
from ..training.kit import ADAPTERS, DROPOUTS, same
from ..training.test_planner import narrow_model
from .conftest import DEPTH


@pytest.fixture
def buckets(tmp_path, cache_of):
    """Of 16 and of 24 tokens."""
    for number, size in enumerate([(64, 64), (96, 64)]):
        put(tmp_path / f"mixed/{number}.png", size, "a star")
    return cache_of(tmp_path / "mixed", buckets=Buckets((128, 128), enabled=True, no_upscale=True, step=32))


class Watching(Anima):
    """Anima, with a look at each forward pass that is not on the meta device."""

    def __init__(self, look):
        self.look, self.seen = look, []

    def velocity(self, model, noisy, *args):
        self.seen += [] if noisy.is_meta else [self.look(model, noisy)]
        return super().velocity(model, noisy, *args)


def test_the_first_run_under_cuda_malloc_async_ends_well_and_lifts_its_cap(run, simulate):
    vram = simulate("RTX 4090").vram
    family = Watching(lambda model, noisy: vram.is_capped)
    assert run(family=family).path.exists() and all(family.seen) and not vram.is_capped


def test_a_cap_is_known_and_restored_where_pytorch_cannot_read_it(simulate, monkeypatch):
    simulation = simulate("RTX 4090, native")
    monkeypatch.delattr(torch.cuda, "get_per_process_memory_fraction")
    with capped(simulation.device, 2e9):
        with capped(simulation.device, 1e9):
            assert free_memory(simulation.device) == pytest.approx(1e9)
        assert free_memory(simulation.device) == pytest.approx(2e9) == simulation.vram.limit
    assert not simulation.vram.is_capped


def test_a_limit_leaves_out_what_the_host_holds(simulate):
    simulation = simulate("RTX 4090, native")
    simulation.vram.take(4e9)
    with capped(simulation.device, 6e9):
        assert free_memory(simulation.device) == pytest.approx(6e9)


def test_a_mac_attends_in_chunks_that_the_plan_counts(simulate):
    simulation, setup = simulate("Mac"), Setup(6, 640)
    model, batch = narrow_model(setup), ours.batch(setup)
    del model.blocks[2:]
    settings = TrainSettings(memory=plan("lean", 2))
    with ours.training(model, batch, settings, simulation.device, setup.dtype) as (planner, trainer):
        trainer.train_step([ours.batch(Setup(2, 16))], 1e-4)
        simulation.vram.reset_peak()
        trainer.train_step([batch], 1e-4)
        assert planner.costs.peak(planner.plan) == pytest.approx(simulation.vram.peak, rel=0.15)
        assert planner.kernel.name == "math"


@pytest.mark.parametrize("machine", ["GTX 1660", "GTX 1080"])
def test_without_tensor_cores_it_computes_in_fp32_on_16_bit_weights(run, simulate, machine):
    simulate(machine)
    family = Watching(lambda model, noisy: (noisy.dtype, model.blocks[0].mlp.layer1.base.weight.element_size()))
    assert len(run(family=family).losses) == 2 and set(family.seen) == {(torch.float32, 2)}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *(
            (name, torch.float32)
            for name in ("GeForce GTX 1650 Ti", "T550 Laptop GPU", "Quadro T2000", "GeForce MX450")
        ),
        *((name, torch.float16) for name in ("Tesla T4", "Quadro RTX 4000", "TITAN RTX")),
    ],
)
def test_turing_chips_are_told_apart_by_name(simulate, name, dtype):
    assert compute_dtype("auto", simulate("RTX 2060", gpu=f"NVIDIA {name}").device) == dtype


@pytest.mark.parametrize(
    ("gfx", "dtype"),
    [
        *((gfx, torch.float16) for gfx in ("gfx1030", "gfx1032", "gfx1010", "gfx906", "gfx900")),
        *((gfx, torch.bfloat16) for gfx in ("gfx1100", "gfx1201", "gfx90a", "gfx942")),
    ],
)
def test_rdna2_and_older_take_fp16_although_pytorch_reports_bf16(simulate, gfx, dtype):
    device = simulate("RX 6800", gfx=gfx).device
    assert torch.cuda.is_bf16_supported(including_emulation=False) and compute_dtype("auto", device) == dtype


@pytest.mark.parametrize("allocator", ["native", "cudaMallocAsync"])
def test_on_windows_all_that_is_offered_fits_without_spilling(simulate, allocator):
    simulation = simulate("RTX 3050", allocator=allocator)
    simulation.vram.set_fraction(1.0)
    with capped(simulation.device):
        simulation.vram.take(free_memory(simulation.device))
    assert not simulation.vram.has_spilled


def test_on_windows_a_pool_that_outgrows_the_cap_is_trimmed(run, simulate):
    vram = simulate("RTX 3050").vram

    def fragment(model, noisy):
        earlier, vram.reserved = vram.reserved, vram.machine.total
        return earlier

    run(family=(family := Watching(fragment)))
    assert family.seen[1] < 1e9


@pytest.mark.parametrize("lag", [0.01, 1])
def test_a_run_that_is_slow_from_its_first_step_is_reported(run, simulate, observer, lag):
    simulate("RTX 3060", allocator="native").attention_lag = lag
    run(steps=5)
    assert observer.text.count("spilling into RAM") == (lag == 1)


@pytest.mark.parametrize("machine", ["RTX 3060, cuDNN 9.12", "RX 7900"])
def test_a_clip_encodes_in_the_planned_memory_where_convolutions_unfold(simulate, stand_in, monkeypatch, machine):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", machine != "RX 7900")
    monkeypatch.setattr("anima_core.runtime.convolution._UNFOLDED_VALUES", 1 << 16, raising=False)
    weights, pixels = open_weights(stand_in("vae_small")), torch.rand(1, 3, 9, 96, 104) * 2 - 1
    want, simulation = WanCodec(load_vae(weights)).encode(pixels), simulate(machine)
    codec = WanCodec(load_vae(weights, simulation.device, vae_dtype(simulation.device)))
    resident = simulation.vram.allocated
    assert error(codec.encode(pixels), want) < 6e-2
    assert simulation.vram.peak - resident < 1.2 * codec.working_memory(pixels, 1, 1, 0)


@pytest.mark.parametrize("kind", ["image", "video"])
def test_convolutions_in_strips_and_chunked_attention_give_the_recorded_results(simulate, stand_in, monkeypatch, kind):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    monkeypatch.setattr("anima_core.runtime.convolution._UNFOLDED_VALUES", 1 << 16)
    want, simulation = expected("vae_small"), simulate("RX 7900")
    codec = WanCodec(load_vae(open_weights(stand_in("vae_small")), simulation.device))
    assert error(codec.encode(want[f"{kind}.pixels"]), want[f"{kind}.latents"]) < 1e-4
    assert error(codec.decode(want[f"{kind}.latents"]), want[f"{kind}.decoded"]) < 1e-4


@pytest.mark.parametrize("machine", ["RX 6800", "RX 7900", "Mac"])
def test_the_vae_does_not_call_sdpa_there(simulate, stand_in, machine):
    simulation = simulate(machine)
    WanCodec(load_vae(open_weights(stand_in("vae_small")), simulation.device)).encode(torch.zeros(1, 3, 1, 16, 16))
    assert not simulation.attention_calls


def test_pinned_ram_is_released_after_a_run(run, simulate):
    pinned = simulate("RTX 4090, native").pinned
    run(memory=plan("smallest", DEPTH))
    assert pinned.peak > 1e6 and pinned.held == 0


def test_pinned_ram_stays_below_what_windows_allows(simulate):
    simulation = simulate("RTX 3050")
    held = [ram_like(torch.empty(300_000_000, dtype=torch.uint8, device="meta"), simulation.device) for _ in range(20)]
    assert held[0].is_pinned() and not held[-1].is_pinned() and simulation.pinned.peak <= 0.4 * 16 * 2**30


def test_a_model_too_large_to_pin_is_staged_so_that_its_copies_overlap(run, simulate, monkeypatch):
    simulation, memory = simulate("RTX 4090, native"), plan("lean_streamed", DEPTH)
    want, all_pinned = run("b", memory=memory), simulation.pinned.peak
    monkeypatch.setattr(streaming, "MAX_PINNED_BYTES", 0)
    simulation.pinned.peak = simulation.streams.overlapped = 0
    assert same(run(memory=memory), want)
    assert simulation.streams.overlapped and not simulation.streams.blocking
    assert simulation.pinned.peak < all_pinned * 0.85


@pytest.mark.parametrize(
    "is_hit", [lambda q, k: q.shape[2] == 16, lambda q, k: k.shape[2] == 512], ids=["a bucket", "cross-attention"]
)
def test_a_kernel_is_tried_on_the_runs_own_shapes(run, simulate, buckets, observer, is_hit):
    simulation = simulate("RTX 4090, native")
    want = run("b", data=buckets, observer=Recorder())
    simulation.kernel_faults["flash"] = lambda result, q, k: result * (-1 if is_hit(q, k) else 1)
    assert same(run(data=buckets), want)
    assert observer.text.count("Attention is cudnn in place of flash: it gives wrong results") == 1


def test_an_old_cudnn_never_gets_a_backward_pass(run, simulate):
    simulation = simulate("RTX 3060, cuDNN 9.12", allocator="native")
    assert len(run().losses) == 2 and not simulation.fatal_error


def test_training_sums_in_fp32_and_restores_the_hosts_switches(run, simulate, comfyuis_switches):
    def switches(*unused):
        cuda = torch.backends.cuda
        return cuda.fp16_bf16_reduction_math_sdp_allowed(), cuda.matmul.allow_fp16_accumulation

    simulate("RTX 2060", allocator="native")
    run(family=(family := Watching(switches)))
    assert set(family.seen) == {(False, False)} and switches() == (True, True)


def test_an_arc_is_used_like_any_other_gpu(run, simulate, observer):
    simulation = simulate("Arc A770")
    assert pick_device() == simulation.device
    free = free_memory(simulation.device)
    simulation.vram.take(10e9)
    assert 15e9 < free < 17e9 and free_memory(simulation.device) < 7e9
    run(memory=plan("smallest", DEPTH), lora=replace(ADAPTERS["lora"], **DROPOUTS))
    assert simulation.streams.overlapped and "GB free" in observer.text


def test_an_arc_whose_driver_does_not_tell_its_free_memory_has_an_estimate(simulate, monkeypatch):
    def refuse(device):
        raise RuntimeError("The device doesn't support querying the available free memory.")

    device = simulate("Arc A770").device
    monkeypatch.setattr(torch.xpu, "mem_get_info", refuse)
    assert 15e9 < free_memory(device) < 17e9


def test_a_mac_samples_with_unipc_and_extracts_a_lora(simulate):
    gpu = simulate("Mac").device
    x, sigmas = torch.ones(1, 4, device=gpu), torch.tensor([0.9, 0.5, 0.0], device=gpu)  # as ComfyUI hands them over
    assert unipc(lambda x, sigma: x * 0, x, sigmas).cpu().isfinite().all()
    base, tuned = (Weights.of({"a.weight": torch.eye(128) * scale}) for scale in (1, 2))
    assert math.isclose(extracted(base, tuned, Budget(2), gpu).kept, 2 / 128, rel_tol=1e-3)


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "miopenStatusAllocFailed",
        "Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
        "MPS backend out of memory (MPS allocated: 17 GB)",
        "Invalid buffer size: 16.00 GB",
    ],
)
def test_each_library_has_its_own_words_for_a_full_device(message):
    assert is_out_of_memory(RuntimeError(message)) and not is_out_of_memory(RuntimeError("illegal memory access"))


def test_a_full_gpu_steps_down_through_real_allocation_failures(run, simulate, observer):
    vram = simulate("RTX 4090, native").vram
    want, peak = run("b", batch_size=4, observer=Recorder()), vram.peak

    def another_program_starts(model, noisy):
        vram.others = vram.machine.total - 0.6 * peak

    assert same(run(family=Watching(another_program_starts), batch_size=4, memory=MemorySettings()), want)
    assert "ran out of memory, so the run goes on" in observer.text

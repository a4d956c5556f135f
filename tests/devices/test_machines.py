"""What each simulated machine gets, and that a run leaves it as it was."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from anima_core.base.errors import AnimaError, Cancelled
from anima_core.jobs.captioning_files import caption_folder
from anima_core.runtime.attention import choice
from anima_core.runtime.devices import backend_of, use_host
from anima_core.runtime.plans import MemoryPlan
from anima_core.runtime.precision import name_of

from ..captioning.kit import write_tagger
from ..conformance.kit import error, plan
from ..helpers import Recorder, put
from ..simulated import MACHINES
from ..training.kit import Failing, flat
from .conftest import DEPTH
from .kit import planned_train_lora, process_state


def lean(checkpointed, streamed=0):
    return MemoryPlan(lean=True, checkpointed=checkpointed, offloaded=bool(streamed), streamed=streamed)


CHOICES = {
    "RTX 4090": ("bf16", "flash", MemoryPlan()),
    "RTX 4090, native": ("bf16", "flash", MemoryPlan()),
    "RTX 3060": ("bf16", "cudnn", lean(2)),
    "RTX 3060, cuDNN 9.12": ("bf16", "efficient", lean(2)),
    "RTX 3050": ("bf16", "cudnn", lean(28, streamed=8)),
    "RTX 2060": ("fp16", "efficient", lean(28, streamed=8)),
    "GTX 1660": ("fp32", "efficient", lean(28, streamed=12)),
    "GTX 1080": ("fp32", "efficient", lean(25)),
    "RX 6800": ("fp16", "math", lean(0)),
    "RX 7900": ("bf16", "flash", MemoryPlan()),
    "Arc A770": ("bf16", "onednn", lean(0)),
    "Mac": ("bf16", "math", lean(6)),
}


@pytest.mark.parametrize("name", MACHINES)
def test_the_dtype_kernel_and_plan_for_train_lora(simulate, observer, monkeypatch, name):
    def shorter(mix, shape, *rest, trial=choice.trial):
        """4,096 tokens would take a CPU seconds, and no rule that is simulated tells them from 256."""
        return trial(mix, shape._replace(queries=min(shape.queries, 256), keys=min(shape.keys, 256)), *rest)

    monkeypatch.setattr(choice, "trial", shorter)
    machine = simulate(name).machine
    planner, chosen = planned_train_lora(observer.note)
    assert (name_of(planner.dtype), planner.kernel.name, chosen) == CHOICES[name]
    assert len(observer.notes) == 1 and planner.costs.peak(chosen) < machine.total - machine.taken


@pytest.mark.parametrize("name", MACHINES)
def test_the_process_is_restored_after_success_cancel_and_out_of_memory(run, simulate, comfyuis_switches, name):
    want, memory = run("cpu", observer=Recorder()), plan("smallest", DEPTH)
    simulation = simulate(name)
    before = process_state(simulation)

    with pytest.raises(Cancelled):
        run(observer=Recorder(("Training", 1)), memory=memory)
    assert process_state(simulation) == before

    def too_large(velocity):
        simulation.vram.take(10**12)

    with pytest.raises(AnimaError, match="ran out of memory"):
        run(family=Failing(range(99), too_large), memory=memory)
    assert process_state(simulation) == before

    got = run(memory=memory)
    assert process_state(simulation) == before
    assert got.losses == pytest.approx(want.losses, rel=0.02) and error(flat(got), flat(want)) < 0.3


class CautiousHost:
    def compute_dtype(self, device):
        return torch.float32

    def vram_reserve(self):
        return 5e9

    def pinned_limit(self):
        return 1e9

    def allows_async_copies(self, device):
        return device.type == "cuda"

    def trusts_fused_attention(self):
        return False


@pytest.mark.parametrize("name", ["RX 7900", "Arc A770"])
def test_what_a_host_knows_wins(simulate, request, name):
    backend = backend_of(simulate(name).device)
    free, is_amd = backend.free_memory(), name == "RX 7900"
    use_host(CautiousHost())
    request.addfinalizer(lambda: use_host(None))
    assert backend.auto_dtype() == torch.float32 and 4.2e9 < free - backend.free_memory() < 4.7e9
    assert (backend.has_streams, backend.pinned_limit()) == ((True, 1e9) if is_amd else (False, 0))
    assert bool(backend.attention_kernels(training=True)) != is_amd


def test_the_simulation_refuses_what_a_gpu_refuses(simulate):
    gpu = simulate("RTX 2060").device
    x, ram = torch.ones(1, 1, 8, 8, device=gpu), torch.empty(1, 1, 8, 8, pin_memory=True)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(8)
    with pytest.raises(ValueError, match="Allowed range"):
        torch.cuda.set_per_process_memory_fraction(torch.cuda.get_per_process_memory_fraction())
    with pytest.raises(RuntimeError, match="No available kernel"), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        torch.nn.functional.scaled_dot_product_attention(*[x.half()] * 3)
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        ram.copy_(x, non_blocking=True)
    assert ram.isnan().all()
    stream.synchronize()
    assert ram.eq(1).all()


def test_a_tagger_writes_on_a_gpu_what_it_does_on_the_cpu(simulate, tmp_path):
    tagger, images = write_tagger(tmp_path / "tagger", "eva02"), [put(tmp_path / f"{n}/data/a.png") for n in "cg"]
    images[1].write_bytes(images[0].read_bytes())
    caption_folder(images[0].parent, str(tagger), device="cpu")
    simulate("RTX 3060")
    caption_folder(images[1].parent, str(tagger))
    assert images[0].with_suffix(".txt").read_text() == images[1].with_suffix(".txt").read_text()

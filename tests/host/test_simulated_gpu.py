"""The real ComfyUI, started with its own GPU code on a simulated machine."""

import json
import uuid
from dataclasses import asdict

import pytest

from ..devices.test_doctor import QUICK
from ..helpers import draw_pictures
from ..simulated import MACHINES
from . import graphs as g
from .server import Flow

pytestmark = pytest.mark.host
MACHINE = "RTX 3060"


@pytest.fixture(scope="module")
def host(new_host):
    flags = "--highvram", "--fast", "fp16_accumulation", "--reserve-vram", "3", "--disable-pinned-memory"
    host = new_host(flags=flags, machine=MACHINE)
    assert "cudaMallocAsync" in host.log()
    yield host
    host.stop()


def state(host):
    flow = Flow()
    probe = flow.add("ProbeGpuState", nonce=uuid.uuid4().hex)
    return json.loads(host.run(flow).text(probe))


def training(host, name, model=lambda flow, model: model, **settings):
    draw_pictures(host.base / "input" / name, 2)
    flow = Flow()
    models = g.ours(flow, precision="auto")
    settings = {"steps": 2, "previews": g.previews(flow, models, steps=1, at_start=False), **settings}
    return flow, models, g.trained(flow, model(flow, models.model), g.cached(flow, models, name), name, **settings)


def test_the_first_training_ends_well_and_says_what_the_host_keeps_in_vram(host, name):
    flow, models, trained = training(host, name)
    flow.keep(latent=g.ksampler(flow, trained[0], g.prompts(flow, models), steps=1))
    outcome = host.run(flow)
    assert "Attention is cudnn, in bf16" in outcome.text(trained) and outcome["latent"].isfinite().all()
    assert "ComfyUI keeps its own models in VRAM" in outcome.text(trained)
    assert "left out" not in outcome.log and "failed" not in outcome.text(trained)
    assert (state(host)["is_capped"], state(host)["half_sums"]) == (False, [True, True])


def test_cancel_and_a_full_gpu_show_as_what_they_are(host, name):
    def cancel():
        host.wait_for(lambda: (log := host.base / f"output/loras/{name}.log.jsonl").exists() and log.stat().st_size, 60)
        host.call("/interrupt", {})

    def full(flow, model):
        return flow.add("ProbeRunsOutOfMemory", model=model, nonce=0, times=1)[0]

    assert host.run(training(host, name, steps=1000)[0], fails=True, meanwhile=cancel).interrupted
    flow, _, trained = training(host, name + "b", full, steps=4)
    trained.inputs["memory"] = flow.add("AnimaMemorySettings", retry_out_of_memory="off")[0]
    assert "ran out of memory" in host.run(flow, fails=True).error
    assert (state(host)["is_capped"], state(host)["half_sums"]) == (False, [True, True])


def test_the_hosts_flags_win_over_our_own_answers(host):
    answers, machine = state(host), MACHINES[MACHINE]
    assert answers["pinned_limit"] == 0 and answers["dtype"] == "torch.bfloat16"
    assert 0 < machine.total - machine.taken + machine.unreported - 3 * 2**30 - answers["free"] < 0.6e9


@pytest.mark.slow
def test_the_doctor_passes_and_compares_our_network_with_the_hosts(host, narrow_model):
    flow = Flow()
    flow.add("ProbeQuickDoctor", sizes=json.dumps(asdict(QUICK)))
    host.run(flow)
    flow = Flow()
    doctor = flow.add("AnimaDoctor", model=host.add_model("diffusion_models", narrow_model))
    report = host.run(flow).text(doctor)
    assert "This GPU is ready" in report, report
    assert "[ok] forward pass: ours in bf16 differs from ComfyUI's in" in report
    assert f"[ok] ComfyUI's internals: ComfyUI {host.version} has all" in report
    assert "allocator: cudaMallocAsync" in report and "--highvram" in report and str(host.base) not in report

"""A ComfyUI in which an internal is missing or has changed."""

import json
from dataclasses import asdict

import pytest

from ..devices.test_doctor import QUICK
from . import graphs as g
from .server import Flow

pytestmark = pytest.mark.host


@pytest.fixture
def sampling_needs(host):
    def need(module, name):
        flow = Flow()
        flow.add("ProbeNeedMore", feature="SAMPLING", module=module, need=name)
        host.run(flow)

    yield need
    need("comfy.sample", "")


def sampled(sampler, seed):
    flow = Flow()
    models = g.ours(flow)
    flow.keep(latent=sampler(flow, models.model, g.prompts(flow, models), steps=1, seed=seed))
    return flow


@pytest.mark.parametrize(
    ("module", "need"),
    [
        ("comfy.moved_away", "sample"),
        ("comfy.sample", "renamed"),
        ("comfy.sample", "prepare_noise(1)"),
        ("comfy.sample", "prepare_noise(2,dropped_keyword)"),
        ("comfy.model_patcher", "ModelPatcher.renamed_attribute"),
    ],
)
def test_the_node_that_needs_it_fails_and_names_the_version(host, sampling_needs, module, need):
    sampling_needs(module, need)
    error = host.run(sampled(g.euler, 331), fails=True).error
    assert f"does not work in ComfyUI {host.version}, where {module}.{need.partition('(')[0]} is missing" in error
    assert "Update Anima Nodes" in error


def test_the_other_nodes_still_load_encode_and_train(host, sampling_needs, folder, name):
    sampling_needs("comfy.sample", "renamed")
    flow = Flow()
    models = g.ours(flow)
    trained = g.trained(flow, models.model, g.cached(flow, models, name), name, steps=1)
    flow.keep(latent=g.ksampler(flow, trained[0], g.prompts(flow, models), steps=1))
    assert host.run(flow)["latent"].isfinite().all()


@pytest.mark.slow
def test_the_doctor_names_it(host, sampling_needs):
    sampling_needs("comfy.sample", "renamed")
    flow = Flow()
    flow.add("ProbeQuickDoctor", sizes=json.dumps(asdict(QUICK)))
    host.run(flow)
    flow = Flow()
    doctor = flow.add("AnimaDoctor")
    report = host.run(flow).text(doctor)
    assert f"[FAILED] ComfyUI's internals: Sampling from a MODEL does not work in ComfyUI {host.version}" in report
    assert report.count("[FAILED]") == 1

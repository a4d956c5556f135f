"""Memory plans, compiling, 8 bits and sampling's shortcuts, from nodes."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from anima_core.demo import miniature
from anima_core.interop.run_file import read_run_file
from anima_core.training.memory.settings import MemorySettings

from ..conformance.kit import error
from ..helpers import HAS_COMPILER, draw_pictures, random_lora
from ..training.kit import flat, same
from . import graphs as g
from .server import Flow

pytestmark = pytest.mark.host


@pytest.fixture
def train(host, name):
    draw_pictures(host.base / "input" / name, 4)

    def train(suffix, failures=0, loader=None, **memory):
        flow = Flow()
        models = g.ours(flow, **loader or {})
        model = (
            flow.add("ProbeRunsOutOfMemory", model=models.model, nonce=0, times=failures)[0]
            if failures
            else models.model
        )
        options = {"memory": flow.add("AnimaMemorySettings", **memory)[0]} if memory else {}
        training = g.trained(flow, model, g.cached(flow, models, name), name + suffix, **options)
        return host.run(flow).text(training), host.base / f"output/loras/{name}{suffix}.safetensors"

    return train


def test_the_node_states_its_plan_and_steps_down_to_the_same_lora(train):
    (told, usual), (troubled, retried) = train("a"), train("b", failures=2)
    assert "Memory plan: all activations kept. It takes about" in told
    assert troubled.count("ran out of memory, so the run goes on") == 2 and same(usual, retried)


def test_the_smallest_plan_gives_the_same_lora_and_leaves_the_model_alone(host, train):
    before = g.base_sample(host, 5)
    told, smallest = train("a", offload_activations="on", blocks_to_swap=6)
    assert "all 6 blocks streamed" in told and same(smallest, train("b")[1])
    assert torch.equal(g.base_sample(host, 6), before)


def test_every_widget_reaches_the_run_file(host, train):
    before, widgets = g.base_sample(host, 7), {"precision": "bf16", "gradient_checkpointing": "on", "quantize": "int8"}
    widgets |= {"blocks_to_checkpoint": 2, "lean_activations": "on", "offload_activations": "off", "blocks_to_swap": 3}
    widgets |= {"memory_limit_gb": 1.5, "retry_out_of_memory": "off", "attention": "math", "split_attention": True}
    told, result = train("a", loader={"quantize_text_encoder": "fp8"}, **widgets)
    run = read_run_file(result.with_suffix(".run.toml"), pytest.fail)
    assert run.settings.memory == MemorySettings(
        "bf16", True, 2, True, False, 3, 1.5, False, False, None, "math", True, "int8"
    )
    assert run.files.text_quantization == "fp8" and "held in int8" in told and "Attention is math" in told
    assert torch.equal(g.base_sample(host, 8), before)


@pytest.mark.skipif(not HAS_COMPILER, reason="torch.compile needs a C++ compiler")
@pytest.mark.slow
def test_compiling_works_inside_the_host_and_holds_on_to_nothing(host, train, name):
    (told, compiled), flow = train("a", compile=True), Flow()
    counter = flow.add("ProbeTrainedTensors", nonce=name)
    assert host.run(flow).text(counter) == "0"
    assert "blocks are compiled" in told and "failed" not in told
    assert error(flat(compiled), flat(train("b")[1])) < 1e-2


def test_a_fused_fine_tune_says_what_it_needs(host, name):
    draw_pictures(host.base / "input" / name, 2)

    def flow_for(norm):
        flow = Flow()
        models = g.ours(flow)
        options = {
            "memory": flow.add("AnimaMemorySettings", fused_backward_pass=True)[0],
            "optimizer": flow.add("AnimaOptimizerSettings", max_grad_norm=norm)[0],
        }
        flow.add(
            "AnimaFineTune", model=models.model, cache=g.cached(flow, models, name)[0], name=name, steps=2, **options
        )
        return flow

    assert "Set max_grad_norm to 0" in host.run(flow_for(1.0), fails=True).error
    host.run(flow_for(0.0))
    assert (host.base / f"output/diffusion_models/{name}.safetensors").exists()


def test_the_loader_says_when_a_kernel_is_missing(host):
    flow = Flow()
    models = g.ours(flow, attention="sage")
    flow.keep(latent=g.euler(flow, models.model, g.prompts(flow, models)))
    assert "in place of sage: its package is not installed" in host.run(flow).log


def test_a_lora_that_starts_midway_reaches_the_texts_keys(host, name):
    tensors = {key: value for key, value in random_lora(miniature.MODEL).items() if "cross_attn_v_proj" in key}
    save_file(tensors, host.base / f"models/loras/{name}.safetensors")
    flow = Flow()
    models = g.ours(flow)
    texts, off = g.prompts(flow, models), flow.add("CreateHookKeyframe", strength_mult=0.0, start_percent=0.0)
    schedule = flow.add("CreateHookKeyframe", strength_mult=1.0, start_percent=0.4, prev_hook_kf=off[0])
    hook = flow.add("CreateHookLoraModelOnly", lora_name=f"{name}.safetensors", strength_model=1.0)
    hook = flow.add("SetHookKeyframes", hooks=hook[0], hook_kf=schedule[0])
    hooked = {k: flow.add("ConditioningSetProperties", cond_NEW=v, hooks=hook[0])[0] for k, v in texts.items()}
    flow.keep(hooked=g.ksampler(flow, models.model, hooked), plain=g.ksampler(flow, models.model, texts))
    got = host.run(flow)
    assert error(got["hooked"], got["plain"]) > 1e-2


def test_both_loaders_read_a_scaled_fp8_file_alike(host, stock_files, name):
    folder, fp8 = host.base / "models/diffusion_models", torch.float8_e4m3fn
    tensors = load_file(folder / stock_files["model"]) | {"net.scaled_fp8": torch.zeros(2, dtype=fp8)}
    for key in [key for key in tensors if key.startswith("net.blocks.") and key.endswith("layer1.weight")]:
        tensors[key], tensors[key.replace(".weight", ".scale_weight")] = (
            (tensors[key] * 64).to(fp8),
            torch.tensor(1 / 64),
        )
    save_file(tensors, folder / f"{name}.safetensors")
    flow, files = Flow(), stock_files | {"model": f"{name}.safetensors"}
    ours, stock = g.ours(flow, files), g.stock(flow, files)
    texts = g.prompts(flow, ours)
    flow.keep(ours=g.euler(flow, ours.model, texts), stock=g.euler(flow, stock.model, texts))
    for which, models in (("ours", ours), ("stock", stock)):
        flow.add("AnimaSaveCheckpoint", model=models.model, name=f"{name}_{which}")
    got = host.run(flow)
    assert error(got["ours"], got["stock"]) < 1e-4
    assert same(*(host.base / f"output/diffusion_models/{name}_{which}.safetensors" for which in ("ours", "stock")))


def test_a_memory_node_leaves_compiling_to_the_run_only_if_it_says_so(train):
    for suffix, memory, wanted in (("a", {"auto_compile": False}, False), ("b", {"attention": "auto"}, None)):
        run_file = train(suffix, **memory)[1].with_suffix(".run.toml")
        assert read_run_file(run_file, lambda note: None).settings.memory.compile is wanted

from typing import NamedTuple

import pytest
import torch

from anima_core.families.anima.context import adapt
from anima_core.families.anima.family import ANIMA
from anima_core.families.anima.text_encoder import hidden_states, load_qwen3
from anima_core.families.generate import empty_latents, generate
from anima_core.runtime.activations.checkpointing import checkpointed
from anima_core.sampling.euler import SampleSettings

from .kit import TOKENS, Case, encoded, error, expected

CPU = torch.device("cpu")


class Size(NamedTuple):
    case: Case
    qwen3: str
    tolerance: float


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("anima_small", "qwen3_small", 1e-5), id="small"),
        pytest.param(("anima_2b", "qwen3_06b", 1e-4), id="2b", marks=pytest.mark.full_size),
    ],
)
def size(request, stand_in):
    name, qwen3, tolerance = request.param
    return Size(Case(stand_in, name), qwen3, tolerance)


def assert_within(tolerance, *errors):
    print(f"largest error: {max(errors):.1e}")
    assert max(errors) < tolerance


def test_qwen3_states_in_a_batch_of_two_lengths(size, stand_in):
    model, _ = load_qwen3(stand_in(size.qwen3), "cpu")
    got = hidden_states(model, [row["prompt"]["qwen3"] for row in TOKENS[:2]])
    assert_within(size.tolerance, *(error(g, t["qwen_hidden"]) for g, t in zip(got, size.case.texts, strict=True)))


def test_adapter_in_a_batch_of_two_lengths(size):
    rows = adapt(size.case.model.llm_adapter, size.case.texts, CPU, torch.float32)
    for index, got in enumerate(rows):
        want = size.case.want[f"context.{index}"].reshape(-1, got.shape[-1])
        assert_within(size.tolerance, error(got[: len(want)], want))
        assert not got[len(want) :].any()


def test_velocity(size):
    assert_within(size.tolerance, error(size.case.velocity(), size.case.want["velocity"]))


def test_euler(size):
    case, settings = size.case, SampleSettings(steps=4, cfg=4, shift=3, seed=42)
    got = generate(ANIMA, case.model, case.texts[:1], case.texts[1:], empty_latents(ANIMA, 160, 96), settings)
    assert_within(size.tolerance, error(got, case.want["euler"]))


def test_velocity_with_a_lora(size):
    with size.case.with_lora():
        assert_within(size.tolerance, error(size.case.velocity(), size.case.want["velocity_lora"]))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_gradients(size, checkpointing):
    case = size.case
    with case.with_lora() as layers, checkpointed(case.model.blocks if checkpointing else ()):
        case.trainer(layers).backward([case.batch])
        assert_within(1e-4, *case.gradient_errors(layers))


def test_losses_of_three_training_steps(size):
    case = size.case
    with case.with_lora() as layers:
        trainer = case.trainer(layers)
        losses = [trainer.train_step([case.batch], 1e-3).loss for _ in range(3)]
    assert_within(size.tolerance, error(torch.tensor(losses), case.want["losses"]))


@pytest.mark.full_size
def test_empty_and_weighted_prompts(stand_in):
    want, adapter = expected("anima_2b_prompts"), Case(stand_in, "anima_2b").model.llm_adapter
    qwen3, _ = load_qwen3(stand_in("qwen3_06b"), "cpu")
    for name, row in (("empty", TOKENS[2]), ("weighted", TOKENS[3])):
        (hidden,) = hidden_states(qwen3, [row["prompt"]["qwen3"]])
        context = adapt(adapter, [encoded(hidden, row["prompt"])], CPU, torch.float32)[0]
        assert_within(1e-4, error(hidden, want[f"{name}.qwen_hidden"]), error(context, want[f"{name}.context"]))

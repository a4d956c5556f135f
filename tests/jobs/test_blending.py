import json

import pytest
import torch

from anima_core import LoraFile, LoraSettings
from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.families.anima.family import ANIMA
from anima_core.methods.lora.applying import with_adapter
from anima_core.methods.lora.files import open_any_adapter, save_adapter
from anima_core.methods.lora.keys import AdapterFile
from anima_core.methods.lora.strengths import Strengths

from ..conformance.kit import error
from ..helpers import random_adapter

KINDS = {
    "lora": LoraSettings(2, 1),
    "wide": LoraSettings(5, 5),
    "lokr": LoraSettings(2, 2, kind="lokr"),
    "loha": LoraSettings(2, 2, kind="loha"),
    "dora": LoraSettings(2, 2, dora=True),
}


@pytest.fixture(scope="module")
def base():
    return open_model(miniature.MODEL)[1]


@pytest.fixture
def saved(base, tmp_path):
    def saved(kind):
        layers = random_adapter(ANIMA.load(base, "cpu").float(), KINDS[kind])
        file = AdapterFile(kind, layers, metadata={"anima_triggers": json.dumps([f"{kind}_word"])})
        save_adapter(tmp_path / f"{kind}.safetensors", file, ANIMA, "kohya", torch.float32)
        return tmp_path / f"{kind}.safetensors"

    return saved


def change(base, *parts):
    weights = base
    for path, strengths in parts:
        weights = with_adapter(ANIMA, weights, open_any_adapter(path)[0], strengths, print, torch.float32)
    return torch.cat([(weights.read(key).float() - base.read(key).float()).flatten() for key in base.entries])


@pytest.mark.parametrize("other", ["wide", "lokr", "loha", "dora"])
def test_a_blend_equals_its_parts_and_says_where_it_came_from(anima, base, saved, tmp_path, other):
    first, second = saved("lora"), saved(other)
    command = "lora", "blend", f"{first}:0.7:0-2=0.5,mlp=0", f"{second}:-0.4", "--out", "both"
    if other == "dora":
        assert "base model" in anima(*command, status=2).err
        command += "--model", miniature.MODEL
    assert "exact" in anima(*command).out
    blend = LoraFile(tmp_path / "both.safetensors")
    wanted = change(base, (first, Strengths(0.7, "0-2=0.5,mlp=0")), (second, Strengths(-0.4)))
    assert error(change(base, (blend.path, Strengths())), wanted) < 1e-4
    assert blend.usage.triggers == ("lora_word", f"{other}_word")
    assert [one["strength"] for one in json.loads(blend.metadata["anima_blend"])] == [0.7, -0.4]


def test_a_cut_blend_says_what_it_has_lost(anima, base, saved, tmp_path):
    parts = [(saved(kind), Strengths()) for kind in ("lora", "wide")]
    said = anima("lora", "blend", *(path for path, _ in parts), "--rank", 3, "--out", "cut.safetensors").out
    lost = error(change(base, (tmp_path / "cut.safetensors", Strengths())), change(base, *parts)) ** 2
    assert f"lost {lost:.1%}" in said


@pytest.mark.parametrize(("ending", "message"), [(":much", "no number"), (":0", "do nothing"), (":1:99=0", "block 99")])
def test_a_mistake_is_named(anima, saved, ending, message):
    assert message in anima("lora", "blend", f"{saved('lora')}{ending}", "--out", "c", status=2).err

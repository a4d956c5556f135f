from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from anima_core.base.errors import AnimaError
from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.families.anima.family import ANIMA
from anima_core.methods.lora.dropout import Dropout
from anima_core.methods.lora.editing import merged
from anima_core.methods.lora.files import open_adapter
from anima_core.methods.lora.layers import attached, fresh_lora
from anima_core.methods.lora.settings import LoraSettings, Targets
from anima_core.methods.lora.targets import target_paths
from anima_core.methods.lora.updates import DoRAWeights, tensors_of, updated
from anima_core.training.optim.settings import OptimizerSettings
from anima_core.training.settings import OutputSettings
from anima_core.weights.lazy import Weights

from ..conformance.kit import error
from ..helpers import random_adapter, random_lora, with_depth
from .kit import ADAPTERS, DROPOUTS, flat

LAYER = "blocks.0.mlp.layer1"


def layers_of(trained):
    return open_adapter(getattr(trained, "path", trained), ANIMA).layers


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_fresh_adapter_changes_nothing_and_a_trained_one_equals_its_merge(small, kind):
    with attached(small.model, fresh_lora(small.model, ANIMA.default_targets(small.model), ADAPTERS[kind], 0)):
        assert error(small.velocity(), small.want["velocity"]) < 1e-5
    adapter = random_adapter(small.model, ADAPTERS[kind])
    want = small.velocity(ANIMA.load(merged(Weights.of(small.model.state_dict()), adapter, dtype=torch.float32)))
    with attached(small.model, adapter):
        assert error(small.velocity(), want) < 1e-5 < 1e-2 < error(want, small.want["velocity"])


@pytest.mark.parametrize("kind", ["lora", "lokr", "lokr_full", "loha"])
def test_gradients_and_norms_are_those_of_the_dense_change(small, kind):
    with attached(small.model, random_adapter(small.model, ADAPTERS[kind])) as layers:
        layer = layers[LAYER]
        x = torch.randn(2, 5, layer.base.in_features, generator=torch.Generator().manual_seed(0))
        factors, dense = list(tensors_of(layer.inner).values()), x @ updated(layer.base.weight, layer.inner).T
        got, want = (torch.autograd.grad(y.square().sum(), factors) for y in (layer(x), dense))
        assert (
            max(map(error, got, want)) < 1e-4 and error(layer.inner.norm(), layer.inner.delta().norm().detach()) < 1e-5
        )


@pytest.mark.parametrize(("factor", "outer"), [(-1, (64, 32)), (8, (8, 8)), (12, (8, 8)), (128, (64, 16))])
def test_lokr_splits_a_layer_as_lycoris_does(factor, outer):
    model = torch.nn.Sequential(torch.nn.Linear(2048, 8192, device="meta"))
    (update,) = fresh_lora(model, ["0"], LoraSettings(kind="lokr", factor=factor), 0).values()
    assert update.outer.shape == outer and update.shape == (8192, 2048)


def test_dropout_follows_each_items_seed_and_keeps_the_mean():
    x, seeds = torch.ones(200, 50, 8), range(200)
    values, channels = (Dropout(**{name: 0.25}, seeds=seeds).thinned("a", x) for name in ("values", "channels"))
    for dropped in (values, channels):
        assert dropped.mean() == pytest.approx(1, abs=0.05) and dropped.eq(0).float().mean() == pytest.approx(
            0.25, abs=0.04
        )
    assert channels.eq(channels[:, :1]).all() and not values.eq(values[:, :1]).all()
    assert Dropout(layers=0.25, seeds=seeds).presence("a", x).float().mean() == pytest.approx(0.75, abs=0.1)
    assert torch.equal(Dropout(0.25, seeds=[7]).thinned("a", x[:1])[0], values[7])
    assert not torch.equal(Dropout(0.25, seeds=seeds).thinned("b", x), values) and Dropout(0.25).thinned("a", x) is x


def test_an_item_without_a_layers_adapter_gets_the_base_layer(small):
    with attached(
        small.model, random_adapter(small.model, ADAPTERS["dora"]), Dropout(layers=0.5, seeds=range(8))
    ) as layers:
        layer = layers[LAYER]
        x = torch.ones(8, 3, layer.base.in_features)
        plain = layer(x).eq(layer.base(x)).flatten(1).all(1)
    assert torch.equal(plain, ~layer.dropout.presence(LAYER, x).flatten()) and 0 < plain.sum() < 8


def test_each_dropout_reaches_the_run(run):
    results = [run(lora=LoraSettings(4, 4, **change)) for change in ({}, *({name: 0.3} for name in DROPOUTS))]
    assert len({float(flat(result).sum()) for result in results}) == 4


def test_lora_plus_and_rates_and_ranks_by_pattern(run):
    targets = Targets(ranks=((".*mlp.*", 2), (".*k_proj", 0)), rates=((".*cross_attn.*", 1e-4), (".*v_proj", 0)))
    adam = OptimizerSettings(1e-3, eps=1e-16, weight_decay=0)
    layers = layers_of(run(steps=1, optimizer=adam, lora=LoraSettings(4, 4, plus_ratio=8, targets=targets)))
    moved = {path[9:]: (f.rank, float(f.up.abs().max())) for path, f in layers.items() if path.startswith("blocks.1.")}
    assert moved.keys() == {
        *(f"self_attn.{x}_proj" for x in ("q", "output")),
        *(f"cross_attn.{x}_proj" for x in ("q", "v", "output")),
        *("mlp.layer1", "mlp.layer2"),
    }
    assert moved["self_attn.q_proj"] == (4, pytest.approx(8e-3, rel=1e-3))
    assert moved["cross_attn.v_proj"] == (4, pytest.approx(8e-4, rel=1e-3))
    assert moved["mlp.layer1"] == (2, pytest.approx(2 * 8e-3, rel=1e-3))


@pytest.mark.parametrize(
    ("targets", "count", "example"),
    [
        (Targets(), 60, "blocks.5.mlp.layer2"),
        (Targets("attention", "1-2, 5"), 24, "blocks.5.cross_attn.k_proj"),
        (Targets("none", include=("final_layer.linear", ".*mlp.layer1")), 7, "final_layer.linear"),
        (Targets(exclude=(".*attn.*",), include=(r"blocks\.0\.self_attn\.q_proj",)), 13, "blocks.0.self_attn.q_proj"),
        (Targets("mlp", modulation=True), 48, "blocks.0.adaln_modulation_mlp.1"),
        (Targets("none", llm_adapter=True), 20, "llm_adapter.blocks.1.cross_attn.o_proj"),
    ],
)
def test_targets(targets, count, example):
    paths = target_paths(ANIMA, ANIMA.skeleton(open_model(miniature.MODEL)[1]), targets, pytest.fail)
    assert len(paths) == count and example in paths
    assert any("llm_adapter" in path for path in paths) == targets.llm_adapter


def test_modulation_and_the_llm_adapter_train_when_asked(run):
    targets = Targets(modulation=True, llm_adapter=True, include=(".*embedder.*", "final_layer.*"))
    layers = layers_of(run(lora=LoraSettings(4, 4, dora=True, targets=targets, **DROPOUTS), batch_size=4))
    assert len(layers) == 60 + 36 + 20 + 6 and all(update.inner.up.any() for update in layers.values())


def test_mistakes_in_targets_are_named(run, observer):
    run(steps=1, lora=LoraSettings(targets=Targets(exclude=("mlp",))))
    assert "matches mlp. A pattern must match a whole path" in observer.text
    for make, message in (
        (lambda: Targets(exclude=("*mlp",)), "not a regular expression"),
        (lambda: Targets(blocks="3-1"), "rising range"),
        (lambda: run(lora=LoraSettings(targets=Targets(blocks="0-6"))), "blocks are 0 to 5"),
        (lambda: run(lora=LoraSettings(targets=Targets("none"))), "No layer is left"),
    ):
        with pytest.raises(AnimaError, match=message):
            make()


@pytest.mark.parametrize("kind", ["dora", "lokr", "loha"])
def test_max_norm_bounds_every_layer(run, kind):
    def norms(**changes):
        layers = layers_of(run(lora=replace(ADAPTERS[kind], **changes), optimizer=OptimizerSettings(0.05))).values()
        return [float((u.inner if isinstance(u, DoRAWeights) else u).delta().norm()) for u in layers]

    assert max(norms(max_norm=0.1)) == pytest.approx(0.1, rel=1e-3) and max(norms()) > 0.2


@pytest.mark.parametrize("kind", ["lora", "lokr_dora", "loha"])
@pytest.mark.parametrize("from_file", [False, True])
def test_training_starts_from_an_existing_adapter(run, tmp_path, kind, from_file):
    first = run(lora=ADAPTERS[kind], optimizer=OptimizerSettings(0.02))
    lora = (
        LoraSettings(shape_from_start=True, start=first.path)
        if from_file
        else replace(ADAPTERS[kind], start=first.path)
    )
    went_on = run(
        "b", lora=lora, steps=1, optimizer=OptimizerSettings(1e-7), output=OutputSettings(tmp_path, "b", "kohya")
    )
    base = open_model(miniature.MODEL)[1]
    on_merged = run("c", steps=1, base=merged(base, layers_of(first), dtype=torch.float32))
    assert went_on.losses[0] == pytest.approx(on_merged.losses[0], rel=1e-4) != first.losses[0]
    weight = base.read(f"{LAYER}.weight")
    assert error(*(updated(weight, layers_of(one)[LAYER]) - weight for one in (went_on, first))) < 1e-3


def test_a_start_that_does_not_fit_is_refused_and_its_other_layers_are_kept(run, tmp_path, observer):
    save_file(random_lora(miniature.MODEL), start := tmp_path / "start.safetensors")
    with pytest.raises(AnimaError, match=r"LoRA of rank 4 for .* set dim_from_weights"):
        run(lora=LoraSettings(8, start=start))
    got, given = layers_of(run(lora=LoraSettings(4, start=start, targets=Targets("attention")))), layers_of(start)
    assert "12 layers of start.safetensors are not among" in observer.text and got.keys() == given.keys()
    assert error(got[LAYER].delta(), given[LAYER].delta()) < 1e-6


def test_a_start_for_28_blocks_is_remapped_on_40(run, tmp_path, observer):
    shallow, deep = (ANIMA.own_weights(Weights.of(with_depth(load_file(miniature.MODEL), n))) for n in (28, 40))
    start = run(base=shallow, steps=1, lora=LoraSettings(targets=Targets("mlp", "2"))).path
    result = run("b", base=deep, steps=1, lora=LoraSettings(start=start, shape_from_start=True))
    assert "remapped" in observer.text and list(layers_of(result)) == ["blocks.3.mlp.layer1", "blocks.3.mlp.layer2"]

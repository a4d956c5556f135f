import json
import math
import re

import pytest
import torch

from anima_core import AnimaError
from anima_core.interop.importers import import_config

from .configs import (
    density_gap,
    draws,
    layers_of,
    onetrainer,
    rates_of,
    run_of,
    says,
    scale_of,
    shift,
    steps_of,
    written,
)

UNIFORM, NORMAL = draws()


def test_rate_scale_timesteps_and_steps_are_the_tools(tmp_path):
    path = onetrainer(
        tmp_path,
        batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate_scaler="BOTH",
        learning_rate_scheduler="COSINE_WITH_RESTARTS",
        learning_rate_cycles=1.5,
        epochs=40,
        resolution="512,768",
        lora_rank=32,
        lora_alpha=8,
        timestep_distribution="LOGIT_NORMAL",
        noising_bias=0.3,
        noising_weight=0.2,
        timestep_shift=2,
    )
    run = run_of(path)
    assert scale_of(run) == 0.25
    assert steps_of(run, 10) == 40 * 10 * 2 // 4 == 200  # an epoch has each image at one of the resolutions
    theirs = [n / 100 for n in range(100)] + [math.cos(math.pi * 1.5 * n / 100) ** 2 for n in range(100)]
    assert rates_of(run, 200) == pytest.approx([2e-4 * math.sqrt(4) * factor for factor in theirs], abs=4e-6)
    assert density_gap(run, shift(torch.sigmoid(0.3 + 1.2 * NORMAL), 2)) < 0.02


def test_a_preset_gets_the_tools_defaults_and_a_stand_in_for_its_dataset(tmp_path):
    imported = import_config(written(tmp_path / "#p.json", '{"model_type": "ANIMA", "training_method": "LORA"}'))
    run, settings = imported.run, imported.run.settings
    assert (settings.lora.rank, settings.lora.alpha, settings.epochs) == (16, 1, 100)
    assert (settings.optimizer.learning_rate, settings.optimizer.warmup) == (3e-6, 200)
    assert settings.noise.timestep_sampling == "uniform" and run.sources[0].buckets.resolution == (512, 512)
    assert says(imported.to_do, "concepts.json", "not found") and says(imported.to_do, "path/to/images")


@pytest.mark.parametrize(
    ("keys", "sigmas"),
    [
        ({"min_noising_strength": 0.2, "max_noising_strength": 0.7}, shift(0.2 + 0.5 * UNIFORM, 2)),
        (
            {"timestep_distribution": "HEAVY_TAIL", "noising_weight": 1.1},
            shift(1 - UNIFORM - 1.1 * (UNIFORM - torch.sin(math.pi * UNIFORM / 2) ** 2), 2),
        ),
        (
            {"timestep_distribution": "LOGIT_NORMAL", "dynamic_timestep_shifting": True},
            shift(torch.sigmoid(NORMAL), math.exp(0.63)),
        ),
    ],
)
def test_timesteps_that_we_have(tmp_path, keys, sigmas):
    assert density_gap(run_of(onetrainer(tmp_path, timestep_shift=2, **keys)), sigmas) < 0.02


@pytest.mark.parametrize(
    ("keys", "sigmas"),
    [
        ({"timestep_distribution": "COS_MAP"}, 1 - 1 / (torch.tan(math.pi * UNIFORM / 2) + 1)),
        ({"timestep_distribution": "BETA", "noising_weight": 3, "noising_bias": 1}, UNIFORM ** (1 / 3)),
        ({"timestep_distribution": "LOGIT_NORMAL", "max_noising_strength": 0.8}, 0.8 * torch.sigmoid(NORMAL)),
    ],
)
def test_other_timesteps_get_the_nearest_with_its_true_gap(tmp_path, keys, sigmas):
    imported = import_config(onetrainer(tmp_path, **keys))
    stated = float(re.search(r"about ([\d.]+)%", " ".join(imported.differs))[1]) / 100
    assert stated < 0.04 and density_gap(imported.run, sigmas) == pytest.approx(stated, abs=0.015)


@pytest.mark.parametrize(
    ("written_filter", "is_regex", "ours"),
    [
        ("attn1,attn2,ff", False, r"blocks\.\d\.(self_attn|cross_attn|mlp)\..*"),
        ("transformer_block", False, r"blocks\..*"),
        ("", False, r"(?!llm_adapter).*"),
        (
            "attn2.to_k, blocks.1.ff, proj_out",
            False,
            r"blocks\.\d\.cross_attn\.k_proj|blocks\.1\.mlp.*|final_layer.linear",
        ),
        (r"^(?=.*attn)(?!.*to_v).*", True, r"blocks\.\d\.(self|cross)_attn\.(?!v_).*"),
    ],
)
def test_layer_filters_choose_the_same_layers(tmp_path, written_filter, is_regex, ours):
    everything = layers_of(run_of(onetrainer(tmp_path, layer_filter="")))
    chosen = layers_of(run_of(onetrainer(tmp_path, layer_filter=written_filter, layer_filter_regex=is_regex)))
    assert len(everything) == 3 * 16 + 6 and chosen == {path for path in everything if re.fullmatch(ours, path)}


def test_concepts_and_samples_in_their_own_files_read_as_those_inside(tmp_path):
    concepts = [
        {"path": "foxes", "text": {"enable_tag_shuffling": True, "keep_tags_count": 2}, "text_variations": 4},
        {"path": "owls", "enabled": False},
        {
            "path": "held",
            "type": "VALIDATION",
            "image": {"enable_resolution_override": True, "resolution_override": "768x512"},
        },
    ]
    samples = [{"prompt": "a fox", "cfg_scale": 3.5}, {"prompt": "off", "enabled": False}]
    home = tmp_path / "OneTrainer"
    written(home / "training_concepts/concepts.json", json.dumps(concepts))
    written(home / "training_samples/samples.json", json.dumps(samples))
    (home / "foxes").mkdir()
    inside = run_of(onetrainer(home / "training_configs", validation=True, concepts=concepts, samples=samples))
    assert run_of(onetrainer(home / "training_configs", validation=True, concepts=None, samples=None)) == inside
    foxes, held = inside.sources
    assert foxes.folder == home / "foxes" and (foxes.captions.keep_tags, foxes.captions.variants) == (2, 4)
    assert (held.validation_split, held.buckets.resolution, held.buckets.enabled) == (1, (768, 512), False)
    assert [(p.prompt, p.scale, p.seed) for p in inside.settings.previews.prompts] == [("a fox", 3.5, 42)]


def test_balancing_below_1_keeps_how_often_each_image_is_trained(tmp_path):
    counted = {"path": "c", "balancing_strategy": "SAMPLES", "balancing": 30, "concept_stats": {"image_count": 20}}
    concepts = [{"path": "a"}, {"path": "b", "balancing": 0.25}, counted]
    run = run_of(onetrainer(tmp_path, concepts=concepts, save_every=20, save_every_unit="EPOCH"))
    assert [source.repeats * run.settings.epochs for source in run.sources] == [100, 25, 150]
    assert run.settings.epochs / run.settings.saving.every_epochs == 5


def test_a_fine_tune_with_its_optimizer_in_the_remembered_defaults(tmp_path):
    remembered = {"ADAFACTOR": {"weight_decay": 0.03, "stochastic_rounding": True}}
    keys = {"training_method": "FINE_TUNE", "layer_filter": "attn", "optimizer": {"optimizer": "ADAFACTOR"}}
    settings = run_of(onetrainer(tmp_path, optimizer_defaults=remembered, clip_grad_norm=None, **keys)).settings
    assert settings.lora is None and (settings.fine_tune.mlp, settings.fine_tune.self_attn) == (0, None)
    optimizer = settings.optimizer
    assert (optimizer.weight_decay, optimizer.sets_own_rate, optimizer.max_grad_norm) == (0.03, False, 0)


def test_the_ema_forgets_as_fast(tmp_path):
    run = run_of(onetrainer(tmp_path, ema="GPU", ema_decay=0.99, ema_update_step_interval=4))
    assert run.settings.optimizer.ema_decay**4 == pytest.approx(0.99)


def test_what_changes_the_result_and_is_left_out_comes_first(tmp_path):
    lines = import_config(onetrainer(tmp_path, debug_mode=True, offset_noise_weight=0.05)).no_counterpart
    assert lines[0].startswith("offset_noise_weight = 0.05 is left out") and says(lines[1:], "debug_mode")


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"model_type": "FLUX_DEV_1"}, "trains FLUX_DEV_1"),
        ({"training_method": "EMBEDDING"}, "training an embedding"),
        ({"peft_type": "OFT_2"}, "OFT_2"),
        ({"concepts": [{"path": "a", "type": "PRIOR_PREDICTION"}]}, "prior prediction"),
        ({"layer_filter": "resnets"}, "leaves no layer"),
    ],
)
def test_refusals(tmp_path, keys, name):
    with pytest.raises(AnimaError, match=name):
        run_of(onetrainer(tmp_path, **keys))


def test_keys_that_change_the_result_are_not_called_idle(tmp_path):
    optimizer = {"optimizer": "ADAMW_8BIT", "percentile_clipping": 5}
    lines = import_config(onetrainer(tmp_path, multi_gpu=True, optimizer=optimizer)).no_counterpart
    assert says(lines, "multi_gpu", "is left out") and says(lines, "percentile_clipping", "is left out")

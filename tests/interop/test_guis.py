import math
from pathlib import Path

import pytest

from anima_core.data.sources.dataset_keys import DATASET_KEYS
from anima_core.interop.dataset_file import is_run_file
from anima_core.interop.guis.layouts import LAYOUTS
from anima_core.interop.guis.tools import all_tools
from anima_core.interop.run_keys import RUN_KEYS
from anima_core.methods.lora.network_args import NETWORK_KEYS

from .test_problems import LEAST, LORA, MODELS, SUBSET

EASY = """
[[subsets]]
name = "cats"
image_dir = "cats"
num_repeats = 3
random_crop_padding_percent = 0.0
[[subsets]]
image_dir = "held"
is_val = true
[train_mode]
train_mode = "lora"
[general_args.args]
max_train_epochs = 2
sdxl = false
[general_args.dataset_args]
resolution = 768
batch_size = 2
[anima_args.args]
qwen3 = "q"
vae = "v"
[network_args.args]
network_dim = 8
[network_args.args.network_args]
algo = "lokr"
factor = 4
dora_wd = true
preset = ""
[optimizer_args.args]
warmup_ratio = 0.1
[optimizer_args.args.optimizer_args]
weight_decay = "0.05"
betas = "0.9,0.99"
[edm_loss_args.args]
edm2_loss_weighting = false
edm2_loss_weighting_num_channels = 128
"""
SAVED_FORM = {
    "LoRA_type": "Kohya LoKr",
    "anima_checkbox": True,
    "flux1_checkbox": False,
    "anima_qwen3": "q",
    "anima_vae": "v",
    "vae": "of another model",
    "anima_timestep_sampling": "sigmoid",
    "timestep_sampling": "sigma",
    "discrete_flow_shift": 3,
    "train_data_dir": "images",
    "max_resolution": "768,768",
    "epoch": 5,
    "max_train_steps": 0,
    "lr_warmup": 10,
    "optimizer": "Prodigy",
    "optimizer_args": "decouple=True d_coef=2",
    "factor": 8,
    "dora_wd": True,
    "conv_dim": 1,
    "xformers": "sdpa",
    "unet_lr": "0",
    "learning_rate": 1,
    "resume": None,
    "sample_prompts": "a cat --d 3\n\na dog",
    "additional_parameters": "--seed 7 --output_dir C:\\out",
}


def test_the_tables_name_only_keys_that_exist():
    known = RUN_KEYS.known | DATASET_KEYS.known
    assert LAYOUTS.keys() <= {tool.id for tool in all_tools() if tool.recognised_by}
    for tool in all_tools():
        meanings = [meaning for choices in tool.meanings.values() for meaning in choices.values()]
        assert {*tool.defaults, *tool.renamed.values(), *(key for meaning in meanings for key in meaning)} <= known
        arguments = {key for meaning in meanings for key in meaning.get("network_args", ())}
        for rule in (rule for rule in tool.arguments if rule["into"] == "network_args"):
            arguments |= {key.rpartition(":")[2] for key in rule["keys"].split()}
        assert arguments | set(tool.renamed_network_args.values()) <= NETWORK_KEYS.known


@pytest.mark.parametrize("prompts", ["", "\r\n", "# none yet"])
def test_what_kohyas_gui_writes_is_noted(read_config, observer, tmp_path, prompts):
    (tmp_path / "prompt.txt").write_text(prompts)
    idle = "epoch = 2\nnoise_offset_type = 'Original'\nqwen_image_vae_2d = true\nlearning_rate_te = 1e-5\n"
    idle += "train_text_encoder = true\nhuggingface_repo_type = 'model'\ntrain_blocks = 'all'\nfull_fp16 = true\n"
    run = read_config(f"{LEAST}{idle}max_train_steps = 8\nsample_prompts = 'prompt.txt'")
    assert run == read_config(f"{LEAST}max_train_steps = 8")
    assert all(line.split()[0] in observer.text for line in idle.splitlines()) and "no previews" in observer.text


def test_kohyas_saved_form(read_config, observer, tmp_path):
    run = read_config(SAVED_FORM)
    s = run.settings
    assert (s.lora.kind, s.lora.factor, s.lora.dora, s.epochs, s.seed) == ("lokr", 8, False, 5, 7)
    assert (s.optimizer.learning_rate, s.optimizer.warmup, dict(s.optimizer.arguments)["d_coef"]) == (1, 0.1, 2)
    assert (s.noise.timestep_sampling, s.noise.discrete_flow_shift, run.files.vae) == ("sigmoid", 1, Path("v"))
    assert [p.seed for p in s.previews.prompts] == [3, 0] and s.output.folder == Path("C:/out")
    assert run.sources[0].buckets.resolution == (768, 768) and "norms" not in observer.text
    assert is_run_file(tmp_path / "run.json")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"flux1_checkbox": True}, "for Flux"),
        ({"LoRA_type": "LyCORIS/iA3"}, "LoRA_type is 'LyCORIS/iA3', but must be one of: anima"),
        ({"additional_parameters": "--a 'b"}, "every quote closed"),
    ],
)
def test_a_saved_form_that_cannot_run_says_why(refusal, changes, message):
    assert message in refusal(SAVED_FORM | changes)


def test_a_preset_of_lora_scripts(read_config):
    form = (
        f"[metadata]\nname = 'mine'\ntrain_type = 'anima-lora'\n[data]\n{LEAST}network_dim = 16\nnetwork_alpha = 2\n"
        "network_module = 'lycoris.kohya'\nlycoris_algo = 'loha'\nlokr_factor = 4\nrank_dropout = ''\ndora_wd = false\n"
        "learning_rate = '1.0'\noptimizer_type = 'Prodigy'\nprodigy_d_coef = '2.0'\ncame_fixed_decay = true\n"
        "optimizer_args_custom = ['weight_decay=0.1']\npositive_prompts = \"a\\nb\"\nsample_cfg = 5\n"
        "multires_per_image = true\ntarget_res = ['512', '1024']\nui_custom_params = 'seed = 4'\n"
    )
    run = read_config(form + "lora_type = 'LoKr'\nenable_preview = true")
    s = run.settings
    assert (s.lora.kind, s.lora.factor, s.seed, s.optimizer.weight_decay) == ("lokr", 4, 4, 0.1)
    assert s.optimizer.arguments == (("d_coef", 2),)
    assert [(p.prompt, p.scale) for p in s.previews.prompts] == [("a", 5), ("b", 5)]
    assert [one.buckets.resolution for one in run.sources] == [(1024, 1024), (512, 512)]
    plain = read_config(form + "lora_type = 'lora'\nenable_preview = false").settings
    assert (plain.lora.kind, plain.lora.factor, plain.previews.prompts) == ("lora", -1, ())
    assert read_config(form).settings.lora.kind == "loha"
    rs = read_config(form + "lora_type = 'rslora'").settings.lora
    assert rs.alpha / rs.rank == 2 / math.sqrt(16)
    assert read_config(form + "model_train_type = 'anima-finetune'").settings.lora is None


def test_a_job_of_the_standalone_trainer_finds_its_files(read_config, tmp_path):
    (job := tmp_path / "jobs/cat").mkdir(parents=True)
    (job / "dataset.toml").write_text(SUBSET)
    (job / "sample_prompts.txt").write_text("a cat")
    (tmp_path / "global_config.toml").write_text("[model_paths]\nqwen3_path = 'q'\nvae_path = 'v'\n[ui]\ntheme = 'x'")
    run = read_config(
        "gpu_ids = '0'\n[training_arguments]\nsample_every_n_epochs = 1\nfreeze_llm_adapter = true\n"
        "timestep_bias_strategy = 'none'\nfsdp_min_num_params = 9\n[anima_arguments]\n"
        "timestep_sample_method = 'uniform'\ndiscrete_flow_shift = 3\nweighting_scheme = 'logit_normal'",
        "jobs/cat/config.toml",
    )
    s = run.settings
    assert (run.files.vae, run.sources[0].folder, s.previews.prompts[0].prompt) == (Path("v"), Path("images"), "a cat")
    assert (s.noise.timestep_sampling, s.noise.weighting_scheme, s.fine_tune.llm_adapter) == ("sigma", "uniform", 0)


def test_easy_training_scripts_in_any_encoding(read_config):
    run = read_config(EASY)
    s, (cats, held) = run.settings, run.sources
    assert (s.lora.kind, s.lora.factor, s.lora.dora, s.batch_size, s.epochs) == ("lokr", 4, True, 2, 2)
    assert (s.optimizer.warmup, s.optimizer.weight_decay, s.optimizer.betas) == (0.1, 0.05, (0.9, 0.99))
    assert (cats.repeats, cats.validation_split, held.validation_split, held.buckets.resolution[0]) == (3, 0, 1, 768)
    assert (
        read_config(EASY.replace("\n", "\r\n"), "RUN.TOML", "utf-8-sig") == read_config(EASY, encoding="utf-16") == run
    )


def test_the_schedule_classes_of_easy_training_scripts_are_ours(read_config, refusal):
    lines = (
        f"{LEAST}learning_rate = 1e-4\nlr_scheduler = 'rex_(RAWR)'\nlr_scheduler_num_cycles = 3\n"
        "lr_scheduler_type = 'LoraEasyCustomOptimizer.RexAnnealingWarmRestarts.RexAnnealingWarmRestarts'\n"
        "lr_scheduler_args = ['min_lr=1e-5', 'gamma=0.9', 'warmup_steps=5', 'first_cycle_max_steps=99', 'd=0.9']"
    )
    s = read_config(lines).settings.optimizer
    assert (s.schedule, s.cycles, s.warmup, s.cycle_decay, s.min_rate) == ("rex", 3, 15, 0.9, pytest.approx(0.1))
    assert "lr_scheduler_args = ['d=0.5'] is not supported" in refusal(lines.replace("'d=0.9", "'d=0.5"))


def test_a_method_file_of_anima_lora_lies_over_its_base(read_config, refusal, tmp_path, observer):
    (tmp_path / "preprocess.toml").write_text("source_image_dir = 'mine'\ntarget_res = [512, 768]\n")
    (tmp_path / "base.toml").write_text(
        f"{MODELS}{LORA}lr_scheduler = 'cosine'\nresized_image_dir = 'resized'\nchannel_scaling_alpha = 0.5\n"
        "train_adaln = true\nsample_ratio = 1.0\n[general]\n[[datasets]]\n[[datasets.subsets]]\n"
        "image_dir = '{resized_image_dir}'\nrecursive = false\ncache_dir = 'c'"
    )
    method = "network_dim = 32\nuse_shuffled_caption_variants = true\nt_max = 0.9\nlayer_start = 1\nlayer_end = 3\n"
    run = read_config(method + "[variant]\nlabel = 'LoRA'", "methods/lora.toml")
    s, (source,) = run.settings, run.sources
    assert (s.lora.rank, s.optimizer.schedule, s.noise.max_timestep, s.lora.targets.blocks) == (
        32,
        "cosine",
        900,
        "1-2",
    )
    assert (source.folder, source.subfolders, source.buckets.resolution[0]) == (Path("mine"), False, 768)
    assert source.captions.shuffle and s.lora.targets.include and "(channel_scaling_alpha)" in observer.text
    assert read_config(method + "base_config = 'base.toml'") == run
    assert "circle" in refusal("base_config = 'run.toml'") and "not found" in refusal("base_config = 'gone.toml'")
    assert "sample_ratio = 0.5 is not supported" in refusal("base_config = 'base.toml'\nsample_ratio = 0.5")


def test_network_args_of_forks_and_of_the_first_release(read_config, refusal):
    arguments = "network_args = ['train_block_indices=0,2-3', 'preset=anima', 'torch_compile=False'"
    targets = read_config(f"{LEAST}{arguments}]").settings.lora.targets
    assert (targets.blocks, targets.preset) == ("0,2-3", "attention_and_mlp")
    assert "network_reg_dims" in refusal(f"{LEAST}{arguments}, 'mlp_dim=8']")


def test_the_forks_lokr_has_its_own_factor_and_shift(read_config):
    lines = (
        "anima_transformer = 'm'\nqwen = 'q'\nvae = 'v'\ntrain_data_dir = 'i'\nnetwork_module = 'networks.lokr_anima'\n"
    )
    s = read_config(lines).settings
    assert (s.lora.kind, s.lora.factor, s.noise.timestep_sampling, s.noise.discrete_flow_shift) == (
        "lokr",
        8,
        "shift",
        3,
    )
    assert read_config(lines + "network_args = ['lokr_factor=4', 'dropout=undefined']").settings.lora.factor == 4


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("num_processes = 2", "(num_processes), which is not implemented"),
        ("prefer_json_caption = true", "(prefer_json_caption), which is not implemented"),
        ("network_args = ['dora_wd=True', 'wd_on_output=True']", "(wd_on_output), which is not implemented"),
        ("task = 't2v-A14B'\ntimestep_sampling = 'shift'\nmin_timestep = 875", "musubi-tuner rescales it"),
    ],
)
def test_what_changes_the_result_is_not_called_idle(read_config, observer, lines, words):
    read_config(LEAST + lines)
    assert words in observer.text

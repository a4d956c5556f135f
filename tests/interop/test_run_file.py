import re
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.torch import save_file

from anima_core.base.errors import AnimaError
from anima_core.demo import miniature
from anima_core.interop.run_file import read_run_file, write_run
from anima_core.interop.run_keys import RUN_KEYS
from anima_core.methods.lora.network_args import NETWORK_KEYS
from anima_core.methods.lora.settings import LoraSettings, Targets
from anima_core.training.memory.settings import MemorySettings
from anima_core.training.run import Run

from ..helpers import ROOT, random_lora

LEAST = "qwen3 = 'q'\nvae = 'v'\ntrain_data_dir = 'images'\n"
LORA = "network_module = 'networks.lora_anima'\nnetwork_train_unet_only = true\n"


@pytest.fixture
def read(tmp_path, observer):
    def read(text, encoding="utf-8"):
        (tmp_path / "run.toml").write_bytes(text.encode(encoding))
        return read_run_file(tmp_path / "run.toml", observer.note)

    return read


def test_absent_hyperparameters_take_sd_scripts_defaults(read, observer):
    s = read(LEAST + LORA).settings
    assert (s.lora, s.steps, s.noise.timestep_sampling) == (LoraSettings(4, 1), 1600, "sigmoid")
    assert (s.optimizer.learning_rate, s.optimizer.betas, s.optimizer.max_grad_norm) == (2e-6, (0.9, 0.999), 1)
    assert not observer.notes


def test_keys_may_be_in_any_section_and_the_file_in_any_encoding(read):
    text = f"[model]\n{LEAST}[net]\n{LORA}network_dim = 32\n[a.b]\nresolution = '768,512'\noutput_dir = 'D\\é'\n"
    run = read(text)
    assert (run.settings.lora.rank, run.sources[0].buckets.resolution) == (32, (768, 512))
    assert run.settings.output.folder == Path("D/é")
    assert read(text.replace("\n", "\r\n"), "utf-16") == read(text, "utf-8-sig") == run


def test_what_cannot_matter_is_noted(read, observer):
    assert read(LEAST + "sdpa = true\nflip_aug = false\n").settings.lora is None
    assert "No effect from sdpa" in observer.text and "full fine-tune" in observer.text
    read(LEAST + "network_dim = 8\n")
    assert "Qwen3 stays frozen" in observer.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("learning_rte = 1", "Did you mean 'learning_rate'"),
        ("learning_rate = 'fast'", "learning_rate is 'fast', but must be a number"),
        ("learning_rate = nan", "must be a number"),
        ("max_train_steps = 0", "at least 1"),
        ("network_dim = 1.5", "a whole number"),
        ("timestep_sampling = 'odd'", "one of: sigmoid"),
        ("dataset_class = 'os.system'", "dataset_class = 'os.system' is not supported"),
        ("optimizer_type = 'os.system'", "No other class is imported"),
        ("lr_scheduler_type = 'os.system'", "may not name Python code"),
        ("network_module = 'os'", "one of: networks.lora_anima"),
        ("optimizer_args = ['amsgrad=__import__(\"os\")']", "amsgrad must be True or False"),
        ("optimizer_args = ['d_coef=2']", "AdamW has no argument 'd_coef'"),
        ("optimizer_args = ['betas=0.9']", "betas=0.9,0.99"),
        ("optimizer_type = 'CAME'\noptimizer_args = ['betas=0.9,0.99']", "betas of 3 numbers"),
        ("optimizer_type = 'Lion'\nuse_8bit_adam = true", "different optimizers"),
        ("network_args = ['rank_droput=0.1']", "in network_args, unknown key.*Did you mean 'rank_dropout'"),
        ("network_args = ['algo=dylora']", "one of: lora, lokr, loha"),
        ("network_args = ['network_reg_dims=.*mlp.*']", "patterns with their values"),
        ("network_args = ['exclude_patterns=[.*mlp.*]']", "in quotes"),
        ("network_args = ['verbose']", "name=value"),
        ("dim_from_weights = true", "needs network_weights"),
        ("learning_rate = 0", "above 0"),
        ("min_timestep = 800\nmax_timestep = 200", "below max_timestep"),
        ("save_every_n_steps = -1", "above 0"),
        ("resume = 'out/last-state'", "resumes by itself"),
        ("wandb_api_key = 'secret'", "wandb_api_key is not supported"),
        ("output_name = '../x'", "cannot be a file name"),
        ("resolution = 1000", "multiples of 16"),
        ("seed = 1\n[other]\nseed = 2", "set twice"),
        ("run_file_version = 99", "newer"),
        ("seed =\xa01", "no-break spaces"),
        ("```toml", "The line is '```toml'"),
        ('output_dir = "C:\\Users\\me"', "single quotes"),
        ('output_dir = "C:\\temp\\new"', "single quotes"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(read, line, message):
    with pytest.raises(AnimaError, match=rf"run\.toml.*{message}"):
        read(f"{LEAST}{line}\n")


def test_a_dataset_file_inherits_level_by_level(read, tmp_path):
    (tmp_path / "near").mkdir()
    (tmp_path / "data.toml").write_text(
        "[general]\nnum_repeats = 2\n[[datasets]]\nresolution = 256\nbatch_size = 3\n"
        "[[datasets.subsets]]\nimage_dir = 'near'\n[[datasets.subsets]]\nimage_dir = 'b'\nnum_repeats = 5\n"
    )
    first, second = read(LEAST + "dataset_config = 'data.toml'\ncaption_dropout_rate = 0.1\nresolution = 512\n").sources
    assert (first.folder, first.repeats, second.repeats) == (tmp_path / "near", 2, 5)
    assert (second.buckets.resolution, second.batch_size, second.caption_dropout) == ((256, 256), 3, 0.1)


def test_a_written_run_file_reads_back_as_the_same_run(read, cache_of, pictures, tmp_path):
    run = read(
        f"{LEAST}{LORA}output_dir = '{tmp_path}'\noutput_name = 'v1.5 初音'\nmax_train_epochs = 3\n"
        "lr_warmup_steps = 0.1\n"
        "optimizer_args = ['betas=(0.8, 0.9)', 'weight_decay=0']\nmixed_precision = 'no'\nlora_key_style = 'kohya'\n"
    )
    data = cache_of(pictures, repeats=2, caption_dropout=0.1)
    write_run(tmp_path / "v1.5 初音.safetensors", Run.on_cache(data, run.files, run.settings))
    again = read_run_file(tmp_path / "v1.5 初音.run.toml", pytest.fail)
    assert (again.settings, again.sources, again.cache_folder) == (run.settings, data.dataset.sources, data.folder)


BUSY = r"""
network_module = 'lycoris.kohya'
network_dropout = 0.1
scale_weight_norms = 2
network_weights = '/a/start.safetensors'
base_weights = ['/a/one.safetensors', '/a/two.safetensors']
base_weights_multiplier = [0.5]
network_args = [
  'algo=lokr', 'factor=8', 'dora_wd=true', 'rank_dropout=0.2', 'loraplus_unet_lr_ratio=4', 'loraplus_lr_ratio=2',
  'train_llm_adapter=True', 'blocks=3, 5', "exclude_patterns=['.*\\.mlp\\..*', 'a b']", 'include_patterns=.*final.*',
  'network_reg_dims=blocks.\d{1,2}.self.*=8, .*(?=mlp).*=2', 'network_reg_lrs=.*llm_adapter.*=5e-5',
]
optimizer_type = 'prodigyopt.Prodigy'
optimizer_args = ['decouple=True weight_decay=0.01 betas=(0.9, 0.99)', 'd_coef=2', 'growth_rate=inf']
lr_scheduler = 'cosine_with_restarts'
lr_scheduler_num_cycles = 3
ema_decay = 0.99
loss_type = 'huber'
max_timestep = 900
save_every_n_epochs = 2
save_every_n_steps = 0
sample_prompts = 'prompts.txt'
sample_every_n_steps = 5
validate_every_n_steps = 7
logging_dir = '/a/logs'
metadata_author = 'me "too"'
metadata_caption_words = false
"""


def test_sd_scripts_keys_reach_the_settings(read, tmp_path):
    (tmp_path / "prompts.txt").write_text("a cat --d 3")
    run = read(LEAST + BUSY)
    s = run.settings
    targets = Targets(
        blocks="3, 5",
        llm_adapter=True,
        exclude=(r".*\.mlp\..*", "a b"),
        include=(".*final.*",),
        ranks=((r"blocks.\d{1,2}.self.*", 8), (".*(?=mlp).*", 2)),
        rates=((".*llm_adapter.*", 5e-5),),
    )
    want = LoraSettings(4, 1, "lokr", True, 8, dropout=0.1, rank_dropout=0.2, plus_ratio=4, max_norm=2, targets=targets)
    assert s.lora == replace(want, start=Path("/a/start.safetensors"))
    assert (s.optimizer.kind, s.optimizer.betas, s.optimizer.weight_decay) == ("prodigy", (0.9, 0.99), 0.01)
    assert dict(s.optimizer.arguments) == {"d_coef": 2, "decouple": True, "growth_rate": float("inf")}
    assert (s.saving.every_steps, s.saving.every_epochs, s.tracking.trackers) == (None, 2, "tensorboard")
    assert [strength for _, strength in run.files.merged] == [0.5, 1] and s.previews.prompts[0].seed == 3


@pytest.mark.parametrize(
    "lines",
    [
        BUSY,
        "network_module = 'networks.loha'\noptimizer_type = 'CAME'\nnetwork_args = ['preset=attn-only', 'blocks=4']",
        "learning_rate = 0\nmlp_lr = 1e-5\nfull_bf16 = true\noptimizer_type = 'adafactor'\nlog_with = 'all'",
    ],
)
def test_every_setting_survives_being_written(read, cache_of, pictures, tmp_path, lines):
    (tmp_path / "prompts.txt").write_text("a cat --d 3")
    run, data = (
        read(f"{LEAST}output_dir = '{tmp_path}'\n{lines}"),
        cache_of(pictures, validation_split=0.25, validation_seed=3),
    )
    write_run(tmp_path / "a.safetensors", Run.on_cache(data, run.files, run.settings))
    again = read_run_file(tmp_path / "a.run.toml", print)
    assert (again.settings, again.files.merged, again.sources) == (run.settings, run.files.merged, data.dataset.sources)


def test_settings_that_nothing_reads_do_not_make_another_run(anima, run_file):
    anima("train", run_file())
    idle = "huber_c = 0.3\nlr_scheduler_num_cycles = 4\nvalidation_seed = 1\nmlp_lr = 0\nfull_bf16 = true"
    said = anima("train", run_file(idle)).err
    assert "already finished" in said and "No effect from mlp_lr, full_bf16" in said


def test_base_weights_are_merged_before_training(anima, run_file, tmp_path):
    save_file(random_lora(miniature.MODEL), "style.safetensors")
    anima("train", run_file("base_weights = 'style.safetensors'\nbase_weights_multiplier = 0.5"))
    options = ["--strength", 0.5, "--precision", "fp16", "--out", "m.safetensors"]
    anima("lora", "merge", "style.safetensors", "--model", miniature.MODEL, *options)
    (file := run_file()).write_text(file.read_text().replace(str(miniature.MODEL), "m.safetensors"))
    assert "already finished" in anima("train", file).err
    assert "the base model changed" in anima("train", run_file()).err


def test_the_manuals_table_says_what_happens_to_every_key():
    rows = re.findall(r"^\| (.+?) \| (Honoured|Noted|Refused)", (ROOT / "docs/sd-scripts.md").read_text("utf-8"), re.M)
    listed = {(key, fate) for keys, fate in rows for key in re.findall(r"`(\w+)`", keys)}
    fates = (
        (key, fate)
        for keys in (RUN_KEYS, NETWORK_KEYS)
        for fate, names in (("Honoured", keys.fields), ("Noted", keys.why_idle()), ("Refused", keys.unsupported))
        for key in names
    )
    assert listed == set(fates)


def test_the_manuals_recipes_are_run_files(read, observer, tmp_path):
    (tmp_path / "prompts.txt").write_text("a prompt")
    page = (ROOT / "docs/training.md").read_text("utf-8")
    shared, *recipes, preserving = re.findall(r"```toml\n(.*?)```", page, re.S)
    (tmp_path / "keep.txt").write_text("a prompt")
    assert read(shared + preserving + recipes[0]).settings.preservation.prompts == ("a prompt",)
    assert [read(shared + recipe).settings.output.name for recipe in recipes] == ["my_character", "my_style"]
    assert not observer.notes


def test_the_manuals_other_kinds_of_run_are_run_files(read, observer):
    page = (ROOT / "docs/extensions.md").read_text("utf-8")
    models = "pretrained_model_name_or_path = 'a'\nqwen3 = 'b'\nvae = 'c'\n"
    text, prompts, pairs, control = (
        read(models + one).settings for one in re.findall(r"```toml\n(.*?)```", page, re.S)
    )
    assert text.text_encoder.beside and prompts.slider.uses_prompts and pairs.slider.pairs and control.lllite
    assert not observer.notes


@pytest.mark.parametrize(
    ("lines", "want"),
    [
        ("", {}),
        ("xformers = true\nsplit_attn = true", {"attention": "xformers", "split_attention": True}),
        ("xformers = true\nattn_mode = 'flash'", {"attention": "flash_attn"}),
        ("attn_mode = 'torch'\nattention = 'cudnn'\nfp8_base = true", {"attention": "cudnn"}),
        ("unsloth_offload_checkpointing = true\ncpu_offload_checkpointing = false", {"offload_activations": True}),
        ("blocks_to_swap = 0\ngradient_checkpointing = false", {"streamed_blocks": 0, "gradient_checkpointing": False}),
        ("fp8_scaled = true\ntorch_compile = true\nmemory_limit_gb = 0", {"quantize": "fp8", "compile": True}),
        ("fused_backward_pass = true\nfp8_scaled = false\nblocks_to_checkpoint = 3", {"checkpointed_blocks": 3}),
    ],
)
def test_memory_keys_mean_what_they_do_in_sd_scripts(read, lines, want):
    assert read(f"{LEAST}network_dim = 4\n{lines}\n").settings.memory == MemorySettings(**want)

from pathlib import Path

import pytest

from anima_core.adapters.lora import LoraSettings
from anima_core.errors import AnimaError
from anima_core.formats.run_file import read_run_file, write_run_file

LEAST = "qwen3 = 'q'\nvae = 'v'\ntrain_data_dir = 'pictures'\n"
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
    assert read(LEAST + "xformers = true\nflip_aug = false\n").settings.lora is None
    assert "No effect from xformers" in observer.text and "full fine-tune" in observer.text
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
    write_run_file(tmp_path / "v1.5 初音.safetensors", run.files, data, run.settings)
    again = read_run_file(tmp_path / "v1.5 初音.run.toml", pytest.fail)
    assert (again.settings, again.sources, again.cache_folder) == (run.settings, data.dataset.sources, data.folder)

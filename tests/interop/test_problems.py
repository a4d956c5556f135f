import pytest

from anima_core.base.spelling import near_key
from anima_core.interop.dataset_file import read_dataset
from anima_core.interop.run_keys import RUN_KEYS

MODELS = "qwen3 = 'q'\nvae = 'v'\n"
LEAST = MODELS + "train_data_dir = 'images'\n"
LORA = "network_module = 'networks.lora_anima'\nnetwork_train_unet_only = true\n"
SUBSET = "[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'images'\n"


def test_one_message_lists_every_problem_once(refusal, tmp_path, observer):
    (tmp_path / "prompts.txt").write_text("a --w wide\nb\nc --zz 1")
    (tmp_path / "set.toml").write_text(
        f"[general]\ncolor_aug = true\n{SUBSET}num_repeats = -1\ncaption_dropout_rate = 2\n"
        "[[datasets.subsets]]\nkeep_tokns = 1\nresolution = 1000"
    )
    causes = {
        "learning_rte = 1": "Did you mean 'learning_rate'",
        "epochs = 3": "Write max_train_epochs",
        "rank_dropout = 0.1": "belongs in network_args",
        "seed = 'x'": "seed is 'x'",
        "network_dim = 0": "network_dim) must be at least 1",
        "network_alpha = -1": "network_alpha) must be above 0",
        "max_train_steps = 0": "max_train_steps must be at least 1",
        "min_timestep = 9\nmax_timestep = 3": "below max_timestep",
        "sigmoid_scale = 0": "sigmoid_scale must be above 0",
        "weighted_captions = true": "weighted_captions = True is not supported",
        "optimizer_type = 'Nope'\noptimizer_args = ['d_coef=2']": "optimizer_type is 'Nope'",
        "network_args = ['algo=x', 'blocks=z']": "in network_args, algo is 'x'",
        "sample_prompts = 'prompts.txt'": "prompts.txt: Line 1: width is 'wide'",
        "dataset_config = 'set.toml'\nqwen3 = 'q'\nsdpa = true": "set.toml: color_aug = True",
    }
    more = ["'z' is not a block", "Line 3: --zz", "needs vae", "Repeats must be", "Caption dropout must"]
    more += ["Did you mean 'keep_tokens'", "needs an image_dir", "multiples of 16"]
    head, *lines = refusal("\n".join(causes)).splitlines()
    wanted = [*causes.values(), *more]
    assert [sum(cause in line for line in lines) for cause in wanted] == [1] * len(wanted)
    assert head.endswith(f"run.toml has {len(wanted)} problems:") and not observer.notes


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("learning-rate", "learning_rate"),
        ("LearningRate", "learning_rate"),
        ("network_alhpa", "network_alpha"),
        ("networkdim", "network_dim"),
        ("max_train_epoch", "max_train_epochs"),
        ("save_every_epochs", "save_every_n_epochs"),
        ("grad_accumulation_steps", "gradient_accumulation_steps"),
        ("caption_dropout", "caption_dropout_rate"),
        ("shuffle_captions", "shuffle_caption"),
        ("lora_type", None),
        ("min_train_steps", None),
        ("min_grad_norm", None),
        ("vae_lr", None),
        ("model_train_type", None),
        ("checkpointing_epochs", None),
        ("base_config", None),
        ("rate", None),
        ("", None),
    ],
)
def test_a_near_key_is_suggested_only_if_it_could_mean_the_same(typed, meant):
    assert near_key(typed, RUN_KEYS.known) == meant


@pytest.mark.parametrize(
    "lines",
    [
        f"{SUBSET}network_multiplier = -1",
        "network_multiplier = -1",
        "color_aug = true",
        "weighted_captions = true",
        "resume = 'state'",
        "use_repa = true",
        "network_args = ['train_norm=True']",
    ],
)
def test_a_key_that_changes_what_is_learned_is_never_to_be_removed(refusal, lines):
    message = refusal(LEAST + LORA + lines).partition("run.toml")[2]
    assert "would learn something else" in message and "remov" not in message.lower()


def test_a_key_that_does_not_may_be_and_a_secret_is_not_shown(refusal):
    message = refusal(LEAST + "wandb_api_key = 'hush'")
    assert message.endswith("Remove it.") and "hush" not in message


@pytest.mark.parametrize(
    ("lines", "kind"),
    [
        (LEAST + "token_string = 'cat'", "textual inversion"),
        (LEAST + LORA + "train_inpainting = true", "inpainting"),
        (LEAST + "model_train_type = 'sdxl-lora'", "SDXL"),
        ("network_module = 'networks.lora'", "Stable Diffusion"),
        ("clip_l = 'c'\nt5xxl = 't'\nnetwork_module = 'networks.lora_flux'", "Flux"),
        (LEAST + "use_easycontrol = true", "EasyControl"),
    ],
)
def test_training_that_we_lack_is_refused_by_name_and_alone(refusal, lines, kind):
    message = refusal("misspelt = 1\n" + lines)
    assert kind in message and "misspelt" not in message


@pytest.mark.parametrize("in_subset", [False, True])
@pytest.mark.parametrize(("masked", "are_masks"), [("", True), ("true", True), ("false", False)])
def test_masked_loss_says_whether_a_folder_holds_masks(read_config, observer, in_subset, masked, are_masks):
    data = SUBSET if in_subset else "train_data_dir = 'images'\n"
    run = read_config(f"{MODELS}{LORA}{masked and 'masked_loss = ' + masked}\n{data}conditioning_data_dir = 'edges'")
    assert bool(run.sources[0].pictures.mask_folder) == are_masks
    assert ("masked_loss" in observer.text) == (masked != "true")


def test_a_dataset_file_alone_names_masked_loss_too(tmp_path, observer):
    (tmp_path / "set.toml").write_text(SUBSET + "conditioning_data_dir = 'edges'")
    read_dataset(tmp_path / "set.toml", observer.note, {})
    assert "masked_loss is not set" in observer.text


def test_our_own_run_files_still_mean_masks(read_config, observer):
    run = read_config(f"run_file_version = 1\n{LEAST}conditioning_data_dir = 'masks'")
    assert run.sources[0].pictures.mask_folder and "masked_loss" not in observer.text


@pytest.mark.parametrize("name", ["x.safetensors", "x.SafeTensors", "x.ckpt", "x.safetensors.safetensors"])
def test_an_output_name_may_have_the_files_suffix(read_config, name):
    assert read_config(f"{LEAST}output_name = '{name}'").settings.output.name == "x"


def test_a_run_that_was_saved_with_the_suffix_twice_is_still_found(anima, run_file, monkeypatch):
    with monkeypatch.context() as released:
        released.setattr("anima_core.training.settings.run_name", str)
        result = anima("train", run_file(), "--output_name", "x.safetensors").out
    again = anima("train", run_file(), "--output_name", "x.safetensors")
    assert result.strip().endswith("x.safetensors.safetensors") and again.out == result
    assert "from step 3 to 4" in anima("train", run_file(), "--output_name", "x", "--max_train_steps", "4").err

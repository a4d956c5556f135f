"""Dropping a run file or another trainer's config on the canvas."""

import json
from dataclasses import replace

import pytest
from safetensors.torch import save_file

from anima_core.demo import miniature
from anima_core.interop.run_file import read_run_file
from tools.workflows.schema import WIDGET_TYPES, inputs_of

from ..helpers import ROOT, draw_pictures, put, random_lora
from ..interop.importers.configs import edited, pipe, toolkit
from .graphs import MINIATURE

pytestmark = pytest.mark.host
MODELS = """
pretrained_model_name_or_path = 'D:\\models\\{model}'
qwen3 = "/workspace/{text_encoder}"
vae = "{vae}"
""".format(**MINIATURE | {"vae": MINIATURE["vae"].upper()})
LORA = MODELS + 'network_module = "networks.lora_anima"\nnetwork_train_unet_only = true\n'
MANY = """
dataset_config = 'C:\\elsewhere\\Data.toml'
sample_prompts = "prompts.txt"
network_dim = 6
network_alpha = 3
network_dropout = 0.125
scale_weight_norms = 2
network_args = ["algo=lokr", "factor=4", "full_matrix=True", "alpha_follows_rank=True",
  "module_dropout=0.1", "loraplus_lr_ratio=2", "blocks=0-1",
  "exclude_patterns=['.*k_proj', '.*v_proj']", "network_reg_dims=.*mlp.*=2", "network_reg_lrs=.*cross_attn.*=1e-5"]
max_train_steps = 2
train_batch_size = 2
gradient_accumulation_steps = 2
seed = 41
learning_rate = 2.5e-6
optimizer_args = ["betas=0.8,0.95", "eps=1e-6", "weight_decay=0.0005", "amsgrad=True"]
max_grad_norm = 0.5
lr_scheduler = "cosine_with_min_lr"
lr_scheduler_min_lr_ratio = 0.125
lr_warmup_steps = 0.5
ema_decay = 0.9
timestep_sampling = "shift"
discrete_flow_shift = 3.1582
min_timestep = 20
loss_type = "huber"
mixed_precision = "no"
gradient_checkpointing = true
lean_activations = false
save_precision = "fp16"
lora_key_style = "kohya"
save_every_n_epochs = 3
save_last_n_checkpoints = 2
sample_every_n_steps = 50
sample_at_first = false
validate_every_n_steps = 7
metadata_author = "<b>me</b>"
qwen3_max_token_length = 40
vae_batch_size = 2
"""
DATA = """
[general]
shuffle_caption = true
keep_tokens = 1
caption_variants = 2
[[datasets]]
resolution = 64
extra_resolutions = [32]
bucket_reso_steps = 32
max_bucket_reso = 128
[[datasets.subsets]]
image_dir = '{folder}'
num_repeats = 3
trigger_word = "zork"
caption_dropout_rate = 0.025
flip_aug = true
[[datasets]]
resolution = [48, 32]
enable_bucket = false
batch_size = 1
[[datasets.subsets]]
image_dir = '{folder}_reg'
is_reg = true
class_tokens = "a shape"
caption_dropout_every_n_epochs = 4
prior_loss_weight = 0.5
"""
PROMPTS = "a star --w 32 --h 32 --s 1 --n red\na ring --w 32 --h 48 --s 1 --d 18446744073709551615 --fs 2 --l 1\n"
FINE_TUNE = """
resolution = 32
max_train_epochs = 1
learning_rate = 1e-5
mlp_lr = 0
mod_lr = 2e-6
full_bf16 = true
stochastic_rounding = true
optimizer_type = "Adafactor"
optimizer_args = ["relative_step=False", "scale_parameter=True"]
max_grad_norm = 0
fused_backward_pass = true
"""


def post(host, files):
    """`files` has pairs of a name and a text."""
    fields = [('name="names"', json.dumps([name for name, _ in files]))]
    fields += [('name="file"; filename="file"', text) for _, text in files]
    body = "".join(f"--edge\r\nContent-Disposition: form-data; {head}\r\n\r\n{text}\r\n" for head, text in fields)
    return host.send("/anima_nodes/config", f"{body}--edge--\r\n".encode(), "multipart/form-data; boundary=edge")[1]


class Dropped:
    def __init__(self, host, config, name="run.toml", **further):
        self.answer = post(host, [*((key.replace("_", "."), text) for key, text in further.items()), (name, config)])
        assert not self.answer["problems"] and "/anima-" not in json.dumps(self.answer).replace("/anima-base", "")
        (self.workflow,) = (one["workflow"] for one in self.answer["workflows"])
        nodes, links = self.workflow["nodes"], {link[0]: link for link in self.workflow["links"]}
        self.notes = {node["title"]: node["widgets_values"][0] for node in nodes if node["type"] == "Note"}
        self.muted = {node["id"]: node["type"] for node in nodes if node["mode"]}
        self.prompt = {}
        for node in (node for node in nodes if node["type"] != "Note" and not node["mode"]):
            values, inputs = iter(node["widgets_values"]), {}
            for one in (one for one in inputs_of(host.schemas[node["type"]]) if one.kind in WIDGET_TYPES):
                inputs[one.name] = next(values)
                assert not one.options.get("control_after_generate") or next(values) == "fixed"
            linked = ((socket["name"], links[socket["link"]]) for socket in node["inputs"] if socket["link"])
            inputs |= {name: [str(link[1]), link[2]] for name, link in linked if link[1] not in self.muted}
            self.prompt[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}

    def all(self, kind):
        return [node["inputs"] for node in self.prompt.values() if node["class_type"] == kind]

    def __getitem__(self, kind):
        (inputs,) = self.all(kind)
        return inputs


def essentials(path, locate=lambda path, file: path):
    run = read_run_file(path, lambda note: None, locate)
    settings = replace(run.settings, output=replace(run.settings.output, folder=ROOT))
    models = [file.name.lower() for file in (run.files.model, run.files.text_encoder, run.files.vae)]
    return settings, run.sources, run.caching, models


@pytest.mark.parametrize(
    ("kind", "config"), [("loras", LORA + MANY), ("diffusion_models", MODELS + FINE_TUNE)], ids=["lora", "fine_tune"]
)
def test_running_the_workflow_writes_a_run_file_with_the_same_settings(host, folder, name, tmp_path, kind, config):
    draw_pictures(folder.with_name(f"{name}_reg"), 1, seed="reg")
    config += f"output_name = '{name}'\n" + f"train_data_dir = '{folder}'" * (kind != "loras")
    further = {"data_toml": DATA.format(folder=folder), "prompts_txt": PROMPTS} if kind == "loras" else {}
    dropped = Dropped(host, config, **further)
    assert dropped.notes.keys() == {"Ready", "What differs", "Carried over"}, dropped.notes
    assert "learning_rate = " in dropped.notes["Carried over"]
    host.run(dropped.prompt)

    for file, text in {"run_toml": config, **further}.items():
        (tmp_path / file.replace("_", ".")).write_text(text)
    given = essentials(tmp_path / "run.toml", lambda path, _: path if path.is_dir() else tmp_path / path.name.lower())
    assert essentials(host.base / f"output/{kind}/{name}.run.toml") == given

    written = [file for file in host.base.glob(f"output/{kind}/{name}.*") if file.suffix in (".toml", ".json")]
    answer = post(host, [(file.name, file.read_text()) for file in written if not file.match("*.run.json")])
    assert not answer["problems"] and len(answer["workflows"]) == 1
    assert "Before you run" not in json.dumps(answer)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("loras", LORA + "slider_positive = 'red'\nslider_prompts = ['a star', 'a ring']\nslider_guidance = 2"),
        ("loras", LORA + "slider_pairs = true\ntrain_data_dir = '{0}'\ncontrol_directory = '{0}_other'"),
        (
            "model_patches",
            MODELS + "train_data_dir = '{0}'\nconditioning_data_dir = '{0}_other'\nlllite_mlp_dim = 8\n"
            "lllite_cond_in_channels = 4\nsave_precision = 'bf16'",
        ),
    ],
    ids=["prompt_slider", "pair_slider", "lllite"],
)
def test_so_do_those_of_sliders_and_lllites(host, folder, name, tmp_path, kind, config):
    for image in folder.glob("*.png"):
        put(folder.with_name(f"{name}_other") / image.name)
    save_file(random_lora(miniature.MODEL), fast := host.base / f"models/loras/{name}_fast.safetensors")
    config = config.format(folder) + f"\noutput_name = '{name}'\nresolution = 64\nmax_train_steps = 1\n"
    (tmp_path / "run.toml").write_text(config := config + f"preview_lora = '{fast}'\npreview_lora_steps = 3")
    dropped = Dropped(host, config)
    assert "Ready" in dropped.notes, dropped.notes
    host.run(dropped.prompt)
    got, given = (
        essentials(file, lambda path, _: path if path.exists() else tmp_path / path.name)
        for file in (host.base / f"output/{kind}/{name}.run.toml", tmp_path / "run.toml")
    )
    assert got[0] == given[0] and [one.control_folder for one in got[1]] == [one.control_folder for one in given[1]]


def test_wan_22_gets_both_experts_or_its_own_vae(host):
    shared = 't5 = "t5.safetensors"\nvae = "v.pth"\nnetwork_module = "networks.lora_wan"\nresolution = 480\n'
    experts = 'task = "i2v-A14B"\ndit = "low.safetensors"\ndit_high_noise = "high.safetensors"\ntimestep_boundary = 850'
    dropped = Dropped(host, shared + experts)
    trainer = dropped["AnimaTrainLoRA"]
    assert dropped.prompt[trainer["high_noise_model"][0]]["inputs"]["unet_name"] == "high.safetensors"
    assert trainer["timestep_boundary"] == 0.85 and not dropped.all("CLIPVisionLoader")
    dropped = Dropped(host, shared + 'task = "ti2v-5B"\nimage_to_video = true')
    assert dropped["VAELoader"]["vae_name"] == "wan2.2_vae.safetensors" and dropped["AnimaTrainLoRA"]["image_to_video"]


def test_what_the_widgets_cannot_say_is_noted(host, folder):
    keys = "save_last_n_epochs = 3\nsave_every_n_epochs = 1\nsave_every_n_steps = 9\nnetwork_dim = 5000\n"
    keys += "max_train_steps = 200\nlr_warmup_steps = 0.1\nlr_scheduler = 'constant_with_warmup'\nclip_skip = 2\n"
    keys += 'sample_prompts = [{prompt = "a\\nb --x"}]\ndevice = "cuda:1"\n'
    dropped = Dropped(host, f"{LORA}{keys}train_data_dir = '{folder}'", stray_txt="a")
    left_out, differs = dropped.notes["Left out"], dropped.notes["What differs"]
    for words in ("save_last_n_epochs = 3", "save_every_n_steps = 9", 'device = "cuda:1"', "clip_skip", "stray.txt"):
        assert words in left_out
    assert (
        "network_dim is 1024" in differs and "constant_with_warmup is constant" in differs and 'is "a b -x"' in differs
    )
    assert "Check network_dim in" in dropped.notes["Before you run"]
    assert dropped["AnimaOptimizerSettings"]["warmup_ratio"] == 0.1
    assert not dropped.all("AnimaNoiseSettings") and not dropped.all("AnimaPictureSettings")


def test_further_files_are_read_only_where_a_workflow_may(host, folder, name, tmp_path):
    data = f"[[datasets]]\nresolution = 48\n[[datasets.subsets]]\nimage_dir = 'E:/old/{name}'"
    for place in (tmp_path, host.base / "listed"):
        (place / f"{name}-{place.name}.toml").write_text(data)
    (tmp_path / f"{name}.txt").write_text("a private line")

    allowed = Dropped(host, f"{LORA}dataset_config = '{host.base}/listed/{name}-listed.toml'")
    assert (allowed["AnimaDataset"]["resolution"], allowed["AnimaDataset"]["path"]) == (48, name)
    assert f"is the config's E:/old/{name}" in allowed.notes["Before you run"]

    outside = f"dataset_config = '{tmp_path}/{name}-{tmp_path.name}.toml'\nsample_prompts = '{tmp_path}/{name}.txt'"
    dropped = Dropped(host, f"{LORA}{outside}\nresolution = 80\nsample_every_n_epochs = 2")
    assert (dropped["AnimaDataset"]["resolution"], dropped["AnimaDataset"]["path"]) == (80, "")
    assert "private" not in json.dumps(dropped.answer) and list(dropped.muted.values()) == ["AnimaPreviewSettings"]
    assert dropped.notes["Before you run"].count("Drop it on the canvas") == 2
    assert f"{name}.txt" in dropped.answer["missing"]

    dropped = Dropped(host, f"{LORA}train_data_dir = '{tmp_path}'")
    assert dropped["AnimaDataset"]["path"] == str(tmp_path) and "approve its folder" in dropped.notes["Before you run"]


def test_a_preset_that_names_no_files_gets_the_published_models(host):
    dropped = Dropped(host, "network_dim = 8\nbase_weights = ['x/style.safetensors']\nbase_weights_multiplier = [0.5]")
    assert dropped["AnimaLoader"]["vae"] == "qwen_image_vae.safetensors" and dropped["AnimaTrainLoRA"]["rank"] == 8
    assert [dropped["AnimaApplyLoRA"][name] for name in ("lora_name", "strength")] == ["style.safetensors", 0.5]
    for words in ("Download anima-base", "style.safetensors is not in models/loras", "Drop the folder on that node"):
        assert words in dropped.notes["Before you run"]


def test_musubi_tuners_run_gets_the_stock_loaders_and_its_clips(host, name):
    config = """task = "i2v-14B"\ndit = "a/my_wan.safetensors"\nt5 = "models_t5.pth"\nvae = "v.pth"\nclip = "clip.pth"
        network_module = "networks.lora_wan"\ndataset_config = "run.toml"\nsample_prompts = "p.txt" """
    data = "[[datasets]]\nvideo_directory = 'clips'\nresolution = 480\ntarget_frames = [1, 25]\nbatch_size = 3"
    data += "\nsource_fps = 24"
    dropped = Dropped(host, config, run_toml=data, p_txt="a cat --f 25 --n\na dog --f 25 --n")
    assert dropped["UNETLoader"]["unet_name"] == "my_wan.safetensors" and dropped["CLIPLoader"]["type"] == "wan"
    assert dropped["CLIPVisionLoader"]["clip_name"] == "clip_vision_h.safetensors"
    assert "clip_vision" in dropped["AnimaCacheDataset"] and dropped["AnimaTrainLoRA"]["batch_size"] == 3
    assert [dropped["AnimaVideoSettings"][name] for name in ("frames", "source_fps", "still_images")] == [
        "1, 25",
        24,
        False,
    ]
    assert [dropped["AnimaPreviewSettings"][name] for name in ("prompts", "frames")] == ["a cat --n\na dog --n", 25]


def test_another_trainers_config_comes_with_its_report(host, folder, name):
    config = {"model_type": "ANIMA", "training_method": "LORA", "lora_rank": 12, "concept_file_name": "a/concepts.json"}
    alone = Dropped(host, json.dumps(config), "one.json")
    assert "concepts.json" in alone.answer["missing"] and "Drop it on the canvas" in alone.notes["Before you run"]
    assert not any(words in alone.notes["Before you run"] for words in ("path/to", "anima download", "import again"))
    dropped = Dropped(host, json.dumps(config), "one.json", concepts_json=json.dumps([{"path": str(folder)}]))
    assert (dropped["AnimaTrainLoRA"]["rank"], dropped["AnimaDataset"]["path"]) == (12, name)
    assert "lora_rank" in dropped.notes["Carried over"] and "OneTrainer" in dropped.workflow["groups"][0]["title"]


def test_ai_toolkits_wan_22_job_opens_with_both_experts(host, tmp_path):
    job = toolkit(tmp_path, model="model_kwargs: {train_high_noise: true, train_low_noise: true}")
    edited(job, ("someone/anima-diffusers, arch: anima", "someone/Wan2.2-Diffusers, arch: wan22_14b"))
    dropped = Dropped(host, job.read_text(), job.name)
    trainer = dropped["AnimaTrainLoRA"]
    assert "t2v_high" in dropped.prompt[trainer["high_noise_model"][0]]["inputs"]["unet_name"]
    assert trainer["rank"] == 16 and "ai-toolkit" in dropped.workflow["groups"][0]["title"]


def test_diffusion_pipes_config_opens_and_without_its_type_is_told_so(host, tmp_path):
    config = pipe(tmp_path)
    assert Dropped(host, config.read_text(), config.name)["AnimaTrainLoRA"]["rank"] == 24
    answer = post(host, [(config.name, edited(config, ("type = 'anima'", "")).read_text())])
    assert not answer["workflows"] and "It needs model.type." in answer["problems"][0]


def test_a_bad_config_shows_all_its_problems_and_spares_the_others(host):
    bad = "network_dim = 'wide'\nlearnin_rate = 1\ndataset_config = 'gone.toml'"
    answer = post(host, [("bad.toml", bad), ("good.toml", "network_dim = 4")])
    (problems,) = answer["problems"]
    assert problems.startswith("bad.toml has 2 problems") and "network_dim" in problems and "learnin_rate" in problems
    assert [one["name"] for one in answer["workflows"]] == ["good"]
    assert "cannot be a file name" in post(host, [("sub/run.toml", "")])["error"]


@pytest.mark.parametrize(
    ("optimizer", "arguments", "widgets"),
    [
        ("torch.optim.SGD", ["momentum=0.5"], {"optimizer_class": "torch.optim.SGD", "arguments": "momentum=0.5"}),
        (
            "torch.optim.NAdam",
            ["betas=0.9,0.99", "weight_decay=0.01"],
            {"arguments": "betas=0.9,0.99 weight_decay=0.01"},
        ),
        ("CAME", ["betas=0.8,0.9,0.95", "weight_decay=20"], {"optimizer": "CAME", "optimizer_class": "", "beta1": 0.8}),
        ("Adafactor", [], {"arguments": "relative_step=True scale_parameter=True"}),
    ],
)
def test_an_optimizer_keeps_its_own_defaults(host, optimizer, arguments, widgets):
    dropped = Dropped(host, f"{LORA}optimizer_type = '{optimizer}'\noptimizer_args = {arguments}")
    assert widgets.items() <= dropped["AnimaOptimizerSettings"].items()
    assert not any(words in dropped.notes["Before you run"] for words in ("Check optimizer", "Correct the"))

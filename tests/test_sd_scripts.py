"""Caches and gradients beside a real sd-scripts, which builds Anima at full size only."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file

from anima_core import LoraSettings, TrainSettings
from anima_core.cli.commands import main
from anima_core.data.batches import Batch
from anima_core.families import open_model
from anima_core.families.anima.context import IDS, QWEN_IDS
from anima_core.families.anima.family import ANIMA
from anima_core.families.anima.text_encoder import Qwen3Encoder
from anima_core.families.contract import TEXT_ENCODER
from anima_core.interop.run_file import read_run_file
from anima_core.jobs.caching import cache_run
from anima_core.pipeline.denoiser import Denoiser
from anima_core.training.objectives.flow import FlowLoss
from anima_core.training.setup import trainable_for
from anima_core.training.text_encoder import TextEncoderTraining
from anima_core.weights.tensor_file import open_weights

from .conformance.kit import error
from .helpers import draw_pictures, turned

CHECKOUT = Path(os.environ.get("SD_SCRIPTS_DIR", "sd-scripts")).absolute()
PYTHONS = [CHECKOUT / venv / name for venv in (".venv", "venv") for name in ("bin/python", "Scripts/python.exe")]
PYTHON = next((path for path in PYTHONS if path.exists()), None)

pytestmark = [
    pytest.mark.full_size,
    pytest.mark.skipif(PYTHON is None, reason="needs SD_SCRIPTS_DIR: a checkout with its own venv"),
]


def files_of(folder):
    return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.glob("*.npz")}


def test_each_trains_from_the_others_cache(stand_in, tokenizer_folders, tmp_path, observer):
    ours = draw_pictures(tmp_path / "ours", 5, (256, 256))
    for name, size in (("1", (700, 400)), ("2", (150, 333)), ("3", (320, 192))):
        Image.open(ours / f"{name}.png").resize(size).save(ours / f"{name}.png")
    turned(Image.open(ours / "4.png").resize((400, 300)), ours / "4.jpg")
    (ours / "4.png").unlink()
    theirs = shutil.copytree(ours, tmp_path / "theirs")

    def run_file(name, *folders, more=""):
        subsets = "".join(f"[[datasets.subsets]]\nimage_dir = '{folder}'\n" for folder in folders)
        (tmp_path / f"{name}_data.toml").write_text(
            "[general]\nflip_aug = true\ncaption_extension = '.txt'\ncaption_dropout_rate = 0.1\n"
            f"[[datasets]]\nresolution = 256\nenable_bucket = true\nmin_bucket_reso = 128\n{subsets}"
        )
        (tmp_path / f"{name}.toml").write_text(
            f"pretrained_model_name_or_path = '{stand_in('anima_2b')}'\nqwen3 = '{stand_in('qwen3_06b')}'\n"
            f"vae = '{stand_in('vae')}'\ndataset_config = '{tmp_path / name}_data.toml'\n"
            f"output_dir = '{tmp_path}'\noutput_name = '{name}'\nnetwork_module = 'networks.lora_anima'\n"
            "network_train_unet_only = true\nmax_train_steps = 2\ngradient_checkpointing = true\n"
            "cache_latents_to_disk = true\ncache_text_encoder_outputs_to_disk = true\nmax_data_loader_n_workers = 0\n"
            + more
        )
        return tmp_path / f"{name}.toml"

    tokenizers = "".join(f"{kind}_tokenizer_path = '{folder}'\n" for kind, folder in tokenizer_folders.items())
    assert main(["cache", str(run_file("write", ours, more=tokenizers)), "--sd-scripts", "write"]) == 0
    written = files_of(ours)
    command = [PYTHON, "anima_train_network.py", "--config_file", run_file("peer", ours, theirs)]
    subprocess.run(command, cwd=CHECKOUT, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert len(written) == 10 and files_of(ours) == written and (tmp_path / "peer.safetensors").exists()

    assert files_of(theirs).keys() == written.keys()
    for name in sorted(written):
        got, want = np.load(ours / name), np.load(theirs / name)
        assert sorted(got.files) == sorted(want.files)
        for key in want.files:
            assert (got[key].shape, got[key].dtype) == (want[key].shape, want[key].dtype), (name, key)
            if key == "prompt_embeds" or (key.startswith("latents") and name[0] in "03"):  # they needed no scaling
                print(name, key, difference := error(torch.tensor(got[key]), torch.tensor(want[key])))
                assert difference < 1e-3
            elif not key.startswith("latents"):
                assert np.allclose(got[key], want[key]), (name, key)

    reuse = run_file("reuse", theirs, more=tokenizers + "sd_scripts_cache = 'reuse'\n")
    shutil.rmtree(tmp_path / "cache")
    data = cache_run(read_run_file(reuse, observer.note), observer)
    assert data.encoded == (2, 1)  # the image that sd-scripts cached on its side, both ways; and the empty text
    assert main(["train", str(reuse)]) == 0 and (tmp_path / "reuse.safetensors").exists()


def test_a_lora_on_qwen3_gets_its_gradients(stand_in, tokenizer_folders, tmp_path):
    encoder = Qwen3Encoder.load(stand_in("qwen3_06b"), tokenizers=tokenizer_folders)
    (qwen3, tokenize), captions = encoder.trainable(), ["1girl, red hair, smiling, on a beach at dusk", "a cat"]
    texts = [encoder.encode([one], literal=True)[0] | tokenize(one, True) for one in captions]
    latents, noise = torch.randn(2, 2, 16, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    given = {"latents": latents.clone(), "noise": noise.clone(), "sigma": torch.tensor([0.3, 0.8])}
    for name, key, length in (("qwen3", QWEN_IDS, 32), ("t5", IDS, 512)):
        for part, of in (("ids", torch.Tensor.long), ("mask", torch.ones_like)):
            given[f"{name}_{part}"] = torch.stack([F.pad(of(t[key].long()), (0, length - len(t[key]))) for t in texts])
    save_file(given, tmp_path / "batch.safetensors")
    whole, dit, blocks = open_weights(stand_in("anima_2b")), tmp_path / "dit.safetensors", 4
    dropped = tuple(f"net.blocks.{number}." for number in range(blocks, 28))  # all 28 in fp32 take too much RAM
    save_file({key: whole.read(key) for key in whole.entries if not key.startswith(dropped)}, dit)
    script = Path(__file__).with_name("sd_scripts_gradients.py")
    subprocess.run([PYTHON, script, tmp_path, dit, stand_in("qwen3_06b"), str(blocks)], cwd=CHECKOUT, check=True)

    model, lora = ANIMA.load(open_model(dit)[1]), LoraSettings(4, 2, start=tmp_path / "lora.safetensors")
    model.add_module(TEXT_ENCODER, qwen3)
    settings = TrainSettings(lora=lora, text_encoder=TextEncoderTraining(beside=True))
    with trainable_for(ANIMA, model, settings) as trainable:
        denoiser = Denoiser(ANIMA, model, torch.device("cpu"), torch.float32)
        FlowLoss().losses(denoiser, Batch(latents, texts, noise, given["sigma"])).mean().backward()
        got, _ = trainable.export("kohya", torch.float32, lambda parameter: parameter.grad)
        errors = {key: error(got.read(key), want) for key, want in load_file(tmp_path / "grads.safetensors").items()}
    on_text = [value for key, value in errors.items() if key.startswith("lora_te_")]
    print(f"The largest error is {max(on_text):.1e} on Qwen3, and {max(errors.values()):.1e} in all.")
    assert len(on_text) == 2 * 196 and max(errors.values()) < 1e-4

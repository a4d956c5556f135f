"""The cases whose results under the first release (commit 2425328) are in `recorded/`. The tests run them again."""

import hashlib
import json
import re
import shutil
import struct
import zlib
from collections import defaultdict
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from anima_core.base.errors import Cancelled
from anima_core.demo import miniature
from anima_core.families import open_model
from anima_core.interop.run_file import read_run_file, write_run
from anima_core.jobs.caching import cache_run
from anima_core.jobs.training import train_run
from anima_core.runtime.precision import compute_dtype
from anima_core.training.callbacks.live import LiveRun
from anima_core.training.identity import identify

INPUTS = Path(__file__).with_name("inputs")
RECORDED = Path(__file__).with_name("recorded")

# Run files, as changes to `USUAL`. None leaves a key out.

USUAL = {
    "pretrained_model_name_or_path": miniature.MODEL,
    "qwen3": miniature.TEXT_ENCODER,
    "vae": miniature.VAE,
    "device": "cpu",
    "train_data_dir": "pictures",
    "resolution": 32,
    "network_module": "networks.lora_anima",
    "max_train_steps": 3,
    "output_name": "mine",
}
FULL = {"network_module": None}
LOKR, LOHA = {"network_module": "networks.lokr"}, {"network_module": "networks.loha"}
GROUP_RATES = {"self_attn_lr": 1e-4, "cross_attn_lr": 2e-4, "mlp_lr": 0, "mod_lr": 3e-4, "llm_adapter_lr": 4e-4}


def network(*arguments, **more):
    return {"network_args": list(arguments), **more}


def optimizer(kind, arguments="", **more):
    return {"optimizer_type": kind, "optimizer_args": arguments.split(), **more}


DATASETS = {
    "plain": {},
    "flip": {"flip_aug": True},
    "random crops": {"random_crop": True, "crop_variants": 2, "enable_bucket": False, "flip_aug": True},
    "bicubic": {"resize_interpolation": "bicubic"},
    "two resolutions": {"extra_resolutions": [48]},
    "bucket limits": {"resolution": 64, "bucket_no_upscale": True, "min_bucket_reso": 32, "max_bucket_reso": 96},
    "mask folder": {"conditioning_data_dir": "masks", "flip_aug": True},
    "masks beside": {"train_data_dir": "labelled", "masked_loss": True},
    "alpha mask": {"train_data_dir": "alpha", "alpha_mask": True},
    "shuffled": {"shuffle_caption": True, "keep_tokens": 1, "caption_variants": 3, "caption_tag_dropout_rate": 0.3},
    "reworded": {"trigger_word": "ohwx", "caption_prefix": "best", "caption_suffix": "end", "clean_underscores": True},
    "wildcards": {"enable_wildcard": True, "caption_variants": 2},
    "separators": {"shuffle_caption": True, "keep_tokens_separator": "|||", "secondary_separator": ";;;"},
    "dropout": {"caption_dropout_rate": 0.25, "caption_dropout_every_n_epochs": 2, "dataset_repeats": 2},
    "token limits": {"qwen3_max_token_length": 3, "t5_max_token_length": 4},
    "held out": {"validation_split": 0.3, "validation_seed": 5},
    "dataset file": {"train_data_dir": None, "dataset_config": "dataset.toml", "prior_loss_weight": 0.5},
}

SETTINGS = {
    "defaults": {},
    "batches": {"train_batch_size": 2, "gradient_accumulation_steps": 3, "seed": 7},
    "bf16": {"mixed_precision": "bf16"},
    "fp16": {"mixed_precision": "fp16"},
    "int8": {"quantize": "int8"},
    "fp8": {"fp8_scaled": True},
    "no part of it": {
        "max_train_epochs": 9,
        "gradient_checkpointing": True,
        "blocks_to_swap": 1,
        "save_every_n_steps": 2,
        "save_precision": "bf16",
        "validate_every_n_steps": 4,
        "sample_prompts": "prompts.txt",
        "sample_every_n_steps": 2,
        "log_with": "tensorboard",
        "metadata_title": "Mine",
    },
    "never read": network("factor=4", "full_matrix=True", lr_scheduler_power=2, huber_c=0.3, logit_mean=1),
    "rank": {"network_dim": 8, "network_alpha": 2.5, "scale_weight_norms": 1.5},
    "dropouts": network("rank_dropout=0.2", "module_dropout=0.3", "loraplus_lr_ratio=4", network_dropout=0.1),
    "dora": network("dora_wd=True"),
    "lokr": network("factor=4", "full_matrix=True") | LOKR,
    "loha": LOHA,
    "lycoris": network("algo=lokr", "dora_wd=True", "preset=attn-only", network_module="lycoris.kohya"),
    "layers": network("preset=mlp", "blocks=1, 0-1", "train_modulation=True", "train_llm_adapter=True"),
    "patterns": network("exclude_patterns=['.*mlp.*']", "include_patterns=['.*layer1', '.*q_proj']"),
    "by pattern": network("network_reg_dims=.*mlp.*=8", "network_reg_lrs=.*attn.*=0.001", "alpha_follows_rank=True"),
    "start": {"network_weights": "start.safetensors"},
    "shape from start": {"network_weights": "start.safetensors", "dim_from_weights": True},
    "adamw": optimizer("AdamW", "betas=0.8,0.95 eps=1e-6 weight_decay=0.1 amsgrad=True", learning_rate=1e-3),
    "adamw8bit": optimizer("AdamW8bit", "min_8bit_size=64"),
    "adafactor": optimizer("Adafactor", "warmup_init=True", learning_rate=1e-3, lr_scheduler="cosine"),
    "adafactor with a rate": optimizer(
        "Adafactor",
        "relative_step=False scale_parameter=False clip_threshold=2 decay_rate=-0.7 beta1=0.9 eps=1e-20,1e-2",
    ),
    "prodigy": optimizer(
        "Prodigy",
        "decouple=False use_bias_correction=True safeguard_warmup=True beta3=0.9 d0=1e-5 d_coef=2 growth_rate=1.5 "
        "slice_p=11",
        learning_rate=1,
    ),
    "schedule free": optimizer("AdamWScheduleFree", "warmup_steps=5 r=0.5 weight_lr_power=1", lr_scheduler="linear"),
    "lion": optimizer("Lion", "decoupled_weight_decay=True"),
    "came": optimizer("CAME", "clip_threshold=0.5 betas=0.8,0.9,0.99"),
    "ema": {"ema_decay": 0.99, "max_grad_norm": 0, "unet_lr": 3e-4},
    "warmup": {"lr_scheduler": "constant_with_warmup", "lr_warmup_steps": 10},
    "linear": {"lr_scheduler": "linear", "lr_warmup_steps": 0.1},
    "cosine": {"lr_scheduler": "cosine"},
    "restarts": {"lr_scheduler": "cosine_with_restarts", "lr_scheduler_num_cycles": 3},
    "least rate": {"lr_scheduler": "cosine_with_min_lr", "lr_scheduler_min_lr_ratio": 0.1},
    "polynomial": {"lr_scheduler": "polynomial", "lr_scheduler_power": 2},
    "uniform": {"timestep_sampling": "uniform", "min_timestep": 100, "max_timestep": 900, "weighting_scheme": "none"},
    "shift": {"timestep_sampling": "shift", "discrete_flow_shift": 3, "sigmoid_scale": 1.3},
    "flux shift": {"timestep_sampling": "flux_shift", "weighting_scheme": "cosmap"},
    "logit normal": {"timestep_sampling": "sigma", "weighting_scheme": "logit_normal", "logit_mean": 1, "logit_std": 2},
    "mode": {"timestep_sampling": "sigma", "weighting_scheme": "mode", "mode_scale": 1.1},
    "perturbed": {"ip_noise_gamma": 0.1, "ip_noise_gamma_random_strength": True, "weighting_scheme": "sigma_sqrt"},
    "l1": {"loss_type": "l1"},
    "huber": {"loss_type": "huber", "huber_schedule": "exponential", "huber_c": 0.2, "huber_scale": 2},
    "smooth l1": {"loss_type": "smooth_l1", "huber_schedule": "constant"},
    "fine-tune": FULL,
    "group rates": FULL | GROUP_RATES,
    "bf16 weights": FULL | {"full_bf16": True, "stochastic_rounding": True, "mixed_precision": "bf16"},
}
WRITTEN = ("defaults", "no part of it", "dropouts", "lycoris", "layers", "patterns", "by pattern", "shape from start")
WRITTEN += ("prodigy", "huber", "group rates", "bf16 weights", "random crops", "mask folder", "dataset file")

QUICK = {"learning_rate": 0.002, "keep_state": False}
TRAININGS = {
    "lora": {},
    "lora with everything": {
        **SETTINGS["dropouts"],
        **DATASETS["mask folder"],
        **DATASETS["shuffled"],
        **SETTINGS["huber"],
        **SETTINGS["shift"],
        "caption_dropout_rate": 0.3,
        "ip_noise_gamma": 0.1,
        "ema_decay": 0.5,
        "gradient_accumulation_steps": 2,
        "train_batch_size": 2,
        "lr_scheduler": "cosine",
        "lr_warmup_steps": 1,
        "seed": 7,
    },
    "lora on int8": {"quantize": "int8", "gradient_checkpointing": True, "scale_weight_norms": 0.01},
    "lokr": network("factor=4", "module_dropout=0.2", ema_decay=0.5) | LOKR,
    "loha": network("rank_dropout=0.2", gradient_accumulation_steps=2) | LOHA,
    "dora": network("dora_wd=True", "train_modulation=True", "train_llm_adapter=True"),
    "fine-tune": FULL | GROUP_RATES | {"gradient_accumulation_steps": 2},
}
PAUSED = network("preset=self_attention", "blocks=0", network_dim=1, network_dropout=0.1, ema_decay=0.5)
PAUSED |= {"learning_rate": 0.002, "max_train_steps": 5, "lr_scheduler": "cosine"}
PAUSED_AT = 2
STORED_CACHE = DATASETS["mask folder"]

# Inputs, whose bytes depend on no library.

PICTURES = {
    "a": ((32, 32), "a red star, long_hair, {big|small} ||| white background, left;;;right"),
    "b": ((72, 32), "a blue square, score_9, wide, (plain)"),
    "c": ((32, 32), "a green toadstool\nsecond line, caf\u00e9"),
}
DATASET_FILE = """[[datasets]]
resolution = 32
batch_size = 2
[[datasets.subsets]]
image_dir = "pictures"
num_repeats = 3
[[datasets.subsets]]
image_dir = "alpha"
is_reg = true
class_tokens = "a shape"
"""


def _pixels(size, seed, channels=3):
    y, x, channel = np.indices((size[1], size[0], channels))
    return ((x * (seed + 2) + y * (channel + 1) * 3 + seed * 50) % 256).astype(np.uint8)


def _png(pixels):
    """With one stored block, so nothing is compressed."""
    height, width, channels = pixels.shape
    rows = b"".join(b"\0" + row.tobytes() for row in pixels)
    data = b"\x78\x01\x01" + struct.pack("<HH", len(rows), len(rows) ^ 0xFFFF) + rows
    header = struct.pack(">IIBBBBB", width, height, 8, {1: 0, 3: 2, 4: 6}[channels], 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + data + struct.pack(">I", zlib.adler32(rows)), b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def _put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)


def write_inputs(work):
    for seed, (name, (size, caption)) in enumerate(PICTURES.items()):
        for folder in ("pictures", "labelled"):
            _put(work / folder / f"{name}.png", _png(_pixels(size, seed)))
            _put(work / folder / f"{name}.txt", caption)
        for mask in (f"masks/{name}.png", f"labelled/{name}-masklabel.png"):
            _put(work / mask, _png(_pixels(size, seed + 3, 1)))
    _put(work / "alpha/d.png", _png(_pixels((32, 32), 9, 4)))
    _put(work / "videos/square.mp4", (INPUTS / "square.mp4").read_bytes())
    _put(work / "videos/square.txt", "a red square moves")
    _put(work / "dataset.toml", DATASET_FILE)
    _put(work / "prompts.txt", "a red star --w 32 --h 32 --s 2 --d 3\n")
    start = {"lora_A.weight": torch.full((2, 128), 0.125), "lora_B.weight": torch.full((128, 2), 0.25)}
    save_file(
        {f"diffusion_model.blocks.0.self_attn.q_proj.{k}": v for k, v in start.items()}, work / "start.safetensors"
    )
    return work


def read_run(work, changes, output="out", cache="cache"):
    values = USUAL | {"output_dir": work / output, "cache_dir": work / cache} | changes
    _put(
        work / "run.toml", "".join(f"{k} = {json.dumps(v, default=str)}\n" for k, v in values.items() if v is not None)
    )
    return read_run_file(work / "run.toml", lambda note: None)


def _places(work):
    return {"<work>": work.as_posix(), "<models>": miniature.FOLDER.as_posix()}


def without_paths(text, work):
    for mark, path in _places(work).items():
        text = text.replace(path, mark)
    return text


def copy_folder(source, target, work, restore):
    """Run files name absolute paths, which are stored as marks."""
    shutil.copytree(source, target)
    for path in target.glob("*.toml"):
        text = without_paths(path.read_text(encoding="utf-8"), work)
        for mark, place in _places(work).items() if restore else ():
            text = text.replace(mark, place)
        _put(path, text)


@contextmanager
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


# Cache keys and identities.


def cache_keys(data):
    def names(*paths):
        return " ".join(path.relative_to(data.folder).as_posix() for path in paths)

    items = [
        {
            "item": f"{c.item.path.name} {c.item.bucket[0]}x{c.item.bucket[1]}x{c.item.frames} *{c.item.repeats}",
            "latents": names(*c.all_latents),
            "texts": names(*c.all_texts),
            "masks": names(*c.masks),
            "controls": names(*c.controls),
        }
        for c in data.items
    ]
    return {"empty text": names(data.empty_text), "items": items}


def identity_of(run, data):
    """The base's digest is made up here. The trained runs have real ones."""
    arguments = "0123456789abcdef" * 4, data, run.settings
    dtype = compute_dtype(run.settings.memory.precision, torch.device("cpu"))
    return {
        "run": identify(*arguments, dtype).key,
        "on two processes": identify(*arguments, dtype, processes=2).key,
        "recipe": json.dumps(identify(*arguments, dtype).recipe),
    }


def dataset_case(work, name):
    run = read_run(work, DATASETS[name])
    data = cache_run(run)
    return {"keys": cache_keys(data), "identity": identity_of(run, data)}


def wan_case(work):
    from tests.conformance.kit import StandIns
    from tests.wan.kit import WanFiles, synth, umt5_shapes

    # The tokenizer's bytes are hashed, so it is written by hand.
    words = {word: number for number, word in enumerate("<pad> </s> <s> <unk> a red square moves".split())}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "<unk>"}
    tokenizer = json.dumps({"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model})
    tensors = {key: synth.tensor(key, shape) for key, shape in umt5_shapes(len(words), 8, 1, 1).items()}
    tensors["spiece_model"] = torch.tensor(list(tokenizer.encode()), dtype=torch.uint8)
    save_file(tensors, work / "umt5.safetensors")
    files = WanFiles(StandIns(work))
    changes = {
        "pretrained_model_name_or_path": None,
        "qwen3": None,
        "dit": files.model("i2v"),
        "t5": work / "umt5.safetensors",
        "clip": files.clip,
        "network_module": "networks.lora_wan",
        "train_data_dir": "videos",
        "target_frames": [5],
        "frame_extraction": "chunk",
    }
    run = read_run(work, changes)
    data = cache_run(run)
    return {"keys": cache_keys(data), "identity": identity_of(run, data), "written": written(work, run)}


def _texts_beside(result, work):
    paths = map(result.with_suffix, (".run.toml", ".dataset.toml", ".prompts.json"))
    return {p.name: without_paths(p.read_text(encoding="utf-8"), work).split("\n") for p in paths if p.exists()}


def written(work, run):
    shutil.rmtree(work / "written", ignore_errors=True)
    (work / "written").mkdir()
    write_run(work / "written/mine.safetensors", run, family=open_model(run.files.model)[0])
    return _texts_beside(work / "written/mine.safetensors", work)


def written_case(work, name):
    return written(work, read_run(work, (SETTINGS | DATASETS)[name]))


# Training.


def _digest(tensors):
    digest = hashlib.sha256()
    for key, tensor in sorted(tensors.items()):
        digest.update(key.encode() + tensor.detach().contiguous().numpy().tobytes())
    return digest.hexdigest()


def arithmetic():
    """Where this is the same, so are the bits of a run."""
    generator, functional = torch.Generator().manual_seed(0), torch.nn.functional
    shapes = (67, 128), (512, 128), (3, 1, 4, 37, 32), (2, 8, 33, 33), (16, 8, 3, 3)
    x, weight, qkv, picture, kernel = (torch.randn(s, generator=generator).requires_grad_() for s in shapes)
    results = {
        "matmul": x @ weight.T,
        "thin matmul": x[:1] @ weight[:4].T,
        "attention": functional.scaled_dot_product_attention(*qkv),
        "convolution": functional.conv2d(picture, kernel),
        "norm": functional.layer_norm(x, (128,)),
        "elementwise": torch.stack([x.exp(), x.sin(), x.sigmoid(), functional.gelu(x), x.abs().rsqrt(), 1e4**x]),
    }
    sum(result.square().mean() for result in results.values()).backward()
    results |= {f"gradient {index}": leaf.grad for index, leaf in enumerate((x, weight, qkv, picture, kernel))}
    return {"torch": str(torch.__version__), "digest": _digest(results)}


def _projections(tensors, seed):
    """For each kind of tensor, its norm and then four sums with random signs."""
    groups, found = defaultdict(list), {}
    for key, tensor in sorted(tensors.items()):
        groups[key.removesuffix(".weight").rpartition(".")[2]].append(tensor.double().flatten())
    for name, parts in groups.items():
        values = torch.cat(parts).numpy()
        bits = np.random.PCG64(zlib.crc32(f"{seed} {name}".encode())).random_raw(len(values))
        sums = [values @ ((bits >> np.uint64(bit) & np.uint64(1)) * 2.0 - 1) for bit in range(4)]
        found[name] = [float(f"{value:.8g}") for value in (np.linalg.norm(values), *sums)]
    return found


def fingerprint(trained, seed, work):
    """A fine-tune's projections are those of its change, which the base would drown."""
    tensors, base = load_file(trained.path), load_file(miniature.MODEL)
    with safe_open(trained.path, "pt") as file:
        metadata = dict(sorted(file.metadata().items()))
    layout = [f"{key} {list(tensor.shape)} {tensor.dtype}" for key, tensor in sorted(tensors.items())]
    return {
        "name": trained.path.name,
        "metadata": {key: value for key, value in metadata.items() if not re.search("date$|_at$|hash", key)},
        "layout": hashlib.sha256(" ".join(layout).encode()).hexdigest(),
        "written": _texts_beside(trained.path, work),
        "losses": trained.losses,
        "projections": _projections({key: tensor - base.get(key, 0) for key, tensor in tensors.items()}, seed),
        "sha256": _digest(tensors),
    }


def training_case(work, name):
    return fingerprint(train_run(read_run(work, QUICK | TRAININGS[name], output=f"out {name}")), name, work)


class _Pausing(LiveRun):
    reached = 0

    def on_log(self, step, values):
        super().on_log(step, values)
        self.reached = step

    def should_stop(self):
        return self.reached >= PAUSED_AT


def pause(work):
    live = _Pausing()
    with suppress(Cancelled):
        train_run(read_run(work, PAUSED, output="paused"), live)
    return work / "paused"


def resume(work, live):
    return fingerprint(train_run(read_run(work, PAUSED, output="paused"), live), "paused", work)


@cache
def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_bytes())

"""Every key that a run file may hold. Most are sd-scripts' and musubi-tuner's option names."""

from __future__ import annotations

from typing import Any

from ..base.keys import Field, Keys
from ..base.values import Parser, flag, integer, limit, number, one_of, path, text
from ..data.cache.settings import SD_SCRIPTS_MODES
from ..data.sources.dataset_keys import SOURCE_FIELDS, SOURCE_REASONS, SOURCE_UNSUPPORTED
from ..families import known_families
from ..runtime.attention import KERNELS
from ..runtime.quantizing import QUANTIZATIONS
from ..training.optim.kinds import KINDS, NAMES
from ..training.settings import TRACKERS
from . import musubi
from .arguments import named_values, optimizer_arguments

adamw_arguments = optimizer_arguments


def _or_none(parser: Parser) -> Parser:
    """Front ends write 0 for an interval or a limit that is not set."""
    return lambda value: parser(value) or None


def _each(parser: Parser) -> Parser:
    return lambda value: tuple(map(parser, value if isinstance(value, list) else [value]))


def _module(value: Any) -> str:
    """Each family's own LoRA module is the same here."""
    names = {str(family.adapter_metadata.get("ss_network_module")): "lora" for family in known_families()}
    return one_of(MODULES | names)(text(value).removeprefix("musubi_tuner."))


def _optimizer(value: Any) -> str:
    if text(value).lower() not in NAMES:
        raise ValueError(f"one of: {', '.join(kind.title for kind in KINDS.values())}. No other class is imported")
    return NAMES[value.lower()]


_HALVES = {"bf16": "bf16", "fp16": "fp16"}
_NOISE_NUMBERS = """sigmoid_scale discrete_flow_shift logit_mean logit_std mode_scale min_timestep max_timestep
ip_noise_gamma huber_c huber_scale""".split()
_ABOUT = ("title", "author", "description", "license", "tags", "usage_hint", "merged_from", "trigger_phrase")
MODULES = {"networks.lora_anima": "lora", "networks.lokr": "lokr", "networks.loha": "loha", "lycoris.kohya": "lora"}
_ATTENTION_MODES = {"torch": "auto", "sdpa": "auto", "flash": "flash_attn", "xformers": "xformers", "sageattn": "sage"}
_count = _or_none(integer)
_quantization = one_of({name: name for name in QUANTIZATIONS})

_FIELDS = {
    "run_file_version": Field("special", "version", integer),
    "pretrained_model_name_or_path": Field("files", "model", path),
    "llm_adapter_path": Field("files", "llm_adapter", path),
    "qwen3": Field("files", "text_encoder", path),
    "vae": Field("files", "vae", path),
    "clip": Field("files", "image_encoder", path),
    "task": Field("files", "task", musubi.task),
    "qwen3_tokenizer_path": Field("files", "qwen3_tokenizer", path),
    "t5_tokenizer_path": Field("files", "t5_tokenizer", path),
    "base_weights": Field("special", "base_weights", _each(path)),
    "base_weights_multiplier": Field("special", "multipliers", _each(number)),
    "dataset_config": Field("special", "dataset_file", path),
    "train_data_dir": Field("source", "folder", path),
    "reg_data_dir": Field("special", "reg_folder", path),
    "in_json": Field("source", "metadata_file", path),
    "dataset_repeats": Field("source", "repeats", integer),
    **SOURCE_FIELDS,
    "cache_dir": Field("run", "cache_folder", path),
    "vae_chunk_size": Field("run", "vae_chunk_size", integer),
    "vae_cache_cpu": Field("run", "vae_history_in_ram", flag),
    "vae_batch_size": Field("cache", "vae_batch_size", integer),
    "quantize_text_encoder": Field("files", "text_quantization", _quantization),
    "no_half_vae": Field("cache", "no_half_vae", flag),
    "qwen3_max_token_length": Field("cache", "qwen3_tokens", integer),
    "t5_max_token_length": Field("cache", "t5_tokens", integer),
    "sd_scripts_cache": Field("cache", "sd_scripts", one_of({mode: mode for mode in SD_SCRIPTS_MODES})),
    "device": Field("run", "device", text),
    "ddp_timeout": Field("run", "patience_minutes", _or_none(number)),
    "network_module": Field("special", "module", _module),
    "network_dim": Field("lora", "rank", integer),
    "network_alpha": Field("lora", "alpha", number),
    "network_args": Field("special", "network_args", named_values),
    "network_dropout": Field("lora", "dropout", number),
    "scale_weight_norms": Field("lora", "max_norm", limit),
    "network_weights": Field("lora", "start", path),
    "dim_from_weights": Field("lora", "shape_from_start", flag),
    "network_train_unet_only": Field("special", "unet_only", flag),
    "unet_lr": Field("special", "unet_lr", number),
    **{f"{name}_lr": Field("fine_tune", name, number) for name in ("self_attn", "cross_attn", "mlp", "llm_adapter")},
    "mod_lr": Field("fine_tune", "modulation", number),
    "full_bf16": Field("fine_tune", "bf16_weights", flag),
    "stochastic_rounding": Field("fine_tune", "stochastic_rounding", flag),
    "max_train_steps": Field("train", "steps", integer),
    "max_train_epochs": Field("train", "epochs", integer),
    "train_batch_size": Field("train", "batch_size", integer),
    "gradient_accumulation_steps": Field("train", "accumulation", integer),
    "seed": Field("train", "seed", integer),
    "optimizer_type": Field("special", "optimizer", _optimizer),
    "use_8bit_adam": Field("special", "adamw8bit", flag),
    "use_lion_optimizer": Field("special", "lion", flag),
    "optimizer_args": Field("special", "optimizer_args", optimizer_arguments),
    "learning_rate": Field("optimizer", "learning_rate", number),
    "max_grad_norm": Field("optimizer", "max_grad_norm", limit),
    "lr_scheduler": Field("optimizer", "schedule", lambda value: "constant" if value == "adafactor" else text(value)),
    "lr_warmup_steps": Field("optimizer", "warmup", number),
    "lr_scheduler_num_cycles": Field("optimizer", "cycles", integer),
    "lr_scheduler_power": Field("optimizer", "power", number),
    "lr_scheduler_min_lr_ratio": Field("optimizer", "min_rate", number),
    "ema_decay": Field("optimizer", "ema_decay", number),
    **{
        key: Field("noise", key, text)
        for key in ("timestep_sampling", "weighting_scheme", "loss_type", "huber_schedule")
    },
    **{key: Field("noise", key, number) for key in _NOISE_NUMBERS},
    "ip_noise_gamma_random_strength": Field("noise", "ip_noise_gamma_random_strength", flag),
    "mixed_precision": Field("memory", "precision", one_of({"auto": "auto", "no": "fp32", "fp32": "fp32", **_HALVES})),
    "gradient_checkpointing": Field("memory", "gradient_checkpointing", flag),
    "blocks_to_checkpoint": Field("memory", "checkpointed_blocks", integer),
    "lean_activations": Field("memory", "lean_activations", flag),
    "cpu_offload_checkpointing": Field("memory", "offload_activations", flag),
    "unsloth_offload_checkpointing": Field("memory_alias", "offload_activations", lambda value: flag(value) or None),
    "blocks_to_swap": Field("memory", "streamed_blocks", integer),
    "memory_limit_gb": Field("memory", "limit_gb", _or_none(limit)),
    "retry_out_of_memory": Field("memory", "retry", flag),
    "fused_backward_pass": Field("memory", "fused_backward", flag),
    "torch_compile": Field("memory", "compile", flag),
    "attention": Field("memory", "attention", one_of({name: name for name in KERNELS})),
    "attn_mode": Field("memory_alias", "attention", one_of(_ATTENTION_MODES)),
    "xformers": Field("special", "xformers", flag),
    "split_attn": Field("memory", "split_attention", flag),
    "quantize": Field("memory", "quantize", _quantization),
    "fp8_scaled": Field("memory_alias", "quantize", lambda value: "fp8" if flag(value) else None),
    "output_dir": Field("output", "folder", path),
    "output_name": Field("output", "name", text),
    "save_precision": Field("output", "precision", one_of({"float": "fp32", "fp32": "fp32", **_HALVES})),
    "lora_key_style": Field("output", "key_style", text),
    "save_every_n_steps": Field("saving", "every_steps", _count),
    "save_every_n_epochs": Field("saving", "every_epochs", _count),
    "save_last_n_checkpoints": Field("saving", "keep_last", _count),
    "save_last_n_steps": Field("saving", "keep_steps", _count),
    "save_last_n_epochs": Field("saving", "keep_epochs", _count),
    "save_state_every_n_minutes": Field("saving", "state_minutes", _or_none(limit)),
    "keep_state": Field("saving", "keep_state", flag),
    "sample_prompts": Field("special", "prompts", path),
    "sample_every_n_steps": Field("previews", "every_steps", _count),
    "sample_every_n_epochs": Field("previews", "every_epochs", _count),
    "sample_at_first": Field("previews", "at_start", flag),
    "validate_every_n_steps": Field("validation", "every_steps", _count),
    "validate_every_n_epochs": Field("validation", "every_epochs", _count),
    "max_validation_steps": Field("validation", "most_batches", _count),
    "log_with": Field("tracking", "trackers", one_of({name: name for name in TRACKERS})),
    "logging_dir": Field("tracking", "folder", path),
    "log_prefix": Field("tracking", "prefix", text),
    "log_tracker_name": Field("tracking", "project", text),
    "wandb_run_name": Field("tracking", "run_name", text),
    "wandb_offline": Field("tracking", "offline", flag),
    **{f"metadata_{name}": Field("about", name, text) for name in _ABOUT},
    "training_comment": Field("about", "comment", text),
    "metadata_caption_words": Field("about", "caption_words", flag),
    "no_metadata": Field("about", "minimal", flag),
}
_FIELDS |= {key: Field("renamed", key, _FIELDS[usual].parser) for key, usual in musubi.RENAMED.items()}
_FIELDS |= {key: Field("switches", key, flag) for key in musubi.SWITCHES}

_IDLE = {
    "cache_latents cache_latents_to_disk cache_text_encoder_outputs cache_text_encoder_outputs_to_disk cache_info "
    "skip_cache_check skip_latents_validity_check": "training always reads from a cache that is always checked",
    "max_data_loader_n_workers persistent_data_loader_workers text_encoder_batch_size lowram highvram "
    "disable_mmap_load_safetensors vae_disable_cache tokenizer_cache_dir": "loading and encoding manage themselves",
    "sdpa mem_eff_attn": "PyTorch's fastest kernel is used, unless `attention` names another",
    "dynamo_backend": "torch_compile always uses inductor",
    "max_token_length": "it is CLIP's; Anima has qwen3_max_token_length and t5_max_token_length",
    "text_encoder_lr": "the text encoder stays frozen",
    "clip_skip v2 v_parameterization min_snr_gamma debiased_estimation_loss scale_v_pred_loss_like_noise_pred "
    "v_pred_like_loss zero_terminal_snr noise_offset noise_offset_random_strength adaptive_noise_scale "
    "multires_noise_iterations multires_noise_discount": "it belongs to other models than Anima",
    "fp8_base fp8_base_unet": "sd-scripts turns it off for Anima too; ours is `quantize`",
    "save_state save_state_on_train_end save_last_n_epochs_state save_last_n_steps_state": "the latest state is "
    "always saved",
    "sample_sampler": "previews use the model's own sampler",
    "log_config": "Weights & Biases always gets the settings, without paths",
    "ddp_gradient_as_bucket_view ddp_static_graph": "the engines for several processes are set up for each kind of run",
    "console_log_level console_log_file console_log_simple config_file output_config": "it is about sd-scripts itself",
    "token_warmup_min zero_stage zero3_init_flag zero3_save_16bit_model offload_optimizer_device "
    "offload_optimizer_nvme_path offload_param_device offload_param_nvme_path "
    "fp16_master_weights_and_gradients": "it tunes something that is not in use",
    **musubi.IDLE,
}

_REFUSED = {
    "network_train_text_encoder_only": "Qwen3 stays frozen, since we train from cached text",
    "full_fp16": "fp16 weights lose small updates; use full_bf16, which does not",
    "resume initial_epoch initial_step skip_until_initial_step": "the same run file resumes by itself; to go on from "
    "another trainer's LoRA, name it as network_weights",
    "save_n_epoch_ratio": "use save_every_n_epochs",
    "lr_scheduler_type lr_scheduler_args": "a run file may not name Python code to run; use lr_scheduler",
    "lr_decay_steps lr_scheduler_timescale": "it belongs to a schedule that we do not have",
    "dataset_class": "a run file may not name Python code to run; use a folder, a dataset TOML or a metadata file",
    "weighted_captions": "captions are literal, so that brackets in tags stay",
    "debug_dataset": "`anima check RUN.toml --sheet sheet.png` shows the dataset",
    "wandb_api_key": "run files get shared; use `wandb login` or WANDB_API_KEY",
    "log_tracker_config": "use log_tracker_name, wandb_run_name and W&B's environment variables",
    "metadata_thumbnail metadata_preprocessor metadata_is_negative_embedding": "that field is not written",
    "huggingface_repo_id huggingface_repo_type huggingface_path_in_repo huggingface_token huggingface_repo_visibility "
    "async_upload save_state_to_huggingface resume_from_huggingface": "nothing is uploaded",
    "deepspeed": "torchrun spreads a run with DDP or FSDP2",
    "save_model_as use_safetensors": "files are always safetensors",
    **musubi.REFUSED,
}
_REASONS = SOURCE_REASONS | {key: reason for keys, reason in _REFUSED.items() for key in keys.split()}
_HARMLESS = {"save_model_as": "safetensors", "use_safetensors": True}

RUN_KEYS = Keys(_FIELDS, _IDLE, {**SOURCE_UNSUPPORTED, **dict.fromkeys(_REASONS), **_HARMLESS}, _REASONS)

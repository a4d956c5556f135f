"""Every key that a run file may have. Most are sd-scripts' and musubi-tuner's option names.

The settings classes declare their own keys. Listed here are those that belong to no single declared setting.
"""

from __future__ import annotations

from typing import Any

from ..base.keys import Field, Keys, declared_keys, joined
from ..base.values import each, flag, integer, number, number_or_auto, one_of, path, text
from ..data.cache.settings import CacheSettings
from ..data.sources.dataset_keys import DATASET_KEYS, SOURCE_FIELDS, SOURCE_REASONS, SOURCE_UNSUPPORTED
from ..families import known_families
from ..methods.lora.network_args import NETWORK_KEYS
from ..runtime.quantizing import QUANTIZATIONS
from ..training.settings import TrainSettings
from . import musubi
from .arguments import optimizer_arguments, optimizer_kind
from .literals import named_values

FORMAT_VERSION = 1


def _module(value: Any) -> str:
    """Read `network_module` as a kind of adapter. Every family's own LoRA module means a plain LoRA."""
    names = {str(family.adapter_metadata.get("ss_network_module")): "lora" for family in known_families()}
    return one_of(MODULES | names)(text(value).removeprefix("musubi_tuner."))


MODULES = {"networks.lora_anima": "lora", "networks.lokr": "lokr", "networks.loha": "loha", "lycoris.kohya": "lora"}
_ATTENTION_MODES = {"torch": "auto", "sdpa": "auto", "flash": "flash_attn", "xformers": "xformers", "sageattn": "sage"}

_FIELDS = {
    "run_file_version": Field("special", "version", integer),
    "pretrained_model_name_or_path": Field("files", "model", path),
    "dit_high_noise": Field("files", "high_noise_model", path),
    "llm_adapter_path": Field("files", "llm_adapter", path),
    "qwen3": Field("files", "text_encoder", path),
    "vae": Field("files", "vae", path),
    "clip": Field("files", "image_encoder", path),
    "task": Field("files", "task", musubi.task),
    "qwen3_tokenizer_path": Field("files", "qwen3_tokenizer", path),
    "t5_tokenizer_path": Field("files", "t5_tokenizer", path),
    "base_weights": Field("special", "base_weights", each(path)),
    "base_weights_multiplier": Field("special", "multipliers", each(number)),
    "dataset_config": Field("special", "dataset_file", path),
    "train_data_dir": Field("source", "folder", path),
    "reg_data_dir": Field("special", "reg_folder", path),
    "in_json": Field("source", "metadata_file", path),
    "dataset_repeats": Field("source", "repeats", integer),
    "cache_dir": Field("run", "cache_folder", path),
    "vae_chunk_size": Field("run", "vae_chunk_size", integer),
    "vae_cache_cpu": Field("run", "vae_history_in_ram", flag),
    "quantize_text_encoder": Field("files", "text_quantization", one_of({name: name for name in QUANTIZATIONS})),
    "device": Field("run", "device", text),
    "ddp_timeout": Field("run", "patience_minutes", lambda value: number(value) or None),
    "network_module": Field("special", "module", _module),
    "network_args": Field("special", "network_args", named_values),
    "network_train_unet_only": Field("special", "unet_only", flag),
    "unet_lr": Field("special", "unet_lr", number_or_auto),
    "optimizer_type": Field("special", "optimizer", optimizer_kind),
    "use_8bit_adam": Field("special", "adamw8bit", flag),
    "use_lion_optimizer": Field("special", "lion", flag),
    "optimizer_args": Field("special", "optimizer_args", optimizer_arguments),
    "unsloth_offload_checkpointing": Field("memory_alias", "offload_activations", lambda value: flag(value) or None),
    "attn_mode": Field("memory_alias", "attention", one_of(_ATTENTION_MODES)),
    "xformers": Field("special", "xformers", flag),
    "fp8_scaled": Field("memory_alias", "quantize", lambda value: "fp8" if flag(value) else None),
    "save_n_epoch_ratio": Field("special", "checkpoint_count", integer),
    "sample_prompts": Field("special", "prompts", lambda value: value if isinstance(value, list) else path(value)),
}
for _more in (SOURCE_FIELDS, declared_keys("cache", CacheSettings), declared_keys("train", TrainSettings)):
    _FIELDS = joined(_FIELDS, _more)
_FIELDS |= {key: Field("renamed", key, _FIELDS[usual].parser) for key, usual in musubi.RENAMED.items()}
_FIELDS |= {key: Field("switches", key, flag) for key in musubi.SWITCHES}

_IDLE = {
    "cache_latents cache_latents_to_disk cache_text_encoder_outputs cache_text_encoder_outputs_to_disk cache_info "
    "skip_cache_check skip_latents_validity_check": "training always reads from a cache that is always checked",
    "max_data_loader_n_workers persistent_data_loader_workers text_encoder_batch_size lowram highvram "
    "disable_mmap_load_safetensors vae_disable_cache tokenizer_cache_dir": "loading is tuned automatically",
    "sdpa mem_eff_attn": "PyTorch's fastest kernel is used, unless `attention` names another",
    "dynamo_backend": "torch_compile always uses inductor",
    "max_token_length": "it is for CLIP; Anima has qwen3_max_token_length and t5_max_token_length",
    "clip_skip v2 v_parameterization min_snr_gamma debiased_estimation_loss scale_v_pred_loss_like_noise_pred "
    "v_pred_like_loss zero_terminal_snr noise_offset noise_offset_random_strength adaptive_noise_scale "
    "multires_noise_iterations multires_noise_discount": "it is for models other than Anima",
    "fp8_base fp8_base_unet": "sd-scripts turns it off for Anima too; ours is `quantize`",
    "save_state save_state_on_train_end save_last_n_epochs_state save_last_n_steps_state": "the latest state is "
    "always saved",
    "sample_sampler": "previews use the model's own sampler",
    "log_config": "Weights & Biases always gets the settings, without paths",
    "ddp_gradient_as_bucket_view ddp_static_graph": "DDP and FSDP2 are configured automatically",
    "console_log_level console_log_file console_log_simple config_file output_config": "it only concerns sd-scripts",
    "full_fp16": "trained weights stay in fp32, because fp16 loses small updates; full_bf16 saves that memory",
    "save_model_as use_safetensors": "files are always safetensors",
    "metadata_thumbnail metadata_preprocessor metadata_is_negative_embedding": "that field is not written",
    "log_tracker_config": "Weights & Biases takes log_tracker_name, wandb_run_name and its environment variables",
    "deepspeed": "torchrun distributes a run with DDP or FSDP2",
    "huggingface_repo_type huggingface_path_in_repo huggingface_token huggingface_repo_visibility async_upload "
    "token_warmup_min zero_stage zero3_init_flag zero3_save_16bit_model offload_optimizer_device "
    "offload_optimizer_nvme_path offload_param_device offload_param_nvme_path "
    "fp16_master_weights_and_gradients": "it tunes a feature that is not used",
    **musubi.IDLE,
}

_CHANGING_THE_RESULT = {
    "resume resume_from_huggingface initial_epoch initial_step skip_until_initial_step": "a run resumes by itself; to "
    "continue from another trainer's LoRA, name it as network_weights",
    "lr_scheduler_type": "a run file may not name Python code to run; write lr_scheduler",
    "lr_scheduler_args": "a schedule's settings are keys of their own, such as lr_scheduler_min_lr_ratio",
    "dataset_class": "a run file may not name Python code to run; write train_data_dir, dataset_config or in_json",
    "weighted_captions": "captions are literal, so that brackets in tags stay",
    **musubi.REFUSED,
}
_REMOVABLE = {
    "debug_dataset": "`anima check RUN.toml --sheet sheet.png` shows the dataset",
    "wandb_api_key": "run files get shared; use `wandb login` or WANDB_API_KEY",
    "huggingface_repo_id save_state_to_huggingface": "nothing is uploaded, so fetch the result from output_dir",
}


def _by_key(table: dict[str, str]) -> dict[str, str]:
    return {key: value for keys, value in table.items() for key in keys.split()}


_SYNONYMS = {
    "lr base_lr": "learning_rate",
    "epochs num_epochs train_epochs num_train_epochs max_epochs": "max_train_epochs",
    "steps num_steps train_steps total_steps max_steps": "max_train_steps",
    "batch_size": "train_batch_size",
    "rank dim lora_rank lora_dim network_rank": "network_dim",
    "alpha lora_alpha": "network_alpha",
    "optimizer": "optimizer_type",
    "scheduler": "lr_scheduler",
    "warmup warmup_steps lr_warmup": "lr_warmup_steps",
    "grad_accum": "gradient_accumulation_steps",
    "max_resolution": "resolution",
    "repeats num_repeats": "dataset_repeats",
    "image_dir data_dir": "train_data_dir",
    "model transformer_path": "pretrained_model_name_or_path",
    "text_encoder_path": "qwen3",
}
_HINTS = {
    **dict.fromkeys(DATASET_KEYS.known, "It belongs in a subset of a dataset file."),
    **{key: f'It belongs in network_args, as "{key}=...".' for key in NETWORK_KEYS.known},
    **{key: f'It belongs in optimizer_args, as "{key}=...".' for key in ("weight_decay", "betas", "eps", "d_coef")},
    **{key: f"Write {usual}." for key, usual in _by_key(_SYNONYMS).items()},
}
_REASONS = SOURCE_REASONS | _by_key(_CHANGING_THE_RESULT | _REMOVABLE)
_REASONS["network_multiplier"] = DATASET_KEYS.reasons["network_multiplier"]
_UNSUPPORTED = {**SOURCE_UNSUPPORTED, **dict.fromkeys(_REASONS), "network_multiplier": 1}

RUN_KEYS = Keys(_FIELDS, _IDLE, _UNSUPPORTED, _REASONS, _by_key(_REMOVABLE), _HINTS)

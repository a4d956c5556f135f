"""Every key that a run file may hold. Most are sd-scripts' option names."""

from __future__ import annotations

from typing import Any

from ..data.cache_settings import SD_SCRIPTS_MODES
from .dataset_keys import SOURCE_FIELDS, SOURCE_REASONS, SOURCE_UNSUPPORTED
from .keys import Field, Keys
from .toml_file import flag, integer, number, one_of, path, text


def adamw_arguments(value: Any) -> dict[str, Any]:
    """Strings such as `"weight_decay=0.1"` and `"betas=0.9,0.99"`."""
    arguments: dict[str, Any] = {}
    try:
        for argument in value if isinstance(value, list) else [value]:
            name, written = (part.strip() for part in text(argument).split("="))
            numbers = tuple(map(number, written.strip("()[]").split(",")))
            if len(numbers) != {"betas": 2, "eps": 1, "weight_decay": 1}.get(name):
                raise ValueError
            arguments[name] = numbers if name == "betas" else numbers[0]
    except ValueError:
        raise ValueError('a list such as ["betas=0.9,0.99", "eps=1e-8", "weight_decay=0.01"]') from None
    return arguments


_HALVES = {"bf16": "bf16", "fp16": "fp16"}
_NOISE_NUMBERS = ("sigmoid_scale", "discrete_flow_shift", "logit_mean", "logit_std", "mode_scale")

_FIELDS = {
    "run_file_version": Field("special", "version", integer),
    "pretrained_model_name_or_path": Field("files", "model", path),
    "llm_adapter_path": Field("files", "llm_adapter", path),
    "qwen3": Field("files", "text_encoder", path),
    "vae": Field("files", "vae", path),
    "qwen3_tokenizer_path": Field("files", "qwen3_tokenizer", path),
    "t5_tokenizer_path": Field("files", "t5_tokenizer", path),
    "dataset_config": Field("special", "dataset_file", path),
    "train_data_dir": Field("source", "folder", path),
    "reg_data_dir": Field("special", "reg_folder", path),
    "in_json": Field("source", "metadata_file", path),
    "dataset_repeats": Field("source", "repeats", integer),
    **SOURCE_FIELDS,
    "cache_dir": Field("run", "cache_folder", path),
    "vae_chunk_size": Field("run", "vae_chunk_size", integer),
    "vae_batch_size": Field("cache", "vae_batch_size", integer),
    "no_half_vae": Field("cache", "no_half_vae", flag),
    "qwen3_max_token_length": Field("cache", "qwen3_tokens", integer),
    "t5_max_token_length": Field("cache", "t5_tokens", integer),
    "sd_scripts_cache": Field("cache", "sd_scripts", one_of({mode: mode for mode in SD_SCRIPTS_MODES})),
    "device": Field("run", "device", text),
    "network_module": Field("special", "module", one_of({"networks.lora_anima": "lora"})),
    "network_dim": Field("lora", "rank", integer),
    "network_alpha": Field("lora", "alpha", number),
    "network_train_unet_only": Field("special", "unet_only", flag),
    "unet_lr": Field("special", "unet_lr", number),
    "max_train_steps": Field("train", "steps", integer),
    "max_train_epochs": Field("train", "epochs", integer),
    "train_batch_size": Field("train", "batch_size", integer),
    "gradient_accumulation_steps": Field("train", "accumulation", integer),
    "seed": Field("train", "seed", integer),
    "optimizer_type": Field("special", "optimizer", one_of({"adamw": "adamw"})),
    "optimizer_args": Field("special", "optimizer_args", adamw_arguments),
    "learning_rate": Field("optimizer", "learning_rate", number),
    "max_grad_norm": Field("optimizer", "max_grad_norm", number),
    "lr_scheduler": Field("optimizer", "schedule", text),
    "lr_warmup_steps": Field("optimizer", "warmup", number),
    "timestep_sampling": Field("noise", "timestep_sampling", text),
    "weighting_scheme": Field("noise", "weighting_scheme", text),
    **{key: Field("noise", key, number) for key in _NOISE_NUMBERS},
    "mixed_precision": Field("memory", "precision", one_of({"auto": "auto", "no": "fp32", "fp32": "fp32", **_HALVES})),
    "gradient_checkpointing": Field("memory", "gradient_checkpointing", flag),
    "output_dir": Field("output", "folder", path),
    "output_name": Field("output", "name", text),
    "save_precision": Field("output", "precision", one_of({"float": "fp32", "fp32": "fp32", **_HALVES})),
    "lora_key_style": Field("output", "key_style", text),
}

_IDLE = {
    "cache_latents cache_latents_to_disk cache_text_encoder_outputs cache_text_encoder_outputs_to_disk cache_info "
    "skip_cache_check skip_latents_validity_check": "training always reads from a cache that is always checked",
    "max_data_loader_n_workers persistent_data_loader_workers text_encoder_batch_size lowram highvram "
    "disable_mmap_load_safetensors vae_disable_cache tokenizer_cache_dir": "loading and encoding manage themselves",
    "sdpa xformers mem_eff_attn attn_mode split_attn": "attention always runs through PyTorch's own kernels",
    "max_token_length": "it is CLIP's; Anima has qwen3_max_token_length and t5_max_token_length",
    "text_encoder_lr": "Qwen3 stays frozen",
    "clip_skip v2 v_parameterization min_snr_gamma debiased_estimation_loss scale_v_pred_loss_like_noise_pred "
    "v_pred_like_loss zero_terminal_snr noise_offset noise_offset_random_strength adaptive_noise_scale "
    "multires_noise_iterations multires_noise_discount": "it belongs to other models than Anima",
    "console_log_level console_log_file console_log_simple config_file output_config": "it is about sd-scripts itself",
    "huber_c huber_scale huber_schedule sample_sampler dynamo_backend lr_scheduler_num_cycles "
    "lr_scheduler_power validation_seed token_warmup_min zero_stage": "it tunes something that is not in use",
}

_UNSUPPORTED: dict[str, object] = {
    **SOURCE_UNSUPPORTED,
    **dict.fromkeys(
        """
        network_weights network_args network_dropout network_train_text_encoder_only dim_from_weights
        scale_weight_norms base_weights base_weights_multiplier llm_adapter_lr self_attn_lr cross_attn_lr mlp_lr mod_lr
        use_8bit_adam use_lion_optimizer lr_scheduler_type lr_scheduler_args lr_decay_steps lr_scheduler_timescale
        lr_scheduler_min_lr_ratio fused_backward_pass full_fp16 full_bf16 fp8_base fp8_base_unet blocks_to_swap
        cpu_offload_checkpointing unsloth_offload_checkpointing torch_compile
        save_every_n_epochs save_every_n_steps save_n_epoch_ratio save_last_n_epochs save_last_n_epochs_state
        save_last_n_steps save_last_n_steps_state save_state save_state_on_train_end resume skip_until_initial_step
        initial_epoch initial_step sample_every_n_steps sample_every_n_epochs sample_at_first sample_prompts
        validate_every_n_steps validate_every_n_epochs max_validation_steps ip_noise_gamma
        ip_noise_gamma_random_strength min_timestep weighted_captions dataset_class
        debug_dataset logging_dir log_with log_prefix log_tracker_name log_tracker_config log_config wandb_run_name
        wandb_api_key no_metadata training_comment metadata_title metadata_author metadata_description
        metadata_license metadata_tags metadata_usage_hint metadata_thumbnail metadata_merged_from
        metadata_trigger_phrase metadata_preprocessor metadata_is_negative_embedding huggingface_repo_id
        huggingface_repo_type huggingface_path_in_repo huggingface_token huggingface_repo_visibility async_upload
        save_state_to_huggingface resume_from_huggingface deepspeed ddp_timeout ddp_gradient_as_bucket_view
        ddp_static_graph
        """.split()
    ),
    "loss_type": "l2",
    "max_timestep": 1000,
    "save_model_as": "safetensors",
    "use_safetensors": True,
}

_REASONS = {
    **SOURCE_REASONS,
    "dataset_class": "a run file may not name Python code to run; use a folder, a dataset TOML or a metadata file",
    "weighted_captions": "captions are literal, so that brackets in tags stay",
    "debug_dataset": "`anima check RUN.toml --sheet sheet.png` shows the dataset",
}

RUN_KEYS = Keys(_FIELDS, _IDLE, _UNSUPPORTED, _REASONS)

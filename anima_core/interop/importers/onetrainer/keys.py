"""The keys of OneTrainer that are not translated, and its optimizers."""

from __future__ import annotations

from typing import Any

from ..table import Leftovers

_AUGMENTATIONS = ("rotate", "brightness", "contrast", "saturation", "hue")

LEFTOVERS = Leftovers(
    idle={
        "secrets": "secrets are never copied",
        "cloud": "the run trains where you start it",
        "__version name concept_stats debug_mode debug_dir workspace_dir huggingface_cache_dir offline_mode "
        "include_train_config prevent_overwrites layer_filter_preset": "it only concerns OneTrainer's own interface",
        "unet prior unconditional_transformer text_encoder_2 text_encoder_3 text_encoder_4 effnet_encoder decoder "
        "decoder_text_encoder decoder_vqgan text_encoder_layer_skip text_encoder_1_layer_skip "
        "text_encoder_2_layer_skip text_encoder_3_layer_skip text_encoder_4_layer_skip text_encoder_sequence_length "
        "text_encoder_1_sequence_length text_encoder_2_sequence_length frames length vb_loss_strength "
        "loss_weight_strength rescale_noise_scheduler_to_zero_terminal_snr force_v_prediction force_epsilon_prediction "
        "force_circular_padding force_last_timestep generalized_offset_noise include attention_mask guidance_scale "
        "transformer_attention_mask sample_inpainting base_image_path mask_image_path custom_conditioning_image "
        "lokr_use_tucker sample_video_format sample_audio_format": "OneTrainer does not use it for Anima",
        "embedding embedding_learning_rate preserve_embedding_norm embedding_weight_dtype train_embedding "
        "bundle_additional_embeddings oft_block_size oft_block_share oft_scaled oft_coft coft_eps "
        "custom_learning_rate_scheduler scheduler_params unmasked_probability unmasked_weight "
        "normalize_masked_area_loss masked_prior_preservation_weight tag_dropout_special_tags "
        "tag_dropout_special_tags_regex caps_randomize_mode caps_randomize_probability random_rotate_max_angle "
        "random_brightness_max_strength random_contrast_max_strength random_saturation_max_strength "
        "random_hue_max_strength": "it tunes a feature that the run does not have",
        "cache_dir clear_cache_before_training only_cache dataloader_threads": "the cache is always checked",
        "async_offloading enable_async_offloading offload_fraction layer_offload_fraction activation_offloading "
        "enable_activation_offloading temp_device train_device attention_mechanism enable_autocast_cache "
        "fallback_train_dtype quantization lokr_vec_trick": "the memory planner decides",
        "weight_dtype lora_weight_dtype": "an adapter's weights are fp32, and the encoders run once, for the cache",
        "device_indexes gradient_reduce_precision fused_gradient_reduce async_gradient_reduce "
        "async_gradient_reduce_buffer": "start the run with torchrun to use several GPUs",
        "tensorboard tensorboard_expose tensorboard_always_on tensorboard_port samples_to_tensorboard": "the run "
        'keeps its own log, and log_with = "tensorboard" adds that',
        "continue_last_backup rolling_backup rolling_backup_count backup_before_save": "a run keeps its latest state "
        "and resumes by itself",
        "save_skip_first sample_skip_first save_filename_prefix sample_image_format non_ema_sampling noise_scheduler "
        "random_seed": "checkpoints and previews have fixed names, seeds and samplers, and start at once",
        "seed": "the run has one seed for all folders",
        "lora_decompose_norm_epsilon": "DoRA's norm has an epsilon of its own",
    },
    lacking={
        "multi_gpu": "each GPU adds a batch to a step, so start the run with torchrun on as many",
        "offset_noise_weight": "the noise has no offset",
        "perturbation_noise_weight": "it changes the target too; ip_noise_gamma perturbs only the input",
        "loss_weight_fn=constant": "the loss is not weighted so; discrete_flow_shift can favour high noise",
        "loss_weight=1": "all folders have the same weight, so change num_repeats instead",
        "lokr_decompose_both": "LoKr's small matrix is never factorised",
        " ".join(f"enable_{how}_{what}" for what in _AUGMENTATIONS for how in ("random", "fixed")): "latents are "
        "cached, so images are only cropped and flipped",
        "enable_fixed_flip": "images are flipped at random or not at all",
        "enable_random_circular_mask_shrink enable_random_mask_rotate_crop": "masks are used as they are",
        "caps_randomize_enable caps_randomize_lowercase": "captions keep their letter case",
    },
    refused={"additional_embeddings": "training embeddings"},
)

_ADAM = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
_PRODIGY = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0, "beta3": None, "d0": None, "d_coef": None}
_CAME = {"betas": (0.9, 0.999, 0.9999), "eps": (1e-30, 1e-16), "weight_decay": 0.01}
_LION = {"betas": (0.9, 0.99), "weight_decay": 0}
_PRODIGY_PLUS = """weight_decay_by_lr use_bias_correction prodigy_steps use_speed split_groups split_groups_mean
factored factored_fp32 use_stableadamw use_cautious use_grams use_adopt d_limiter use_schedulefree schedulefree_c
use_orthograd"""
_ADVANCED = dict.fromkeys(("nnmf_factor", "cautious_wd", "orthogonal_gradient"))
_ADVANCED_ADAM = _ADVANCED | _LION | {"eps": 1e-8, "use_atan2": None, "kourkoutas_beta": None}
_SGD = dict.fromkeys(("momentum", "dampening", "nesterov", "weight_decay"))

OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "adamw": ("AdamW", _ADAM | {"amsgrad": None}),
    "adamw_8bit": ("AdamW8bit", _ADAM | {"min_8bit_size": None}),
    "adamw_adv": ("adv_optm.AdamW_adv", _ADVANCED_ADAM),
    "adopt_adv": ("adv_optm.Adopt_adv", _ADVANCED_ADAM | {"betas": (0.9, 0.9999), "eps": 1e-6}),
    "adam": ("torch.optim.Adam", _ADAM | {"weight_decay": 0, "amsgrad": None}),
    "adam_8bit": ("bitsandbytes.optim.Adam8bit", _ADAM | {"weight_decay": 0}),
    "adafactor": (
        "Adafactor",
        {"eps": (1e-30, 1e-3), "weight_decay": 0, "scale_parameter": False, "relative_step": False}
        | dict.fromkeys(("warmup_init", "clip_threshold", "decay_rate", "beta1")),
    ),
    "came": ("CAME", _CAME),
    "came_8bit": ("~CAME", _CAME),
    "lion": ("Lion", _LION),
    "lion_8bit": ("bitsandbytes.optim.Lion8bit", _LION),
    "lion_adv": ("adv_optm.Lion_adv", _LION | _ADVANCED | {"auto_kappa_p": None, "clip_threshold": None}),
    "prodigy": (
        "Prodigy",
        _PRODIGY
        | dict.fromkeys(("decouple", "use_bias_correction", "safeguard_warmup", "growth_rate"))
        | {"slice_p": 11},
    ),
    "prodigy_adv": (
        "adv_optm.Prodigy_adv",
        _PRODIGY | _ADVANCED_ADAM | dict.fromkeys(("growth_rate", "prodigy_steps", "d_limiter")) | {"slice_p": 11},
    ),
    "prodigy_plus_schedule_free": (
        "prodigyplus.ProdigyPlusScheduleFree",
        _PRODIGY | {"betas": (0.9, 0.99)} | dict.fromkeys(_PRODIGY_PLUS.split()),
    ),
    "schedule_free_adamw": ("AdamWScheduleFree", _ADAM | {"r": None, "weight_lr_power": None}),
    "schedule_free_sgd": (
        "schedulefree.SGDScheduleFree",
        dict.fromkeys(("momentum", "weight_decay", "r", "weight_lr_power")),
    ),
    "sgd": ("torch.optim.SGD", _SGD),
    "sgd_8bit": ("bitsandbytes.optim.SGD8bit", _SGD),
    "dadapt_adam": (
        "dadaptation.DAdaptAdam",
        _ADAM | {"weight_decay": 0} | dict.fromkeys(("decouple", "d0", "use_bias_correction", "growth_rate")),
    ),
    "dadapt_lion": ("dadaptation.DAdaptLion", _LION | {"betas": (0.9, 0.999), "d0": None}),
}
"""Our name for each, and the arguments that OneTrainer passes. Their defaults are its own, or None for the class's."""

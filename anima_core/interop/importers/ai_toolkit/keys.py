"""The keys of ai-toolkit that are not translated, and its optimizers."""

from __future__ import annotations

from ..table import Leftovers

LEFTOVERS = Leftovers(
    idle={
        "meta sqlite_db_path performance_log_every torch_profiler log_every verbose use_ui_logger log_dir debug "
        "max_loss_debug": "it only concerns ai-toolkit's own logs and interface",
        "push_to_hub hf_repo_id hf_private hf_token": "nothing is uploaded, and secrets are never copied",
        "save_format": "files are always safetensors",
        "device low_vram layer_offloading auto_memory layer_offloading_transformer_percent "
        "layer_offloading_text_encoder_percent xformers sdp attention_backend vae_device te_device vae_dtype te_dtype "
        "dtype quantize_kwargs compile_mode compile_fullgraph compile_dynamic block_compile "
        "cache_size_limit": "the memory planner chooses devices, kernels and offloading",
        "cache_latents cache_latents_to_disk cache_tensors_to_disk cache_clip_vision_to_disk "
        "load_image_when_caching_latents num_workers prefetch_factor cache_latents_num_workers "
        "fast_image_size": "training always reads from a cache that is always checked",
        "conv conv_alpha bypass_guidance_embedding train_refiner refiner_lr refiner_start_at embedding_lr adapter_lr "
        "do_i2v do_audio audio_normalize audio_preserve_pitch audio_loss_multiplier is_flux is_xl is_v2 is_v_pred "
        "old_lokr_format bucket_tolerance extras_name_or_path train_high_noise "
        "train_low_noise": "it is for other models",
        "switch_boundary_every split_multistage_loras": "it is for training two experts at once",
        "unet_lr text_encoder_lr": "ai-toolkit gives every layer lr",
        "diff_output_preservation_multiplier diff_output_preservation_class blank_prompt_preservation_multiplier "
        "inverted_mask_prior_multiplier differential_guidance_scale guidance_loss_target guidance_loss_schedule "
        "do_guidance_loss_cfg_zero unconditional_prompt batch_noise_correction_scale signal_amplification_strength "
        "signal_correction_noise_scale correct_pred_norm_multiplier paramiter_swapping_factor next_sample_timesteps "
        "diffusion_feature_extractor_weight latent_feature_loss_weight merge_network_on_save_strength "
        "random_triggers_max shuffle_augmentations replay_transforms control_transparent_color "
        "full_size_control_images num_controls_from_same_folder guidance_type cfg_scale max_cfg_scale "
        "cfg_rescale negative_prompt max_negative_prompts trim_auto_frame_count_tail mask_min_value "
        "slider": "it tunes a feature that the run does not have",
        "sampler format fps guidance_rescale do_cfg_norm adapter_conditioning_scale extra_values sample_start_step "
        "force_first_sample first_sample network_multiplier ctrl_idx ctrl_img_2 ctrl_img_3 "
        "inference_lora_path": "previews use the model's own sampler and frame rate, and the adapter at full strength",
    },
    lacking={
        "train_text_encoder": "the text encoder stays frozen; for Anima, the run file's train_text_encoder trains it",
        "diff_output_preservation blank_prompt_preservation inverted_mask_prior prior_reg do_prior_divergence "
        "do_blank_stabilization": "no loss compares with the base model; regularisation images (is_reg) come nearest",
        "do_differential_guidance do_guidance_loss do_cfg do_random_cfg": "the target has no guidance",
        "noise_offset dynamic_noise_offset noise_multiplier=1 target_noise_multiplier=1 random_noise_multiplier "
        "random_noise_shift do_signal_correction_noise do_batch_noise_correction do_signal_amplification "
        "match_noise_norm force_consistent_noise blended_blur_noise optimal_noise_pairing_samples=1 "
        "num_train_timesteps=1000": "the noise is plain Gaussian noise",
        "img_multiplier=1 latent_multiplier=1 noisy_latent_multiplier=1 standardize_images standardize_latents "
        "adaptive_scaling_factor pred_scaler=1 correct_pred_norm target_norm_std": "nothing is rescaled so",
        "t0_loss_target t0_velocity_equiv_weight do_fft_loss do_fft_velocity_equiv_weight max_loss loss_target=noise "
        "diffusion_feature_extractor_path latent_feature_extractor_path": "the loss is on the velocity alone",
        "min_snr_gamma snr_gamma learnable_snr_gos": "the loss is not weighted by the signal-to-noise ratio",
        "start_step": "the run trains all of its steps, so lower max_train_steps by that many",
        "loss_multiplier=1": "all folders have the same weight, so change num_repeats instead",
        "flip_y random_scale scale=1 augments augmentations square_crop invert_mask": "images are only resized, "
        "cropped and flipped horizontally, and masks are used as they are",
        "random_triggers replacements use_short_captions short_and_long_captions prompt_saturation_chance "
        "short_and_long_captions_encoder_split prompt_dropout_prob": "captions are only shuffled and dropped",
        "use_feedback param_multiplier=1": "the EMA never changes the trained weights",
        "weight_jitter do_paramiter_swapping merge_network_on_save all_layers full_if_contains "
        "parameter_threshold": "all chosen linear layers are trained, for the whole run",
        "accuracy_recovery_adapter": "the model is in 8 bits or more, and needs none",
        "validation_config": "validation takes a folder; give one validation_split = 1",
    },
    refused={
        "embedding": "training an embedding",
        "adapter decorator adapter_assist_name_or_path clip_image_path": "training with a control or image adapter",
        "control_path control_path_1 control_path_2 control_path_3 controls control_from_same_folder "
        "inpaint_path": "training on control images or edits",
        "unconditional_path guidance": "training on pairs of images",
        "network_weight=1": "training a slider, with folders at other adapter strengths",
        "train_turbo assistant_lora_path unconditional_lora_path": "distillation, or an assistant LoRA",
        "do_lorm": "LoRM",
    },
)

OPTIMIZERS = {
    "adamw": "AdamW",
    "adamw8bit": "AdamW8bit",
    "adamw8": "~AdamW8bit",
    "adam": "torch.optim.Adam",
    "adam8bit": "bitsandbytes.optim.Adam8bit",
    "adam8": "~bitsandbytes.optim.Adam8bit",
    "ademamix8bit": "bitsandbytes.optim.AdEMAMix8bit",
    "lion": "Lion",
    "lion8bit": "bitsandbytes.optim.Lion8bit",
    "adagrad": "torch.optim.Adagrad",
    "adafactor": "Adafactor",
    "prodigy": "Prodigy",
    "prodigyopt": "Prodigy",
    "prodigy8bit": "~Prodigy",
    "dadaptation": "dadaptation.DAdaptAdam",
}

"""The keys of diffusion-pipe that are not translated."""

from __future__ import annotations

from ..table import Leftovers

LEFTOVERS = Leftovers(
    idle={
        "pipeline_stages partition_method partition_split": "torchrun distributes a run, by whole batches",
        "caching_batch_size map_num_proc regenerate_cache cache_text_embeddings shuffle_metadata "
        "trust_cache": "training always reads from a cache that is always checked",
        "reentrant_activation_checkpointing disable_block_swap_for_eval": "the memory planner decides",
        "steps_per_print logging_steps x_axis_examples": "every step is logged",
        "eval_before_first_step eval_micro_batch_size_per_gpu eval_image_micro_batch_size_per_gpu "
        "eval_gradient_accumulation_steps": "validation starts before the first step, and uses the run's batch size",
        "checkpoint_every_n_epochs resume_from_checkpoint": "a run saves its state and resumes by itself",
        "wandb_api_key": "secrets are never copied; use `wandb login` or WANDB_API_KEY",
        "dtype": "an adapter's weights are always fp32",
        "guidance text_encoder_nf4": "it is for other models",
        "qwen_nf4 qwen_fp8": "the text encoder runs once, for the cache",
        "train_llm_adapter": "it counts only in [model], for an adapter",
        "debug_caption_processing debug_caption_interval": "`anima check --sheet` shows the captions",
        "mixed_weights nl_shuffle_sentences nl_keep_first_sentence": "it tunes a feature that the run does not have",
    },
    lacking={
        "multiscale_loss_weight": "the loss is computed at full size only",
        "subsample_ratio=1": "an epoch has every image, so lower max_train_epochs by that ratio",
        "default_mask_file": "each image needs a mask of its own",
        "protected_tags_file": "only the first keep_tokens tags are never dropped",
    },
    refused={"control_path": "training on control images or edits"},
)

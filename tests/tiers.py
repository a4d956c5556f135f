"""Which tests the usual command leaves out, so that it takes 10 minutes on two cores, and CI 25."""

import pytest

SLOW_FILES = """
    cli/test_demo devices/test_doctor devices/test_fallbacks devices/test_machines devices/test_quirks test_packaging
    training/test_planner training/test_processes training/test_speed wan/test_training wan/test_wan22
    host/test_dynamic_vram host/test_export host/test_extensions host/test_installing host/test_long_runs
    host/test_simulated_gpu host/test_stock_loaders host/test_sweeps host/test_wan host/test_workflows
""".split()

FIRST_CASE_ONLY = """
    test_a_fused_adamw_that_fails_gives_way_to_the_plain_one
    test_a_kernel_that_fails_in_a_step_gives_way_to_the_next
    test_a_musubi_run_file_trains
    test_a_paused_run_ends_elsewhere_and_comes_back_to_its_fol
    test_a_small_gpu_gives_the_cpus_losses_and_previews
    test_a_stock_image_vae_writes_its_models_files
    test_a_stream_that_fails_gives_way_to_blocking_copies
    test_a_training_shares_the_hosts_weights
    test_compiled
    test_each_pass_is_recomputed_at_its_own_strength
    test_every_factor_moves_the_same_to_the_bit_under_every_plan
    test_every_kind_compiles_to_one_graph_with_its_dropout
    test_every_kind_lowers_the_validation_loss_and_resumes_exactly
    test_every_optimizer_resumes_exactly
    test_every_plan_gives_the_same_bits_and_so_does_resuming
    test_five_stops_resume_to_the_uninterrupted_result
    test_it_gives_the_usual_result_and_resumes_as_either
    test_it_learns_the_same_in_half_precision_in_8_bits_and_compiled
    test_it_passes_on_a_sound_machine_and_leaves_it_as_it_was
    test_it_shares_them_under_loras_too
    test_other_runs_are_the_same_under_small_plans
    test_preservation_at_another_size_and_previews_make_no_further_graph
    test_the_estimate_is_within_15_percent_of_the_counted_bytes
    test_the_last_preview_is_ksamplers_picture_with_the_stock_loader
    test_the_process_is_restored_after_success_cancel_and_out_of_memory
    test_the_stock_loader_applies_our_lora_as_the_trainer_did
    test_the_stock_loader_gives_the_trained_output
    test_the_way_from_a_folder_to_a_zip_is_translated
    test_training_starts_from_an_existing_adapter
""".split()
"""The starts of tests' names. Their other cases are exhaustive."""

EXHAUSTIVE = """
    test_a_double_click_or_a_held_key_changes_only_the_selection
    test_a_dropped_sample_is_drawn_again
    test_a_failed_process_ends_the_run_with_its_error
    test_a_failed_save_is_tried_again_on_close
    test_a_lora_teaches_a_motion_from_mp4_files
    test_a_new_tab_shows_the_sheet_and_the_zip
    test_a_newcomer_finds_templates_downloads_help_and_what_to_do
    test_a_paused_run_goes_away_and_comes_back
    test_a_preview_is_the_samplers_video_and_has_its_65_frames
    test_a_prompt_over_512_tokens_gives_the_hosts_result
    test_a_run_killed_at_20_seeded_points
    test_a_saved_checkpoint_loads_in_the_stock_loader_with_its_lora_once
    test_a_saved_switch_becomes_the_private_choice_on_the_canvas
    test_a_sweep_that_only_the_disk_knows_shows_a_run_in_the_panel
    test_a_workflow_that_an_earlier_release_saved_keeps_its_values
    test_a_wrong_caption_ranks_among
    test_an_upload_holds_back_run_and_outlasts_a_change_of_tabs
    test_approving_a_folder_in_settings
    test_compiling_works_inside_the_host
    test_dropping_on_the_page
    test_five_subfolders_train_from_one_run
    test_it_names_each_fault_of_a_gpu
    test_our_encoders_and_mask_are_the_hosts
    test_previews_play_in_the_panel
    test_previews_with_the_stock_text_encoder_and_vae
    test_run_refuses_a_folder_until_its_upload_is_finished_or_accepted
    test_stock_models_sample_and_train_under_a_lora
    test_the_5b_with_its_vae_at_full_size
    test_the_buttons_and_users_text
    test_the_buttons_are_in_view_on_a_small_screen
    test_the_comparison
    test_the_demo_draws_its_curve_and_previews_and_resumes_after_cancel
    test_the_demo_runs_as_shipped_and_learns
    test_the_demos_lora_learns_the_concept
    test_the_doctor_passes_and_compares_our_network
    test_the_drop_asks_which_images_later_captions_are_for
    test_the_first_training_ends_well
    test_the_nodes_show_the_table_and_the_grid
    test_the_panel_follows_the_theme
    test_the_panel_marks_the_recommended_checkpoint
    test_the_panel_tries_a_prompt_and_continues
    test_the_recorded_canvas_opens_as_the_recorded_nodes
    test_the_step_benchmark
    test_the_stock_loader_takes_a_bf16_fine_tune_of_its_own_model
    test_the_stock_lora_loader_applies_a_qwen3_lora
    test_the_stock_nodes_apply_an_lllite
    test_the_template_trains_its_four_runs
    test_the_video_benchmark
    test_the_wan_22_template_runs_on_small_models
    test_torchrun_splits_the_work
    test_two_machines_with_disks_of_their_own
    test_two_processes_fill_one_cache_at_once
    test_two_processes_find_the_rate_that_one_does
    test_two_processes_score_their_checkpoints
    test_without_a_compiler_the_run_is_eager
""".split()


def _is_exhaustive(item, is_first_case):
    is_vue = bool(getattr(item, "callspec", None) and item.callspec.params.get("vue"))
    is_further = not is_first_case and item.originalname.startswith(tuple(FIRST_CASE_ONLY))
    is_distributed = item.path.stem == "test_processes" and "trained" in item.fixturenames
    return is_vue or is_further or is_distributed or item.originalname.startswith(tuple(EXHAUSTIVE))


def mark_tiers(items):
    seen = set()
    for item in items:
        test = item.path, item.originalname
        if _is_exhaustive(item, test not in seen):
            item.add_marker(pytest.mark.exhaustive)
        if item.get_closest_marker("browser") or item.path.with_suffix("").as_posix().endswith(tuple(SLOW_FILES)):
            item.add_marker(pytest.mark.slow)
        seen.add(test)

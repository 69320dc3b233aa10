"""Faults that users reported against similar tools, and the tests that guard against each."""

import ast
import functools
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
KNOWN = "release/test_known_faults.py"

# Each fault, with the file and the name of each of its tests.
PITFALLS = {
    "left padding shifts learned positions": [
        (KNOWN, "a_short_and_a_long_prompt_are_the_same_alone_and_padded"),
        ("models/test_hooks.py", "positions_follow_each_row_under_padding_on_either_side"),
        ("inputs/test_corpus.py", "padding_that_may_be_text_needs_a_mask"),
    ],
    "an unexpected or doubled BOS": [
        ("models/test_loading.py", "chat_text_gets_one_bos_and_an_answer_is_never_bos"),
        ("models/test_pairs.py", "bos_is_added_once_and_recorded"),
    ],
    "the prompts of a pair differ in length": [
        ("models/test_pairs.py", "unequal_pairs_are_counted_dropped_or_refused"),
        ("models/test_pairs.py", "unequal_spans_align_on_the_right_and_share_their_first_position"),
        ("edges/test_patching.py", "graded_patching_agrees_with_brute_force"),
    ],
    "grouped keys and values break attribution": [
        (KNOWN, "each_query_head_of_a_grouped_llama_has_its_own_key_and_value_score"),
        ("edges/test_attribute.py", "eap_matches_finite_differences_of_the_real_model"),
    ],
    "a norm follows what is taken for a residual write": [
        (KNOWN, "gemma_2s_writers_sum_to_its_final_residual"),
        (KNOWN, "a_family_whose_wiring_we_do_not_describe_is_refused"),
    ],
    "the stream is not the sum of its writers": [
        ("models/test_loading.py", "known_bad_layouts_are_refused"),
        ("models/test_loading.py", "a_model_that_we_misdescribe_is_refused"),
        (KNOWN, "a_family_whose_wiring_we_do_not_describe_is_refused"),
    ],
    "parallel blocks are assumed from the family": [
        ("edges/test_graph.py", "a_head_feeds_its_own_layers_mlp_only_in_serial_blocks"),
        (KNOWN, "a_family_whose_wiring_we_do_not_describe_is_refused"),
    ],
    "a hook never fires, or its edit is dropped": [
        ("models/test_hooks.py", "an_edit_of_any_site_has_its_true_effect_or_is_refused"),
    ],
    "a gradient is asked of a view that the model never uses": [
        (KNOWN, "gradients_at_z_q_k_and_v_match_finite_differences_with_frozen_weights"),
    ],
    "a test compares zeros with zeros": [
        (KNOWN, "each_query_head_of_a_grouped_llama_has_its_own_key_and_value_score"),
        ("edges/test_attribute.py", "eap_matches_finite_differences_of_the_real_model"),
    ],
    "an MLP's input is confused with the stream": [
        ("models/test_hooks.py", "a_vector_added_mid_block_reaches_the_skip_path_in_any_order_of_hooks"),
        ("edges/test_attribute.py", "exact_effects_agree_with_brute_force"),
    ],
    "cleaning up removes a user's hook, or leaves ours": [
        ("models/test_hooks.py", "an_error_removes_our_hooks_and_leaves_the_users"),
        ("edges/test_applied.py", "nothing_stays_behind_after_an_error"),
    ],
    "Pythia's attention overflows in float16": [
        ("models/test_loading.py", "pythia_is_causal_in_float32_and_refused_in_float16"),
    ],
    "MLP weights are transposed": [(KNOWN, "mlp_weights_give_the_cached_gate_and_up_values")],
    "memory grows, or a request is too large": [
        (KNOWN, "fifty_caching_batches_in_grad_mode_keep_no_graph_and_no_more_memory"),
        ("activations/test_capture.py", "an_endless_text_is_refused_before_it_runs"),
        ("edges/test_evaluate.py", "a_pair_that_cannot_fit_is_refused_with_an_estimate"),
    ],
    "dropping the first column misses a BOS": [
        (KNOWN, "a_ragged_batch_keeps_the_same_rows_under_padding_on_either_side"),
        ("atoms/test_feeds.py", "a_stream_gives_each_cached_row_once_a_pass_and_no_first_token"),
    ],
    "a few huge rows decide a mean or a variance": [
        (
            "activations/test_store.py",
            "a_planted_outlier_is_reported_and_leaving_it_out_restores_the_moments",
        ),
        ("atoms/test_evaluation.py", "one_huge_row_is_reported_and_does_not_decide_the_figure"),
        ("atoms/test_train.py", "a_huge_row_is_reported_and_left_out"),
        ("gates/test_decomposition.py", "a_huge_position_is_reported_and_dropping_it_restores_the_direction"),
    ],
    "an SAE is spliced in where it never trained": [
        ("atoms/test_edits.py", "what_is_not_active_or_not_trained_on_passes_bit_for_bit"),
    ],
    "the error term undoes an ablation": [
        (KNOWN, "on_gemma_2_an_active_atom_moves_the_site_by_its_decoded_part_and_an_idle_one_by_nothing"),
        ("atoms/test_edits.py", "an_edit_equals_one_written_by_hand_on_the_plain_model"),
    ],
    "a saved SAE lacks its input scale": [
        ("atoms/test_train.py", "saelens_opens_what_we_save_and_rebuilds_raw_input_as_in_training"),
        ("atoms/test_checkpoints.py", "a_checkpoint_rebuilds_raw_activations"),
    ],
    "a checkpoint cannot resume": [("atoms/test_checkpoints.py", "a_resumed_run_equals_an_unbroken_one")],
    "a TopK SAE reloads as another kind": [
        ("atoms/test_train.py", "saelens_opens_what_we_save_and_rebuilds_raw_input_as_in_training"),
    ],
    "explained variance is measured about zero, or by the batch": [
        ("atoms/test_evaluation.py", "variance_is_measured_about_the_mean"),
        (KNOWN, "explained_variance_does_not_depend_on_the_batch_size"),
    ],
    "TopK latents die": [
        ("atoms/test_train.py", "dead_latents_are_reported_and_revived"),
        ("atoms/test_topk.py", "only_the_auxiliary_loss_reaches_dead_latents"),
    ],
    "the JumpReLU penalty barely moves L0": [
        ("atoms/test_train.py", "a_larger_penalty_gives_a_sparser_code")
    ],
    "an SAE is used on a model that it was not made for": [
        ("atoms/test_lens.py", "an_sae_made_for_something_else_is_refused"),
        ("atoms/test_lens.py", "our_own_dictionary_knows_its_weights_and_site"),
        ("atoms/test_lens.py", "an_sae_of_a_centred_model_scores_as_it_does_on_that_model"),
    ],
    "methods disagree on the sign of a score": [
        ("edges/test_attribute.py", "the_planted_path_ranks_first_and_swapping_answers_flips_it"),
    ],
    "there are no scores for single pairs": [
        ("edges/test_attribute.py", "scores_do_not_depend_on_batching_or_order"),
    ],
    "the code assumes one device": [
        ("edges/test_devices.py", "a_model_split_over_two_devices_gives_the_one_device_scores"),
        ("bias/test_devices.py", "two_devices_give_the_one_device_result"),
    ],
}


@functools.cache
def functions_in(file):
    tree = ast.parse((TESTS / file).read_text(encoding="utf-8"))
    return {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}


@pytest.mark.parametrize("fault", PITFALLS)
def test_each_known_fault_still_has_its_tests(fault):
    assert PITFALLS[fault]
    assert [(file, name) for file, name in PITFALLS[fault] if f"test_{name}" not in functions_in(file)] == []

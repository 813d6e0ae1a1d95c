"""The checks that each kind of component, and a task, must pass."""

from collections.abc import Callable
from typing import Any

from . import checks, graph_checks, harnesses, self_model_checks, store_checks, task_checks
from .task_harness import TaskHarness

Check = Callable[[Any], None]

MODULE_CHECKS: list[Check] = [
    checks.check_shapes,
    checks.check_inputs_are_left_alone,
    checks.check_evaluation_is_deterministic,
    checks.check_seeding,
    checks.check_state_dict_round_trip,
    checks.check_autocast,
]
LAYER_CHECKS: list[Check] = [*MODULE_CHECKS, checks.check_rows_are_independent, checks.check_gradients]
# Last, since most other failures would show in them too.
COHORT_CHECKS: list[Check] = [
    checks.check_cohort_equals_separate_networks,
    graph_checks.check_component_can_be_captured,
]

CONTRACTS: dict[type, list[Check]] = {
    harnesses.CascadeHarness: [
        *LAYER_CHECKS,
        checks.check_trace_ends_at_settled_activation,
        checks.check_settles_a_recurrent_step,
        *COHORT_CHECKS,
    ],
    harnesses.WagerHarness: [*LAYER_CHECKS, checks.check_detach_controls_the_gradient, *COHORT_CHECKS],
    harnesses.TargetHarness: [*MODULE_CHECKS, checks.check_labels_are_boolean, *COHORT_CHECKS],
    harnesses.LossHarness: [*MODULE_CHECKS, checks.check_gradients, *COHORT_CHECKS],
    harnesses.DistillerHarness: [
        checks.check_teacher_stays_frozen,
        *MODULE_CHECKS,
        checks.check_gradients,
        checks.check_penalty_grows_with_distance,
        *COHORT_CHECKS,
    ],
    harnesses.ContextHarness: [checks.check_shapes, checks.check_seeding, checks.check_context_drifts],
    harnesses.ForgettingHarness: [
        *MODULE_CHECKS,
        checks.check_rows_are_independent,
        self_model_checks.check_weights_decrease_from_one,
    ],
    harnesses.CategoriserHarness: [
        *MODULE_CHECKS,
        checks.check_rows_are_independent,
        self_model_checks.check_label_matches_itself,
    ],
    harnesses.CostHarness: [
        *MODULE_CHECKS,
        checks.check_rows_are_independent,
        self_model_checks.check_agents_learn_independently,
    ],
    harnesses.StoreHarness: [
        store_checks.check_empty_store_returns_padding,
        store_checks.check_entries_are_kept,
        store_checks.check_search_follows_score,
        store_checks.check_eviction_keeps_the_capacity,
        store_checks.check_invalid_input_changes_nothing,
        store_checks.check_store_round_trip,
        store_checks.check_causal_search_equals_stepwise,
    ],
    TaskHarness: [
        task_checks.check_seeds_are_independent,
        task_checks.check_resumption_is_exact,
        task_checks.check_checkpoint_round_trip,
        task_checks.check_correct_matches_response,
        task_checks.check_metrics_match_trials,
        graph_checks.check_step_can_be_captured,
    ],
}

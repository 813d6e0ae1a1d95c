"""The checks that are particular to the self model's components."""

from copy import deepcopy

import torch

from .checks import ROW_COUNT, STEP_COUNT, are_close, copy_state_dict, require_condition
from .harnesses import CategoriserHarness, CostHarness, ForgettingHarness


def check_weights_decrease_from_one(harness: ForgettingHarness) -> None:
    weights = harness(torch.logspace(0, 6, 200))
    require_condition(((weights >= 0) & (weights <= 1)).all(), "a weight is outside 0 to 1")
    require_condition((weights.diff() <= 1e-6).all(), "a memory gains weight as it ages")
    require_condition(are_close(weights[0], torch.ones(())), "the newest memory's weight is not 1")


def check_label_matches_itself(harness: CategoriserHarness) -> None:
    labels, label_mask = harness.sample_input(ROW_COUNT), torch.tensor([True, True, True, False]).expand(ROW_COUNT, -1)
    categories = harness.component(labels, labels, label_mask)
    require_condition(
        (categories[:, :3] == torch.arange(3)).all(), "a state that equals a label is not in that category"
    )
    require_condition((categories < 3).all(), "a state is in a category that does not exist")


def check_agents_learn_independently(harness: CostHarness) -> None:
    single_agent, restored = deepcopy(harness), deepcopy(harness)
    for _ in range(10 * STEP_COUNT):
        harness.update_weights(x := harness.sample_input(ROW_COUNT))
        single_agent.update_weights(x[:1])
    require_condition(
        are_close(harness(x)[:1], single_agent(x[:1])), "what an agent learns depends on the other agents"
    )
    copy_state_dict(harness, restored)
    require_condition(torch.equal(harness(x), restored(x)), "something that is learned is missing from state_dict")

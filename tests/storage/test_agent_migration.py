"""Agents that commit 61d8c67 trained on observations that are now preprocessed."""

from functools import partial

import numpy as np
import pytest
import torch
from data.write_format1_agents import RUNS
from declared_spaces import create_images

import metacog
from metacog.callbacks.initial_weights import load_initial_weights
from metacog.cli import main
from metacog.tasks import MultiAgent, SingleAgent
from metacog.tasks.sarl.design import DESIGNS


def create_agent(name, **arguments):
    task_class = partial(SingleAgent, pooled_channels=0, dueling=False) if name.startswith("sarl") else MultiAgent
    return task_class(**RUNS[name][2], **arguments)


@pytest.mark.parametrize("name", ["ChannelFirst", "Strided", "Counts"])
def test_a_single_agent_has_its_stored_values_and_plays(name, copy_format1_run):
    run = copy_format1_run(f"sarl_{name}")
    agent = metacog.load(run)
    with torch.no_grad():
        values = agent.q(torch.from_numpy(np.stack(list(map(agent.specs[agent.env].convert, create_images(name))))))
    torch.testing.assert_close(values, torch.load(run / "q_values.pt"), rtol=1e-4, atol=1e-4)
    assert main(["play", str(run), "--frames", "2"]) == 0


@pytest.mark.parametrize("name", ["ChannelFirst", "Averaged", "Counts", "Masked"])
def test_a_multi_agent_repeats_its_stored_trials(name, format1_root):
    (cell,), agent = metacog.Results(run := format1_root / f"marl_{name}").cells, metacog.load(run)
    agent.evaluate()
    for column in ("entropy", "episodes/return"):
        np.testing.assert_allclose(agent.trials[column], cell.trials[column], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "message"),
    [("sarl_Counts", "unscaled counts"), ("marl_Counts", "unscaled counts"), ("sarl_ChannelFirst", "has the shape")],
)
def test_init_from_requires_the_stored_preprocessing(name, message, format1_root):
    run = str(format1_root / name)
    with pytest.raises(metacog.RecipeError, match=message):
        load_initial_weights(create_agent(name, init_from=run))
    load_initial_weights(agent := create_agent(name, init_from=run, preprocess=False))
    torch.testing.assert_close(list(agent.parameters()), list(metacog.load(run).parameters()))


def test_a_run_is_not_extended_with_other_inputs_or_another_learner(copy_format1_run):
    run, overrides = copy_format1_run("sarl_Counts"), {f"model.{key}": v for key, v in RUNS["sarl_Counts"][2].items()}
    with pytest.raises(metacog.RecipeError, match=r"model\.preprocess was unset and is now True"):
        metacog.run(run / "recipe.yaml", {"seeds": 2, "model.preprocess": True}, run, workers=1, quiet=True)
    with pytest.raises(metacog.RecipeError, match=r"(?s)was .* and is now .*sarl_Counts/recipe\.yaml"):
        metacog.run("sarl", overrides | {"seeds": 2, "model.preprocess": False}, run, workers=1, quiet=True)


def test_a_stored_recipe_keeps_the_stored_preprocessing_and_learner(copy_format1_run, skip_report_page):
    recipe = copy_format1_run("sarl_Counts") / "recipe.yaml"
    stored, repeated = metacog.load(recipe.parent), metacog.load(metacog.run(recipe, workers=1, quiet=True).path)
    assert (repeated.q.has_counts, repeated.design) == (None, DESIGNS["paper"]._replace(channels=2))
    assert (repeated.segment_length, repeated.updates_per_step) == (2, 1)
    torch.testing.assert_close(repeated.q.encoder.weight, stored.q.encoder.weight, rtol=0, atol=0.03)

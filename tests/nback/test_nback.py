import numpy as np
import pytest
import torch

import metacog
from metacog.cli import main
from metacog.components import BoundedContext, DriftingContext, EpisodicStore
from metacog.tasks import NBack
from metacog.tasks.nback import sequences

SMALL = {"seeds": 1, "model.updates": 20, "model.test_episodes": 20}


class MostlyStimulus(EpisodicStore):
    def score(self, queries, keys):
        return super().score(queries[:, 4:], keys[:, 4:])


class EvictsNewest(EpisodicStore):
    def evict(self, count):
        return self.ids[-count:]


class NearestOnly(EpisodicStore):
    def search(self, queries, k, threshold=None):
        return super().search(queries, 1, threshold)


@pytest.mark.parametrize("n", [1, 2, 3])
def test_sequences_match_at_the_stated_rate_and_are_otherwise_uniform(n):
    torch.manual_seed(0)
    items = sequences.sample_items(5000, 10, n, stimuli=4, match_rate=0.6)
    match = sequences.find_matches(items, n)
    assert not match[:, :n].any()
    np.testing.assert_allclose(match[:, n:].float().mean(0), 0.6, atol=0.03)
    np.testing.assert_allclose(items.flatten().bincount() / items.numel(), 0.25, atol=0.02)


def test_probes_follow_a_b_c():
    items, lags = sequences.sample_probes(1, n=3)
    assert lags.tolist() == [0, 1, 2, 3]
    assert ["".join("ABCD"[i] for i in row[3:]) for row in items] == ["ABCD", "ABCC", "ABCB", "ABCA"]


def test_the_papers_context_grows_and_the_bounded_one_does_not():
    torch.manual_seed(0)
    np.testing.assert_allclose(DriftingContext()(2000, 3).mean((0, 2)), [1.5, 2, 2.5], atol=0.03)
    np.testing.assert_allclose(DriftingContext(step=1, start=0)(2000, 3).mean((0, 2)), [1, 2, 3], atol=0.03)
    np.testing.assert_allclose(BoundedContext(radius=2)(3, 500).norm(dim=2), 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "capacity"),
    [(EpisodicStore, None), (EpisodicStore, 2), (MostlyStimulus, None), (EvictsNewest, 3), (NearestOnly, None)],
)
def test_batched_and_trial_by_trial_retrieval_agree_for_any_store(kind, capacity):
    torch.manual_seed(0)
    task = NBack(store=lambda dim: kind(dim, "cosine", capacity=capacity)).eval()
    percepts = task.sample_percepts(sequences.sample_items(15, 10, 2, 10, 0.6))
    together, recalled = task(percepts)
    alone = [trial for episode in percepts for trial in task.run_stepwise(episode)]
    assert recalled.tolist() == [len(ids) for _, ids in alone]
    torch.testing.assert_close(together.logits, torch.cat([output.logits for output, _ in alone]))
    assert torch.equal(recalled, NBack()(percepts)[1]) == (kind is EpisodicStore and capacity is None)


def test_a_short_run_beats_seen_before_and_answers_a_users_sequence(working_directory):
    results = metacog.run("nback", {"seeds": 1, "model.n": 1, "model.updates": 900}, quiet=True)
    scores = results.table.set_index("metric").value
    assert scores["accuracy"] > scores["seen_before_accuracy"] + 0.02
    assert scores["type2_auroc"] > 0.7
    assert np.isfinite(scores["meta_d"])
    assert np.isnan(scores["lure_accuracy"])
    assert "proactive interference" in (results.path / "figures/nback_effects.svg").read_text()
    model = metacog.load(results.path)
    responses = model.respond("ABBCCD")
    assert [response.match for response in responses] == [False, False, True, False, True, False]
    assert responses[2].recalled[0] == 1
    assert model.respond(np.array([7, 3, 3, 0, 0, 9]))[4][1:] == responses[4][1:]
    assert model.respond([]) == []


@pytest.mark.usefixtures("working_directory", "skip_report_page")
def test_resuming_and_two_devices_change_nothing(make_sigterm_callback):
    overrides = SMALL | {"seeds": 2, "model.episodes": 2, "trainer.callbacks": make_sigterm_callback(7)}
    with pytest.raises(metacog.RunError):
        metacog.run("nback_long", overrides, "stopped", workers=1, quiet=True)
    resumed = metacog.run("nback_long", overrides, "stopped", quiet=True)
    spread = metacog.run("nback_long", overrides | {"trainer.accelerator": "cpu", "trainer.devices": 2}, quiet=True)
    assert resumed.table.equals(spread.table)


@pytest.mark.usefixtures("working_directory", "skip_report_page")
def test_bf16_trains_without_a_wager_and_with_a_users_store(write_user_module):
    name = write_user_module("""
        class NeverRetrieves(EpisodicStore):
            def score(self, queries, keys):
                return 0 * super().score(queries, keys)
    """)
    changes = {
        "model.n": 2,
        "model.wager": None,
        "model.store": f"{name}.NeverRetrieves",
        "trainer.precision": "bf16-mixed",
    }
    scores = metacog.run("nback", SMALL | changes, quiet=True).table.set_index("metric").value
    assert scores["memories_read"] == 0
    assert 0.3 < scores["accuracy"] < 0.8
    assert "meta_d" not in scores


@pytest.mark.parametrize(
    ("options", "message"),
    [("--model.n 48", "scored from trial 49"), ("--model.context.dim 3", "odd"), ("--model.stimuli 1", "stimuli")],
)
def test_invalid_options_are_refused(options, message, capsys, working_directory):
    assert main(["run", "nback_long", *options.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_large_batch_is_read_in_chunks_with_the_same_result(monkeypatch):
    torch.manual_seed(0)
    task = NBack()
    percepts = task.sample_percepts(torch.randint(3, (9, 10)))
    whole, _ = task(percepts)
    monkeypatch.setattr("metacog.tasks.nback.network.MAX_CHUNK_SIZE", 16)
    torch.testing.assert_close(task(percepts)[0], whole)

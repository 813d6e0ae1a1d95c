import re
from collections import Counter
from functools import partial

import numpy as np
import pytest
import pytorch_ranger
import torch
from lightning import Callback, seed_everything
from sklearn.metrics import roc_auc_score
from torch.nn import functional as F

import metacog
from metacog.components import BeingRight, ContractiveLoss, SecondOrderWager, StrongStimulus
from metacog.config.overrides import read_config
from metacog.config.resolved import Recipe
from metacog.tasks import ArtificialGrammar, Blindsight
from metacog.tasks.perception.base import Batch
from metacog.tasks.perception.ranger import RangerVA
from metacog.tasks.perception.string_sampler import GRAMMAR_A, GRAMMAR_B, StringSampler


def compute_means(results):
    table = results.table
    return table.groupby([column for column in table if column not in ("seed", "value")]).value.mean()


def test_grammar_gains_from_the_cascade_and_really_wagers(working_directory, skip_report_page):
    score = compute_means(metacog.run("agl_low", {"seeds": 75, "sweep": {"model.setting": [1, 6]}}, quiet=True))
    assert score[1, "accuracy"] == pytest.approx(0.54, abs=0.035)
    assert score[6, "accuracy"] == pytest.approx(0.62, abs=0.035)
    assert score[1, "wager_accuracy"] == pytest.approx(0.14, abs=0.04)
    assert score[6, "wager_accuracy"] > max(0.87, score[6, "wager_baseline"] + 0.04)


def test_blindsight_discriminates_in_noise_but_bets_high_on_everything(working_directory, skip_report_page):
    score = compute_means(metacog.run("blindsight", {"seeds": 10, "cohort": 5}, quiet=True))
    expected = {"accuracy": 0.97, "wager_accuracy": 0.86, "subthreshold/accuracy": 0.78, "low_vision/accuracy": 0.36}
    assert score[list(expected)].to_dict() == pytest.approx(expected, abs=0.06)
    assert score["subthreshold/high_wager_rate"] > 0.99
    assert score["subthreshold/type2_auroc"] > 0.9  # ranking survives although confidence rounds to 1


@pytest.mark.parametrize("setting", range(1, 7))
@pytest.mark.parametrize("task_class", [ArtificialGrammar, Blindsight])
def test_a_plain_trainer_trains_the_parts_of_each_setting(make_trainer, task_class, setting):
    task = task_class(setting, epochs=2, **{"pretrain_epochs": 2} if task_class is ArtificialGrammar else {})
    encoder, bet = task.first_order.encoder.weight.clone(), task.wager.bet.weight.clone()
    trainer = make_trainer(max_epochs=None)
    trainer.fit(task)
    assert trainer.global_step == task.steps
    assert not torch.equal(encoder, task.first_order.encoder.weight)
    assert torch.equal(bet, task.wager.bet.weight) == (setting < 3)
    assert (task.first_order.cascade is not None, task.wager.cascade is not None) == (setting % 2 == 0, setting > 4)
    assert 0 <= trainer.test(task, verbose=False)[0]["accuracy"] <= 1


def test_after_pretraining_the_first_order_restarts_and_the_second_is_frozen(make_trainer):
    class Recorder(Callback):
        def on_before_optimizer_step(self, trainer, task, optimizer):
            rate = optimizer.param_groups[0]["lr"]
            seen.append(
                (task.first_order.encoder.weight.clone(), task.wager.bet.weight.clone(), rate, len(optimizer.state))
            )

    seen, task = [], ArtificialGrammar.stack([ArtificialGrammar(pretrain_epochs=3) for _ in range(2)])
    make_trainer(callbacks=Recorder()).fit(task)
    encoders, bets, rates, states = zip(*seen, strict=True)
    assert [torch.equal(encoder, encoders[0]) for encoder in encoders] == [True, False, False, True, False, False]
    assert [torch.equal(bet, task.wager.bet.weight) for bet in bets] == [False] * 3 + [True] * 3
    assert rates == pytest.approx([0.4, 0.4 * 0.999, 0.4 * 0.999**2] * 2)
    assert states[3] == 0


@pytest.mark.parametrize("stop", [2, 4, 5])
def test_a_plain_trainer_resumes_exactly(make_trainer, tmp_path, stop):
    class Saver(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == stop:
                trainer.save_checkpoint(tmp_path / "midway.ckpt")

    seed_everything(0)
    whole, resumed = ArtificialGrammar(pretrain_epochs=4), ArtificialGrammar(pretrain_epochs=4)
    make_trainer(callbacks=Saver()).fit(whole)
    make_trainer().fit(resumed, ckpt_path=tmp_path / "midway.ckpt", weights_only=True)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert resumed.curves == whole.curves


@pytest.mark.parametrize("clip", [None, 0.5])
@pytest.mark.parametrize("task_class", [ArtificialGrammar, Blindsight])
def test_a_seed_driven_to_nan_leaves_its_cohort_unchanged(make_trainer, task_class, clip):
    def train_and_score(factor):
        torch.manual_seed(0)
        task = task_class.stack([task_class(epochs=3) for _ in range(3)])
        task.first_order.decoder[1].weight.data[1] *= factor
        if task_class is ArtificialGrammar:
            task.initial_weights[1] *= factor
        make_trainer(gradient_clip_val=clip).fit(task)
        return task.evaluate(), task.first_order.encoder.weight

    (finite, weights), (diverged, diverged_weights) = train_and_score(1), train_and_score(torch.nan)
    assert torch.equal(weights[::2], diverged_weights[::2])
    np.testing.assert_equal(finite[::2], diverged[::2])
    assert {value.reason for value in diverged[1].values()} == {"training diverged"}


def test_each_seed_is_clipped_by_its_own_norm():
    task = Blindsight.stack([Blindsight(), Blindsight()])
    weight = task.wager.bet.weight
    weight.grad = torch.tensor([0.01, 1.0])[:, None, None].repeat(1, 1, 100)
    task.configure_gradient_clipping(None, 2.0, "norm")
    assert weight.grad.norm(dim=2).flatten().tolist() == pytest.approx([0.1, 2.0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernel", "torch"])
def test_ranger_follows_the_package(dtype):
    torch.manual_seed(0)
    ours = torch.randn(50, dtype=dtype, requires_grad=True)
    theirs = ours.detach().clone().requires_grad_()
    optimizers = RangerVA([ours], 0.4), pytorch_ranger.RangerVA([theirs], 0.4)
    for _ in range(20):
        ours.grad = theirs.grad = torch.randn(50, dtype=dtype) * torch.logspace(-5, 2, 50)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("setting", [3, 6])
def test_skipping_blank_patterns_changes_no_loss_or_gradient(setting):
    task = Blindsight(setting, patterns=9, units=12).eval()
    batch, row_counts = task.sample_batch(), []
    task.first_order.decode = lambda code, decode=task.first_order.decode: row_counts.append(len(code)) or decode(code)
    results = []
    for _ in range(2):
        losses = task.compute_losses(batch)
        results.append((losses, torch.autograd.grad(sum(losses.values()), list(task.parameters()))))
        task.task_loss.register_forward_hook(lambda *_: None)
    assert row_counts == [9, 18]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        lambda task: task.conditions.update({"": task.conditions["subthreshold/"]}),
        lambda task: setattr(task.first_order.cascade, "start", "rest"),
        lambda task: setattr(task.first_order.cascade, "update", lambda activation, drive: activation + drive),
        lambda task: setattr(task.first_order.encoder, "bias", torch.nn.Parameter(torch.ones(40))),
        lambda task: task.first_order.activation.__setitem__(0, torch.nn.Sigmoid()),
    ],
)
def test_blank_patterns_pass_through_a_changed_network(change):
    change(task := Blindsight(patterns=3, loss=ContractiveLoss()))
    assert (task.compute_first_order(task.first_order, task.sample_batch()).outputs[3:] != 0.5).any()


def test_the_loss_is_cross_entropy_plus_the_contractive_penalty():
    logits = torch.tensor([[-40.0, -3, 0, 2, 40]] * 2, requires_grad=True)
    targets, hidden, weight = (torch.tensor([[0.0] * 5, [1.0] * 5]), torch.tensor([[2.0, 0.5]]), torch.ones(2, 3))
    ours = ContractiveLoss().compute_cross_entropy(logits.sigmoid(), targets)
    theirs = F.binary_cross_entropy(logits.sigmoid(), targets, reduction="sum")
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (ours, theirs)))
    assert ContractiveLoss.compute_penalty(hidden, weight) == 3 * (4 + 1 / 16)


def sample_texts(rules, letters="XVMTR", count=4000):
    torch.manual_seed(0)
    slots = StringSampler(rules, letters, 3, 8).sample_strings(count, torch.device("cpu")).view(count, 8, -1)
    indices = (slots.argmax(2) + 1) * slots.amax(2).long()
    return ["".join(f" {letters}"[index] for index in row).rstrip() for row in indices.tolist()]


def test_strings_follow_their_grammars():
    whole_or_capped = r"XM*(XT*M?)?|VT*(VRT*)*(VM?)?"
    assert all(re.fullmatch(whole_or_capped, text) and len(text) >= 3 for text in sample_texts(GRAMMAR_A))
    assert Counter(sample_texts(GRAMMAR_A))["XXM"] / 4000 == pytest.approx(1 / 8, abs=0.02)
    assert min(map(len, sample_texts(GRAMMAR_B))) == 3  # `end` waits
    assert Counter(map(len, sample_texts(None))) == pytest.approx(dict.fromkeys(range(3, 9), 4000 / 6), rel=0.12)
    assert set(sample_texts(["S -> a T", "T → b S"], "ab")) == {"abababab"[:length] for length in range(3, 9)}


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        (["1 X 2"], "not a rule"),
        (["1 -> Q 1"], "'Q' is not one of"),
        (["1 -> X 9"], "'9' has no rule"),
        ([], "one rule"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(rules, cause):
    with pytest.raises(ValueError, match=f"grammar: .*{cause}"):
        ArtificialGrammar(grammar=rules)


def test_a_string_is_reconstructed_only_if_its_letters_have_the_largest_outputs():
    inputs = torch.tensor([[1.0, 0, 1]] * 4)
    outputs = torch.tensor([[0.2, 0.1, 0.9], [0.2, 0.3, 0.9], [1, 1, 1], [0, 0, 1]])
    assert ArtificialGrammar().is_reconstructed(Batch(inputs, inputs), outputs).tolist() == [True, False, False, False]


def test_the_grammars_type2_auroc_ranks_the_grammaticality_judgement(make_trainer):
    torch.manual_seed(0)
    make_trainer().fit(task := ArtificialGrammar(test_strings=300))
    (scores,), trials = task.evaluate(), {name: column[0] for name, column in task.trials.items()}
    assert scores["type2_auroc"] == pytest.approx(
        roc_auc_score(trials["stimulus"] == trials["response"], trials["certainty"])
    )
    assert scores["type2_auroc"] < 0.7 < 0.9 < scores["wager_auroc"]


def test_a_null_wager_cascade_is_honoured_and_an_unnamed_one_follows_the_setting():
    assert ArtificialGrammar(wager=partial(SecondOrderWager, cascade=None)).wager.cascade is None
    assert ArtificialGrammar(wager=SecondOrderWager).wager.cascade.ticks == 50
    (cell,) = Recipe(read_config("agl_low", {"model.wager.cascade": None})).cells
    assert cell.model.build().wager.cascade is None


def test_the_wagers_label_is_a_component():
    right, strong = (Blindsight(target=target).test_trials() for target in (BeingRight(), StrongStimulus()))
    assert torch.equal(right["deserved"], right["correct"])
    assert torch.equal(strong["deserved"], strong["strength"] >= 0.5)
    with pytest.raises(ValueError, match="StrongStimulus needs 'strong'"):
        ArtificialGrammar(target=StrongStimulus())


def test_blindsight_responds_sooner_to_a_stronger_stimulus(working_directory):
    results = metacog.run("blindsight", {"seeds": 5, "cohort": 5, "sweep.model.setting": [1, 2]}, quiet=True)
    without, cascaded = (cell.trials for cell in results.cells)
    assert "reaction_time" not in without
    times, strength = cascaded["reaction_time"], cascaded["strength"]
    assert times[strength > 0.7].mean() < times[strength < 0.3].mean() - 3
    assert cascaded["subthreshold/censored"].mean() > 0.9 > cascaded["censored"].mean()
    assert "reaction time" in (results.path / "figures/stimulus_strength.svg").read_text()

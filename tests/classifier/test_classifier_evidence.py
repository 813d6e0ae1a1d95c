"""The wager's evidence, the baselines, and the test conditions."""

import tarfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import metacog
from metacog import randomness
from metacog.components import Cascade, EpisodicStore
from metacog.tasks import Classifier, Digits
from metacog.tasks.classifier.baselines import DistanceBaselines
from metacog.tasks.classifier.evidence import ClassModel, measure_change
from metacog.tasks.classifier.network import extract_features
from metacog.tasks.classifier.shifts import GaussianNoise, Masking, Occlusion, Rotation, perturb_inputs

pytestmark = pytest.mark.usefixtures("working_directory", "seed_generators")

SHORT = {"updates": 10, "wager_updates": 3, "hidden": 8, "cascade": Cascade(ticks=2)}
BASELINES = "softmax", "temperature", "mc_dropout", "mahalanobis", "neighbour"


def create_blobs(row_count=120, class_count=3):
    labels = torch.arange(row_count) % class_count
    return TensorDataset(torch.randn(row_count, 4) + 3 * torch.eye(4)[labels], labels)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_wager_beats_every_baseline_under_shift(make_trainer, is_frozen):
    options = {"novel_classes": [8, 9], "shifts": [Masking()], "setting": 3, "wager_updates": 80}
    network, data = None, Digits()
    if is_frozen:
        pretraining, data = (TensorDataset(*(column[start::2] for column in data.tensors)) for start in range(2))
        pretrained = Classifier(data=pretraining, novel_classes=[8, 9], setting=1, updates=150, learning_rate=0.01)
        make_trainer().fit(pretrained)
        network = pretrained.network.requires_grad_(False).eval()
    make_trainer().fit(task := Classifier(network, data, updates=150 * (not is_frozen), learning_rate=0.01, **options))
    (scores,) = task.evaluate()
    assert 1 - scores["shifted/softmax_type2_auroc"] > 1.5 * (1 - scores["shifted/type2_auroc"])
    assert all(scores["shifted/type2_auroc"] > scores[f"shifted/{name}_type2_auroc"] for name in BASELINES)
    assert scores["shifted/accuracy"] == pytest.approx((scores["masked/accuracy"] + scores["novel/accuracy"]) / 2)
    assert scores["auroc_gain_over_neighbour"] == scores["type2_auroc"] - scores["neighbour_type2_auroc"]


def test_novel_classes_are_only_tested_and_count_as_errors(make_trainer):
    network = nn.Linear(4, 3)
    network.bias.data[1] = 100  # it answers with the novel class
    make_trainer().fit(task := Classifier(network, create_blobs(), novel_classes=[1], updates=2, wager_updates=2))
    task.evaluate()
    labels = task.trials["novel/label"][0]
    assert set(task.source.examples.labels.tolist()) == set(task.trials["label"][0].tolist()) == {0, 2}
    assert (len(labels), int((labels == 1).sum())) == (24, 8)
    assert (task.trials["novel/answer"] == 1).all()
    for name in ("correct", "deserved", "softmax_correct", "mc_dropout_correct"):
        assert not task.trials[f"novel/{name}"].any()


@pytest.mark.parametrize("is_loader", [False, True])
def test_a_test_label_without_a_logit_is_an_error_with_a_note(make_trainer, is_loader):
    test_data = create_blobs(40, class_count=4)
    task = Classifier(data=create_blobs(), test_data=None if is_loader else test_data, **SHORT)
    (trainer := make_trainer()).fit(task)
    trainer.test(task, DataLoader(test_data, 16) if is_loader else None, verbose=False)
    assert task.trials["correct"][task.trials["label"] == 3].tolist() == [False] * 10
    assert task.notes == ["Test labels above 2 have no logit, and their trials count as errors."]


def test_shifts_and_evidence_leave_the_networks_training_unchanged(make_trainer):
    def train_task(**options):
        randomness.seed_all(0)
        make_trainer().fit(task := Classifier(data=create_blobs(), **SHORT | options))
        return task

    task = train_task()
    torch.testing.assert_close(train_task(shifts=[GaussianNoise()]).state_dict(), task.state_dict(), rtol=0, atol=0)
    for options in ({"evidence": []}, {"store": None}, {"perturbed": 0}):
        ablated = train_task(**options)
        assert torch.equal(ablated.network[1].weight, task.network[1].weight)
        assert not torch.equal(ablated.wager.bet.weight, task.wager.bet.weight)


def test_each_seed_of_a_cohort_stores_and_searches_its_own_training_examples(make_trainer):
    inputs, labels = (data := create_blobs()).tensors
    make_trainer().fit(cohort := Classifier.stack([Classifier(data=data, **SHORT) for _ in range(2)]))
    measurements = cohort.map_seeds(lambda: cohort.measure_inputs(inputs)[2], "measure_inputs")
    for seed_index, order in enumerate(cohort.order):
        is_stored = measurements["nearest"][seed_index] < 1e-5
        assert set(is_stored.nonzero()[:, 0].tolist()) == set(order[:72].tolist())
        assert torch.equal(measurements["labels"][seed_index, is_stored, 0].long(), labels[is_stored])


def test_a_further_fit_replaces_the_statistics_and_a_test_does_not(make_trainer):
    task = Classifier(data=create_blobs(), store=partial(EpisodicStore, capacity=20), **SHORT)
    make_trainer().fit(task)
    before = {name: value.clone() for name, value in task.state_dict().items()}
    task.noise = 1.0
    task.evaluate()
    torch.testing.assert_close(task.state_dict(), before, rtol=0, atol=0)
    make_trainer().fit(task)
    store = task.evidence.memory.stores[0]
    assert len(store) == 20
    assert not torch.equal(store.get(store.ids)["keys"], before["evidence.memory.keys"])


def test_each_tick_gets_the_evidence_for_its_own_answer():
    task = Classifier(nn.Linear(4, 3), create_blobs(), evidence=["reconstruction"])
    task.fit_statistics()
    measurements = task.measure_inputs(3 * torch.eye(4)[:1])[2]
    rows = task.describe_activations(torch.eye(3)[:2, None], measurements).inputs
    margins, agreements = rows[:, 6], rows[:, 9]
    assert margins[0] > 0 > margins[1]
    assert agreements.tolist() == [1, -1]


def test_disagreement_ignores_growth_and_measures_a_change_of_shares():
    previous, activations = torch.tensor([[0.1, 0.1]] * 2), torch.tensor([[0.2, 0.2], [0.3, 0.1]])
    assert measure_change(previous, activations).tolist() == pytest.approx([0, 0.2])


def test_inputs_that_do_not_predict_the_class_get_little_weight_in_the_keys():
    inputs, labels = create_blobs(600).tensors
    informative, uninformative = ClassModel(0.5, 4, 1.0), ClassModel(0.5, 4, 1.0)
    informative.fit_seeds(inputs[None], labels[None], class_count=3)
    uninformative.fit_seeds(inputs[None], labels[None, torch.randperm(600)], class_count=3)
    assert uninformative(inputs)[0].norm() < informative(inputs)[0].norm() / 4


def test_the_distance_baselines_match_scipy():
    (features, labels), queries, answers = create_blobs().tensors, torch.randn(30, 4), torch.arange(30) % 3
    (baselines := DistanceBaselines()).fit_seeds(features[None], labels[None], class_count=5)  # two have no example
    rows, unit_queries = F.normalize(features).double().numpy(), F.normalize(queries).numpy()
    classes = [rows[labels == label] for label in range(3)]
    covariance = np.mean([np.cov(group.T, bias=True) for group in classes], axis=0)
    precision = np.linalg.inv(covariance + 0.1 * covariance.trace() / 4 * np.eye(4))
    tables = {
        "mahalanobis": cdist(unit_queries, [group.mean(0) for group in classes], "mahalanobis", VI=precision),
        "neighbour": np.stack([cdist(unit_queries, group).min(1) for group in classes], axis=1),
    }
    is_own = np.eye(3, dtype=bool)[answers]
    for name, confidence in baselines(queries, answers).items():
        own, other = tables[name][is_own], np.where(is_own, np.inf, tables[name]).min(1)
        assert confidence.numpy() == pytest.approx(other / (own + other), abs=1e-4)


def test_a_decision_without_a_cascade_takes_one_pass(make_trainer):
    make_trainer().fit(task := Classifier(data=create_blobs(), setting=3, **SHORT))
    inputs, calls = torch.randn(5, 4), []
    task.network.register_forward_hook(lambda *_: calls.append(1))
    decision = task.decide(inputs)
    assert (len(calls), decision.ticks.tolist(), task.network.training) == (1, [1] * 5, True)
    assert torch.equal(decision.answer, task.network.eval()(inputs).argmax(1))
    assert torch.equal(decision.confidence, task(inputs)[1].sigmoid())


def test_the_features_of_a_compiled_network_are_found():
    network, inputs = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3)).eval(), torch.randn(5, 4)
    compiled = torch.compile(network, backend="eager")
    with torch.no_grad():
        compiled(inputs)
    assert torch.equal(extract_features(compiled, inputs)[1], network[:2](inputs))


def test_a_perturbation_outside_the_networks_domain_does_not_spoil_the_wager(make_trainer):
    class Logarithmic(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs.log())

    data = TensorDataset(torch.rand(60, 4) + 0.01, torch.arange(60) % 2)
    make_trainer().fit(task := Classifier(Logarithmic(4, 2), data, updates=2, wager_updates=3))
    assert np.isfinite(task.evaluate()[0]["calibration_error"])


def test_perturbations_change_their_share_of_rows_and_create_no_new_token():
    images, tokens = torch.rand(2000, 1, 4, 4), 7 * torch.randint(50, (2000, 300))
    for inputs in (images, tokens):
        perturbed = perturb_inputs(inputs, 0.25)
        assert float((perturbed != inputs).flatten(1).any(1).float().mean()) == pytest.approx(0.25, abs=0.03)
    assert torch.isin(perturbed, tokens).all()


def test_shifts_have_their_stated_size():
    ones, image = torch.ones(100, 1, 10, 20), torch.rand(1, 1, 6, 6)
    assert (Occlusion(0.5)(ones) == 0).sum((1, 2, 3)).unique().tolist() == [50]
    assert float(Masking(0.3)(ones).mean()) == pytest.approx(0.7, abs=0.01)
    assert float(GaussianNoise(0.5)(ones).std()) == pytest.approx(0.5, abs=0.01)
    rotated = Rotation(90)(image.expand(20, -1, -1, -1))
    is_match = torch.stack([(rotated - image.rot90(turns, (2, 3))).abs().amax((1, 2, 3)) < 1e-5 for turns in (1, -1)])
    assert is_match.any(0).all()
    assert is_match.any(1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shifts": [Rotation()]}, r"shifts: Rotation cannot take inputs of torch.float32 \[2, 4\]"),
        ({"shifts": [Masking(), Masking(0.5)]}, "shifts: each needs a distinct `name`"),
        ({"shifts": [Masking(name="ticks")]}, "shifts: each needs a distinct `name`"),
        ({"novel_classes": [7]}, r"novel_classes: data has no example of \[7\]"),
        ({"novel_classes": [0, 7]}, r"novel_classes: data has no example of \[7\]"),
        ({"novel_classes": [0, 1, 2]}, "novel_classes: data has no other class"),
        ({"evidence": ["feature"]}, "evidence: .* 'features'"),
        ({"setting": 1, "store": type("OwnStore", (EpisodicStore,), {})}, "store: .* setting 1 has none"),
    ],
)
def test_invalid_arguments_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        Classifier(data=create_blobs(), **options)


def test_the_recipe_shift_reports_every_condition():
    model = {"updates": 5, "wager_updates": 2, "hidden": 8, "cascade": {"ticks": 2}, "data": "Digits", "batch": 512}
    results = metacog.run("shift", {"seeds": 2, "cohort": 2, "sweep": None, "model": model}, workers=1, quiet=True)
    for condition in ("noisy", "occluded", "rotated", "novel", "shifted"):
        assert {f"{condition}/{name}_type2_auroc" for name in BASELINES} <= results.cells[0].metrics.keys()
    assert "occluded" in (results.path / "figures/risk_coverage.svg").read_text()


def test_a_format_1_run_loads_without_evidence_and_is_not_extended_with_it():
    with tarfile.open(Path(__file__).parents[1] / "data/format1.tar.xz") as archive:
        archive.extractall(members=[item for item in archive if "digits" in item.name], filter="data")
    task = metacog.load("digits")
    assert (task.evidence.size, task.perturbed) == (0, 0)
    stored = metacog.Results("digits").cells[0].metrics
    assert task.evaluate()[0]["type2_auroc"] == pytest.approx(stored["type2_auroc"][0], abs=0.1)
    overrides = {
        "seeds": 2,
        "cohort": 1,
        "model": {"updates": 40, "wager_updates": 20, "hidden": 16, "cascade": {"ticks": 3}},
    }
    with pytest.raises(metacog.RecipeError, match=r"model\.defaults_of_format was 1"):
        metacog.run("digits", overrides, "digits", workers=1, quiet=True)

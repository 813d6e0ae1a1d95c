from functools import partial

import faiss
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import metacog
from metacog.components import Cascade, EpisodicStore, SecondOrderWager, TeacherDistiller
from metacog.config.overrides import read_config
from metacog.config.resolved import Recipe
from metacog.metrics import reaction_times
from metacog.tasks import Arrays, Classifier, Digits
from metacog.tasks.classifier.baselines import fit_temperature
from metacog.tasks.classifier.network import extract_features
from metacog.tasks.classifier.split import Share

pytestmark = pytest.mark.usefixtures("working_directory", "seed_generators")

FILE_NAMES = {"data": "train", "test_data": "test"}
SHORT_RUN = {"seeds": 2, "cohort": 2, "model.updates": 20, "model.wager_updates": 5, "model.cascade.ticks": 3}


def create_blobs(count=300):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=count)
    return {"x": rng.normal(size=(count, 4)) + 2 * np.eye(4)[labels], "y": labels}


def run_digits(overrides, output=None):
    return metacog.run("digits", SHORT_RUN | overrides, output, workers=1, quiet=True)


def test_the_wager_predicts_correctness_on_noisy_digits_and_stopping_saves_ticks():
    overrides = {"seeds": 2, "cohort": 2, "model.updates": 200, "model.wager_updates": 100, "model.learning_rate": 0.01}
    results = metacog.run("digits", overrides, workers=1, quiet=True)
    means = results.table.groupby("metric").value.mean()
    assert 0.75 < means["accuracy"] < 0.95
    assert means["type2_auroc"] > 0.8
    assert means["auroc_gain"] > 0.02
    assert max(means["calibration_error"], means["temperature_calibration_error"]) < 0.07
    assert means["selective_accuracy"] > means["accuracy"] + 0.07
    assert means["stopping/ticks_saved"] > 0.3
    assert means["stopping/accuracy"] > means["accuracy"] - 0.01
    assert {"against_softmax.svg", "speed_accuracy.svg"} <= {path.name for path in results.path.glob("figures/*")}


@pytest.mark.parametrize("seed", range(2))
def test_a_wager_trained_on_few_errors_ranks_correct_trials_higher(make_trainer, seed):
    torch.manual_seed(seed)
    make_trainer().fit(task := Classifier(updates=200, wager_updates=20))
    assert task.evaluate()[0]["type2_auroc"] > 0.85


def test_a_network_that_caches_in_evaluation_mode_is_tested_as_trained(make_trainer):
    class Caching(nn.Linear):
        cached = None

        def train(self, mode=True):
            self.cached = None if mode else self.weight.detach().clone()
            return super().train(mode)

        def forward(self, x):
            return x.flatten(1) @ (self.weight if self.training else self.cached).T

    make_trainer().fit(task := Classifier(Caching(64, 10).eval(), updates=80, wager_updates=2, learning_rate=0.05))
    assert min(task.evaluate()[0][name] for name in ("accuracy", "softmax_accuracy")) > 0.85


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_gradients_are_clipped_under_mixed_precision(make_trainer, algorithm):
    options = {"precision": "bf16-mixed", "gradient_clip_val": 1e-3, "gradient_clip_algorithm": algorithm}
    task, gradients = Classifier(setting=1, updates=2), []
    task.on_train_batch_end = lambda *_: gradients.append(task.network[1].weight.grad.abs().max())
    make_trainer(**options).fit(task)
    assert 0 < max(gradients) <= 1.001e-3


def test_changed_weights_change_the_data_hash():
    task = Classifier(nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), updates=0)
    before = task.hash_data()
    task.network[1].reset_parameters()
    assert task.hash_data() != before


def test_training_wagering_and_testing_see_different_examples(make_trainer):
    seen = {True: set(), False: set()}

    class RecordingLinear(nn.Linear):
        def forward(self, x):
            seen[torch.is_grad_enabled()].update(x[:, 0].tolist())
            return super().forward(x)

    data = TensorDataset(torch.arange(50.0)[:, None], torch.arange(50) % 2)
    task = Classifier(RecordingLinear(1, 2), data, updates=30, wager_updates=5, perturbed=0)
    seen[False].clear()
    make_trainer().fit(task)
    trained, wagered = seen[True].copy(), seen[False] - seen[True]  # the evidence is fitted to the training examples
    seen[False].clear()
    task.fit_temperatures()
    assert seen[False] == wagered
    seen[False].clear()
    with torch.no_grad():
        task.test_trials()
    assert [len(part) for part in (trained, wagered, seen[False])] == [30, 10, 10]
    assert len(trained | wagered | seen[False]) == 50


def test_a_trained_network_is_left_exactly_as_it_was(make_trainer):
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 10))
    before = {name: value.clone() for name, value in network.state_dict().items()}
    make_trainer().fit(task := Classifier(network, updates=0, wager_updates=5))
    task.evaluate()
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in network.modules())


def test_decide_stops_at_the_same_tick_as_the_full_trace(make_trainer):
    torch.manual_seed(0)
    make_trainer().fit(task := Classifier(dropout=0, updates=100, wager_updates=60, stop_at=0.8, noise=0.3))
    inputs = Digits().tensors[0][:200]
    trace, decision = task.eval().trace_activations(inputs), task.decide(inputs)
    confidence = task.compute_wagers(trace, task.measure_inputs(inputs)[2]).sigmoid()
    assert torch.equal(decision.ticks, reaction_times(confidence, 0.8))
    torch.testing.assert_close(decision.confidence, confidence[decision.ticks - 1, range(200)], rtol=0, atol=1e-3)
    assert torch.equal(decision.answer, trace[-1].argmax(1))
    assert {1, 20} <= set(decision.ticks.tolist())
    assert torch.equal(task.decide(inputs.double().numpy()).ticks, decision.ticks)
    with pytest.raises(ValueError, match=r"rows of the shape \[1, 8, 8\]"):
        task.decide(inputs[0])
    with pytest.raises(ValueError, match="needs a wager"):
        Classifier(setting=2).decide(inputs)


@pytest.mark.usefixtures("skip_report_page")
@pytest.mark.parametrize(("precision", "settings"), [("32-true", [1, 6]), ("bf16-mixed", [2, 6])])
def test_a_users_network_and_dataset_run_in_a_cohort_and_load_again(write_user_module, precision, settings):
    module = write_user_module("""
        class Net(torch.nn.Module):
            def __init__(self, width: int = 8):
                super().__init__()
                self.words, self.norm = torch.nn.EmbeddingBag(7, width), torch.nn.BatchNorm1d(width)
                self.drop, self.out = torch.nn.Dropout(), torch.nn.Linear(width, 2)

            def forward(self, tokens):
                return self.out(self.drop(self.norm(self.words.weight[tokens].mean(1))))

        class Sentences(torch.utils.data.Dataset):
            def __len__(self):
                return 60

            def __getitem__(self, index):
                return torch.tensor([index % 2, index % 7]), index % 2
    """)
    overrides = {"model.network": f"{module}.Net", "model.network.width": 5, "model.data": f"{module}.Sentences"}
    results = run_digits(
        overrides | {"model.noise": 0, "sweep.model.setting": settings, "trainer.precision": precision}
    )
    assert results.table.query("metric == 'accuracy'").value.notna().sum() == 2 * len(settings)
    assert ["stopping/accuracy" in cell.metrics for cell in results.cells] == [setting == 6 for setting in settings]
    activations, log_odds = metacog.load(results.path, 1, {"model.setting": 6})(torch.tensor([[0, 1]] * 3))
    assert (activations.shape, log_odds.shape) == ((3, 2), (3,))


@pytest.mark.usefixtures("skip_report_page")
def test_a_file_of_arrays_is_read_and_a_change_to_it_is_noticed():
    np.savez("train.npz", **create_blobs())
    np.savez("test.npz", x=create_blobs(7)["x"].astype(">f4"), y=create_blobs(7)["y"][:, None].astype(float))
    files = {f"model.{key}": {"class_path": "Arrays", "path": f"{name}.npz"} for key, name in FILE_NAMES.items()}
    assert run_digits(files, "out").cells[0].trials["label"].tolist() == [create_blobs(7)["y"].tolist()] * 2
    run_digits(files | {"seeds": 4}, "out")
    np.savez("train.npz", **create_blobs() | {"y": create_blobs()["y"][::-1]})
    with pytest.raises(metacog.RecipeError, match="its data, or weights"):
        run_digits(files | {"seeds": 6}, "out")


def test_random_augmentation_does_not_count_as_a_change_of_data():
    class Jittered(Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return torch.rand(3) + np.random.rand(), index % 2

    network = nn.Linear(3, 2)
    assert Classifier(network, Jittered()).hash_data() == Classifier(network, Jittered()).hash_data()


@pytest.mark.usefixtures("skip_report_page")
def test_a_stopped_run_resumes_to_the_same_results(make_sigterm_callback):
    overrides = {"trainer.callbacks": make_sigterm_callback(10)}
    with pytest.raises(metacog.RunError):
        run_digits(overrides, "out")
    assert run_digits(overrides, "out").table.equals(run_digits(overrides, "whole").table)


def test_a_cascade_subclass_changes_the_trace():
    class Frozen(Cascade):
        def update(self, activation, drive):
            return activation

    task = Classifier(cascade=Frozen(ticks=4))
    trace = task.trace_activations(Digits().tensors[0][:5])
    assert torch.equal(trace[0], trace[-1])


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"x": None}, "", "needs arrays named x and y"),
        ({"y": np.zeros(3)}, "", "300 inputs and 3 labels"),
        ({"y": np.array(["a", "b"] * 150)}, "", "Number the classes from 0"),
        ({"y": create_blobs()["y"] - 1}, "", "whole numbers, from 0"),
        ({"y": create_blobs()["y"] / 2}, "", "whole numbers, from 0"),
        ({"y": np.zeros(300)}, "", "only one class"),
        ({"y": np.ones(300)}, "", "only one class"),
        ({"y": 10**9 * create_blobs()["y"]}, "", "Number the classes from 0"),
        ({"y": np.eye(3)[create_blobs()["y"]]}, "", "the number of its class"),
        ({"x": np.where(np.arange(300)[:, None] == 8, np.nan, create_blobs()["x"])}, "", "example 8 has a value"),
        ({}, "--model.held_out 0.9", "cannot be split"),
        ({}, "--model.network torch.nn.Linear --model.network.in_features 5 --model.network.out_features 3", "[2, 4]"),
        (
            {},
            "--model.network torch.nn.Linear --model.network.in_features 4 --model.network.out_features 2",
            "labels need 3",
        ),
        ({}, "--model.updates 0", "no trained network"),
        ({"y": np.array(["a", "b"] * 150, object)}, "", "Number the classes from 0"),
        ({}, "--model.network torch.nn.Softmax --model.network.dim 1", "Leave out its softmax"),
        ({}, "--model.network torch.nn.Identity --model.dropout 0.1", "only for the default network"),
        ({}, "--model.test_data data.npz", "class_path: Arrays"),
        ({}, "--model.test_data Arrays --model.test_data.path data.npz", "the same as data"),
        ({}, "--model.test_data Digits", "shape"),
        ({}, "--model.test_data Arrays --model.test_data.path nowhere.npz", "nowhere.npz"),
    ],
)
def test_invalid_data_is_refused_before_training(arrays, options, message, run_invalid_recipe):
    np.savez("data.npz", **{name: array for name, array in (create_blobs() | arrays).items() if array is not None})
    assert message in run_invalid_recipe("digits", f"--model.data Arrays --model.data.path data.npz {options}")


def create_dataset(count=300):
    return TensorDataset(*map(torch.tensor, create_blobs(count).values()))


def create_random_rows(count, width=16):
    generator = torch.Generator().manual_seed(count)
    return torch.randn(count, width, generator=generator), torch.randint(2, (count,), generator=generator)


def test_a_test_set_inside_the_data_is_refused_with_the_count():
    (inputs, labels), (fresh_inputs, fresh_labels) = create_random_rows(200), create_random_rows(100)

    def create_classifier(shared_count):
        columns = (fresh_inputs, inputs[:shared_count]), (fresh_labels, labels[:shared_count])
        return Classifier(data=TensorDataset(inputs, labels), test_data=TensorDataset(*map(torch.cat, columns)))

    assert create_classifier(3).separate_sources[Share.TEST].slot_count == 103
    with pytest.raises(ValueError, match="test_data: 40 of its 140 rows are also in data"):
        create_classifier(40)


@pytest.mark.parametrize("is_one_hot", [False, True])
def test_inputs_with_few_possible_values_are_not_a_leak(is_one_hot):
    inputs = torch.eye(5)[torch.randint(5, (400,))] if is_one_hot else torch.randint(2, (400, 3))
    data, test_data = (TensorDataset(rows, rows[:, 0]) for rows in inputs.split(300))
    task = Classifier(data=data, test_data=test_data)
    assert (task.share_ends, task.source.split_error) == ((240, 300, 300), "")


def test_data_with_copies_are_refused_for_training_but_load_with_their_split(make_trainer):
    inputs, labels = create_random_rows(50)
    stored, task = (Classifier(data=TensorDataset(inputs.repeat(8, 1), labels.repeat(8))) for _ in range(2))
    task.load_state_dict(stored.state_dict())
    assert task.share_ends == (240, 320, 400)
    assert torch.equal(task.order, stored.order)
    with pytest.raises(ValueError, match=r"data: cannot be split .* 350 of 400 rows read are copies"):
        make_trainer().fit(task)


@pytest.mark.parametrize("is_loaded_in_evaluation_mode", [False, True])
def test_a_frozen_backbone_keeps_its_statistics(make_trainer, is_loaded_in_evaluation_mode):
    frozen, trained = nn.BatchNorm1d(4).requires_grad_(False).eval(), nn.BatchNorm1d(4)
    network = nn.Sequential(frozen, trained, nn.Linear(4, 3))
    if is_loaded_in_evaluation_mode:
        network.eval()
    make_trainer().fit(Classifier(network, create_dataset(), updates=4, wager_updates=2))
    assert (int(frozen.num_batches_tracked), int(trained.num_batches_tracked)) == (0, 4)


def test_batch_statistics_work_on_a_single_row(make_trainer):
    network = nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), nn.Dropout(0.1), nn.Linear(4, 3))
    task = Classifier(network, create_dataset(85), batch=16, updates=30, wager_updates=2, learning_rate=0.1)
    make_trainer().fit(task)
    task.evaluate()
    assert task.trials["correct"].shape == (1, 17)
    assert [int(task.decide(row[None]).answer) for row in 4 * torch.eye(4)[:3]] == [0, 1, 2]


def test_string_labels_are_refused_by_name():
    class Named(Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return torch.rand(3), ("cat", "dog")[index % 2]

    with pytest.raises(ValueError, match=r"data: has labels such as .*cat.*Number the classes"):
        Classifier(data=Named())


@pytest.mark.parametrize("options", [{"precision": "64-true"}, {"accumulate_grad_batches": 3}])
def test_trainer_options_leave_both_phases_complete(make_trainer, options):
    task = Classifier(data=create_dataset(), updates=20, wager_updates=5, learning_rate=0.03, store=EpisodicStore)
    (trainer := make_trainer(**options)).fit(task)
    (scores,) = trainer.test(task, verbose=False)
    assert (trainer.global_step, task.notes, list(task.curves)) == (25, [], ["task_loss", "wager_loss"])
    assert scores["accuracy"] > 0.7
    assert np.isfinite(scores["type2_auroc"])
    assert task.decide(np.ones((2, 4))).answer.shape == (2,)


@pytest.mark.parametrize("name", ["Digits", "Arrays"])
def test_a_checkpoint_restores_its_dataset(make_trainer, name):
    np.savez("data.npz", **create_blobs())
    task = Classifier(data=Digits() if name == "Digits" else Arrays("data.npz"), updates=3, wager_updates=2, setting=3)
    (trainer := make_trainer()).fit(task)
    trainer.save_checkpoint("task.ckpt")
    assert repr(Classifier.load_from_checkpoint("task.ckpt").evaluate()) == repr(task.evaluate())


def test_the_fitted_temperature_is_the_one_that_generated_the_labels():
    torch.manual_seed(0)
    logits = 2 * torch.randn(5000, 4)
    assert fit_temperature(3 * logits, logits.softmax(1).multinomial(1)[:, 0]) == pytest.approx(3, rel=0.06)


def test_held_out_examples_without_an_error_do_not_saturate_the_scaled_softmax():
    logits = 5 * torch.eye(2).repeat(100, 1)
    assert float((logits / fit_temperature(logits, logits.argmax(1))).softmax(1).max()) == pytest.approx(
        0.9975, abs=1e-4
    )


def test_the_recipe_digits_store_searches_through_faiss(make_trainer, monkeypatch):
    calls, search = [], faiss.knn
    monkeypatch.setattr(faiss, "knn", lambda *args, **kwargs: calls.append(1) or search(*args, **kwargs))
    cells = Recipe(read_config("digits_store", {"model.updates": 2, "model.wager_updates": 2, "model.hidden": 8})).cells
    for cell, expected_count in zip(cells, (0, 2), strict=True):
        make_trainer().fit(cell.model.build())
        assert len(calls) == expected_count


def test_a_convolutional_network_without_a_linear_layer_has_its_logits_as_features():
    network, inputs = nn.Sequential(nn.Conv1d(1, 3, 4), nn.Flatten()), torch.randn(5, 1, 4)
    assert torch.equal(extract_features(network, inputs)[1], network(inputs))


def test_a_wager_has_a_cascade_in_setting_6_unless_it_is_null():
    assert Classifier(setting=6).wager.cascade.ticks == 50
    assert Classifier(setting=6, wager=partial(SecondOrderWager, cascade=None)).wager.cascade is None


@pytest.mark.usefixtures("skip_report_page")
def test_init_from_keeps_the_split_and_gives_the_distiller_its_teacher(make_trainer):
    teacher = metacog.load(run_digits({"seeds": 1, "cohort": 1}, "teacher").path)

    def measure_drift(**options):
        make_trainer().fit(task := Classifier(wager_updates=2, **{"init_from": "teacher", "updates": 20} | options))
        assert torch.equal(task.order, teacher.order)
        assert task.share_ends == teacher.share_ends
        return float((task.network[1].weight - teacher.network[1].weight).detach().norm())

    assert measure_drift(updates=0) == 0
    assert measure_drift(distiller=TeacherDistiller) < measure_drift() / 2
    with pytest.raises(metacog.RecipeError, match=r"test_share=0\.5"):
        measure_drift(test_share=0.5)
    with pytest.raises(metacog.RecipeError, match=r"has novel_classes=\[\]\. With \[3\]"):
        measure_drift(novel_classes=[3])
    assert measure_drift(updates=0, init_from="teacher/jobs/cell-0") == 0

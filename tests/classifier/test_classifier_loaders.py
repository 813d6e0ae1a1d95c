"""The classifier on loaders, DataModules, lazily read datasets and streams."""

import math
from itertools import count, islice

import numpy as np
import pytest
import torch
from lightning import Callback, LightningDataModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from metacog import randomness
from metacog.components import Cascade
from metacog.tasks import Classifier
from metacog.tasks.classifier import evidence, phases, readers, sources, split

pytestmark = pytest.mark.usefixtures("working_directory", "seed_generators")

SHORT = {"updates": 20, "wager_updates": 6, "cascade": Cascade(ticks=2)}


def create_loader(seed, has_random_labels=False, row_count=200):
    generator = torch.Generator().manual_seed(seed)
    labels, other_labels = torch.randint(3, (2, row_count), generator=generator)
    inputs = torch.randn(row_count, 6, generator=generator) + 3 * torch.eye(6)[labels]
    return DataLoader(TensorDataset(inputs, other_labels if has_random_labels else labels), 32, shuffle=not seed)


class Numbered(Dataset):
    """The first column is the example's index, and the second is random if `is_augmented`."""

    def __init__(self, row_count=100, is_augmented=True):
        self.row_count, self.is_augmented, self.read_count = row_count, is_augmented, 0

    def __len__(self):
        return self.row_count

    def __getitem__(self, index):
        self.read_count += 1
        return torch.tensor([index, np.random.rand() if self.is_augmented else math.sin(index)]), index % 2


@pytest.fixture
def short_scans(monkeypatch):
    for module in (readers, sources):
        monkeypatch.setattr(module, "SAMPLE_SCAN", 32)
    for module in (readers, sources, split):
        monkeypatch.setattr(module, "FULL_SCAN", 256)
    monkeypatch.setattr(phases, "MAX_FITTED_ROW_COUNT", 32)
    monkeypatch.setattr(evidence, "DEFAULT_CAPACITY", 32)


class Stream(IterableDataset):
    def __init__(self, dataset, is_shuffled=False, is_infinite=False):
        self.dataset, self.is_shuffled, self.is_infinite = dataset, is_shuffled, is_infinite

    def __iter__(self):
        for _ in islice(count(), None if self.is_infinite else 1):
            indices = (torch.randperm if self.is_shuffled else torch.arange)(len(self.dataset))
            yield from map(self.dataset.__getitem__, indices.tolist())


class RecordingLinear(nn.Linear):
    """Keeps the rows that it is given, apart for training and inference."""

    def __init__(self):
        super().__init__(2, 2)
        self.rows = {True: [], False: []}

    def forward(self, inputs):
        self.rows[torch.is_grad_enabled()] += inputs.tolist()
        return super().forward(inputs)

    def pop_indices(self, is_training):
        rows, self.rows[is_training] = self.rows[is_training], []
        return {row[0] for row in rows}


class ClearRecords(Callback):
    def on_train_start(self, trainer, task):
        task.network.rows[False].clear()


@pytest.mark.parametrize(("has_default_network", "has_random_labels"), [(False, False), (True, False), (True, True)])
def test_every_stage_uses_the_users_loader(make_trainer, has_default_network, has_random_labels):
    train_loader, val_loader, test_loader = (create_loader(seed, has_random_labels) for seed in range(3))
    task = Classifier(None if has_default_network else nn.Linear(6, 3), learning_rate=0.05, **SHORT)
    (trainer := make_trainer(max_epochs=2)).fit(task, train_loader, val_loader)
    (scores,) = trainer.test(task, test_loader, verbose=False)
    assert (trainer.global_step, task.notes) == (26, [])
    assert task.trials["label"][0].tolist() == test_loader.dataset.tensors[1].tolist()
    val_accuracy = trainer.validate(task, val_loader, verbose=False)[0]["val_accuracy"]
    for accuracy in (scores["accuracy"], val_accuracy, task.evaluate()[0]["accuracy"]):
        assert accuracy < 0.55 if has_random_labels else accuracy > 0.8
    assert [tuple(batch[0].shape) for batch in trainer.predict(task, test_loader)] == [(32, 3)] * 6 + [(8, 3)]


@pytest.mark.parametrize(
    "create_data",
    [
        Numbered,
        lambda: DataLoader(Numbered(), 16, shuffle=True),
        lambda: Stream(Numbered(is_augmented=False)),
        lambda: DataLoader(Stream(Numbered(is_augmented=False)), 16),
    ],
    ids=["dataset", "shuffled loader", "stream", "loader of a stream"],
)
def test_the_shares_are_disjoint_and_augmentation_is_fresh(make_trainer, create_data):
    data, network = create_data(), RecordingLinear()
    is_loader = isinstance(data, DataLoader)
    task = Classifier(network, **{} if is_loader else {"data": data}, batch=16, perturbed=0, **SHORT | {"updates": 30})
    make_trainer(callbacks=[ClearRecords()]).fit(task, data if is_loader else None)
    dataset = data
    while not isinstance(dataset, Numbered):
        dataset = dataset.dataset
    assert (len({row[1] for row in network.rows[True]}) > 450) == dataset.is_augmented
    trained, held_out = network.pop_indices(True), set(task.order[slice(*task.share_ends[:2])].tolist())
    assert network.pop_indices(False) == trained | held_out
    with torch.no_grad():
        task.test_trials()
    shares = trained, held_out, network.pop_indices(False)
    assert min(map(len, shares)) >= 5
    assert sum(map(len, shares)) == len(set().union(*shares)) > 95


@pytest.mark.usefixtures("short_scans")
@pytest.mark.parametrize(
    ("is_augmented", "options"),
    [(True, {}), (True, {"is_shuffled": True}), (True, {"is_infinite": True}), (False, {"is_infinite": True})],
)
def test_a_stream_that_cannot_be_split_needs_a_validation_loader(make_trainer, is_augmented, options):
    train_loader = DataLoader(Stream(Numbered(is_augmented=is_augmented), **options), 16)
    val_loader = DataLoader(TensorDataset(torch.rand(20, 2) + 1000, torch.arange(20) % 2), 8)
    with pytest.raises(ValueError, match=r"train_dataloaders: cannot be split .* a validation and a test loader"):
        make_trainer().fit(Classifier(RecordingLinear(), **SHORT), train_loader)
    task = Classifier(RecordingLinear(), perturbed=0, **SHORT)
    (trainer := make_trainer(callbacks=[ClearRecords()])).fit(task, train_loader, val_loader)
    assert (len({row[1] for row in task.network.rows[True]}) > 300) == is_augmented
    assert task.network.pop_indices(True) == set(range(100))
    assert len(task.network.pop_indices(False) - set(range(100))) == 20
    with pytest.raises(ValueError, match="dataloaders: is the same as val_dataloaders"):
        trainer.test(task, val_loader)


@pytest.mark.usefixtures("short_scans")
def test_a_stream_that_changes_beyond_the_compared_rows_is_refused(make_trainer):
    class LateShuffle(IterableDataset):
        def __iter__(self):
            return map(Numbered(is_augmented=False).__getitem__, [*range(64), *(64 + torch.randperm(36)).tolist()])

    with pytest.raises(ValueError, match="data: cannot be split, since its passes differ after row 64"):
        make_trainer().fit(Classifier(data=LateShuffle(), batch=8, **SHORT))


@pytest.mark.parametrize("wrap", [Stream, lambda data: DataLoader(data, 8)], ids=["stream", "loader"])
def test_the_evidence_has_every_class_of_data_that_are_sorted_by_class(make_trainer, monkeypatch, wrap):
    monkeypatch.setattr(phases, "MAX_FITTED_ROW_COUNT", 30)
    data = TensorDataset(torch.randn(300, 6), torch.arange(300) // 100)
    make_trainer().fit(task := Classifier(data=wrap(data), **SHORT))
    (labels,) = task.collect_columns(lambda *_: [], 30)
    assert (labels.shape, set(labels[0].tolist())) == ((1, 30), {0, 1, 2})


def test_a_small_stream_is_read_once_for_all_passes(make_trainer):
    task = Classifier(data=Stream(data := Numbered(is_augmented=False)), batch=8, **SHORT)
    data.read_count = 0
    make_trainer().fit(task)
    assert data.read_count == 100


def test_a_task_that_was_never_fitted_says_so():
    task = Classifier(nn.Linear(2, 2), data=Numbered(is_augmented=False), updates=0)
    with pytest.raises(ValueError, match=r"Call `Trainer\.fit`"):
        task.fit_wager()
    with pytest.warns(UserWarning, match="confidence is arbitrary"):
        task.decide(torch.zeros(1, 2))


def test_a_sampler_that_excludes_rows_is_honoured(make_trainer):
    data = Numbered(is_augmented=False)
    train_loader, test_loader = (
        DataLoader(data, 8, sampler=SubsetRandomSampler(rows)) for rows in (range(70), range(70, 100))
    )
    (trainer := make_trainer()).fit(task := Classifier(RecordingLinear(), **SHORT), train_loader)
    assert max(task.network.pop_indices(True)) < 70
    trainer.test(task, test_loader, verbose=False)
    assert task.trials["label"].shape == (1, 30)


def test_training_examples_are_never_scored_by_a_test_loader(make_trainer):
    loader = create_loader(0, has_random_labels=True)
    (trainer := make_trainer()).fit(task := Classifier(**SHORT), loader)
    with pytest.warns(UserWarning, match="only their test share"):
        trainer.test(task, loader, verbose=False)
    assert task.trials["label"].shape == (1, 40)
    with pytest.raises(ValueError, match="dataloaders: 90 of its 90 rows are also in train_dataloaders"):
        trainer.test(task, DataLoader(TensorDataset(*loader.dataset[:90]), 32))


def test_augmentation_does_not_hide_training_examples_in_a_test_loader(make_trainer):
    train_data = Subset(data := Numbered(), range(70))
    (trainer := make_trainer()).fit(task := Classifier(**SHORT), DataLoader(train_data, 16, shuffle=True))
    with pytest.raises(ValueError, match="dataloaders: 20 of its 50 rows are also in train_dataloaders"):
        trainer.test(task, DataLoader(Subset(data, range(50, 100)), 16))
    with pytest.warns(UserWarning, match="only their test share"):
        trainer.test(task, DataLoader(train_data, 50), verbose=False)
    assert task.trials["label"].shape == (1, 14)


def test_streams_that_generate_random_examples_do_not_overlap():
    class Generated(IterableDataset):
        def __iter__(self):
            return ((torch.rand(4), index % 2) for index in range(50))

    assert Classifier(data=Generated(), held_out_data=Generated(), test_data=Generated()).fractions == (0, 0)


def test_a_datamodule_supplies_the_data_and_its_hooks_apply(make_trainer):
    class Negated(LightningDataModule):
        def train_dataloader(self):
            return create_loader(0)

        def test_dataloader(self):
            return create_loader(1)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            inputs, labels = batch
            return -inputs, labels

    task = Classifier(learning_rate=0.05, **SHORT)
    (trainer := make_trainer(max_epochs=2)).fit(task, datamodule := Negated())
    (scores,) = trainer.test(task, datamodule, verbose=False)
    assert task.share_ends == (160, 200, 200)
    assert scores["accuracy"] > 0.85
    assert scores["temperature_calibration_error"] < 0.15
    assert task.decide(-3 * torch.eye(6)[:3]).answer.tolist() == [0, 1, 2]


def test_a_label_without_a_logit_is_refused_by_name(make_trainer):
    loader = DataLoader(TensorDataset(torch.zeros(2, 6), torch.tensor([0, 3])))
    with pytest.raises(ValueError, match="dataloaders: has the label 3, and `network` only 3 logits"):
        make_trainer().validate(Classifier(nn.Linear(6, 3)), loader)


def test_a_collate_function_may_pad_batches_to_different_lengths(make_trainer):
    def pad_batch(items):
        rows = [torch.full((1 + int(inputs[0]) % 20,), 1 + label) for inputs, label in items]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.tensor([label for _, label in items])

    task = Classifier(nn.EmbeddingBag(3, 2, padding_idx=0), learning_rate=0.3, **SHORT)
    make_trainer().fit(task, DataLoader(Numbered(), 4, shuffle=True, collate_fn=pad_batch))
    assert task.evaluate()[0]["accuracy"] == 1


def test_a_loader_can_be_the_data_argument(make_trainer):
    make_trainer().fit(task := Classifier(nn.Linear(6, 3), create_loader(0), learning_rate=0.1, **SHORT))
    assert task.evaluate()[0]["accuracy"] > 0.8


def test_a_network_that_does_not_fit_the_digits_needs_a_loader(make_trainer):
    with pytest.raises(ValueError, match=r"network: cannot take .* Give the Trainer a loader"):
        make_trainer().fit(Classifier(nn.Linear(6, 3)))
    assert "val_loss" in make_trainer().validate(Classifier(nn.LazyLinear(3)), create_loader(1), verbose=False)[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_epochs": 2}, (1000, 1300)),
        ({"max_epochs": 200}, (1400, 1700)),
        ({"max_epochs": None, "max_steps": 130}, (100, 130)),
    ],
)
def test_the_default_budget_follows_the_trainers_limits(make_trainer, options, expected):
    class Stop(Callback):
        def on_train_start(self, trainer, task):
            trainer.should_stop = True

    make_trainer(callbacks=[Stop()], **options).fit(task := Classifier(), create_loader(0))
    assert (task.updates, task.steps) == expected


def test_early_stopping_ends_the_networks_phase_and_an_untrained_wager_is_undefined(make_trainer):
    best = ModelCheckpoint(monitor="val_loss")
    trainer = make_trainer(
        max_epochs=None, callbacks=[EarlyStopping("val_loss", patience=1), best], enable_checkpointing=True
    )
    task, test_loader = Classifier(learning_rate=0.03, **SHORT | {"updates": 200}), create_loader(2, True)
    trainer.fit(task, create_loader(0, True), create_loader(1, True))
    assert trainer.global_step < 100
    assert math.isfinite(trainer.test(task, test_loader, verbose=False)[0]["type2_auroc"])

    trainer.test(task, test_loader, ckpt_path="best", verbose=False)
    assert "before the wager was trained" in task.scores[0]["type2_auroc"].reason
    assert "log_odds" not in task.trials
    untrained_scores, untrained_weight = task.scores[0], task.wager.bet.weight.clone()
    task.fit_wager()
    assert not torch.equal(task.wager.bet.weight, untrained_weight)
    assert task.evaluate()[0].keys() == untrained_scores.keys()
    assert math.isfinite(task.scores[0]["type2_auroc"])


@pytest.mark.parametrize("create_network", [lambda: None, lambda: nn.Sequential(nn.Linear(6, 3))])
def test_a_checkpoint_loads_without_its_loader(make_trainer, create_network):
    (trainer := make_trainer()).fit(task := Classifier(create_network(), setting=3, **SHORT), create_loader(0))
    trainer.save_checkpoint("task.ckpt")
    loaded = Classifier.load_from_checkpoint("task.ckpt", network=create_network())
    expected, actual = (make_trainer().test(model, create_loader(1), verbose=False)[0] for model in (task, loaded))
    assert actual == pytest.approx(expected, nan_ok=True)
    with pytest.raises(ValueError, match="not in its checkpoint"):
        loaded.evaluate()


@pytest.mark.parametrize(
    "create_data",
    [Numbered, lambda: DataLoader(Numbered(), 8, shuffle=True), lambda: Stream(Numbered(), is_shuffled=True)],
    ids=["dataset", "loader", "stream"],
)
def test_resuming_with_augmentation_is_exact(make_trainer, create_data, monkeypatch):
    monkeypatch.setattr(readers, "CHUNK_BATCH_COUNT", 4)

    def fit_task(checkpoint_path, **options):
        randomness.seed_all(0)
        data, separate = create_data(), {}
        if isinstance(data, Stream):
            separate = {"held_out_data": Stream(Numbered(30)), "test_data": Numbered(20, is_augmented=False)}
        task = Classifier(data=data, batch=8, hidden=4, **SHORT | separate)
        make_trainer(**options).fit(task, ckpt_path=checkpoint_path)
        return task.state_dict()

    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=11, save_top_k=-1)
    expected = fit_task(None, callbacks=[saver], enable_checkpointing=True)
    for step in (11, 22):
        torch.testing.assert_close(fit_task(f"step={step}.ckpt"), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "create_data", [Numbered, lambda: Stream(Numbered(is_augmented=False))], ids=["dataset", "stream"]
)
def test_a_cohorts_seeds_read_their_own_shares(make_trainer, create_data):
    task = Classifier.stack([Classifier(data=create_data(), batch=8, hidden=4, **SHORT) for _ in range(2)])
    make_trainer().fit(task)
    first, second = task.map_seeds(lambda: {"indices": task.read_batch(0, 0).inputs[:, 0]}, "read")["indices"].long()
    for indices, order in zip((first, second), task.order, strict=True):
        assert torch.isin(indices, order[: task.share_ends[0]]).all()
    assert len(task.evaluate()) == 2


@pytest.mark.usefixtures("short_scans")
def test_a_huge_dataset_is_not_read_whole(make_trainer):
    task = Classifier(nn.Linear(2, 2), data := Numbered(10**9), batch=8, **SHORT)
    task.hash_data()
    make_trainer().fit(task)
    assert data.read_count < 1200
    assert task.order.nbytes <= 2**23


class LastClass(Numbered):
    """Only the row at `rare_index` has the label 2."""

    def __init__(self, row_count, rare_index):
        super().__init__(row_count, is_augmented=False)
        self.rare_index = rare_index

    def __getitem__(self, index):
        return super().__getitem__(index)[0], 2 if index == self.rare_index else index % 2


@pytest.mark.usefixtures("short_scans")
def test_the_default_network_has_a_logit_for_a_rare_class():
    assert Classifier(data=LastClass(250, rare_index=123)).logit_count == 3


@pytest.mark.usefixtures("short_scans")
def test_stored_weights_load_with_their_classes_and_split_if_the_scan_is_partial(monkeypatch):
    data = LastClass(2000, rare_index=123)
    stored = Classifier(data=TensorDataset(*next(iter(DataLoader(data, len(data))))), setting=3)
    monkeypatch.setattr(readers, "MAX_SLOT_COUNT", 100)
    task = Classifier(data=data, setting=3)
    assert (task.logit_count, len(task.order)) == (2, 100)
    task.load_state_dict(stored.state_dict())
    assert task.evaluate()[0] == pytest.approx(stored.evaluate()[0], nan_ok=True)


@pytest.mark.usefixtures("short_scans")
def test_the_hash_of_a_lazy_dataset_notices_its_length_and_any_item():
    network = nn.Linear(2, 3)
    arguments = (200, 0), (200, 0), (201, 0), (200, 123), (2000, -1), (2001, -1)
    hashes = [Classifier(network, LastClass(*pair)).hash_data() for pair in arguments]
    assert hashes[0] == hashes[1]
    assert len(set(hashes)) == 5


@pytest.mark.parametrize("sample_count", [30, 100, 300])
def test_one_pass_has_each_example_once_under_a_weighted_sampler(sample_count):
    sampler = WeightedRandomSampler([100] * 5 + [1] * 90 + [0] * 5, sample_count)
    source = readers.open_source(DataLoader(Numbered(), 16, sampler=sampler), "data", True, 16)
    indices = torch.cat([batch.inputs[:, 0] for batch in source.iter_pass(torch.arange(0, 100, 2))])
    assert sorted(indices.tolist()) == list(range(0, 95, 2))


def test_a_batch_repeats_when_the_loader_has_its_own_generator():
    loader = DataLoader(Numbered(), 16, shuffle=True, generator=torch.Generator())
    source = readers.open_source(loader, "data", True, 16)
    first, second = (source.read_batch(torch.arange(100), 3).inputs for _ in range(2))
    assert torch.equal(first, second)

"""`model.init_from`, and the store's evidence for the wager."""

import faiss
import pytest
import torch

import metacog
from metacog.components import EpisodicStore, SecondOrderWager, TeacherDistiller
from metacog.evidence import DEFAULT_CAPACITY, retrieve_evidence, store_outcomes
from metacog.tasks import ArtificialGrammar, Blindsight, NBack

pytestmark = pytest.mark.usefixtures("working_directory", "skip_report_page")


@pytest.fixture
def source_run(tiny_overrides):
    return metacog.run("agl_low", tiny_overrides, "source", quiet=True).path


def get_distance(first, second):
    return float((first.first_order.encoder.weight - second.first_order.encoder.weight).detach().norm())


def test_each_seed_starts_from_its_own_weights_and_a_distiller_keeps_it_near_them(source_run):
    distillers = {"none": None, "kept": {"class_path": "TeacherDistiller", "normalise": False, "parameter_weight": 5}}
    model = {"init_from": str(source_run), "pretrain_epochs": 0, "epochs": 24, "learning_rate": 0.05}
    overrides = {"seed": 1, "seeds": 3, "cohort": 4, "model": model, "sweep.model.distiller": distillers}
    metacog.run("agl_low", overrides, "target", quiet=True)
    teachers = [metacog.load(source_run, seed) for seed in range(4)]
    source_run.rename("moved")
    for seed in (1, 2, 3):
        free, kept = (metacog.load("target", seed, {"model.distiller": name}) for name in distillers)
        assert (
            get_distance(kept, teachers[seed])
            < get_distance(free, teachers[seed])
            < get_distance(free, teachers[0]) / 2
        )
        assert torch.equal(kept.distillers[0].teacher.encoder.weight, teachers[seed].first_order.encoder.weight)
        assert torch.equal(kept.wager.bet.weight, teachers[seed].wager.bet.weight)


def test_a_plain_trainer_reads_the_first_seed_and_refuses_another_architecture(source_run, make_trainer):
    task = ArtificialGrammar(
        pretrain_epochs=1, epochs=1, init_from=str(source_run), store=EpisodicStore, distiller=TeacherDistiller
    )
    make_trainer().fit(task)
    assert get_distance(task, metacog.load(source_run, 0)) < get_distance(task, metacog.load(source_run, 1)) / 2
    assert "wager.comparator.0.weight" in task.notes[0]  # the store's evidence makes the wager wider
    assert [bool(distiller.has_teacher) for distiller in task.distillers] == [True, False]
    with pytest.raises(metacog.RecipeError, match=r"encoder.weight has the shape \[40, 48\] .* and \[40, 100\] here"):
        make_trainer().fit(Blindsight(init_from=str(source_run)))
    with pytest.raises(metacog.RecipeError, match="none of the weights of NBack"):
        make_trainer().fit(NBack(init_from=str(source_run)))


def test_evidence_is_the_nearest_distance_and_the_neighbours_agreement():
    store, queries = EpisodicStore(1), torch.tensor([[0.0], [3.0]])
    assert retrieve_evidence(store, queries, None).tolist() == [[0, 0], [0, 0]]
    store_outcomes(store, torch.tensor([[0.0], [1.0], [1.0], [1.0]]), torch.tensor([0, 1, 1, 1]))
    expected = torch.tensor([[0, 0.25], [torch.tensor(4.0).log1p(), 0.75]])
    torch.testing.assert_close(retrieve_evidence(store, queries, torch.tensor([0, 1])), expected)
    assert retrieve_evidence(store, queries, None)[:, 1].tolist() == [0.75, 0.75]


def test_a_store_without_capacity_is_bounded_and_takes_degenerate_features():
    store = EpisodicStore(2, "cosine")
    for value in (0, torch.nan, torch.inf):
        store_outcomes(store, torch.full((6000, 2), value), torch.ones(6000))
    assert len(store) == DEFAULT_CAPACITY


def test_the_shared_step_searches_through_faiss_and_testing_stores_nothing(make_trainer, monkeypatch):
    calls = []
    for name in ("knn", "knn_L2sqr"):
        search = getattr(faiss, name)
        monkeypatch.setattr(
            faiss, name, lambda *args, search=search, **kwargs: calls.append(1) or search(*args, **kwargs)
        )
    make_trainer().fit(task := Blindsight(epochs=3, patterns=10, wager=SecondOrderWager, store=EpisodicStore))
    task.evaluate()
    assert calls
    assert len(task.evidence_store) == 3 * 20


def test_init_from_applies_without_a_fit_and_never_replaces_a_checkpoint(source_run, make_trainer):
    task = ArtificialGrammar(pretrain_epochs=0, init_from=str(source_run))
    task.evaluate()
    assert get_distance(task, metacog.load(source_run)) == 0
    (trainer := make_trainer()).fit(task)
    trainer.save_checkpoint("trained.ckpt")
    make_trainer().test(loaded := ArtificialGrammar.load_from_checkpoint("trained.ckpt"), verbose=False)
    assert get_distance(loaded, task) == 0 < get_distance(loaded, metacog.load(source_run))

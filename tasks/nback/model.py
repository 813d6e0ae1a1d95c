from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from metacog import randomness
from metacog.components import BeingRight, DriftingContext, EpisodicStore, SecondOrderWager, WagerTarget, checked
from metacog.components.arguments import Count, Positive, Probability, Width
from metacog.schedules import attach_schedule, compute_cosine_factor
from metacog.step import FirstOrderOutput
from metacog.task import Task

from . import sequences
from .metrics import score_nback
from .network import Reader, ReaderOutput, uses_static_shapes

if TYPE_CHECKING:
    from metacog.report.plotting import Plot
    from metacog.storage.results import CellResults

Length = Annotated[int, Field(ge=2, le=1000)]
Stimuli = Annotated[int, Field(ge=2, le=10_000)]
Episodes = Annotated[int, Field(ge=1, le=100_000)]

FIRST_SCORED_INDEX = 3  # the paper scores every n from the fourth trial
MAX_CHUNK_READS = 100_000


class Response(NamedTuple):
    """One trial of `NBack.respond`. `recalled` lists the trials that were retrieved, most similar first."""

    stimulus: Hashable
    match: bool
    probability: float
    confidence: float | None
    recalled: list[int]


class NBack(Task):
    """Is this the item of n trials ago? Similar memories are retrieved, and an LSTM reads them and decides.

    Args:
        n: How far back.
        updates: Batches of training.
        episodes: Episodes in a batch. Each has new stimuli, a new context and an empty memory.
        length: Trials in a training episode.
        test_length: Trials in a test episode; by default as many.
        test_episodes: Episodes in each test, and for each kind of probe.
        stimuli: How many different stimuli an episode has.
        crowded_stimuli: The same in the test of high proactive interference.
        stimulus_width: The dimensions of a stimulus.
        match_rate: The chance that an item repeats the one n back.
        threshold: The store's score that a memory must pass to be retrieved.
        hidden: The LSTM's units.
        learning_rate: Adam's first rate, which falls to zero along a cosine.
        context: What marks each percept with its time.
        store: Retrieves the earlier percepts.
        wager: Bets on the decision, from the LSTM's state before and after the memories.
        target: Labels the decisions that deserve a high wager.
        **components: The other arguments of `Task`. A `cascade` settles the readout.

    Example:
        >>> [response.stimulus for response in NBack(n=2).respond("ABA")]
        ['A', 'B', 'A']
    """

    supports_vmap = False
    generates_data = requires_float32 = True
    headline = ("accuracy", "late_accuracy", "interference_gap", "type2_auroc")
    test_conditions = ("test_length", "test_episodes", "stimuli", "crowded_stimuli", "match_rate", "threshold")
    memory_advice = "Make model.length or model.episodes smaller."

    @checked
    def __init__(
        self,
        n: Annotated[int, Field(ge=1, le=100)] = 2,
        updates: Count = 1500,
        episodes: Episodes = 64,
        length: Length = 10,
        test_length: Length | None = None,
        test_episodes: Episodes = 2000,
        stimuli: Stimuli = 10,
        crowded_stimuli: Stimuli = 3,
        stimulus_width: Width = 10,
        match_rate: Probability = 0.6,
        threshold: float = 0.9,
        hidden: Width = 25,
        learning_rate: Positive = 0.02,
        context: DriftingContext = DriftingContext(),
        store: Callable[[int], EpisodicStore] = partial(EpisodicStore, metric="cosine"),
        wager: Callable[[int], SecondOrderWager] | None = partial(SecondOrderWager, dropout=0.0, units=1, detach=True),
        target: WagerTarget = BeingRight(),
        **components: Any,
    ) -> None:
        super().__init__(wager=wager, target=target, **components)
        self.n, self.first_scored = n, max(n, FIRST_SCORED_INDEX)
        self.length, self.test_length = length, test_length or length
        for name in ("length", "test_length"):
            if getattr(self, name) <= self.first_scored:
                raise ValueError(f"{name}: {n}-back is scored from trial {self.first_scored + 1}, so it needs as many.")
        self.steps, self.episodes, self.test_episodes = updates, episodes, test_episodes
        self.stimuli, self.crowded_stimuli, self.stimulus_width = stimuli, crowded_stimuli, stimulus_width
        self.match_rate, self.threshold, self.learning_rate = match_rate, threshold, learning_rate
        self.context = deepcopy(context)
        self.store = store(context.dim + stimulus_width)
        self.reader = Reader(self.store.dim, hidden, self.component_config.build_cascade())
        self.build_components(self.component_config, hidden, hidden, signals=["correct"])

    @property
    def network(self) -> Reader:
        return self.reader

    def sample_percepts(self, items: Tensor) -> Tensor:
        """x = [context; stimulus], with each episode's stimuli drawn afresh."""
        episodes, trials = items.shape
        codes = torch.randn(episodes, int(items.max()) + 1, self.stimulus_width)
        stimuli = codes[torch.arange(episodes)[:, None], items]
        return torch.cat([self.context(episodes, trials).to(self.device), stimuli.to(self.device)], dim=2)

    def retrieve_memories(self, percepts: Tensor) -> tuple[Tensor, Tensor]:
        """The reader's two arguments for every trial of `percepts`: `(episode_count, trial_count, percept_size)`."""
        episodes, trials, _ = percepts.shape
        hits = self.store.causal_search(percepts, self.threshold)
        counts, rows = hits.mask.sum(2).flatten(), torch.arange(episodes * trials, device=self.device)
        memory_count = trials - 1 if uses_static_shapes(trials, self.device) else int(counts.max())
        memories = hits.ids.flatten(0, 1)[:, :memory_count].clamp(min=0).T + rows - rows % trials
        return F.embedding(torch.cat([rows[None], memories]), percepts.flatten(0, 1)), counts

    def forward(self, percepts: Tensor) -> tuple[ReaderOutput, Tensor]:
        """Decide every trial of `percepts` at once. Also returns how many memories each trial read."""
        inputs, memory_counts = self.retrieve_memories(percepts)
        return self.reader(inputs, memory_counts), memory_counts

    def compute_wager(self, output: ReaderOutput) -> Tensor:
        return self.compute_log_odds(output.to_first_order())

    def sample_batch(self) -> tuple[Tensor, Tensor, Tensor]:
        items = sequences.sample_items(self.episodes, self.length, self.n, self.stimuli, self.match_rate)
        labels = sequences.find_matches(items, self.n).flatten().long().to(self.device)
        return *self.retrieve_memories(self.sample_percepts(items)), labels

    def compute_first_order(self, network: Reader, batch: tuple[Tensor, Tensor, Tensor]) -> FirstOrderOutput:
        inputs, memory_counts, labels = batch
        logits = (output := network(inputs, memory_counts)).logits
        losses, signals = {"task_loss": F.cross_entropy(logits, labels)}, {"correct": logits.argmax(1) == labels}
        return output.to_first_order(losses=losses, signals=signals)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), self.learning_rate, fused=True)
        return attach_schedule(self, optimizer, partial(compute_cosine_factor, step_count=self.steps))

    def estimate_memory(self) -> int:
        """At worst every trial reads all before it. The LSTM keeps about ten numbers a unit for each read."""
        read_count = max(self.episodes * self.length**2, self.test_length**2)
        return super().estimate_memory() + read_count * 4 * (self.store.dim + 10 * self.reader.lstm.hidden_size)

    # Trial by trial

    def respond(self, sequence: Iterable[Hashable], seed: int = 0) -> list[Response]:
        """Answer any sequence, such as "ABACA", one trial at a time through the store.

        `seed` decides the context's drift, and the vector that stands for each different stimulus.
        """
        stimuli = sequence.tolist() if isinstance(sequence, Tensor | np.ndarray) else list(sequence)
        if not stimuli:
            return []
        numbers = {stimulus: number for number, stimulus in enumerate(dict.fromkeys(stimuli))}
        with self.use_evaluation_mode(), randomness.use_seed(seed):
            (percepts,) = self.sample_percepts(torch.tensor([[numbers[stimulus] for stimulus in stimuli]]))
            responses = []
            for stimulus, (output, recalled) in zip(stimuli, self.run_stepwise(percepts), strict=True):
                probability = float(output.logits.softmax(1)[0, 1])
                confidence = None if self.wager is None else float(self.compute_wager(output).sigmoid())
                responses.append(Response(stimulus, probability > 0.5, probability, confidence, recalled))
        return responses

    def run_stepwise(self, percepts: Tensor) -> Iterator[tuple[ReaderOutput, list[int]]]:
        """`forward` for one episode, trial by trial: search the store, decide, and then add the percept."""
        store = self.store.copy_empty()
        for percept in percepts.split(1):
            hits = store.search(percept, None, self.threshold)
            read = torch.cat([percept, store.gather(hits)["keys"][hits.mask]])
            yield self.reader(read[:, None], hits.mask.sum(1)), hits.ids[hits.mask].tolist()
            store.add(percept)

    # The paper's three tests

    def answer_items(self, items: Tensor) -> dict[str, Tensor]:
        """Columns shaped like `items`."""
        chunks = []
        for chunk in items.split(max(1, MAX_CHUNK_READS // items.shape[1] ** 2)):
            output, recalled = self(self.sample_percepts(chunk))
            columns = {"response": output.logits.argmax(1).bool(), "memories_read": recalled.short()}
            if self.wager is not None:
                columns["log_odds"] = self.compute_wager(output)
            chunks.append(columns | {"seen_before": sequences.find_repeats(chunk).flatten()})
        columns = {name: torch.cat([chunk[name] for chunk in chunks]).view(items.shape).cpu() for name in chunks[0]}
        match, trial = (
            sequences.find_matches(items, self.n),
            torch.arange(1, items.shape[1] + 1).short().expand_as(items),
        )
        return columns | {"trial": trial, "stimulus": match, "correct": columns["response"] == match}

    def test_trials(self) -> dict[str, Tensor]:
        main, crowded = (
            self.answer_items(
                sequences.sample_items(self.test_episodes, self.test_length, self.n, stimuli, self.match_rate)
            )
            for stimuli in (self.stimuli, self.crowded_stimuli)
        )
        trials = {name: column[:, self.first_scored :].flatten() for name, column in main.items()}
        if self.wager is not None:
            assert self.target is not None
            trials["deserved"] = self.target({"correct": trials["correct"].to(self.device)})
        items, lags = sequences.sample_probes(self.test_episodes, self.n)
        return trials | {
            "probes/lag": lags.short(),
            "probes/correct": self.answer_items(items)["correct"][:, -1],
            "interference/trial": main["trial"][0],
            "interference/low": main["correct"].float().mean(0),
            "interference/high": crowded["correct"].float().mean(0),
        }

    def score(self, trials: Mapping[str, np.ndarray]) -> dict[str, float]:
        return score_nback(trials, self.n)

    @classmethod
    def plots(cls, cells: Sequence["CellResults"]) -> Iterator["Plot"]:
        from .plots import plot_nback_effects  # matplotlib is slow to import

        return plot_nback_effects(cells)

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from metacog.components import EpisodicStore
from metacog.rl import Part
from metacog.rl.streams import to_indices
from metacog.tasks.sarl.learner import Learner
from metacog.tasks.sarl.minibatches import Minibatch

SelectionRule = Literal["random", "confident", "doubtful", "novel"]

CANDIDATES_PER_ENTRY = 3


def compute_spread(values: Tensor) -> Tensor:
    """The scale of a game's preferences: the mean range of `values`, of shape `(..., row_count, action_count)`."""
    return (values.amax(-1) - values.amin(-1)).mean(-1).clamp(min=1e-6)


def compute_divergence(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """The mean KL divergence from the teacher's preferences. `kl_div` has no batching rule."""
    teacher = teacher_logits.log_softmax(1)
    return (teacher.exp() / len(logits) * (teacher - logits.log_softmax(1))).sum()


NOVELTY_CHUNK_SIZE = 512  # how many candidates are searched together when a store selects novel entries


class StackedStores(nn.Module):
    """The stores of a cohort's seeds. Its state has an item for each."""

    def __init__(self, stores: Sequence[EpisodicStore]) -> None:
        super().__init__()
        self.stores = list(stores)

    def get_extra_state(self) -> list[dict[str, Any]]:
        return [store.get_extra_state() for store in self.stores]

    def set_extra_state(self, states: list[dict[str, Any]]) -> None:
        for store, state in zip(self.stores, states, strict=True):
            store.set_extra_state(state)


class Rehearsal(Part, nn.Module):
    """Stores states of finished games with the values that the Q-network gave them, and trains it to keep those.

    An update costs the same after any number of games. A subclass changes what is stored with `create_entries`, and
    how it is used with `sample_rows` and `compute_loss`. `Continual` supplies every argument, and describes them.
    """

    fields: ClassVar[tuple[str, ...]] = ("state", "values", "spread")

    def __init__(
        self, *, agent: Learner, store: EpisodicStore, keep: SelectionRule, batch: int, temperature: float
    ) -> None:
        super().__init__()
        self.store: EpisodicStore | StackedStores = store
        self.keep, self.batch_size, self.temperature = keep, batch, temperature
        self.states_per_entry = self.count_entry_states(agent)
        min_capacity = len(agent.games) * self.states_per_entry
        if store.capacity is None or store.capacity < min_capacity:
            raise ValueError(f"store: needs a capacity of at least {min_capacity}, to share among the games.")
        self.entries_per_game = store.capacity // min_capacity
        self.columns: dict[str, Tensor] = {}
        """The stores' `fields` and their `size` on the device, each with a leading dimension for the seed."""

    def count_entry_states(self, agent: Learner) -> int:
        return 1

    def create_entries(self, agent: Learner, indices: Tensor, values: Tensor) -> dict[str, Tensor]:
        """The `fields` of each seed's candidates, from their `indices` in the replay buffer and their Q-values."""
        spread = compute_spread(values)[:, None].expand(indices.shape)
        return {"state": agent.actor.replay.read_column("state", indices), "values": values, "spread": spread}

    def count_draws(self, agent: Learner, update_count: int) -> int:
        """The random numbers that `sample_rows` needs for each seed."""
        return update_count * self.batch_size

    def sample_rows(self, agent: Learner, uniforms: Tensor) -> Sequence[Tensor]:
        """What several updates rehearse, as tensors of shape `(seed_count, row_count, ...)`."""
        states, values, spread = self.read_entries(uniforms)
        return agent.actor.replay.unpack_states(states), values, self.temperature * spread[..., None]

    def extend_minibatches(self, agent: Learner, minibatches: list[Minibatch], uniforms: Tensor) -> list[Minibatch]:
        """Give each of a round's `minibatches` its share of `sample_rows`, unless there are no `uniforms`."""
        if not uniforms.numel():
            return minibatches
        columns = (column.tensor_split(len(minibatches), 1) for column in self.sample_rows(agent, uniforms))
        return [batch._replace(rehearsed=tuple(rows)) for batch, *rows in zip(minibatches, *columns, strict=True)]

    def compute_loss(self, agent: Learner, batch: Minibatch, weight: float) -> Tensor | None:
        """For one seed. `batch.rehearsed` has one update's share of `sample_rows`, or nothing if `weight` is 0."""
        if not weight:
            return None
        states, values, scale = batch.rehearsed
        return weight * compute_divergence(agent.q(states) / scale, values / scale)

    def list_stores(self) -> list[EpisodicStore]:
        return self.store.stores if isinstance(self.store, StackedStores) else [self.store]

    def copy_to_device(self, device: torch.device) -> None:
        """Set `columns`, after the stores have changed."""
        if entries := [store.get(store.ids, *self.fields) for store in self.list_stores() if len(store)]:
            columns = {name: pad_sequence([entry[name] for entry in entries], batch_first=True) for name in self.fields}
            columns["size"] = torch.tensor([[len(store)] for store in self.list_stores()])
            self.columns = {name: column.to(device) for name, column in columns.items()}

    def read_entries(self, uniforms: Tensor) -> list[Tensor]:
        """The `fields` of an entry for each of `uniforms`, which have the shape `(seed_count, row_count)`."""
        seeds = torch.arange(len(uniforms), device=uniforms.device)[:, None]
        indices = to_indices(uniforms, self.columns["size"])
        return [self.columns[name][seeds, indices] for name in self.fields]

    def store_states(self, agent: Learner) -> None:
        """Add a share of each seed's store from its replay buffer."""

        def describe_states(states: Tensor) -> dict[str, Tensor]:
            result = agent.q.forward_features(states)
            output = agent.to_first_order(agent.q, result)
            log_odds = agent.compute_log_odds(output) if agent.wager else 0 * result.values[:, 0]
            return {"keys": result.hidden, "values": result.values, "confidence": log_odds}

        replay = agent.actor.replay
        uniforms = agent.actor.streams.draw_uniforms(int(replay.count_segments(max(1, self.states_per_entry - 1))))
        order = uniforms.argsort(dim=1, stable=True)[:, : CANDIDATES_PER_ENTRY * self.entries_per_game]
        indices = replay.first_index + order
        chunks = [
            agent.map_seeds(describe_states, "q", replay.unpack_states(replay.read_column("state", chunk))).values()
            for chunk in indices.split(NOVELTY_CHUNK_SIZE, dim=1)
        ]
        # A diverged seed must not stop its cohort, and a store refuses keys that are not finite, or zero for a cosine.
        keys, values, confidence = (torch.cat(part, dim=1).nan_to_num_(1, 1, 1) for part in zip(*chunks, strict=True))
        candidates = {"keys": keys} | self.create_entries(agent, indices, values)
        for seed, store in enumerate(self.list_stores()):
            priorities = self.compute_priorities(keys[seed].cpu(), confidence[seed].cpu())
            selected = priorities.argsort(descending=True, stable=True)[: self.entries_per_game]
            entries = {name: column[seed].cpu()[selected] for name, column in candidates.items()}
            store.add(**agent.trainer.strategy.broadcast(entries))  # every rank rehearses the same entries
        self.copy_to_device(agent.device)

    def compute_priorities(self, keys: Tensor, confidence: Tensor) -> Tensor:
        """Candidates come in a random order, which breaks ties."""
        if self.keep != "novel":
            return confidence * {"random": 0, "confident": 1, "doubtful": -1}[self.keep]
        earlier, novelty = self.list_stores()[0].copy_empty(), []
        # The first chunk has nothing to be compared with and is always kept, so it must not fill the game's share.
        chunk_size = (
            NOVELTY_CHUNK_SIZE if self.entries_per_game > NOVELTY_CHUNK_SIZE else max(1, self.entries_per_game // 2)
        )
        for chunk in keys.split(chunk_size):
            nearest = earlier.search(chunk, 1)
            distance = -nearest.scores if earlier.metric == "cosine" else nearest.scores
            novelty.append(distance.masked_fill(~nearest.mask, torch.inf)[:, 0])
            earlier.add(chunk)
        return torch.cat(novelty)

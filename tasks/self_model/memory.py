"""Long-term memory: each agent's past events, in categories whose weights decay unless they are recalled."""

from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from metacog.components import Categoriser, EpisodicStore, Forgetting, Hits
from metacog.components.categoriser import NOVEL

Reconsolidation = Literal["recalled", "category", "none"]

RECALL_COUNT, TRUST_DECAY, SURPRISE_RATE = 8, 0.25, 0.3


class MemorySummary(NamedTuple):
    """Records and weights, as `(agents, records)`, and the categories' labels, as `(agents, categories)`."""

    records: dict[str, Tensor]
    weights: Tensor
    strengths: Tensor
    """Weight × trust."""
    labels: dict[str, Tensor]
    label_mask: Tensor


class Autobiography(nn.Module):
    """All the agents' records, in one store on the CPU. `ids` has a row for each agent, who sees no other's.

    An event leaves two records, keyed by the states at its start and its end. A category is nothing but its
    members, so it goes when they do. The last two are always empty: `NOVEL` indexes a label of zeros.
    The hidden cost is the realised one less the intrinsic, which the planner would otherwise count twice.
    """

    ids: Tensor
    events: int

    def __init__(
        self,
        agents: int,
        width: int,
        plan_shape: tuple[int, int],
        capacity: int,
        forgetting: Forgetting | None,
        categoriser: Categoriser,
        reconsolidation: Reconsolidation,
        surprise: float | None,
        grounded: bool,
    ) -> None:
        super().__init__()
        self.capacity, self.forgetting, self.categoriser = capacity, forgetting, categoriser
        self.reconsolidation, self.surprise = reconsolidation, surprise
        self.cost_field = "hidden_cost" if grounded else "planned_cost"
        fields: dict[str, Any] = {"plan": (torch.float32, plan_shape), "is_start": torch.bool}
        fields |= dict.fromkeys(("predicted", "outcome"), (torch.float32, width))
        fields |= dict.fromkeys(("planned_cost", "realised_cost", "hidden_cost", "trust", "surprise"), torch.float32)
        fields |= {"event": torch.int64, "refreshed": torch.float64, "category": torch.int64}
        self.store = EpisodicStore(width, fields=fields)
        self.set_extra_state({"ids": torch.empty(agents, 0, dtype=torch.int64), "events": 0})

    @cached_property
    def summary(self) -> MemorySummary:
        names = "keys", self.cost_field, "surprise", "trust", "refreshed", "category", "is_start"
        records = self.store.get(self.ids, *names)
        ages = (self.events - records["refreshed"]).float().clamp(min=1)
        weights = torch.ones_like(ages) if self.forgetting is None else self.forgetting(ages)
        strengths = (weights * records["trust"]).clamp(min=1e-30)
        means = compute_category_means([records[name] for name in names[:3]], records["category"], strengths)
        label_mask = torch.zeros_like(means[1], dtype=torch.bool).scatter_(1, records["category"], True)
        return MemorySummary(
            records, weights, strengths, dict(zip(("state", "cost", "surprise"), means, strict=True)), label_mask
        )

    def classify_states(self, states: Tensor) -> Tensor:
        """The categories of `(agents, states, width)`."""
        labels, label_mask = self.summary.labels["state"], self.summary.label_mask
        return self.categoriser(states, labels.to(states.device), label_mask.to(states.device))

    def get_remembered_cost(self, states: Tensor) -> Tensor:
        """C*: the cost in each state's label, or zero."""
        costs = self.summary.labels["cost"].to(states.device)
        return costs.gather(1, self.classify_states(states) % costs.shape[1])

    def recall_records(self, category: Tensor) -> Hits:
        """Starts of events in each agent's category, drawn by their strength. It is their score."""
        records, strengths = self.summary.records, self.summary.strengths
        probabilities = strengths * (records["is_start"] & (records["category"] == category.cpu()[:, None]))
        probabilities = torch.cat([probabilities, ~probabilities.any(1, keepdim=True)], dim=1)  # last is padding
        drawn = torch.multinomial(probabilities, RECALL_COUNT, replacement=True)
        ids = torch.cat([self.ids, torch.full((len(drawn), 1), -1)], dim=1).gather(1, drawn)
        return Hits(
            *(part.to(category.device) for part in (ids, probabilities.gather(1, drawn) * (ids >= 0), ids >= 0))
        )

    def write_event(self, start: Tensor, end: Tensor, **event: Tensor) -> None:
        """Store one event for each agent. `event` has its plan, its prediction and its costs."""
        states, event = torch.stack([start, end], dim=1), {name: value.cpu() for name, value in event.items()}
        categories = self.assign_categories(states).cpu()
        surprise, is_distrusted = self.update_trust(categories[:, 1], event[self.cost_field])
        self.reconsolidate_category(categories[:, 0])
        self.reconsolidate_category(
            categories[:, 1].masked_fill(is_distrusted | (categories[:, 0] == categories[:, 1]), NOVEL)
        )
        own = {
            "category": categories,
            "is_start": torch.tensor([True, False]).expand_as(categories),
            "surprise": surprise.gather(1, categories),
        }
        shared = {name: value.repeat_interleave(2, dim=0) for name, value in (event | {"outcome": end}).items()}
        shared |= {name: value.flatten() for name, value in own.items()}
        self.evict_weakest(2)
        ids = self.store.add(states.flatten(0, 1), **shared, trust=1, event=self.events, refreshed=self.events)
        self.set_extra_state({"ids": torch.cat([self.ids, ids.view(-1, 2)], dim=1), "events": self.events + 1})

    def assign_categories(self, states: Tensor) -> Tensor:
        """A novel state founds a category, which the next one may join."""
        labels, label_mask = (
            part.to(states.device, copy=True) for part in (self.summary.labels["state"], self.summary.label_mask)
        )
        agents, categories = torch.arange(len(states), device=states.device), []
        for state in states.unbind(1):
            category = self.categoriser(state[:, None], labels, label_mask)[:, 0]
            novel = category == NOVEL
            categories.append(category := label_mask.byte().argmin(1).where(novel, category))
            labels[agents[novel], category[novel]], label_mask[agents, category] = state[novel], True
        return torch.stack(categories, dim=1)

    def update_trust(self, category: Tensor, cost: Tensor) -> tuple[Tensor, Tensor]:
        """Multiply the trust of a category's members by `TRUST_DECAY` when its running cost error exceeds `surprise`.

        Returns every category's running error, and a mask of the agents whose trust was lowered.
        """
        (records, _, _, labels, label_mask), indices = self.summary, (torch.arange(len(category)), category)
        surprise = labels["surprise"].clone()
        error = surprise[indices].lerp(cost - labels["cost"][indices], SURPRISE_RATE) * label_mask[indices]
        is_distrusted = error.abs() > (self.surprise or torch.inf)
        surprise[indices] = error.masked_fill(is_distrusted, 0)
        members = agents, _ = (records["category"] == category[:, None]).nonzero(as_tuple=True)
        trust = records["trust"][members] * TRUST_DECAY ** is_distrusted[agents]
        self.store.update(self.ids[members], trust=trust, surprise=surprise[indices][agents])
        return surprise, is_distrusted

    def reconsolidate_category(self, category: Tensor) -> None:
        """Recalled members' weights are divided by their greatest, and decay from there."""
        if self.forgetting is None or self.reconsolidation == "none" or not self.events:
            return
        weights = self.summary.weights * (self.summary.records["category"] == category[:, None])
        if self.reconsolidation == "recalled":
            probabilities = RECALL_COUNT * weights / weights.sum(1, keepdim=True).clamp(min=RECALL_COUNT)
            weights = weights * (torch.rand_like(weights) < probabilities)
        recalled = weights > 0
        ages = self.forgetting.compute_age((weights / weights.amax(1, keepdim=True))[recalled])
        # The paper rescales as the new record is written, so that the strongest are level with it.
        self.store.update(self.ids[recalled], refreshed=self.events + 1 - ages.double())

    def evict_weakest(self, count: int) -> None:
        if (excess := self.ids.shape[1] + count - self.capacity) > 0:
            weakest = self.summary.strengths.topk(excess, largest=False).indices
            self.store.remove(self.ids.gather(1, weakest))
            is_kept = torch.ones_like(self.ids, dtype=torch.bool).scatter_(1, weakest, False)
            self.ids = self.ids[is_kept].view(len(is_kept), -1)

    def labels(self, agent: int) -> dict[str, Tensor]:
        """One agent's categories, each with the weighted mean of its members' state, prediction, plan and cost."""
        records, own = self.store.get(self.ids[agent : agent + 1]), slice(agent, agent + 1)
        columns = {"state": "keys", "predicted": "predicted", "plan": "plan", "cost": self.cost_field}
        values = [records[field] for field in columns.values()]
        means = compute_category_means(values, records["category"], self.summary.strengths[own])
        categories = records["category"].unique()
        return {"category": categories} | {name: mean[0, categories] for name, mean in zip(columns, means, strict=True)}

    def rotate_memories(self) -> None:
        """Each agent gets the memories of the one before it."""
        self.set_extra_state({"ids": self.ids.roll(1, dims=0), "events": self.events})

    def get_extra_state(self) -> dict[str, Any]:
        return {"ids": self.ids, "events": self.events}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.ids = state["ids"].cpu()
        self.events = state["events"]
        vars(self).pop("summary", None)


def compute_category_means(columns: list[Tensor], categories: Tensor, strengths: Tensor) -> list[Tensor]:
    """Weighted means of `(agents, records, ...)` as `(agents, categories, ...)`. The last two categories are empty."""
    agents, count = len(categories), (int(categories.max()) if categories.numel() else -1) + 3
    groups = (categories + count * torch.arange(agents)[:, None]).flatten()
    shares = strengths.flatten() / torch.bincount(groups, strengths.flatten(), agents * count)[groups]
    means = []
    for column in columns:
        weighted = column.flatten(0, 1) * shares.view(-1, *[1] * (column.dim() - 2))
        totals = column.new_zeros(agents * count, *column.shape[2:]).index_add_(0, groups, weighted)
        means.append(totals.unflatten(0, (agents, count)))
    return means

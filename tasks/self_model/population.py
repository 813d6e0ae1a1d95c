"""Agents with one JEPA between them, and a memory and a cost each. They all take each step together."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from metacog.components import Hits, PersonalisedCost

from .jepa import Jepa
from .memory import Autobiography
from .world import World

REFINEMENTS = (0.2, 0.1)


class Decision(NamedTuple):
    """A row for each agent. `predicted` is where it expects this event to end."""

    state: Tensor
    category: Tensor
    memories: Hits
    plan: Tensor
    predicted: Tensor
    costs: dict[str, Tensor]


class Population(nn.Module):
    def __init__(
        self,
        jepa: Jepa,
        memory: Autobiography,
        cost: PersonalisedCost,
        world: type[World],
        plans: int,
        remembers_plans: bool,
    ) -> None:
        super().__init__()
        self.jepa, self.memory, self.cost = jepa, memory, cost
        self.steps, self.effort, self.plans, self.remembers_plans = world.steps, world.effort, plans, remembers_plans

    def to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=self.jepa.costs.mean.device)

    @torch.no_grad()
    def choose_plans(self, observations: np.ndarray) -> Decision:
        """Recall, and then plan by iteration: the best of random and remembered plans, refined twice."""
        state = self.jepa.encode_observations(self.to_tensor(observations))
        category = self.memory.classify_states(state[:, None])[:, 0]
        memories = self.memory.recall_records(category)
        past, has_memories = self.memory.store.gather(memories), memories.mask[:, 0]
        records = self.jepa.build_record(
            past["keys"], past["plan"][:, :, : self.steps], past["predicted"], past["outcome"]
        )
        z = self.jepa.compute_z(records, has_memories)
        plans = 2 * torch.rand(len(state), self.plans, *past["plan"].shape[2:], device=state.device) - 1
        plans[:, ::2] = plans[:, ::2, :1].clone()  # independent actions cancel out, and seldom reach far
        if self.remembers_plans:
            plans[has_memories, : past["plan"].shape[1]] = past["plan"][has_memories]
        best = self.select_best_plan(state, plans, z)
        for spread in REFINEMENTS:
            plans = best[0][:, None] + spread * torch.randn_like(plans[:, : self.plans // 2])
            best = self.select_best_plan(state, torch.cat([best[0][:, None], plans.clamp(-1, 1)], dim=1), z)
        return Decision(state, category, memories, *best)

    def select_best_plan(self, state: Tensor, plans: Tensor, z: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Of `(agents, plans, steps, width)`, the one with the least mean cost over the events that it covers."""
        state, z = (part[:, None].expand(-1, plans.shape[1], -1) for part in (state, z))
        ends = self.jepa.predict_states(state, plans, z)[:, :, self.steps - 1 :: self.steps]
        terms = self.cost(*self.compute_cost_inputs(ends.flatten(1, 2)))
        costs = {name: term.view(ends.shape[:3]).mean(2) for name, term in terms.items()}
        costs["effort"] = self.effort * plans.square().sum((2, 3)) / ends.shape[2]
        chosen = torch.arange(len(plans)), torch.stack(list(costs.values())).sum(0).argmin(1)
        return plans[chosen], ends[:, :, 0][chosen], {name: cost[chosen] for name, cost in costs.items()}

    def compute_cost_inputs(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return states, self.jepa.compute_intrinsic_cost(states), self.memory.get_remembered_cost(states)

    def run_frozen_event(self, world: World) -> tuple[Decision, np.ndarray, np.ndarray]:
        """One event without learning. Returns the decision, the last observations and the realised costs."""
        decision = self.choose_plans(world.begin_event())
        return decision, *world.apply_actions(decision.plan[:, : self.steps].cpu().numpy())

    @torch.no_grad()
    def run_event(self, world: World) -> Tensor:
        """One event, which updates the costs and is stored. Returns its realised costs."""
        decision, observations, costs = self.run_frozen_event(world)
        end, realised = (
            self.jepa.encode_observations(self.to_tensor(observations)),
            self.jepa.costs(self.to_tensor(costs)),
        )
        states, intrinsic, remembered = self.compute_cost_inputs(end[:, None])  # before the event is among the memories
        self.cost.update_weights(states, intrinsic, remembered, realised[:, None])
        self.memory.write_event(
            decision.state,
            end,
            plan=decision.plan,
            predicted=self.predict_without_z(decision),
            planned_cost=torch.stack([cost for name, cost in decision.costs.items() if name != "effort"]).sum(0),
            realised_cost=realised,
            hidden_cost=realised - intrinsic[:, 0],
        )
        return self.to_tensor(costs)

    def predict_without_z(self, decision: Decision) -> Tensor:
        """The prediction with z = 0."""
        return self.jepa.predict_states(decision.state, decision.plan[:, : self.steps])[:, -1]

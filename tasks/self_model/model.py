from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from copy import deepcopy
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from pydantic import Field
from torch import Tensor, nn

from metacog.components import Categoriser, Forgetting, PersonalisedCost, checked
from metacog.components.arguments import Count, Positive, Width
from metacog.components.categoriser import NOVEL
from metacog.randomness import GeneratorFactory
from metacog.rl.resumable import RESTART_NOTE
from metacog.schedules import attach_schedule, compute_cosine_factor
from metacog.step import FirstOrderOutput
from metacog.task import Task

from . import crossroads, protocol, scores
from .crossroads import Crossroads
from .jepa import Jepa, Source
from .memory import RECALL_COUNT, Autobiography, Reconsolidation
from .population import Population
from .world import RANDOM_EPISODE_LENGTH, RANDOM_STEP_COUNT, GymWorld, World

if TYPE_CHECKING:
    from metacog.report.plotting import Plot
    from metacog.storage.results import CellResults

GROUP_SIZE, WAGER_TEST_GROUPS = RECALL_COUNT + 1, 200
LAYOUT, LIFETIME, RANDOM_EVENTS, HALFWAY, TESTING = range(5)  # random streams


class Explanation(NamedTuple):
    """Why an agent would take `plan`. A category is None if the state is like none that the agent knows."""

    plan: np.ndarray
    category: int | None
    memories: pd.DataFrame
    expected_category: int | None
    costs: dict[str, float]


class SelfModel(Task):
    """Clones that act in one world, and come to differ through their memories (Jiang & Luo, 2024).

    A JEPA is trained on random events and frozen. Each agent then lives with a memory and a cost of its own.

    Args:
        env: Crossroads, or the id of a Gymnasium environment with continuous actions.
        agents: How many clones there are.
        updates: Batches of random events that the JEPA is trained on.
        events: The length of a life.
        groups: Groups of nine events in a batch.
        width: The dimensions of a state.
        hidden: The units in each hidden layer.
        learning_rate: Adam's first rate, which falls to zero along a cosine.
        z: Where the predictor's z comes from: recalled memories; the paper's, which lack their outcomes;
            inference in training and chance in planning, as in the original JEPA; or nowhere.
        horizon: How many events a plan covers. Only the first is carried out.
        hold: Steps of a Gymnasium environment for which an action is held.
        episode_cap: The steps after which its episodes are cut off.
        plans: Plans tried in the first round. Each of the two refinements tries half as many.
        remembers_plans: Whether eight of them are recalled ones.
        capacity: The most records that an agent keeps. An event leaves two, and the weakest are evicted.
        reconsolidation: What is refreshed: a few recalled members of a category, or all as in the paper.
        grounded: Labels average what events did cost beyond the intrinsic cost, and not what they were expected to.
        surprise: The running error in a category's cost beyond which its members lose trust.
        forgetting: How memories fade.
        categoriser: Which category a state belongs to.
        cost: What the planner minimises, besides effort.
        **components: The arguments of `Task`. A `cascade` settles the predictor, and a `wager` bets that its error
            will be below the median. They are trained with the JEPA.

    Example:
        >>> SelfModel(agents=2).live(events=3).shape
        torch.Size([3, 2])
    """

    supports_vmap = False
    generates_data = requires_float32 = True
    headline = ("icc", "retest", "cost", "perseveration", "return")
    test_conditions = ("env", "episode_cap", "plans", "remembers_plans")
    memory_advice = "Make model.agents, model.plans or model.capacity smaller."

    @checked
    def __init__(
        self,
        env: str = crossroads.ID,
        agents: Annotated[int, Field(ge=1, le=10_000)] = 24,
        updates: Count = 2500,
        events: Annotated[int, Field(ge=2)] = 240,
        groups: Annotated[int, Field(ge=1, le=10_000)] = 21,
        width: Annotated[int, Field(ge=2, le=256)] = 12,
        hidden: Width = 64,
        learning_rate: Positive = 0.005,
        z: Source = "memory",
        horizon: Annotated[int, Field(ge=1, le=100)] = 1,
        hold: Annotated[int, Field(ge=1, le=100)] = 1,
        episode_cap: Count = 1000,
        plans: Annotated[int, Field(ge=2 * RECALL_COUNT, le=100_000)] = 64,
        remembers_plans: bool = True,
        capacity: Annotated[int, Field(ge=4)] = 1000,
        reconsolidation: Reconsolidation = "recalled",
        grounded: bool = True,
        surprise: Positive | None = 0.45,
        forgetting: Forgetting | None = Forgetting(),
        categoriser: Categoriser = Categoriser(),
        cost: Callable[[int], PersonalisedCost] = PersonalisedCost,
        **components: Any,
    ) -> None:
        super().__init__(**components)
        if env == crossroads.ID and (horizon, hold) != (1, 1):
            raise ValueError("horizon: a Crossroads episode is one event, so horizon and hold must be 1.")
        self.env, self.agents, self.hold, self.episode_cap = env, agents, hold, episode_cap
        self.updates, self.events, self.steps = updates, events, updates + events
        self.groups, self.learning_rate = groups, learning_rate
        self.generator = GeneratorFactory()
        (world := self.create_world(LIFETIME)).close()
        cascade = self.component_config.build_cascade()
        jepa = Jepa(world.observation_width, world.steps, world.action_width, width, hidden, z, cascade)
        plan_shape, parts = (horizon * world.steps, world.action_width), deepcopy((forgetting, categoriser))
        memory = Autobiography(agents, width, plan_shape, capacity, *parts, reconsolidation, surprise, grounded)
        self.population = Population(jepa, memory, cost(width), type(world), plans, remembers_plans)
        self.halfway = nn.Buffer(torch.zeros(agents, crossroads.KIND_COUNT, protocol.PROBE_COUNT, dtype=torch.int64))
        values_per_agent = plans * plan_shape[0] * hidden + min(capacity, 4 * events) * 4 * width
        self.value_count = (
            agents * values_per_agent + RANDOM_STEP_COUNT * RANDOM_EPISODE_LENGTH * world.observation_width
        )
        self.build_components(self.component_config, width, 2 * width, signals=("value_error", "correct"))
        self.accumulation_index, self.realised_cost = 0, torch.zeros(())

    @property
    def network(self) -> Jepa:
        return self.population.jepa

    def forward(self, observations: Tensor) -> Tensor:
        """The states of `observations`, with shape `(row_count, width)`."""
        return self.network.encode_observations(observations)

    def sample_batch(self) -> list[Tensor]:
        stream = (self.global_step, self.accumulation_index)[: 1 + bool(self.accumulation_index)]
        rng = (
            self.generator(RANDOM_EVENTS, *stream)
            if self.training
            else np.random.default_rng(int(torch.randint(2**31, ())))
        )
        return self.sample_events(self.world, self.groups, rng)

    def compute_first_order(self, network: Jepa, batch: list[Tensor]) -> FirstOrderOutput:
        return network(*batch, group_size=GROUP_SIZE)

    def training_step(self, batch: int) -> Tensor:
        """`updates` steps train the JEPA. Each later one is an event, in which no weight changes."""
        self.accumulation_index = batch % self.trainer.accumulate_grad_batches
        if self.global_step < self.updates:
            return super().training_step(batch)
        if not self.accumulation_index:
            self.realised_cost = self.population.run_event(self.world).mean()
            if self.population.memory.events == self.events // 2 and self.env == crossroads.ID:
                with self.use_evaluation_mode():
                    self.halfway.copy_(protocol.run_probes(self.population, self.create_world(HALFWAY))["choice"])
        leaf = self.realised_cost.requires_grad_()  # so no weight has a gradient
        return self.finish_step({"realised_cost": leaf[None]})

    def on_train_start(self) -> None:
        """Standardise a Gymnasium environment's observations and costs. Those of Crossroads need no scaling."""
        if self.global_step == 0 and self.env != crossroads.ID and not self.init_from:
            observations, _, costs = self.sample_events(self.world, 1000, self.generator(RANDOM_EVENTS, 0))
            self.network.observations.fit_moments(observations.flatten(0, 1))
            self.network.costs.fit_moments(costs)

    def configure_optimizers(self) -> Any:
        weights = [weight for module in self.get_students() for weight in module.parameters()]
        optimizer = torch.optim.Adam(weights, self.learning_rate, fused=True)
        return attach_schedule(self, optimizer, lambda step: compute_cosine_factor(step, self.updates))

    def teardown(self, stage: str) -> None:
        if self.env != crossroads.ID and (world := vars(self).pop("world", None)):
            world.close()

    def estimate_memory(self) -> int:
        return super().estimate_memory() + 16 * self.value_count

    # Worlds

    def create_world(self, *stream: int) -> Any:
        if self.env == crossroads.ID:
            return Crossroads(self.agents, self.generator(LAYOUT), self.generator(*stream))
        return GymWorld(self.env, self.agents, self.hold, self.episode_cap, self.generator(*stream))

    @cached_property
    def world(self) -> World:
        """Created on first use, so that a loaded population continues with the same layout and new random draws."""
        return self.create_world(LIFETIME, self.population.memory.events)

    def sample_events(self, world: World, group_count: int, rng: np.random.Generator) -> list[Tensor]:
        return list(map(self.population.to_tensor, world.sample_random_events(group_count, GROUP_SIZE, rng)))

    def get_resume_state(self) -> dict[str, Any]:
        return {"world_state": self.world.state_dict()}

    def set_resume_state(self, state: dict[str, Any]) -> None:
        self.teardown("fit")
        self.world = self.create_world(LIFETIME, 0 if "world_state" in state else self.population.memory.events)
        if not ("world_state" in state and self.world.load_state_dict(state["world_state"])):
            self.add_note(RESTART_NOTE)

    # For a trained population

    def live(self, events: int) -> Tensor:
        """Run more events, with learning. Returns the realised costs, as `(events, agents)`."""
        return torch.stack([self.population.run_event(self.world) for _ in range(events)])

    def explain(self, observation: Any, agent: int = 0) -> Explanation:
        """What one agent would do on seeing this, what it recalled, and each term of the cost that it expects."""
        observed, memory = np.ravel(observation), self.population.memory
        if observed.size != self.world.observation_width or not np.isfinite(observed).all():
            raise ValueError(f"observation: must be {self.world.observation_width} finite numbers.")
        if not 0 <= agent < self.agents:
            raise ValueError(f"agent: there are agents 0 to {self.agents - 1}, and no {agent}.")
        decision = self.population.choose_plans(np.tile(observed, (self.agents, 1)))
        ids, strengths, is_recalled = (part[agent].cpu() for part in decision.memories)
        columns = memory.store.get(ids[is_recalled], "event", "plan", "planned_cost", "realised_cost", "trust")
        columns |= {"id": ids[is_recalled], "strength": strengths[is_recalled]}
        memories = pd.DataFrame({name: column.tolist() for name, column in columns.items()}).set_index("id")
        category, expected = (
            None if (number := int(categories[agent])) == NOVEL else number
            for categories in (decision.category, memory.classify_states(decision.predicted[:, None]))
        )
        costs = {name: float(cost[agent]) for name, cost in decision.costs.items()}
        return Explanation(decision.plan[agent].cpu().numpy(), category, memories, expected, costs)

    # Testing

    def test_trials(self) -> dict[str, Tensor]:
        agents, rng = self.population, self.generator(TESTING)
        with ExitStack() as stack:
            world_count = 4 if self.env == crossroads.ID else 2
            worlds = [stack.enter_context(closing(self.create_world(TESTING, index))) for index in range(world_count)]
            trials = protocol.measure_jepa_states(agents.jepa, worlds[0], rng) | protocol.export_memories(agents)
            if self.env == crossroads.ID:
                trials |= protocol.run_crossroads_tests(agents, worlds, self.events, self.halfway)
            else:
                trials["episodes/return"] = protocol.play_episodes(agents, worlds[0], rng)
                trials["episodes/random_return"] = protocol.play_episodes(None, worlds[1], rng)
            if self.wager is not None:
                trials |= self.compute_trials(self.sample_events(worlds[0], WAGER_TEST_GROUPS, rng))
                trials["small_error"] = trials.pop("correct")
        return trials

    def score(self, trials: Mapping[str, np.ndarray]) -> dict[str, float]:
        return scores.score_population(trials)

    @classmethod
    def plots(cls, cells: Sequence["CellResults"]) -> Iterator["Plot"]:
        from .plots import plot_portraits  # matplotlib is slow to import

        return plot_portraits(cells)

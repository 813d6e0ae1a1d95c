"""The tests of a population. Each works on a copy, and leaves the agents as they were."""

from copy import deepcopy

import numpy as np
import torch
from torch import Tensor

from .crossroads import KIND_COUNT, POSITION, A, Crossroads
from .jepa import Jepa, compute_energy
from .population import Population
from .world import GymWorld, World

PROBE_COUNT, WITHHELD_KIND_COUNT, REVERSAL_EVENTS, TEST_EVENT_COUNT = 8, 3, 90, 2000


@torch.no_grad()
def run_probes(agents: Population, world: Crossroads) -> dict[str, Tensor]:
    """With learning frozen, fresh events of every kind. Columns are `(agents, kinds, probes)`."""
    world, rows = deepcopy(world), []
    for kind in np.arange(KIND_COUNT).repeat(PROBE_COUNT).tolist():
        world.active_kinds = [kind]
        decision, observations, _ = agents.run_frozen_event(world)
        end, route = agents.jepa.encode_observations(agents.to_tensor(observations)), np.stack(world.route)
        row = {
            "agent": np.arange(world.agents),
            "kind": world.kind,
            "choice": world.get_choices(),
            "cost": world.compute_expected_costs() + decision.costs["effort"].cpu().numpy(),
            "error": compute_energy(decision.predicted, end).cpu(),
            "unaided_error": compute_energy(agents.predict_without_z(decision), end).cpu(),
        }
        rows.append(row | {f"{axis}{step}": at[:, i] for step, at in enumerate(route) for i, axis in enumerate("xy")})
    columns = {name: torch.from_numpy(np.stack([row[name] for row in rows], axis=1)) for name in rows[0]}
    return {name: column.unflatten(1, (KIND_COUNT, PROBE_COUNT)) for name, column in columns.items()}


def run_crossroads_tests(
    agents: Population, worlds: list[Crossroads], events: int, halfway: Tensor
) -> dict[str, Tensor]:
    """`worlds` are four with the same layout, each with its own generator."""
    baseline, swap, withholding, reversal = worlds
    swapped, withheld_population, reversal_population = (deepcopy(agents) for _ in range(3))
    swapped.memory.rotate_memories()
    withholding.active_kinds = list(range(WITHHELD_KIND_COUNT, KIND_COUNT))
    for _ in range(events):
        withheld_population.run_event(withholding)
    reversal.penalised_choices.append(A)
    for _ in range(REVERSAL_EVENTS):
        reversal_population.run_event(reversal)
    columns = run_probes(agents, baseline) | {
        "halfway_choice": halfway,
        "swapped_choice": run_probes(swapped, swap)["choice"],
        "withheld_choice": run_probes(withheld_population, withholding)["choice"],
        "reversed_choice": run_probes(reversal_population, reversal)["choice"],
    }
    return {f"probes/{name}": column.flatten() for name, column in columns.items()}


def play_episodes(agents: Population | None, world: GymWorld, rng: np.random.Generator) -> Tensor:
    """One episode each, with learning frozen; without agents, of random actions."""
    returns = np.zeros(len(world.envs))
    while (playing := world.episodes == 0).any():
        *_, costs = (
            agents.run_frozen_event(world)
            if agents
            else world.apply_actions(rng.uniform(-1, 1, (len(returns), world.action_width)))
        )
        returns -= playing * costs
    return torch.from_numpy(returns)


def measure_jepa_states(jepa: Jepa, world: World, rng: np.random.Generator) -> dict[str, Tensor]:
    """What can be decoded from the states, on fresh random events."""
    observations, _, costs = world.sample_random_events(TEST_EVENT_COUNT, 1, rng)
    ends = torch.from_numpy(observations[:, -1])
    states = jepa.encode_observations(ends.to(jepa.costs.mean.device))
    cost_error = jepa.compute_intrinsic_cost(states) - jepa.costs(torch.from_numpy(costs).to(states))
    measures = {
        "latent_std": states.std(0).mean(),
        "cost_r2": 1 - (cost_error * jepa.costs.scale).square().mean() / costs.var(),
    }
    if isinstance(world, Crossroads):
        kinds = torch.eye(KIND_COUNT)[ends[:, :KIND_COUNT].argmax(1)]  # the cue is ten standard deviations of its noise
        measures |= {
            "kind_r2": compute_linear_r2(states.cpu(), kinds),
            "position_r2": compute_linear_r2(states.cpu(), ends[POSITION]),
        }
    return {f"jepa/{name}": measure.nan_to_num(0, 0, 0)[None] for name, measure in measures.items()}


def compute_linear_r2(states: Tensor, measures: Tensor) -> Tensor:
    states, measures = (part.double() - part.mean(0) for part in (states.nan_to_num(), measures))
    return 1 - (states @ (torch.linalg.pinv(states) @ measures) - measures).square().sum() / measures.square().sum()


def export_memories(agents: Population) -> dict[str, Tensor]:
    """The first agent's records, with their states in the plane where they vary most; and each agent's categories."""
    memory = agents.memory
    records = memory.store.get(memory.ids[0])
    states = (records["keys"] - records["keys"].mean(0)).double()
    y, x = (states @ torch.linalg.eigh(states.T @ states).eigenvectors[:, -2:]).float().T
    columns = {name: records[name] for name in ("event", "category", "is_start", "trust")}
    columns |= {"weight": memory.summary.weights[0], "x": x, "y": y}
    return {f"memories/{name}": column for name, column in columns.items()} | {
        "agents/categories": memory.summary.label_mask.sum(1)
    }

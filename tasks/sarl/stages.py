"""An agent's budget, phases and environments, apart from what it learns."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from metacog.randomness import GeneratorFactory
from metacog.rl import Collector, ReplayBuffer, VectorEnvironment
from metacog.rl.agent_task import AgentTask
from metacog.rl.buffer import count_transition_bytes
from metacog.rl.collector import Policy, select_random_actions
from metacog.rl.environments import EnvironmentSpec
from metacog.rl.resumable import RESTART_NOTE
from metacog.rl.streams import RandomStreams

from .design import Design

# Separate random streams, so that evaluation does not change training's draws.
TRAINING, TESTING, TESTING_WAGERS, CURVE, VALIDATION = range(5)


class Phase(NamedTuple):
    """Consecutive updates on one game. A phase that does not collect uses the replay buffer of the one before it."""

    stage: int
    steps: int
    collects: bool = True


class StagedAgent(AgentTask):
    """A task with one stage for each game. Its subclass sets the attributes below. Frames count over all devices."""

    supports_vmap = requires_float32 = True
    memory_advice = "Make model.replay smaller."

    games: list[str]
    frames: int
    warm_up: int
    env_count: int
    batch_size: int
    updates_per_step: int
    round_length: int
    segment_length: int
    capacity: int
    holding: float
    design: Design
    template: np.ndarray
    actor: Collector
    specs: dict[str, EnvironmentSpec]
    environments_factory: Callable[..., VectorEnvironment]
    collector_factory: Callable[..., Collector]
    buffer_factory: Callable[..., ReplayBuffer]
    generator: GeneratorFactory

    games_per_stage = 1
    """A stage with several games has the frames, warm-up and replay capacity of all of them."""

    phase = Phase(stage=0, steps=1)
    """The phase of the latest update."""

    @property
    def can_stack(self) -> bool:
        """A subclass's `test_trials` plays for one seed."""
        return self.supports_vmap and self.evidence_store is None and type(self).test_trials is StagedAgent.test_trials

    def describe_stacking_obstacle(self) -> str:
        if self.supports_vmap and self.evidence_store is None:
            return f"{type(self).__name__} overrides test_trials"
        return super().describe_stacking_obstacle()

    @property
    def steps_on_host(self) -> bool:
        return not all(spec.is_tensor for spec in self.specs.values())

    @property
    def frames_per_step(self) -> int:
        return self.env_count * self.world_size

    @property
    def warm_up_steps(self) -> int:
        min_count = max(-(-self.batch_size // self.env_count), self.segment_length)
        return max(-(-self.warm_up // self.frames_per_step), min_count) * self.games_per_stage

    @property
    def stage_steps(self) -> int:
        """The updates that are made while one stage is played."""
        step_count = self.frames // self.frames_per_step * self.games_per_stage
        return max(1, step_count - self.warm_up_steps) * self.updates_per_step

    @property
    def steps(self) -> int:  # type: ignore[override]
        return sum(phase.steps for phase in self.list_phases())

    def list_phases(self) -> list[Phase]:
        return [Phase(stage, self.stage_steps) for stage in range(len(self.games) // self.games_per_stage)]

    def locate_step(self, step: int) -> tuple[Phase, int]:
        """The phase of the update `step`, and the update's index within that phase."""
        for phase in self.list_phases():
            if step < phase.steps:
                break
            step -= phase.steps
        return phase, step

    def count_batches(self) -> int:
        return sum(-(-phase.steps // self.round_length) for phase in self.list_phases())

    def get_curve_step(self) -> int:
        return self.count_frames(self.global_step)

    def count_frames(self, global_step: int) -> int:
        """The frames that have been played after `global_step` updates."""
        phase, step = self.locate_step(max(0, global_step - 1))
        update_count = phase.stage * self.stage_steps + (step + 1 if phase.collects else self.stage_steps)
        return ((phase.stage + 1) * self.warm_up_steps + update_count // self.updates_per_step) * self.frames_per_step

    def begin_stage(self, stage: int) -> None:
        """Start a new replay buffer, and fill it by random play."""
        self.open_actor(stage)
        for _ in range(self.warm_up_steps):
            self.collect_steps(self.actor, "warm-up", lambda: select_random_actions, 1)

    def collect_steps(
        self, collector: Collector, name: str, create_policy: Callable[..., Policy], step_count: int, *inputs: Any
    ) -> None:
        """Add steps under `create_policy(*inputs)`, which `name` identifies. Tensor games are replayed as a graph."""

        def collect(uniforms: torch.Tensor, *tensors: torch.Tensor) -> None:
            collector.collect_steps(create_policy(*tensors), uniforms)

        run = partial(self.run_captured, (name, step_count), collect) if collector.envs.is_tensor else collect
        run(collector.draw_uniforms(step_count), *inputs)

    def end_phase(self) -> None:
        """Called after the last update of `phase`."""

    def create_streams(self, *stream: int) -> RandomStreams:
        """Each seed's generator for the integers `stream`."""
        return RandomStreams(self.generator.create_generators(*stream), self.device)

    def open_environments(
        self, game: str, count: int, streams: RandomStreams, is_resumable: bool = False
    ) -> VectorEnvironment:
        """The caller closes the result."""
        return self.environments_factory(spec=self.specs[game], count=count, streams=streams, is_resumable=is_resumable)

    def open_training_environments(self, stage: int, streams: RandomStreams) -> VectorEnvironment:
        return self.open_environments(self.games[stage], self.env_count, streams, is_resumable=True)

    def open_collector(
        self, envs: VectorEnvironment, capacity: int, streams: RandomStreams, is_actor: bool = False
    ) -> Collector:
        """A collector with an empty replay buffer. The caller closes it, which closes `envs`."""
        with ExitStack() as stack:
            stack.callback(envs.close)
            holding, exponent = (self.holding, self.design.priority_exponent) if is_actor else (0.0, 0.0)
            replay = self.buffer_factory(capacity=capacity, states=envs.states, priority_exponent=exponent)
            collector = self.collector_factory(envs=envs, replay=replay, streams=streams, holding=holding)
            stack.pop_all()
        return collector

    def open_actor(self, stage: int) -> None:
        self.close_actor()
        self.release_graphs()
        self.actor = None  # type: ignore[assignment]  # or two buffers would exist at once
        capacity = max(self.capacity // self.world_size, (self.segment_length + 1) * self.env_count)
        streams = self.create_streams(TRAINING, stage, self.global_rank)
        envs = self.open_training_environments(stage, streams)
        self.actor = self.open_collector(envs, capacity * self.games_per_stage, streams, is_actor=True)

    def collect_test_trials(self) -> dict[str, torch.Tensor]:
        """What `test_trials` gives, for all seeds at once: environments cannot be stepped under vmap."""
        raise NotImplementedError

    def test_trials(self) -> dict[str, torch.Tensor]:
        return {name: column[0] for name, column in self.collect_test_trials().items()}

    def map_test_trials(self) -> dict[str, torch.Tensor]:
        return self.collect_test_trials() if self.seed_count > 1 else super().map_test_trials()

    def get_resume_state(self) -> dict[str, Any]:
        return {"actor": self.actor.state_dict()} if self.actor else {}

    def set_resume_state(self, state: dict[str, Any]) -> None:
        self.phase, _ = self.locate_step(max(0, self.global_step - 1))
        self.open_actor(self.phase.stage)
        if not self.actor.load_state_dict(state["actor"]):
            self.add_note(RESTART_NOTE)

    def estimate_memory(self) -> int:
        replay_bytes = self.capacity * self.games_per_stage * count_transition_bytes(self.template)
        input_bytes = self.template.size * (4 * 9 if self.template.dtype == bool else 4)  # floats, or their 3×3 patches
        round_bytes = self.round_length * self.batch_size * input_bytes
        return super().estimate_memory() + round_bytes + 2 * replay_bytes  # a checkpoint copies the buffer

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.global_step and self.actor.is_closed:  # a Trainer's second fit continues its first
            self.set_resume_state(self.get_resume_state())

"""A DQN agent's policy and confidence, and its play outside training."""

from collections.abc import Sequence
from contextlib import closing

import torch
from torch import Tensor

from metacog.rl import ReplayBuffer
from metacog.rl.collector import Policy
from metacog.rl.episodes import Episodes, run_first_episodes
from metacog.step import FirstOrderOutput

from .network import QNetwork, QNetworkOutput
from .stages import StagedAgent


class ActingAgent(StagedAgent):
    """Chooses actions with a Q-network. Its subclass sets the attributes below."""

    q: QNetwork
    evaluation_epsilon: float
    shuffle_confidence: bool

    @property
    def network(self) -> QNetwork:
        return self.q

    @property
    def policy_network(self) -> QNetwork:
        """The network that is evaluated. Experience for training is always collected with `q`."""
        return self.q

    def to_first_order(self, network: QNetwork, result: QNetworkOutput) -> FirstOrderOutput:
        """The wager compares the features with their reconstruction, which is not computed if there is no wager."""
        reconstruction = result.features if self.wager is None else network.reconstruct_features(result)
        return FirstOrderOutput(result.hidden, result.features, reconstruction)

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor | None]:
        """Q-values of shape `(row_count, action_count)`, and the log-odds of a high wager if there is a wager.

        Args:
            states: Shape `(row_count, *template.shape)`, as an `ObservationConverter` gives them.
        """
        if self.wager is None:
            return self.policy_network(states), None
        values, log_odds = self.compute_wagers(states)
        return values if self.policy_network is self.q else self.policy_network(states), log_odds

    def compute_wagers(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The values of `q`, and the log-odds of the wager on them."""
        result = self.q.forward_features(states)
        return result.values, self.compute_log_odds(self.to_first_order(self.q, result))

    def compute_confidence(self, log_odds: Tensor) -> Tensor:
        """The confidence that acts, from `log_odds` whose last dimension is over independent environments."""
        return (log_odds.roll(1, -1) if self.shuffle_confidence else log_odds).sigmoid()

    def create_policy(self, epsilon: Tensor | float, confidence_acts: bool = False) -> Policy:
        network = self.q if self.training else self.policy_network

        def choose_actions(states: Tensor) -> dict[str, Tensor]:
            values, log_odds = self.compute_wagers(states) if confidence_acts else (network(states), None)
            scale = {} if log_odds is None else {"scale": 2 * (1 - self.compute_confidence(log_odds))}
            return {"actions": values.argmax(1)} | scale

        @torch.no_grad()
        def select_greedy_actions(states: Tensor) -> tuple[Tensor, Tensor | float]:
            choices = self.map_seeds(choose_actions, "choose_actions", states)
            return choices["actions"], epsilon * choices["scale"] if confidence_acts else epsilon

        return select_greedy_actions

    def run_episodes(self, game: str, epsilons: Sequence[float], *stream: int) -> Episodes:
        """For every seed, a new episode for each of `epsilons`, whose draws depend only on the random `stream`."""
        streams = self.create_streams(*stream)
        with self.use_evaluation_mode(), closing(self.open_environments(game, len(epsilons), streams)) as envs:
            return run_first_episodes(envs, self.create_policy(0), epsilons, streams, self)

    def collect_test_replay(self, game: str, env_count: int, step_count: int, *stream: int) -> ReplayBuffer:
        """New episodes under the evaluation policy, with `step_count` steps from which a sequence can start."""
        step_count, streams = step_count + self.segment_length - 1, self.create_streams(*stream)
        collector = self.open_collector(
            self.open_environments(game, env_count, streams), env_count * (step_count + 1), streams
        )
        policy = self.create_policy(self.evaluation_epsilon)
        try:
            for _ in range(step_count):
                self.collect_steps(collector, "test", lambda: policy, 1)
        finally:
            self.release_graphs(("test", 1))  # it refers to this collector's tensors
            collector.close()
        return collector.replay

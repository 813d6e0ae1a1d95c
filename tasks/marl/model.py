"""Multi-agent PPO."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Annotated, Any, Literal, cast

import numpy as np
import torch
from lightning.pytorch.core.optimizer import LightningOptimizer
from PIL.Image import Image
from pydantic import Field
from torch import Tensor
from torch.optim import Adam

from metacog.components import Cascade, RewardAboveAverage, SecondOrderWager, WagerTarget, checked
from metacog.components.arguments import Count, Positive, Probability, Weight, Width
from metacog.components.settings import Setting, select_components
from metacog.errors import RecipeError, SimulatorError
from metacog.randomness import GeneratorFactory
from metacog.rl.advantages import AdvantageEstimator
from metacog.rl.agent_task import AgentTask
from metacog.rl.rollout import Minibatch, Rollout, RolloutBuffer
from metacog.rl.rollout_collector import RewardCentring, RolloutCollector
from metacog.rl.signals import SIGNAL_NAMES
from metacog.rl.simulators import SimulatorPool, read_spec
from metacog.schedules import StepLoader, attach_schedule
from metacog.step import ComponentConfig

from .collector_group import CollectorGroup
from .episodes import EpisodeSource, find_game, is_substrate
from .evaluation import label_steps, record_trials, render_frames
from .loss import PPOLoss, normalise_advantages
from .metrics import score_multi_agent
from .network import ColourEncoder, ConvEncoder, Trunk
from .scripted import list_round_sizes, list_scripted_policies, select_scripted_policy
from .team import ActorOutput, Team, Teams
from .team_critic import TeamCritic

RESTART_NOTE = "Training resumed in a new episode after a simulator failed, so it differs from an uninterrupted run."


class MultiAgent(AgentTask):
    """Recurrent PPO for several players, each with a wager that compares its GRU's input and output (MAPS).

    The defaults are those of the recipe `marl`: independent PPO with one network for all players.

    Args:
        env: A Melting Pot substrate; or PettingZoo's registry id, a `ParallelEnv` class or `module.parallel_env`.
        setting: Which components are enabled, from 1 (none) to 6 (all).
        frames: The budget of joint steps, over all devices, rounded down to whole rollouts.
        players: How many of a substrate's players learn and are scored. The others do nothing.
        shared: One set of networks and components for all players, or one each.
        critic: Values come from the actor's trunk, or from a network that reads the global state (MAPPO).
        channels: The convolution's channels.
        positions: Append sinusoidal position encodings to its maps.
        pixels: The offset that is subtracted from an image's bytes, and the scale by which they are then divided.
        layers: Dense layers before the GRU.
        hidden: Their units, and the GRU's.
        episode_length: The steps after which an episode is truncated.
        rollout: Steps between updates, over all `games` of a device.
        sequence: Steps through which gradients flow.
        epochs: Passes over a rollout.
        minibatches: Updates in a pass.
        gamma: The discount factor.
        gae_lambda: The decay of generalised advantage estimation.
        reward_scale: Multiplies the rewards that values are learned from.
        centring: The rate of a moving average of each player's rewards, which is subtracted from them first.
        popart: Standardise returns by their running mean and variance.
        clip: The probability ratio is clipped to 1 ± `clip`.
        value_clip: A value is clipped to the rollout's value ± `value_clip`.
        entropy_weight: The weight of the policy's entropy.
        value_weight: The weight of the value loss.
        wager_weight: The weight of the wager's loss.
        learning_rate: Adam's initial learning rate.
        anneal_to: The fraction of `learning_rate` at the end of its linear decay.
        weight_decay: Adam's weight decay.
        gradient_norm: The maximum gradient norm of each actor, centralised critic and detached wager.
        episodes: Starts in the test, from each of which the agents, random play and the scripted policy play.
        simulators: Groups of `games` games that run training episodes in turn, and reset in between.
        patience: The timeout for a simulator's response, in seconds for each game in its process.
        cascade: Settles the GRU's state, in settings 2, 4 and 6.
        wager: Built for each set of networks, in settings 3 to 6.
        target: Labels the steps that deserve a high wager.
        environments: Replaces `SimulatorPool`.
        collector: Replaces `RolloutCollector`.
        buffer: Replaces `RolloutBuffer`.
        returns: Replaces `AdvantageEstimator`.
        preprocess: By default a PettingZoo game's channel-first image is transposed, a large one is averaged, small
            bytes are not scaled like pixels, and an action mask in `info` applies. False disables all four.
        games: Training episodes that are played at once. A substrate's even number has two collectors, in threads.
        colour_features: Random features of each tile's colour, which replace the actor's convolution on a substrate.
        cooperative: On a substrate, a player learns from its share of the team's value; see `TeamCritic`.
        team_lambda: That critic's `gae_lambda`.
        confidence_weights: Multiply each advantage by the player's probability of a low wager.
        scripted_policy: The index of the scripted policy. By default the test selects the best on further episodes.
        episodes_per_reset: A simulator's consecutive training episodes that start from one reset of a substrate.
        **components: The other arguments of `Task`. A `distiller` preserves each actor and wager.

    Example:
        >>> agent = MultiAgent("classic/rps-v2", hidden=8)
        >>> agent(torch.zeros(5, 2, 4)).logits.shape
        torch.Size([5, 2, 3])
    """

    headline = ("return", "equality")
    test_conditions = ("env", "episodes", "episode_length", "scripted_policy")
    memory_advice = "Make model.rollout, model.sequence or model.hidden smaller."

    actor: CollectorGroup | None
    is_in_batch = False

    @checked
    def __init__(
        self,
        env: str = "territory__inside_out",
        setting: Setting = 3,
        frames: Count = 150_000,
        players: Count | None = None,
        shared: bool = True,
        critic: Literal["local", "central"] = "local",
        channels: Width = 16,
        positions: bool = False,
        pixels: tuple[float, Positive] = (40.0, 64.0),
        layers: Annotated[int, Field(ge=1, le=100)] = 1,
        hidden: Width = 100,
        episode_length: Count = 1000,
        rollout: Count = 1000,
        sequence: Count = 10,
        epochs: Count = 1,
        minibatches: Count = 10,
        gamma: Probability = 0.997,
        gae_lambda: Probability = 0.995,
        reward_scale: Positive = 0.2,
        centring: Probability = 0.005,
        popart: bool = False,
        clip: Positive = 0.2,
        value_clip: Positive | None = None,
        entropy_weight: Weight = 0.001,
        value_weight: Positive = 0.5,
        wager_weight: Positive = 0.1,
        learning_rate: Positive = 1e-3,
        anneal_to: Probability = 0.0,
        weight_decay: Weight = 0.0,
        gradient_norm: Positive = 0.5,
        episodes: Annotated[int, Field(ge=1, le=10_000)] = 10,
        simulators: Annotated[int, Field(ge=1, le=64)] = 3,
        patience: Annotated[float, Field(gt=0, le=86_400)] = 300.0,
        cascade: Cascade = Cascade(),
        wager: Callable[[int], SecondOrderWager] = partial(SecondOrderWager, dropout=0.1, cascade=Cascade()),
        target: WagerTarget = RewardAboveAverage(rate=0.25),
        environments: Callable[..., SimulatorPool] | None = None,
        collector: Callable[..., RolloutCollector] | None = None,
        buffer: Callable[..., RolloutBuffer] | None = None,
        returns: Callable[..., AdvantageEstimator] | None = None,
        preprocess: bool | None = None,
        games: Annotated[int, Field(ge=1, le=64)] = 1,
        colour_features: Annotated[int, Field(ge=0, le=1000)] = 0,
        cooperative: bool = False,
        team_lambda: Probability = 0.9,
        confidence_weights: bool = False,
        scripted_policy: Annotated[int, Field(ge=0)] | None = None,
        episodes_per_reset: Count = 1,
        **components: Any,
    ) -> None:
        super().__init__(**select_components(setting, cascade, wager), **components)
        substrate_options = {"colour_features": (colour_features, 0), "cooperative": (cooperative, False)}
        for name, (value, default) in (substrate_options | {"episodes_per_reset": (episodes_per_reset, 1)}).items():
            if value != default and not is_substrate(env):
                raise ValueError(f"{name}: applies only to Melting Pot's substrates, got {value} with env={env!r}.")
        if rollout % (games * sequence):
            raise ValueError(f"rollout: {rollout} must be a multiple of {games * sequence=}.")
        if minibatches > (sequence_count := rollout // sequence):
            raise ValueError(f"minibatches: must not exceed rollout / sequence = {sequence_count}, got {minibatches}.")
        if frames < rollout:
            raise ValueError(f"frames: {frames:,} are less than one rollout of {rollout:,}.")
        if centring and gamma == 1:
            raise ValueError(f"centring: {centring} requires gamma < 1, got {gamma}. Set centring=0 or reduce gamma.")
        self.automatic_optimization, self.games = False, games
        self.frames, self.rollout, self.rollouts_per_batch = frames, rollout, -(-games * episode_length // rollout)
        buffer = buffer or RolloutBuffer
        self.buffer = buffer(sequence_length=sequence, epoch_count=epochs, minibatch_count=minibatches)
        self.env, self.episodes, self.gamma, self.popart = env, episodes, gamma, popart
        self.learning_rate, self.anneal_to, self.weight_decay = learning_rate, anneal_to, weight_decay
        self.loss, self.gradient_norm = PPOLoss(clip, value_clip, entropy_weight, value_weight), gradient_norm
        self.estimate_advantages = (returns or AdvantageEstimator)(gamma=gamma, gae_lambda=gae_lambda)

        make_game = find_game(env, players, critic == "central" or cooperative, cooperative, preprocess)
        self.spec = spec = read_spec(make_game, patience)
        self.scripted_policy, policy_count = scripted_policy, len(list_scripted_policies(spec.action_count))
        if (scripted_policy or 0) >= policy_count:
            raise ValueError(f"scripted_policy: must be less than {policy_count} for {env}, got {scripted_policy}.")
        self.generator, config = GeneratorFactory(), self.component_config

        def create_trunk(template: np.ndarray, has_counts: bool) -> Trunk:
            create_encoder: Any = partial(ConvEncoder, template, has_counts, channels, positions, pixels)
            if colour_features and template is spec.observation_template:
                create_encoder = partial(ColourEncoder, template, colour_features)
            return Trunk(template, create_encoder, hidden, layers, config.build_cascade())

        def create_team(members: range) -> Team:
            templates: Any = [spec.observation_template, spec.state_template][: 1 + (critic == "central")]
            return Team(members, spec.action_count, wager_weight, *map(create_trunk, templates, spec.has_counts))

        size = spec.player_count if shared else 1
        self.teams = Teams(create_team(range(start, start + size)) for start in range(0, spec.player_count, size))
        for team in self.teams:  # wagers are initialised last, so that a seed has the same actors in every setting
            team.build_components(config, hidden, hidden, SIGNAL_NAMES)
        self.build_components(ComponentConfig(target=target), hidden, hidden, SIGNAL_NAMES)  # one labels all players
        reward_centring = RewardCentring(gamma, reward_scale, centring)
        collector = partial(collector or RolloutCollector, episode_length=episode_length, centring=reward_centring)
        self.confidence_weights = confidence_weights and config.wager is not None
        self.team_critic = TeamCritic(episode_length, team_lambda) if cooperative else None
        self.source = EpisodeSource(
            make_game=make_game,
            teams=self.teams,
            generator=self.generator,
            simulator_count=simulators,
            timeout=patience,
            create_pool=environments or SimulatorPool,
            create_collector=collector,
            game_count=games,
            episodes_per_reset=episodes_per_reset,
            is_substrate=is_substrate(env),
            computes_training_wagers=self.confidence_weights,
        )

    @property
    def rollout_count(self) -> int:
        return max(1, self.frames // (self.rollout * self.world_size))

    @property
    def finished_rollouts(self) -> int:
        return self.global_step // self.buffer.update_count

    @property
    def steps(self) -> int:  # type: ignore[override]
        return self.rollout_count * self.buffer.update_count

    def count_batches(self) -> int:
        return -(-self.rollout_count // self.rollouts_per_batch)

    def get_curve_step(self) -> int:
        return self.finished_rollouts * self.rollout * self.world_size

    def training_step(self, batch: int) -> None:
        """PPO on the rollouts that cover a new episode of each game, so that a checkpoint falls between episodes."""
        optimizer, remaining = cast(LightningOptimizer, self.optimizers()), self.rollout_count - self.finished_rollouts
        collectors = self.actor = self.actor or self.source.open_group(self.global_rank)
        self.is_in_batch = True
        collectors.start_episodes(prefetch_count=(remaining - 1) // self.rollouts_per_batch)  # one for each batch
        for _ in range(min(self.rollouts_per_batch, remaining)):
            rollout = collectors.collect_rollout(self.rollout)
            for minibatch, is_last_epoch in self.iter_minibatches(self.compute_targets(rollout)):
                losses = self.compute_losses(minibatch, writes_store=is_last_epoch)  # or a step would retrieve itself
                optimizer.zero_grad()
                self.manual_backward(torch.stack(list(losses.values())).sum())
                for team in self.teams:
                    team.clip_gradients(self.gradient_norm)
                optimizer.step()
                self.step_schedulers("step")
            for encoder in self.teams.modules():
                if isinstance(encoder, ColourEncoder):
                    encoder.initialise_means(rollout.observations[rollout.active], self.trainer.strategy.reduce)
        curves = {name: loss / len(self.teams) for name, loss in losses.items() if name != "entropy_loss"}
        curves["entropy"] = rollout.compute_entropies().mean()
        if returns := collectors.get_finished_returns():
            curves["return"] = torch.tensor(np.mean(returns), dtype=torch.float32)
        self.record_curves({name: value[None] for name, value in curves.items()})
        self.is_in_batch = False

    def iter_minibatches(self, batch: Minibatch) -> Iterator[tuple[Minibatch, bool]]:
        """The buffer's minibatches, each with whether it belongs to the last epoch."""
        count, expected = 0, self.buffer.update_count
        for count, minibatch in enumerate(self.buffer.sample_minibatches(batch), start=1):
            yield minibatch, count > expected - self.buffer.minibatch_count
        if count != expected:
            raise ValueError(f"buffer: sample_minibatches yielded {count} minibatches, but update_count is {expected}.")

    def compute_targets(self, rollout: Rollout) -> Minibatch:
        """The normalised advantages, returns and wager labels. Training mode also fits PopArt and `team_critic`."""
        advantages = self.estimate_advantages(rollout)
        returns = advantages + rollout.values
        sum_over_ranks = self.sum_over_ranks if self.training else None
        if self.team_critic is not None:
            advantages = self.team_critic(rollout, sum_over_ranks)
        if self.confidence_weights:  # a wager precedes the action, so no state's gradient changes its direction
            advantages = normalise_advantages(advantages, rollout.active) * (-rollout.log_odds).sigmoid()
        for team in self.teams:
            active = rollout.active[:, team.players]
            advantages[:, team.players] = normalise_advantages(advantages[:, team.players], active)
            if self.popart and sum_over_ranks:
                powers = returns[:, team.players][active].double() ** torch.arange(3, device=self.device)[:, None]
                team.value.update_statistics(sum_over_ranks(powers.sum(1)))
        labels = label_steps(cast(WagerTarget, self.target), rollout, self.gamma)["deserved"].bool()
        return Minibatch(rollout, advantages, returns, rollout.active.masked_scatter(rollout.active, labels))

    def sum_over_ranks(self, values: Tensor) -> Tensor:
        return values if self._trainer is None else self.trainer.strategy.reduce(values, reduce_op="sum")

    def compute_losses(self, batch: Minibatch, writes_store: bool = False) -> dict[str, Tensor]:
        """Each loss term, summed over the teams."""
        losses = [team.compute_losses(batch, index, self.loss, writes_store) for index, team in enumerate(self.teams)]
        return {name: torch.stack([terms[name] for terms in losses]).sum() for name in losses[0]}

    def sample_batch(self) -> Minibatch:
        """A rollout from validation episodes, as one sequence."""
        with closing(self.source.open_validation(int(torch.randint(2**31, ())))) as collector:
            return self.compute_targets(collector.collect_rollout(self.rollout)).map_columns(lambda x: x[:, None])

    def val_dataloader(self) -> Any:
        """One rollout."""
        return StepLoader(1) if isinstance(loader := super().val_dataloader(), StepLoader) else loader

    def configure_optimizers(self) -> Any:
        def compute_rate_factor(_: int) -> float:
            return 1 - (1 - self.anneal_to) * self.finished_rollouts / self.rollout_count

        adam = Adam(self.parameters(), self.learning_rate, eps=1e-5, weight_decay=self.weight_decay, fused=True)
        return attach_schedule(self, adam, compute_rate_factor)

    def forward(self, observations: Tensor, hidden: Tensor | None = None) -> ActorOutput:
        """One step of the actors and wagers.

        Args:
            observations: Shape `(batch_size, player_count, ...)`, each as `spec.convert_observation` returns it.
            hidden: The previous step's `hidden`, or None at the start of an episode.
        """
        expected = (self.spec.player_count, *self.spec.observation_template.shape)
        if observations.shape[1:] != expected:
            raise ValueError(f"observations: expected a batch of the shape {expected}, got {(*observations.shape,)}.")
        return self.teams(observations, hidden)

    def on_weights_loaded(self, weights: Mapping[str, Any]) -> None:
        super().on_weights_loaded(weights)
        team_count = len({name.split(".")[1] for name in weights if name.startswith("teams.")})
        if team_count != len(self.teams):
            raise RecipeError(
                f"model.init_from: {self.init_from} has {team_count} set(s) of networks, and this model "
                f"{len(self.teams)}. Use the same model.shared and number of players."
            )

    def close_actor(self) -> None:
        super().close_actor()
        self.actor = None

    def get_resume_state(self) -> dict[str, Any]:
        return {"begun": self.source.training_count, "is_interrupted": self.is_in_batch}

    def set_resume_state(self, state: dict[str, Any]) -> None:
        self.source.training_count = state["begun"]
        if state.get("is_interrupted"):
            self.add_note(RESTART_NOTE)

    def estimate_memory(self) -> int:
        hidden_bytes = 4 * 10 * self.teams.create_hidden().shape[-1]
        step_bytes = self.spec.player_count * (self.spec.observation_template.nbytes + hidden_bytes)
        return super().estimate_memory() + 2 * self.rollout * step_bytes

    def test_trials(self) -> dict[str, Tensor]:
        action_count = self.spec.action_count
        if (index := self.scripted_policy) is None:
            with closing(self.source.open_selection(list_round_sizes(action_count))) as collector:
                index = select_scripted_policy(collector, action_count)
        with closing(self.source.open_test(self.episodes)) as collector:
            return record_trials(collector, cast(WagerTarget, self.target), self.episodes, action_count, index)

    def score(self, trials: Mapping[str, np.ndarray]) -> dict[str, float]:
        return score_multi_agent(trials)

    def render_episode(self, max_frames: int) -> list[Image]:
        try:
            with self.use_evaluation_mode(), closing(self.source.open_test(1, renders=True)) as collector:
                return render_frames(collector, max_frames)
        except SimulatorError as error:
            raise RecipeError(f"{self.env} cannot be rendered: {error}") from None

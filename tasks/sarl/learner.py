import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial, reduce
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from metacog.cohort import get_tensors
from metacog.components import Cascade, ContractiveLoss, SecondOrderWager, SmallValueError, WagerTarget, checked
from metacog.components.arguments import Count, Fraction, Positive, Probability, Weight, Width
from metacog.components.settings import Setting, select_components
from metacog.evidence import EVIDENCE_SIZE
from metacog.randomness import GeneratorFactory, use_seed
from metacog.rl import Collector, LambdaReturns, ReplayBuffer, VectorEnvironment
from metacog.rl.signals import SIGNAL_NAMES, create_signals
from metacog.schedules import attach_schedule
from metacog.step import FirstOrderOutput
from metacog.task import CURVE_POINT_COUNT

from .design import resolve_design
from .encoders import MAX_FEATURE_SIZE, choose_stride
from .games import create_specs
from .minibatches import Minibatch, SamplingAgent, select_values
from .network import CompactQNetwork, QNetwork
from .stages import CURVE, VALIDATION

SMALL_WAGER = partial(SecondOrderWager, hidden=32, dropout=0.1, cascade=Cascade(), spread=0.03)
VALIDATION_ENV_COUNT = 4
FEW_ACTORS, MANY_ACTORS, MIN_REPLAY_FOR_MANY_ACTORS = 16, 128, 20_000


class Learner(SamplingAgent):
    """DQN with an autoencoding Q-network, and a wager on what it fails to reconstruct (MAPS).

    It learns its games in stages, one each. The defaults are those of the recipe `sarl`. Where one is None,
    `network` chooses it from `design.DESIGNS`.

    Args:
        setting: Which components are enabled, from 1 (none) to 6 (all).
        frames: The budget of environment steps for each game, over all environments and devices.
        network: The paper's Q-network, or a compact one whose cascade settles lateral connections.
        channels: The convolution's channels that give a feature at each position.
        hidden: The bottleneck's units.
        actors: Environments on each device. By default 128 for a tensor game and a replay of 20,000 or more, else 16.
        batch: Transitions in an update, on each device.
        round: Updates in one `training_step`, rounded down to those of whole steps of the environments, and at least
            of one. Their transitions are collected, and TD targets computed, first.
        replay: The replay buffer's capacity, over all devices.
        warm_up: Frames of random play before learning.
        gamma: The discount.
        n_step: The rewards in the return of a sequence's last transition. Each earlier one has one more.
        double: Choose the next action with the online network, and value it with the target network.
        action_gap: Advantage learning: a TD target loses this share of its action's shortfall from the best action.
        target_period: Updates between copies to the target network.
        value_loss: The loss on the temporal-difference error.
        penalty: The weight of the paper's contractive penalty on the bottleneck.
        learning_rate: Adam's rate for the first order.
        wager_learning_rate: Its rate for the second order.
        adam_epsilon: Adam's epsilon.
        decay: Multiplies both rates every 1,000 updates.
        anneal_to: Both rates also fall linearly to this share by the end.
        final_epsilon: The final value of ε, which falls linearly from 1.
        exploration_frames: How long that takes, after the warm-up.
        holding: The share of environments that hold each exploratory action for several steps.
        confidence_acts: Scale ε by 2(1 − confidence), so that the agent explores more where it wagers low.
        wager_weight: The weight of the wager's loss, and so of its gradient in the first order.
        evaluate_every: Frames between points of the return curve.
        episodes: Episodes in an evaluation.
        evaluation_epsilon: Exploration while `return` is measured.
        episode_cap: The steps after which an episode is truncated.
        cascade: Settles the bottleneck, or in the paper's network the reconstruction.
        wager: Bets on the Q-network, from its features and their reconstruction.
        target: Labels the transitions that deserve a high wager.
        pooled_channels: The convolution's channels that give their maximum over all positions as a feature.
        dueling: Add a state's value, which all actions share, to each Q-value.
        frames_per_update: The actors' frames for each update. There is at least one update for each of their steps.
        sequence: Consecutive transitions that are sampled together, and share the passes for their TD targets.
        trace_decay: λ of the returns; 1 gives n-step returns.
        target_epsilon: A successor's value is that of a policy with this chance of a random action (expected Sarsa).
        priority_exponent: Replay samples in proportion to the absolute TD error to this power; 0 is uniform.
        weight_decay: AdamW's, for the first order.
        confidence_bootstraps: Scale 1 − λ, a successor value's weight in a return, by twice the confidence in it.
        shuffle_confidence: A control for those two: act on the confidence in another environment's state.
        wager_share: The share of each batch that the wager learns from, and that its store and a distiller see.
        environments: A subclass of `VectorEnvironment`.
        collector: A subclass of `Collector`.
        buffer: A subclass of `ReplayBuffer`.
        returns: A subclass of `LambdaReturns`.
        preprocess: By default a channel-first image is transposed, a large one is strided, and small bytes are not
            scaled like pixels. With False, observations are read as their space declares, with the channels last.
        **components: `distiller`, `store` and `init_from`, as in `Task`. Both components read the bottleneck.
    """

    test_conditions: ClassVar[tuple[str, ...]] = ("episodes",)

    @checked
    def __init__(
        self,
        games: Sequence[str],
        mixes_channels: bool,
        /,
        setting: Setting = 6,
        frames: Count = 500_000,
        network: Literal["compact", "paper"] = "compact",
        channels: Width | None = None,
        hidden: Width = 128,
        actors: Annotated[int, Field(ge=1, le=1024)] | None = None,
        batch: Annotated[int, Field(ge=1, le=65_536)] = 128,
        round: Annotated[int, Field(ge=1, le=256)] = 4,
        replay: Count = 200_000,
        warm_up: Count = 5_000,
        gamma: Probability = 0.985,
        n_step: Annotated[int, Field(ge=1, le=100)] = 1,
        double: bool | None = None,
        action_gap: Annotated[float, Field(ge=0, lt=1)] = 0.75,
        target_period: Count = 4,
        value_loss: Literal["squared", "huber"] = "squared",
        penalty: Weight = 0.0,
        learning_rate: Positive = 2e-3,
        wager_learning_rate: Positive = 3e-3,
        adam_epsilon: Positive = 1e-3,
        decay: Fraction = 1.0,
        anneal_to: Probability = 0.02,
        final_epsilon: Probability = 0.01,
        exploration_frames: Count = 60_000,
        holding: Probability = 0.125,
        confidence_acts: bool = False,
        wager_weight: Positive = 0.01,
        evaluate_every: Count = 100_000,
        episodes: Annotated[int, Field(ge=1, le=10_000)] = 30,
        evaluation_epsilon: Probability = 0.1,
        episode_cap: Count = 5_000,
        cascade: Cascade = Cascade(ticks=2),
        wager: Callable[[int], SecondOrderWager] = SMALL_WAGER,
        target: WagerTarget = SmallValueError(),
        pooled_channels: Annotated[int, Field(ge=0, le=1024)] | None = None,
        dueling: bool | None = None,
        frames_per_update: Count = 32,
        sequence: Annotated[int, Field(ge=1, le=256)] | None = None,
        trace_decay: Probability | None = None,
        target_epsilon: Probability | None = None,
        priority_exponent: Probability | None = None,
        weight_decay: Weight | None = None,
        confidence_bootstraps: bool = False,
        shuffle_confidence: bool = False,
        wager_share: Fraction | None = None,
        environments: Callable[..., VectorEnvironment] | None = None,
        collector: Callable[..., Collector] | None = None,
        buffer: Callable[..., ReplayBuffer] | None = None,
        returns: Callable[..., LambdaReturns] | None = None,
        preprocess: bool | None = None,
        **components: Any,
    ) -> None:
        super().__init__(**select_components(setting, cascade, wager), target=target, **components)
        config = self.component_config
        if frames <= warm_up:
            raise ValueError(f"frames: {frames:,} leaves nothing to learn from after a warm_up of {warm_up:,}.")
        if (confidence_acts or confidence_bootstraps) and not config.wager:
            name = "confidence_acts" if confidence_acts else "confidence_bootstraps"
            raise ValueError(f"{name}: needs a wager, and setting {setting} has none. Use 3 to 6.")
        if shuffle_confidence and not (confidence_acts or confidence_bootstraps):
            raise ValueError("shuffle_confidence: has no effect without confidence_acts or confidence_bootstraps.")
        options = dueling, double, sequence, trace_decay, target_epsilon, priority_exponent, weight_decay
        self.design = design = resolve_design(network, channels, pooled_channels, *options, wager_share)
        if confidence_bootstraps and design.trace_decay == 1:
            raise ValueError("confidence_bootstraps: has no effect with a trace_decay of 1.")
        if shuffle_confidence and confidence_acts and actors == 1:
            raise ValueError("shuffle_confidence: needs at least 2 actors, to exchange their confidence.")
        self.specs, self.capacity = create_specs(games, preprocess), min(replay, frames)
        has_many = all(spec.is_tensor for spec in self.specs.values()) and self.capacity >= MIN_REPLAY_FOR_MANY_ACTORS
        self.env_count, self.batch_size = actors or (MANY_ACTORS if has_many else FEW_ACTORS), batch
        if replay < batch + self.env_count:
            raise ValueError(
                f"replay: {replay:,} transitions are too few for a batch of {batch} and {self.env_count} actors."
            )
        self.automatic_optimization = False
        self.games, self.setting, self.frames, self.warm_up = list(games), setting, frames, warm_up
        self.updates_per_step = max(1, self.env_count // frames_per_update)
        self.round_length = max(1, round // self.updates_per_step) * self.updates_per_step
        self.segment_length = design.sequence + n_step - 1
        self.confidence_bootstraps, self.shuffle_confidence = confidence_bootstraps, shuffle_confidence
        self.action_gap = action_gap
        self.target_period, self.penalty, self.wager_weight = target_period, penalty, wager_weight
        self.value_loss = F.mse_loss if value_loss == "squared" else F.smooth_l1_loss
        self.learning_rate, self.wager_learning_rate = learning_rate, wager_learning_rate
        self.adam_epsilon, self.decay, self.anneal_to = adam_epsilon, decay, anneal_to
        self.final_epsilon, self.exploration_frames = final_epsilon, exploration_frames
        self.holding, self.confidence_acts = holding, confidence_acts
        self.evaluate_every, self.evaluation_epsilon, self.episodes = evaluate_every, evaluation_epsilon, episodes

        # Drawn before any weight, so that one seed gets the same episodes in every setting.
        self.generator = GeneratorFactory()
        _, _, self.template, action_count, has_counts = self.specs[games[0]]
        self.environments_factory = partial(environments or VectorEnvironment, episode_cap=episode_cap)
        self.collector_factory, self.buffer_factory = collector or Collector, buffer or ReplayBuffer
        self.estimate_returns = (returns or LambdaReturns)(gamma=gamma)
        q_class, shape = CompactQNetwork if network == "compact" else QNetwork, self.template.shape
        stride = 1 if preprocess is False else choose_stride(shape, max(design.channels, design.pooled_channels))
        sizes = design.channels, hidden, config.build_cascade(), mixes_channels, stride, has_counts
        self.q = q_class(shape, action_count, *sizes, design.pooled_channels, design.dueling)
        self.target_q = deepcopy(self.q).requires_grad_(False)
        if config.wager and self.q.feature_size + EVIDENCE_SIZE * bool(config.store) > MAX_FEATURE_SIZE:
            raise ValueError(
                f"channels: {design.channels} give {self.q.feature_size:,} features, too many for a wager."
            )
        self.build_components(config, self.q.feature_size, hidden, SIGNAL_NAMES)

    def training_step(self, batch: int) -> None:
        """One round of `round_length` updates, which share Lightning's overhead."""
        self.phase, step = self.locate_step(self.global_step)
        if step == 0 and self.phase.collects:
            self.begin_stage(self.phase.stage)
        update_count = min(self.round_length, self.phase.steps - step)
        is_last = step + update_count == self.phase.steps

        if step % self.target_period < self.round_length:
            self.update_target_network()
        if self.phase.collects:
            epsilon = torch.full((), self.compute_epsilon(step), device=self.device)
            policy = partial(self.create_policy, confidence_acts=self.confidence_acts)
            self.collect_steps(self.actor, "play", policy, update_count // self.updates_per_step, epsilon)
        uniforms = self.actor.streams.draw_uniforms(self.count_draws(update_count))
        losses = self.run_captured((self.phase, update_count), partial(self.run_updates, update_count), uniforms)
        self.step_schedulers("step", update_count)

        if self.phase.collects:
            self.record_round(losses, update_count // self.updates_per_step * self.frames_per_step, is_last)
        if is_last:
            self.end_phase()

    def run_updates(self, update_count: int, uniforms: Tensor) -> dict[str, Tensor]:
        """Return the last update's loss terms, each with a value for every seed."""
        for minibatch in self.sample_minibatches(self.actor.replay, update_count, uniforms):
            losses = self.map_seeds(self.compute_losses, "compute_losses", minibatch)
            self.seed_losses = reduce(torch.add, losses.values())
            self.update_weights(self.seed_losses.sum())
        return {name: loss.detach() for name, loss in losses.items()}

    @torch.no_grad()
    def update_target_network(self) -> None:
        torch._foreach_copy_(list(get_tensors(self.target_q).values()), list(get_tensors(self.q).values()))

    def restore_plasticity(self, network: QNetwork) -> None:
        """`network.restore_plasticity`, for every seed."""
        self.map_seeds(lambda: network.restore_plasticity() or {}, "restore_plasticity")  # type: ignore[func-returns-value]

    def compute_first_order(self, network: QNetwork, batch: Minibatch) -> FirstOrderOutput:
        result = network.forward_features(batch.states)
        values = select_values(result.values, batch.actions)
        errors = self.value_loss(values, batch.td_targets, reduction="none")
        rows = slice(None if self.wager is None else math.ceil(self.design.wager_share * len(values)))
        output = self.to_first_order(network, result.select_rows(rows))
        output.losses["value_loss"], output.mask = (errors * batch.is_valid).mean(), batch.is_valid[rows]
        if self.penalty:
            penalty = ContractiveLoss.compute_penalty(result.hidden, network.encoder.weight)
            output.losses["penalty"] = self.penalty * penalty
        output.signals = create_signals(
            lambda: (values.detach() - batch.td_targets).abs()[rows], lambda: batch.recent_rewards[rows]
        )
        return output

    def validation_step(self, batch: Any, batch_index: int) -> None:
        """Logs `val_loss`, on transitions from new episodes of the current game."""
        with use_seed(batch_index, self.device):  # a component or an environment may draw from the global generators
            game, stream = self.games[self.phase.stage], (VALIDATION, batch_index)
            replay = self.collect_test_replay(game, VALIDATION_ENV_COUNT, self.batch_size, *stream)
            (minibatch,) = self.sample_minibatches(
                replay, 1, self.create_streams(*stream, 1).draw_uniforms(self.count_draws(1))
            )
            losses = reduce(torch.add, self.map_seeds(self.compute_losses, "compute_losses", minibatch).values())
        self.log("val_loss", losses.nanmean(), prog_bar=True, batch_size=1, sync_dist=self.world_size > 1)

    def begin_stage(self, stage: int) -> None:
        """The first order's optimiser state is reset too."""
        super().begin_stage(stage)
        for weight in self.q.parameters():
            self.trainer.optimizers[0].state.pop(weight, None)

    def compute_epsilon(self, step: int) -> float:
        """Before the update `step` of a stage."""
        frame_count = (self.warm_up_steps + step // self.updates_per_step) * self.frames_per_step / self.games_per_stage
        return float(np.interp(frame_count - self.warm_up, [0, self.exploration_frames], [1, self.final_epsilon]))

    def compute_rate_factor(self, global_step: int) -> float:
        """Both learning rates decay within each phase."""
        phase, step = self.locate_step(global_step)
        return self.decay ** (step // 1000) * (1 - (1 - self.anneal_to) * step / phase.steps)

    def list_parameter_groups(self) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = [{"params": list(self.q.parameters()), "weight_decay": self.design.weight_decay}]
        if self.wager is not None:  # with eps scaled like its loss, the wager's steps do not depend on wager_weight
            options = {"lr": self.wager_learning_rate, "eps": self.adam_epsilon * self.wager_weight}
            groups.append({"params": list(self.wager.parameters())} | options)
        return groups

    def configure_optimizers(self) -> Any:
        groups = self.list_parameter_groups()
        optimizer = torch.optim.AdamW(groups, self.learning_rate, eps=self.adam_epsilon, weight_decay=0, fused=True)
        return attach_schedule(self, optimizer, self.compute_rate_factor)

    def record_round(self, losses: dict[str, Tensor], frame_count: int, is_last: bool) -> None:
        frame = self.get_curve_step()
        if frame % max(1, self.frames * len(self.games) // CURVE_POINT_COUNT) < frame_count:
            self.record_curves(losses)
        if is_last or frame % self.evaluate_every < frame_count:
            epsilons = [self.evaluation_epsilon] * self.episodes
            returns = self.run_episodes(self.games[self.phase.stage], epsilons, CURVE, frame).returns
            self.record_curves({"return": returns.mean(1).float()})

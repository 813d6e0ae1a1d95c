from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Self

from PIL.Image import Image
from pydantic import Field
from torch import Tensor, nn

from metacog.components import EpisodicStore, TeacherDistiller, checked
from metacog.components.arguments import Count, Positive, Probability, Weight
from metacog.components.settings import Setting
from metacog.rl import VectorEnvironment
from metacog.rl.buffer import ReplayBuffer, count_transition_bytes
from metacog.rl.streams import RandomStreams
from metacog.tasks.sarl.minibatches import Minibatch
from metacog.tasks.sarl.network import QNetwork
from metacog.tasks.sarl.rendering import render_game
from metacog.tasks.sarl.stages import Phase

from .baselines import ElasticDistiller
from .consolidation import Consolidation
from .history import MAX_EPISODES, MeasuredLearner
from .joint import JointEnvironments
from .rehearsal import Rehearsal, SelectionRule, StackedStores

if TYPE_CHECKING:
    from metacog.report.plotting import Plot
    from metacog.storage.results import CellResults

CURRICULUM = ("breakout", "space_invaders", "seaquest", "freeway")
SLOW_PREFIX = "rehearsal.network."


class Continual(MeasuredLearner):
    """The `Learner` on several games in turn, with no label of the game. It takes all of that class's arguments.

    With neither a store nor a distiller this is plain fine-tuning. The defaults are those of the recipe `continual`.

    Args:
        envs: The games, in order. Their observations may differ in the last dimension, which is padded.
        frames: The budget for each game.
        episodes: The fewest episodes of each game in an evaluation.
        evaluation_frames: Short games play more, up to 1,000, so as to take about this many frames.
        distiller: Penalties on the Q-network and, apart, on the wager: the paper's, or an `ElasticDistiller`.
        store: Keeps states of each game for rehearsal. Each game gets an equal share of its capacity.
            With None, `keep`, `review` and the arguments for rehearsal have no effect.
        keep: Which states: any, those that the wager is most or least confident of, or the least like the others.
        rehearsal_batch: Stored states in an update; under `Consolidation`, in every second update of a round.
        rehearsal_weight: The weight of the loss on them during play.
        review: Updates without play that end each stage but the first. They rehearse every game so far, this one too.
        review_weight: The weight of the rehearsal loss in them.
        temperature: Softens the preferences that are rehearsed, in units of a game's mean spread of values.
        rehearsal: How the store is used: `Consolidation`, `ExperienceReplay`, `Rehearsal`, or a subclass.
        evaluations: The fewest evaluations after the first stage, of which `online_retention` takes the worst.
        joint: Play all games at once, in one stage with the frames and updates of all. It needs `store: null`.

    Example:
        >>> [phase.steps for phase in Continual(["breakout", "freeway"], review=500).list_phases()]
        [2964, 2964, 500]
    """

    headline = ("retention", "online_retention", "worst_retention", "forgetting")
    has_stages = True
    test_conditions = ("evaluation_frames",)

    @checked
    def __init__(
        self,
        envs: Annotated[tuple[str, ...], Field(min_length=1, max_length=100)] = CURRICULUM,
        setting: Setting = 1,
        frames: Count = 100_000,
        exploration_frames: Count = 30_000,
        holding: Probability = 0.5,
        episodes: Annotated[int, Field(ge=2, le=MAX_EPISODES)] = 10,
        evaluation_frames: Count = 25_000,
        distiller: Callable[[nn.Module], TeacherDistiller] | None = None,
        store: Callable[[int], EpisodicStore] | None = partial(EpisodicStore, capacity=40_000),
        keep: SelectionRule = "random",
        rehearsal_batch: Annotated[int, Field(ge=1, le=65_536)] = 96,
        rehearsal_weight: Weight = 1.0,
        review: Annotated[int, Field(ge=0)] = 0,
        review_weight: Positive = 1.0,
        temperature: Positive = 0.3,
        rehearsal: Callable[..., Rehearsal] = Consolidation,
        evaluations: Annotated[int, Field(ge=1, le=1000)] = 10,
        joint: bool = False,
        **learner: Any,
    ) -> None:
        if len(set(envs)) < len(envs):
            raise ValueError("envs: a game is listed twice, which would leave its retention ambiguous.")
        if joint and (store or distiller):
            raise ValueError("joint: has no earlier game to preserve. Set model.store and model.distiller to null.")
        learner |= {"exploration_frames": exploration_frames, "holding": holding, "episodes": episodes}
        super().__init__(envs, True, setting, frames, distiller=distiller, **learner)
        if store and keep in ("confident", "doubtful") and self.wager is None:
            raise ValueError(f"keep: {keep!r} needs a wager, and setting {self.setting} has none. Use 3 to 6.")
        if joint and self.env_count < len(envs):
            raise ValueError(f"actors: {self.env_count} are too few to play {len(envs)} games jointly.")
        self.is_joint, self.games_per_stage = joint, len(envs) if joint else 1
        self.rehearsal: Rehearsal | None = None
        self.rehearsal_weight, self.review, self.review_weight = rehearsal_weight, review, review_weight
        if store:
            options = {"keep": keep, "batch": rehearsal_batch, "temperature": temperature}
            self.rehearsal = rehearsal(agent=self, store=store(self.q.encoder.out_features), **options)
        self.create_history(evaluations, evaluation_frames)

    @classmethod
    def stack(cls, tasks: Sequence[Self]) -> Self:
        stores = [store for task in tasks if task.rehearsal for store in task.rehearsal.list_stores()]
        if (task := super().stack(tasks)).rehearsal and len(tasks) > 1:
            task.rehearsal.store = StackedStores(stores)
        return task

    @property
    def policy_network(self) -> QNetwork:
        return self.rehearsal.network if isinstance(self.rehearsal, Consolidation) else self.q

    @property
    def current_rehearsal_weight(self) -> float:
        weight = self.rehearsal_weight if self.phase.collects else self.review_weight
        return weight if self.rehearsal and self.phase.stage and self.training else 0

    def list_parameter_groups(self) -> list[dict[str, Any]]:
        groups = super().list_parameter_groups()
        if isinstance(self.rehearsal, Consolidation):
            groups[0]["params"] += self.policy_network.parameters()
        return groups

    def select_initial_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The `policy_network` starts from the `policy_network` of the earlier task."""
        source = SLOW_PREFIX if any(name.startswith(SLOW_PREFIX) for name in weights) else "q."
        prefix = "q." if self.policy_network is self.q else SLOW_PREFIX
        return weights | {
            prefix + name.removeprefix(source): weights[name] for name in weights if name.startswith(source)
        }

    def count_draws(self, update_count: int) -> int:
        if not (self.rehearsal and self.current_rehearsal_weight):
            return super().count_draws(update_count)
        return super().count_draws(update_count) + self.rehearsal.count_draws(self, update_count)

    def sample_minibatches(self, replay: ReplayBuffer, count: int, uniforms: Tensor) -> list[Minibatch]:
        own_count = super().count_draws(count)
        minibatches = super().sample_minibatches(replay, count, uniforms[:, :own_count])
        if self.rehearsal is None:
            return minibatches
        return self.rehearsal.extend_minibatches(self, minibatches, uniforms[:, own_count:])

    def compute_losses(self, batch: Minibatch) -> dict[str, Tensor]:
        if self.phase.stage or self.init_from:
            losses = super().compute_losses(batch)
        else:  # there is no teacher yet
            losses = self.apply_components(self.compute_first_order(self.q, batch))
        loss = self.rehearsal.compute_loss(self, batch, self.current_rehearsal_weight) if self.rehearsal else None
        return losses if loss is None else losses | {"rehearsal_loss": loss}

    def list_phases(self) -> list[Phase]:
        reviews = [Phase(stage, self.review, collects=False) for stage in range(1, len(self.games))]
        phases = super().list_phases() + reviews * bool(self.rehearsal and self.review)
        return sorted(phases, key=lambda phase: phase.stage)

    def begin_stage(self, stage: int) -> None:
        if stage:
            self.restore_plasticity(self.q)
            if self.distillers and isinstance(distiller := self.distillers[0], ElasticDistiller):
                distiller.estimate_importance(self)
            self.snapshot_teachers()
        super().begin_stage(stage)

    def end_phase(self) -> None:
        if self.phase.collects and self.rehearsal is not None:
            with self.use_evaluation_mode():
                self.rehearsal.store_states(self)

    def open_training_environments(self, stage: int, streams: RandomStreams) -> VectorEnvironment:
        if not self.is_joint:
            return super().open_training_environments(stage, streams)
        with ExitStack() as stack:
            counts = [len(range(index, self.env_count, len(self.games))) for index in range(len(self.games))]
            parts = [
                stack.enter_context(closing(self.open_environments(game, count, streams, is_resumable=True)))
                for game, count in zip(self.games, counts, strict=True)
            ]
            stack.pop_all()
        return JointEnvironments(parts)

    def set_resume_state(self, state: dict[str, Any]) -> None:
        super().set_resume_state(state)
        if self.rehearsal:
            self.rehearsal.copy_to_device(self.device)

    def estimate_memory(self) -> int:
        if self.rehearsal is None:
            return super().estimate_memory()
        state_bytes = self.rehearsal.states_per_entry * count_transition_bytes(self.template)
        entry_count = self.rehearsal.entries_per_game * len(self.games)
        return super().estimate_memory() + entry_count * (4 * self.q.encoder.out_features + state_bytes)

    def render_episode(self, max_frames: int) -> list[Image]:
        frame_count = max(1, max_frames // len(self.games))
        return [frame for game in self.games for frame in render_game(self, game, frame_count)]

    @classmethod
    def plots(cls, cells: Sequence["CellResults"]) -> Iterator["Plot"]:
        from . import comparison, plots  # matplotlib is slow to import

        yield from comparison.plot_relative_scores(cells)
        yield from plots.plot_online_scores(cells)
        yield from plots.plot_return_matrices(cells)
        yield from plots.plot_loss_weights(cells)

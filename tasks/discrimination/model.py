"""The two-choice experiment of metacognition research: each trial has a choice, a reaction time and a confidence."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from metacog.components import Cascade, Linear, SecondOrderWager, checked
from metacog.components.arguments import Count, Positive, Weight, Width
from metacog.components.layers import get_constant
from metacog.metrics import reaction_times
from metacog.schedules import attach_schedule, compute_cosine_factor
from metacog.step import FirstOrderOutput
from metacog.task import Task

from .metrics import score_discrimination

Levels = Annotated[tuple[Positive, ...], Field(min_length=1, max_length=12)]
TrialCount = Annotated[int, Field(ge=2, le=100_000)]

INPUT_SCALE = 0.25  # gives the default inputs a magnitude of about 1
SIGNAL_NAMES = ("stimulus", "response", "correct", "reaction_time")
DEFAULT_WAGER = partial(SecondOrderWager, hidden=32, dropout=0.0, units=1, detach=True, spread=0.5)


class Batch(NamedTuple):
    """`inputs` has the shape `(row_count, 2)`, and the others `(row_count,)`."""

    inputs: Tensor
    stimulus: Tensor
    threshold: Tensor


class TickNoise(nn.Module):
    """Adds noise with the standard deviation `scale`, in evaluation mode too."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        return x + self.scale * torch.randn_like(x)


class Discrimination(Task):
    """Which of two alternatives has more evidence? The cascade gives the choice and its time, and the wager confidence.

    The input is the evidence for each alternative: `strength · pedestal`, plus `strength` for the correct one, plus
    noise. The network responds at the first tick at which its activation exceeds a threshold, which falls linearly
    to zero at the last tick. The wager compares the inputs with the choice probabilities at that tick.

    Args:
        updates: Batches of training.
        batch_size: Trials in a batch.
        strengths: Each trial has one of them, which the network is not told.
        noise: The standard deviation of each input's noise, which is constant within a trial.
        pedestal: The evidence that both alternatives have, as a multiple of the strength.
        tick_noise: The standard deviation of the noise that each tick adds to the network's output.
        threshold: The decision threshold of the main test, in log-odds.
        thresholds: Each trial of training, and of the `speed` test, has one of them.
        test_trial_count: Trials in each test.
        positive_evidence: The `evidence` test adds this to both inputs on half of its trials.
        hidden: The network's hidden units.
        learning_rate: Adam's initial rate, which falls to zero along a cosine.
        cascade: Accumulates the network's output. Without it, the network responds after one noisy pass.
        wager: Gives the confidence.
        **components: The other arguments of `Task`.

    Example:
        >>> columns = Discrimination().respond(torch.tensor([[2.0, 3.0], [5.0, 4.0]]), torch.ones(2))
        >>> [columns[name].shape for name in ("response", "reaction_time", "log_odds")]
        [torch.Size([2]), torch.Size([2]), torch.Size([2])]
    """

    cohort = 10
    generates_data = requires_float32 = True
    headline = ("accuracy", "type2_auroc", "m_ratio")
    test_conditions = (
        *("strengths", "noise", "pedestal", "tick_noise"),
        *("threshold", "thresholds", "test_trial_count", "positive_evidence"),
    )
    memory_advice = "Make model.batch_size, model.test_trial_count or model.cascade.ticks smaller, or lower --cohort."

    @checked
    def __init__(
        self,
        updates: Count = 600,
        batch_size: TrialCount = 256,
        strengths: Levels = (0.125, 0.25, 0.5, 1.0, 1.5, 2.5),
        noise: Positive = 1.0,
        pedestal: Weight = 2.0,
        tick_noise: Weight = 5.0,
        threshold: Positive = 1.0,
        thresholds: Levels = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0),
        test_trial_count: TrialCount = 6000,
        positive_evidence: Positive = 1.0,
        hidden: Width = 32,
        learning_rate: Positive = 0.02,
        cascade: Cascade | None = Cascade(ticks=30, start="rest"),
        wager: Callable[[int], SecondOrderWager] | None = DEFAULT_WAGER,
        **components: Any,
    ) -> None:
        super().__init__(cascade=cascade, wager=wager, **components)
        self.steps, self.batch_size, self.learning_rate = updates, batch_size, learning_rate
        self.strengths, self.noise, self.pedestal = strengths, noise, pedestal
        self.threshold, self.thresholds = threshold, thresholds
        self.test_trial_count, self.positive_evidence = test_trial_count, positive_evidence
        self.network = nn.Sequential(Linear(2, hidden), nn.ReLU(), Linear(hidden, 1), TickNoise(tick_noise))
        self.cascade = self.component_config.build_cascade()
        self.tick_count = 1 if self.cascade is None else self.cascade.ticks
        self.build_components(self.component_config, 2, hidden, SIGNAL_NAMES)

    def compute_means(self, stimulus: Tensor, strength: Tensor) -> Tensor:
        """The inputs without noise, with shape `(..., 2)`, for a boolean `stimulus` and a `strength` that broadcast."""
        return strength[..., None] * (self.pedestal + torch.stack([~stimulus, stimulus], dim=-1))

    def sample_levels(self, levels: tuple[float, ...], row_count: int) -> Tensor:
        """Draw `row_count` of `levels`, uniformly."""
        indices = torch.randint(len(levels), (row_count,), device=self.device)
        return get_constant(tuple(levels), torch.float32, self.device)[indices]

    def sample_trials(self, row_count: int) -> tuple[Batch, Tensor]:
        """Trials with random `thresholds`, and the strength of each."""
        stimulus = torch.rand(row_count, device=self.device) < 0.5
        strength, threshold = (self.sample_levels(levels, row_count) for levels in (self.strengths, self.thresholds))
        means = self.compute_means(stimulus, strength)
        return Batch(means + self.noise * torch.randn_like(means), stimulus, threshold), strength

    def sample_batch(self) -> Batch:
        return self.sample_trials(self.batch_size)[0]

    def compute_first_order(self, network: nn.Sequential, batch: Batch) -> FirstOrderOutput:
        features, readout = network[:2](INPUT_SCALE * batch.inputs), network[2:]
        trace = (readout(features)[None] if self.cascade is None else self.cascade.trace(readout, features))[..., 0]
        thresholds = torch.linspace(1, 0, len(trace) + 1, device=self.device)[1:, None] * batch.threshold
        ticks = reaction_times(trace.abs() - thresholds, 0)
        activation = trace.gather(0, ticks[None] - 1)[0]
        response = activation > 0
        return FirstOrderOutput(
            features,
            inputs=torch.where(response[:, None], batch.inputs.flip(1), batch.inputs),  # the chosen alternative first
            outputs=torch.stack([activation.abs(), -activation.abs()], dim=1).sigmoid(),
            losses={"task_loss": F.binary_cross_entropy_with_logits(trace[-1], batch.stimulus.to(trace))},
            signals=dict(zip(SIGNAL_NAMES, (batch.stimulus, response, response == batch.stimulus, ticks), strict=True)),
            answers=response,
            labels=batch.stimulus,
        )

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), self.learning_rate)
        return attach_schedule(self, optimizer, partial(compute_cosine_factor, step_count=self.steps))

    def estimate_memory(self) -> int:
        """A test keeps about four float32 copies of the trace and two of the hidden layer."""
        row_size = 4 * self.tick_count + 2 * len(self.network.get_parameter("0.bias"))
        return super().estimate_memory() + 4 * row_size * max(self.batch_size, self.test_trial_count)

    def respond(self, inputs: Tensor, threshold: Tensor) -> dict[str, Tensor]:
        """The `response`, `reaction_time` and any wager's `log_odds` for `inputs` of shape `(row_count, 2)`.

        `threshold` and each result have the shape `(row_count,)`.
        """
        output = self.compute_first_order(self.network, Batch(inputs, inputs[:, 1] > inputs[:, 0], threshold))
        columns = {name: output.get_signal(name) for name in ("response", "reaction_time")}
        return columns if self.wager is None else columns | {"log_odds": self.compute_log_odds(output)}

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        """`respond` at the main test's `threshold`."""
        return self.respond(inputs, inputs.new_full((len(inputs),), self.threshold))

    def compute_ideal_log_odds(self, inputs: Tensor) -> Tensor:
        """The exact posterior log-odds of stimulus 1, with shape `(row_count,)`, when the strength is unknown."""
        stimulus = torch.tensor([[False], [True]], device=inputs.device)
        means = self.compute_means(stimulus, torch.tensor(self.strengths, device=inputs.device))
        log_likelihoods = (-(inputs[:, None, None] - means).square().sum(-1) / (2 * self.noise**2)).logsumexp(-1)
        return log_likelihoods[:, 1] - log_likelihoods[:, 0]

    def compute_trials(self, batch: Batch) -> dict[str, Tensor]:
        columns = super().compute_trials(batch)
        return columns if self.wager is None else columns | {"certainty": columns["log_odds"].sigmoid()}

    def compute_ideal_trials(self, batch: Batch) -> dict[str, Tensor]:
        """The ideal observer's judgements of `batch`. Its `certainty` is the probability that it is correct."""
        log_odds = self.compute_ideal_log_odds(batch.inputs)
        columns = {"stimulus": batch.stimulus, "response": log_odds > 0, "certainty": log_odds.abs().sigmoid()}
        return columns | {"correct": columns["response"] == batch.stimulus}

    def test_trials(self) -> dict[str, Tensor]:
        """The conditions share their inputs. `evidence` shows half of them twice, with and without the addition."""
        speed_batch, strength = self.sample_trials(self.test_trial_count)
        batch = speed_batch._replace(threshold=torch.full_like(strength, self.threshold))
        indices = torch.arange(len(strength), device=self.device)
        paired, added = indices // 2, self.positive_evidence * (indices % 2)
        evidence_batch = Batch(batch.inputs[paired] + added[:, None], batch.stimulus[paired], batch.threshold)
        conditions = {
            "": self.compute_trials(batch) | {"strength": strength},
            "ideal/": self.compute_ideal_trials(batch) | {"strength": strength},
            "speed/": self.compute_trials(speed_batch) | {"emphasis": speed_batch.threshold},
            "evidence/": self.compute_trials(evidence_batch) | {"positive_evidence": added},
            "ideal_evidence/": self.compute_ideal_trials(evidence_batch) | {"positive_evidence": added},
        }
        return {prefix + name: column for prefix, columns in conditions.items() for name, column in columns.items()}

    def score(self, trials: Mapping[str, np.ndarray]) -> dict[str, float]:
        return score_discrimination(trials)

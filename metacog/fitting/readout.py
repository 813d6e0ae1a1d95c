"""A trained network as a model of a subject.

The network answers a grid of inputs once, at each of a few thresholds. A subject's parameters give the probability of
each grid cell, so the likelihood is a weighted sum of the network's answers, and can be differentiated.
"""

import math
from typing import Protocol, runtime_checkable

import pandas as pd
import torch
from torch import Tensor
from torch.special import ndtr

from .counts import Counts
from .likelihood import Model, Parameters, Prediction, integrate_normal, rate_confidence

GRID_SHAPE, SAMPLES_PER_CELL = (40, 16), 128
GRID_EXTENTS = 3.2, 2.4  # the edges are the sinh of a uniform grid: fine at the centre, and wide in the tails
LOG2_THRESHOLDS = range(-3, 3)  # relative to the task's own threshold
BIN_COUNT, BIN_WIDTH = 32, 0.2
REFERENCE_TRIAL_COUNT, MAX_BATCH_SIZE = 20_000, 20_000
TICK_SPAN = 0.75  # the duration of all the ticks, as a fraction of the median reaction time


@runtime_checkable
class Observer(Protocol):
    """What a task needs to be fitted. `metacog.tasks.Discrimination` documents each member."""

    strengths: tuple[float, ...]
    noise: float
    threshold: float
    tick_count: int

    def compute_means(self, stimulus: Tensor, strength: Tensor) -> Tensor: ...
    def respond(self, inputs: Tensor, threshold: Tensor) -> dict[str, Tensor]: ...
    def compute_ideal_log_odds(self, inputs: Tensor) -> Tensor: ...


def rotate_inputs(inputs: Tensor) -> Tensor:
    """Convert `(..., 2)` from two inputs to their difference and total, each divided by √2, or back."""
    return inputs @ torch.tensor([[-1.0, 1.0], [1.0, 1.0]]) / math.sqrt(2)


def compute_lagrange_weights(x: Tensor, knots: Tensor) -> Tensor:
    """Shape `(len(x), len(knots))`: each knot's weight in polynomial interpolation at `x`.

    Linear weights would mix the outcomes of two thresholds, which overstates the variance of the reaction times.
    """
    is_own_knot = torch.eye(len(knots), dtype=torch.bool)
    factors = (x[:, None, None] - knots) / (knots[:, None] - knots).masked_fill(is_own_knot, 1)
    return factors.masked_fill(is_own_knot, 1).prod(-1)


class Readout(Model):
    """The responses of a task's network, or of its ideal observer, to the inputs that a subject's parameters define.

    Confidence is the normal score of the wager among the task's own trials, so that its scale is the same for every
    network. The threshold is fitted only with reaction times, which are `non_decision_time` plus the ticks' duration,
    times lognormal noise.

    Args:
        task: The trained task, in evaluation mode and on the CPU.
        counts: The trials.
        is_ideal: Whether the ideal observer replaces the network and its wager.
    """

    @torch.no_grad()
    def __init__(self, task: Observer, counts: Counts, is_ideal: bool = False) -> None:
        super().__init__(counts)
        self.task, self.is_ideal, self.median_time = task, is_ideal, counts.median_time
        self.mean_strength = torch.tensor(task.strengths).mean()
        strength = torch.tensor(task.strengths)[torch.randint(len(task.strengths), (REFERENCE_TRIAL_COUNT,))]
        means = task.compute_means(torch.rand_like(strength) < 0.5, strength)
        inputs = means + task.noise * torch.randn_like(means)
        _, log_odds, _ = self.compute_responses(inputs, torch.full_like(strength, task.threshold))
        self.tick_count = task.tick_count
        self.centres = BIN_WIDTH * (torch.arange(BIN_COUNT) - (BIN_COUNT - 1) / 2)
        self.confidence_edges = log_odds.quantile(ndtr(self.centres[1:] - BIN_WIDTH / 2))
        self.grid_edges = [
            axis.mean() + axis.std() / 2 * torch.linspace(-extent, extent, size + 1).sinh()
            for axis, extent, size in zip(rotate_inputs(inputs).T, GRID_EXTENTS, GRID_SHAPE, strict=True)
        ]
        self.initial["metacognitive_noise"] = torch.tensor(-0.7)
        self.has_times = not (is_ideal or math.isnan(self.median_time)) and self.tick_count > 1
        if self.has_times:
            initial = {"threshold": 0.0, "non_decision_time": -0.3, "reaction_time_noise": -1.2}
            self.initial |= {name: torch.tensor(value) for name, value in initial.items()}
        self.log2_thresholds = torch.tensor(LOG2_THRESHOLDS if self.has_times else [0]) + math.log2(task.threshold)
        self.table = torch.stack([self.tabulate_responses(2**value) for value in self.log2_thresholds.tolist()], dim=1)

    def compute_responses(self, inputs: Tensor, threshold: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The response, the log-odds that it is correct, and the tick, for `inputs` of shape `(trial_count, 2)`."""
        if self.is_ideal:
            log_odds = self.task.compute_ideal_log_odds(inputs)
            return log_odds > 0, log_odds.abs(), torch.ones(len(inputs), dtype=torch.long)
        batches = list(map(self.task.respond, inputs.split(MAX_BATCH_SIZE), threshold.split(MAX_BATCH_SIZE)))
        columns = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
        return columns["response"], columns["log_odds"], columns["reaction_time"]

    def tabulate_responses(self, threshold: float) -> Tensor:
        """For each grid cell, the frequency of each response and confidence bin, and then of each tick."""
        starts, stops = (
            torch.cartesian_prod(*(edges[part] for edges in self.grid_edges)) for part in (slice(-1), slice(1, None))
        )
        inputs = rotate_inputs(starts.lerp(stops, torch.rand(SAMPLES_PER_CELL, *starts.shape))).view(-1, 2)
        response, log_odds, ticks = self.compute_responses(inputs, torch.full((len(inputs),), threshold))
        outcomes = torch.cat(
            [BIN_COUNT * response + torch.bucketize(log_odds, self.confidence_edges), 2 * BIN_COUNT + ticks - 1]
        )
        outcomes = outcomes.view(-1, len(starts)).T
        table = torch.zeros(len(starts), 2 * BIN_COUNT + self.tick_count)
        return table.scatter_add(1, outcomes, torch.full(outcomes.shape, 1 / SAMPLES_PER_CELL))

    def constrain_parameters(self, raw: Parameters, counts: Counts) -> Parameters:
        """The sensitivities become one `sensory_noise`, and `strengths` whose mean is that of the task's own.

        The mean is over the strengths that the row has trials of, since the others stay at their prior.
        """
        parameters = super().constrain_parameters(raw, counts)
        sensitivity = parameters.pop("sensitivity")
        noise = math.sqrt(2) * self.mean_strength / sensitivity.where(counts.has_level, math.nan).nanmean(1)
        parameters |= {"sensory_noise": noise, "strengths": sensitivity * noise[:, None] / math.sqrt(2)}
        if self.has_times:
            parameters["threshold"] = 2 ** self.log2_thresholds[0].lerp(
                self.log2_thresholds[-1], raw["threshold"].sigmoid()
            )
            parameters["non_decision_time"] = self.median_time * raw["non_decision_time"].exp()
        return parameters

    def compute_input_means(self, parameters: Parameters) -> Tensor:
        """Shape `(row_count, level_count, 2, 2)`: the mean difference and total of the inputs, for each stimulus."""
        stimulus = torch.tensor([False, True])
        difference, total = rotate_inputs(self.task.compute_means(stimulus, parameters["strengths"][..., None])).unbind(
            -1
        )
        return torch.stack([difference - (parameters["bias"] * parameters["sensory_noise"])[:, None, None], total], -1)

    def compute_log_times(self, non_decision_time: Tensor, ticks: Tensor) -> Tensor:
        return (non_decision_time + TICK_SPAN * self.median_time * ticks / self.tick_count).log()

    def predict_trials(self, parameters: Parameters, counts: Counts) -> Prediction:
        difference, total = (
            integrate_normal(edges[1:-1], mean[..., None], parameters["sensory_noise"].view(-1, 1, 1, 1))
            for edges, mean in zip(self.grid_edges, self.compute_input_means(parameters).unbind(-1), strict=True)
        )
        outcomes = torch.tensordot((difference[..., None] * total[..., None, :]).flatten(-2), self.table, dims=1)
        weights = torch.ones(len(outcomes), 1)
        if self.has_times:
            weights = compute_lagrange_weights(parameters["threshold"].log2(), self.log2_thresholds)
        masses, ticks = torch.einsum("nlsto,nt->nlso", outcomes, weights).split([2 * BIN_COUNT, self.tick_count], -1)
        judgements = rate_confidence(masses.unflatten(-1, (2, BIN_COUNT)), self.centres, BIN_WIDTH, parameters)
        if not self.has_times:
            return Prediction(judgements)
        log_times = self.compute_log_times(parameters["non_decision_time"][:, None], 1 + torch.arange(self.tick_count))
        noise = parameters["reaction_time_noise"][:, None, None]
        time_bins = integrate_normal(counts.time_edges[:, None], log_times[..., None], noise)
        return Prediction(judgements, ticks @ time_bins[:, None])

    @torch.no_grad()
    def simulate_trials(self, parameters: Parameters, indexed: pd.DataFrame) -> pd.DataFrame:
        """Run the network on each trial of `indexed`, and return its `response`, `rating` and `reaction_time`."""
        row, level, stimulus = (torch.tensor(indexed[name].to_numpy()) for name in ("row", "level", "stimulus"))
        values = {name: value[row] for name, value in parameters.items()}
        means = self.compute_input_means(parameters)[row, level, stimulus]
        inputs = rotate_inputs(torch.normal(means, values["sensory_noise"][:, None].expand_as(means)))
        threshold = values.get("threshold", torch.full(row.shape, self.task.threshold))
        response, log_odds, ticks = self.compute_responses(inputs, threshold)
        noise = (values["metacognitive_noise"] ** 2 + BIN_WIDTH**2 / 4).sqrt()
        confidence = torch.normal(self.centres[torch.bucketize(log_odds, self.confidence_edges)], noise)
        rating = 1 + (confidence[:, None] > parameters["criteria"][row, response.long()]).sum(1)
        columns = {"response": response.long(), "rating": rating}
        if self.has_times:
            log_times = self.compute_log_times(values["non_decision_time"], ticks)
            columns["reaction_time"] = torch.normal(log_times, values["reaction_time_noise"]).exp().double()
        return pd.DataFrame({name: column.numpy() for name, column in columns.items()}, indexed.index)

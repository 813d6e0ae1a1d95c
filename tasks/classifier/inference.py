"""The classifier's answers and its confidence in them, in training and afterwards."""

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.nn import functional as F

from metacog.components import dropping
from metacog.components.layers import preserve_modes, to_full_precision
from metacog.step import FirstOrderOutput

from .data import Examples
from .evidence import Measurements, measure_change
from .network import Probabilities, extract_features
from .phases import TwoPhaseTask
from .shifts import perturb_inputs

RANK_COUNT = 10  # the wager sees this many of the strongest classes
UNTRAINED = "training stopped before the wager was trained; `fit_wager()` trains it"


class Decision(NamedTuple):
    """For each row: the class chosen, the wager's probability that it is correct, and the ticks that it took."""

    answer: Tensor
    confidence: Tensor
    ticks: Tensor


class WageringTask(TwoPhaseTask):
    """Settles the network's softmax, and gives it to the wager together with the evidence."""

    perturbed: float
    stop_at: float

    # The shared step

    def compute_losses(self, batch: Any) -> dict[str, Tensor]:
        inputs, labels = self.prepare_batch(batch)
        if self.trains_wager and self.perturbed:
            inputs = perturb_inputs(inputs, self.perturbed)
        run_network = partial(self.compute_first_order, batch=Examples(inputs, labels))
        return self.apply_components(run_network(self.network), run_network)

    def compute_first_order(self, network: nn.Module, batch: Examples) -> FirstOrderOutput:
        """In the network's phase its loss, with the logits as what a distiller preserves. Then the cascade's ticks."""
        if not self.trains_wager:
            logits = to_full_precision(network(batch.inputs))
            return FirstOrderOutput(logits, logits, logits, {"task_loss": F.cross_entropy(logits, batch.labels)})
        activations = self.trace_network(network, batch.inputs).nan_to_num()  # a perturbation may leave its domain
        measurements = self.measure_inputs(batch.inputs)[2] if self.evidence.needs_examples else {}
        return self.describe_activations(activations, measurements, batch.labels)

    def describe_activations(
        self,
        activations: Tensor,
        measurements: Measurements,
        labels: Tensor | None = None,
        disagreement: Tensor | None = None,
    ) -> FirstOrderOutput:
        """The wager's comparison, with a row for each tick and input. `disagreement` is by default that of the trace.

        It compares the total activation, and the strongest classes' shares of it, with rest and chance, and the
        evidence with zero. So the more reliable an answer looks, the more the wager is driven.
        """
        activations, answers = activations.to(self.dtype), activations.argmax(2)
        total, class_count = activations.sum(2, keepdim=True), activations.shape[2]
        shares = activations.topk(min(class_count, RANK_COUNT)).values / total.clamp(min=1e-6)
        if disagreement is None and "disagreement" in self.evidence.kinds:
            changes = measure_change(torch.cat([activations[:1], activations[:-1]]), activations)
            disagreement = changes.cumsum(0) / torch.ones_like(changes).cumsum(0)
        rows = torch.cat([total, shares, self.evidence(shares, answers, disagreement, measurements)], 2).flatten(0, 1)
        chance = F.pad(torch.full_like(shares, 1 / class_count), (1, self.evidence.size)).flatten(0, 1)
        signals = {} if labels is None else {"correct": (answers == labels).flatten()}
        return FirstOrderOutput(rows, rows, chance, {}, signals, answers.flatten())

    # Inference

    def compose_softmax(self, network: nn.Module) -> nn.Module:
        return nn.Sequential(self.pad_single_rows(network), Probabilities())

    @torch.no_grad()
    def measure_inputs(self, inputs: Tensor) -> tuple[Tensor, Tensor, Measurements]:
        """The logits, the hidden features and the evidence's measurements, from one pass without dropout."""
        logits, features = extract_features(self.pad_single_rows(self.network), inputs)
        return logits, features, self.evidence.measure_inputs(inputs, features)

    @torch.no_grad()
    def trace_network(self, network: nn.Module, inputs: Tensor, logits: Tensor | None = None) -> Tensor:
        """Without a cascade, `logits` save the pass through `network`."""
        if self.cascade is not None:
            with dropping(network), dropping(self.cascade):
                return self.cascade.trace(self.compose_softmax(network), inputs)
        if logits is not None:
            return logits.softmax(1)[None]
        with preserve_modes(network):
            return self.compose_softmax(network.eval())(inputs)[None]

    def trace_activations(self, inputs: Any) -> Tensor:
        """The activations, `(tick_count, row_count, class_count)`. Without a cascade: one tick, and no dropout."""
        return self.trace_network(self.network, self.convert_inputs(inputs))

    def compute_wagers(self, activations: Tensor, measurements: Measurements, **options: Tensor) -> Tensor:
        """The log-odds that the strongest class is correct, with the shape `(tick_count, row_count)`."""
        if not (self.has_weights or self.init_from):
            rank_zero_warn("The confidence is arbitrary, since `Trainer.fit` has not been called.")
        elif not self.has_trained_wager:
            rank_zero_warn(f"The confidence is arbitrary: {UNTRAINED}.")
        output = self.describe_activations(activations, measurements, **options)
        return self.compute_log_odds(output).view(activations.shape[:2])

    def forward(self, inputs: Any) -> tuple[Tensor, Tensor | None]:
        """The settled activations, `(row_count, class_count)`, and the log-odds that the strongest is correct."""
        if self.wager is None:
            return self.trace_activations(inputs)[-1], None
        logits, _, measurements = self.measure_inputs(inputs := self.convert_inputs(inputs))
        activations = self.trace_network(self.network, inputs, logits)
        return activations[-1], self.compute_wagers(activations, measurements)[-1]

    def decide(self, inputs: Any) -> Decision:
        """Answer each row of `inputs`. A cascade settles it only until the wager's confidence passes `stop_at`."""
        if self.wager is None:
            raise ValueError("setting: a decision's confidence needs a wager, which settings 3 to 6 have.")
        is_training = self.training or self.wager.training
        with self.use_evaluation_mode() if is_training else nullcontext(), torch.inference_mode():
            if self.cascade is not None:
                decision = self.decide_early(self.convert_inputs(inputs))
            else:
                activation, log_odds = self(inputs)
                decision = Decision(answers := activation.argmax(1), log_odds.sigmoid(), torch.ones_like(answers))
        return Decision(*map(torch.clone, decision))  # ordinary tensors, which the caller may modify

    def decide_early(self, inputs: Tensor) -> Decision:
        assert self.cascade is not None
        measurements, rows = self.measure_inputs(inputs)[2], torch.arange(len(inputs), device=inputs.device)
        confidence, change_sums = torch.zeros(2, len(inputs), device=inputs.device).to(self.dtype)
        previous, tick_count = None, 0

        def update_confidence(_: Tensor, activation: Tensor) -> Tensor:
            """Wager on the active `rows`, and return which of them stop."""
            nonlocal rows, previous, tick_count
            tick_count += 1
            change_sums[rows] += measure_change(activation if previous is None else previous, activation)
            selected = {name: values[rows] for name, values in measurements.items()}
            log_odds = self.compute_wagers(activation[None], selected, disagreement=change_sums[rows] / tick_count)
            confidence[rows] = log_odds[0].sigmoid().to(confidence)
            is_done = confidence[rows] > self.stop_at
            rows, previous = rows[~is_done], activation[~is_done]
            return is_done

        with dropping(self.network), dropping(self.cascade):
            activation, ticks = self.cascade.until(self.compose_softmax(self.network), inputs, update_confidence)
        if len(rows):  # they ran to the last tick
            update_confidence(inputs, activation[rows])
        return Decision(activation.argmax(1), confidence, ticks)

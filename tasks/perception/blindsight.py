import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from scipy.special import logit
from torch import Tensor
from torch.nn import functional as F

from metacog.components import Cascade, ContractiveLoss, SecondOrderWager, StrongStimulus, WagerTarget, checked, kernels
from metacog.components.arguments import Count, DropoutRate, Fraction, Positive, Weight, Width
from metacog.components.fast_paths import get_exact_type
from metacog.components.settings import Setting
from metacog.metrics import reaction_times, score_trials
from metacog.schedules import attach_schedule
from metacog.step import FirstOrderOutput
from metacog.storage.results import group_by_condition

from .base import ONE_UNIT_WAGER, Batch, Perception
from .network import Autoencoder

if TYPE_CHECKING:
    from metacog.report.plotting import Plot
    from metacog.storage.results import CellResults

STRENGTH_THRESHOLD = 0.5


class Condition(NamedTuple):
    """The background is floor + U(0, noise), and stimuli are scaled by gain."""

    noise: float
    floor: float = 0.0
    gain: float = 1.0

    @property
    def threshold(self) -> float:
        """The log-odds above which a wager is high."""
        return float(logit(STRENGTH_THRESHOLD * self.gain))


class Blindsight(Perception):
    """Locate a stimulus among many units, and wager on it (MAPS, after Pasquali et al., 2010).

    Args:
        setting: Which parts are switched on, from 1 (none) to 6 (all).
        epochs: Updates, each on fresh patterns.
        patterns: Patterns with a stimulus in an epoch and in each test; an epoch has as many without.
        units: Input units.
        hidden: The first order's hidden units.
        dropout: The first order's dropout rate.
        noise: The top of the uniform background in training and in the suprathreshold test.
        test_noise: The same in the subthreshold and low-vision tests.
        test_floor: Added to the background in those tests.
        low_vision_gain: Scales the stimulus, the wager's threshold and `criterion` in the low-vision test.
        criterion: The activation at which a cascade from rest responds, for reaction times.
        learning_rate: Adamax's rate for the first order.
        wager_learning_rate: Its rate for the second order.
        decay: Multiplies both rates periodically.
        decay_every: The period of `decay`, in epochs.
        cascade: Settles the first order's output, in settings 2, 4 and 6.
        wager: The second order, which is trained in settings 3 to 6.
        target: Labels the trials that deserve a high wager.
        loss: The first order's loss.
        **components: The other arguments of `Task`: `distiller`, `store` and `init_from`.

    Example:
        >>> outputs, log_odds = Blindsight(units=10)(torch.eye(10))
        >>> outputs.shape, log_odds.shape
        (torch.Size([10, 10]), torch.Size([10]))
    """

    cohort = 25
    test_conditions = ("patterns", "noise", "test_noise", "test_floor", "low_vision_gain", "criterion")
    headline = ("accuracy", "wager_accuracy", "subthreshold/accuracy", "low_vision/accuracy")
    signal_names = (*Perception.signal_names, "strong")

    @checked
    def __init__(
        self,
        setting: Setting = 6,
        epochs: Count = 200,
        patterns: Annotated[int, Field(ge=1, le=100_000)] = 100,
        units: Width = 100,
        hidden: Width = 40,
        dropout: DropoutRate = 0.1,
        noise: Weight = 0.0,
        test_noise: Weight = 0.02,
        test_floor: Weight = 0.0012,
        low_vision_gain: Fraction = 0.3,
        criterion: Fraction = 0.3,
        learning_rate: Positive = 0.5,
        wager_learning_rate: Positive = 0.1,
        decay: Fraction = 0.98,
        decay_every: Count = 25,
        cascade: Cascade = Cascade(),
        wager: Callable[[int], SecondOrderWager] = ONE_UNIT_WAGER,
        target: WagerTarget = StrongStimulus(),
        loss: ContractiveLoss = ContractiveLoss(),
        **components: Any,
    ) -> None:
        rates = learning_rate, wager_learning_rate
        super().__init__(setting, units, hidden, dropout, rates, cascade, wager, loss, target=target, **components)
        self.steps, self.patterns, self.units = epochs, patterns, units
        self.decay, self.decay_every, self.criterion = decay, decay_every, criterion
        self.conditions = {
            "": Condition(noise),
            "subthreshold/": Condition(test_noise, test_floor),
            "low_vision/": Condition(test_noise, test_floor, low_vision_gain),
        }

    def sample_patterns(self, condition: Condition, blank_count: int = 0) -> tuple[Batch, Tensor]:
        """Patterns with a stimulus and then `blank_count` without, and each stimulus's strength before the gain."""
        row_count, device = self.patterns + blank_count, self.device
        unit = torch.randint(self.units, (self.patterns, 1), device=device)
        strength = torch.rand(self.patterns, 1, device=device)
        empty = torch.zeros(row_count, self.units, device=device)
        background = empty + condition.floor
        if condition.noise:
            background = background + condition.noise * torch.rand(empty.shape, device=device)
        inputs = background.scatter(1, unit, condition.gain * strength)
        return Batch(inputs, empty.scatter(1, unit, (strength >= STRENGTH_THRESHOLD).float())), strength[:, 0]

    def is_reconstructed(self, batch: Batch, outputs: Tensor) -> Tensor:
        """The strongest output is the strongest input; without a stimulus, nothing is reported."""
        inputs, blank_outputs = batch.inputs[: self.patterns], outputs[self.patterns :]
        return torch.cat(
            [outputs[: self.patterns].argmax(1) == inputs.argmax(1), blank_outputs.amax(1) <= STRENGTH_THRESHOLD]
        )

    def sample_batch(self) -> Batch:
        return self.sample_patterns(self.conditions[""], blank_count=self.patterns)[0]

    def compute_first_order(self, network: Autoencoder, batch: Batch) -> FirstOrderOutput:
        """On a CPU, patterns of zeros skip the stock network and loss, whose results for them are constant."""
        stimuli, blanks = (Batch(*part) for part in zip(*(t.tensor_split([self.patterns]) for t in batch), strict=True))
        if not (
            kernels.supports_tensor(blanks.inputs)
            and get_exact_type(self.task_loss) is ContractiveLoss
            and type(network) is Autoencoder
            and network.maps_zero_to_half()
            and not torch.func.debug_unwrap(blanks.inputs).count_nonzero()
        ):
            return super().compute_first_order(network, batch)
        part, padding = super().compute_first_order(network, stimuli), (0, 0, 0, len(blanks.inputs))
        output = self.build_output(batch, F.pad(part.features, padding), F.pad(part.outputs, padding, value=0.5))
        output.losses["task_loss"] = part.losses["task_loss"] + blanks.targets.numel() * math.log(2)
        return output

    def estimate_memory(self) -> int:
        return self.estimate_batch_memory(2 * self.patterns)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adamax(self.get_parameter_groups())
        return attach_schedule(self, optimizer, lambda step: self.decay ** (step // self.decay_every))

    def test_trials(self) -> dict[str, Tensor]:
        """The judgement is localisation: `stimulus` is the strongest input, and `response` the strongest output."""
        trials: dict[str, Tensor] = {}
        inputs = {}
        for prefix, condition in self.conditions.items():
            batch, strength = self.sample_patterns(condition)
            output = self.reconstruct_batch(self.first_order, batch)
            log_odds = self.compute_log_odds(output)
            columns = {
                "strength": condition.gain * strength,
                "strong": strength >= STRENGTH_THRESHOLD,
                "detected": output.outputs.amax(1) > STRENGTH_THRESHOLD * condition.gain,
                "stimulus": batch.inputs.argmax(1).short(),
                "response": output.outputs.argmax(1).short(),
                "correct": output.get_signal("correct"),
                "deserved": self.compute_deserved(output),
                "log_odds": log_odds,  # the probability rounds to 1 in noise, which would hide how it ranks trials
                "high_wager": log_odds > condition.threshold,
            }
            trials |= {prefix + name: column for name, column in columns.items()}
            inputs[prefix] = batch.inputs
        if self.first_order.cascade is not None:
            for prefix, condition in self.conditions.items():
                strongest = self.first_order.trace_strongest_output(inputs[prefix])
                criterion = self.criterion * condition.gain
                trials[f"{prefix}reaction_time"] = reaction_times(strongest, criterion).short()
                trials[f"{prefix}censored"] = strongest.amax(0) <= criterion
        return trials

    def score(self, trials: Mapping[str, np.ndarray]) -> dict[str, float]:
        groups = group_by_condition(trials)
        return {
            prefix + name: value
            for prefix, condition in self.conditions.items()
            for name, value in score_trials(groups[prefix.rstrip("/")], condition.threshold).items()
        }

    @classmethod
    def plots(cls, cells: Sequence["CellResults"]) -> Iterator["Plot"]:
        from .plots import plot_stimulus_strength  # matplotlib is slow to import

        return plot_stimulus_strength(cells)

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from metacog.components import BeingRight, Cascade, ContractiveLoss, SecondOrderWager, WagerTarget, checked
from metacog.components.arguments import Count, DropoutRate, Fraction, Positive, Width
from metacog.components.settings import Setting
from metacog.metrics import Undefined, score_trials
from metacog.schedules import attach_schedule

from .base import ONE_UNIT_WAGER, Batch, Perception
from .ranger import RangerVA
from .string_sampler import GRAMMAR_A, GRAMMAR_B, StringSampler

if TYPE_CHECKING:
    from metacog.report.plotting import Plot
    from metacog.storage.results import CellResults

Length = Annotated[int, Field(ge=1, le=100)]
StringCount = Annotated[int, Field(ge=1, le=100_000)]

ANSWER_THRESHOLD = 0.1  # a slot whose strongest output is weaker gives no answer


class ArtificialGrammar(Perception):
    """Learn to reproduce a grammar's strings, and wager on doing so (MAPS, after Pasquali et al., 2010).

    Both networks are pre-trained on random strings. The first order then starts afresh on `grammar`,
    under a frozen second order, and is tested on strings of `grammar` and of `foil_grammar`.

    Args:
        setting: Which parts are switched on, from 1 (none) to 6 (all).
        epochs: Updates on the grammar: 3 for low awareness, 12 for high.
        pretrain_epochs: Updates on random strings, in the settings with a second order.
        grammar: Rules like "1 -> X 2 | V 3"; the first one starts a string.
        foil_grammar: The rules of the ungrammatical test strings.
        letters: The alphabet.
        shortest: The least length cap.
        longest: The greatest length cap.
        pretrain_strings: Strings in a pre-training epoch.
        train_strings: Strings in a training epoch.
        test_strings: Test strings of each grammar.
        hidden: The first order's hidden units.
        dropout: The first order's dropout rate.
        learning_rate: RangerVA's rate for the first order.
        wager_learning_rate: Its rate for the second order.
        decay: Multiplies both rates every epoch.
        cascade: Settles the first order's output, in settings 2, 4 and 6.
        wager: The second order, which is trained in settings 3 to 6.
        target: Labels the trials that deserve a high wager.
        loss: The first order's loss.
        **components: The other arguments of `Task`: `distiller`, `store` and `init_from`.

    Example:
        >>> task = ArtificialGrammar(letters="AB", grammar=["1 -> A 2", "2 -> B 1"], foil_grammar=["1 -> B 1"])
        >>> task.sample_batch().inputs.shape
        torch.Size([80, 24])
    """

    cohort = 75
    test_conditions = ("grammar", "foil_grammar", "shortest", "test_strings")
    headline = ("accuracy", "wager_accuracy", "type2_auroc", "grammaticality_accuracy")

    @checked
    def __init__(
        self,
        setting: Setting = 6,
        epochs: Count = 3,
        pretrain_epochs: Annotated[int, Field(ge=0)] = 60,
        grammar: tuple[str, ...] = GRAMMAR_A,
        foil_grammar: tuple[str, ...] = GRAMMAR_B,
        letters: Annotated[str, Field(min_length=1, max_length=100)] = "XVMTR",
        shortest: Length = 3,
        longest: Length = 8,
        pretrain_strings: StringCount = 80,
        train_strings: StringCount = 45,
        test_strings: StringCount = 30,
        hidden: Width = 40,
        dropout: DropoutRate = 0.1,
        learning_rate: Positive = 0.4,
        wager_learning_rate: Positive = 0.1,
        decay: Fraction = 0.999,
        cascade: Cascade = Cascade(),
        wager: Callable[[int], SecondOrderWager] = ONE_UNIT_WAGER,
        target: WagerTarget = BeingRight(),
        loss: ContractiveLoss = ContractiveLoss(),
        **components: Any,
    ) -> None:
        if shortest > longest:
            raise ValueError(f"shortest: {shortest} is more than longest, {longest}")
        if len(set(letters)) < len(letters) or not letters.isalnum():
            raise ValueError(f"letters: {letters!r} must be distinct letters or digits, with nothing between")
        samplers = {}
        for name, rules in {"random": None, "grammar": grammar, "foil_grammar": foil_grammar}.items():
            try:
                samplers[name] = StringSampler(rules, letters, shortest, longest)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        units, rates = longest * samplers["random"].slot_size, (learning_rate, wager_learning_rate)
        super().__init__(setting, units, hidden, dropout, rates, cascade, wager, loss, target=target, **components)
        self.samplers, self.longest, self.decay = samplers, longest, decay
        self.pretrain_strings, self.train_strings, self.test_strings = (pretrain_strings, train_strings, test_strings)
        self.pretrain_steps = pretrain_epochs if self.has_second_order else 0
        self.steps = self.pretrain_steps + epochs
        self.initial_weights = nn.Buffer(self.flatten_weights())

    def is_reconstructed(self, batch: Batch, outputs: Tensor) -> Tensor:
        """The string is reconstructed: its letters have the largest outputs."""
        # Outputs lie in [0, 1], so a shift of 1 takes a unit out of a comparison, and faster than a mask does.
        return (outputs + (1 - batch.inputs)).amin(1) > (outputs - batch.inputs).amax(1)

    @property
    def is_pretraining(self) -> bool:
        return self.global_step < self.pretrain_steps

    @property
    def trains_wager(self) -> bool:
        return self.is_pretraining

    def get_graph_key(self) -> bool:
        return self.is_pretraining

    def sample_batch(self) -> Batch:
        name, count = ("random", self.pretrain_strings) if self.is_pretraining else ("grammar", self.train_strings)
        strings = self.samplers[name].sample_strings(count, self.device)
        return Batch(strings, strings)

    def estimate_memory(self) -> int:
        return self.estimate_batch_memory(max(self.pretrain_strings, self.train_strings, self.test_strings))

    def configure_optimizers(self) -> Any:
        def compute_factor(step: int) -> float:
            return self.decay ** (step if step < self.pretrain_steps else step - self.pretrain_steps)

        return attach_schedule(self, RangerVA(self.get_parameter_groups()), compute_factor)

    def on_train_batch_start(self, *_: Any) -> None:
        if self.global_step == self.pretrain_steps > 0:
            self.reset_first_order()

    def on_weights_loaded(self, weights: Mapping[str, Any]) -> None:
        self.initial_weights.copy_(self.flatten_weights().view_as(self.initial_weights))

    def flatten_weights(self) -> Tensor:
        weights = [weight.detach().reshape(self.seed_count, -1) for weight in self.first_order.parameters()]
        return torch.cat(weights, dim=1).squeeze(0)

    @torch.no_grad()
    def reset_first_order(self) -> None:
        """Restore the initial weights of the first order, and clear the state of the optimiser."""
        weights = list(self.first_order.parameters())
        sizes = [weight.numel() // self.seed_count for weight in weights]
        for weight, initial in zip(weights, self.initial_weights.split(sizes, dim=-1), strict=True):
            weight.copy_(initial.view_as(weight))
        self.trainer.optimizers[0].state.clear()

    def test_trials(self) -> dict[str, Tensor]:
        """The judgement is grammaticality: a string is called grammatical when it is reconstructed."""
        samplers = self.samplers["grammar"], self.samplers["foil_grammar"]
        strings = torch.cat([sampler.sample_strings(self.test_strings, self.device) for sampler in samplers])
        output = self.reconstruct_batch(self.first_order, Batch(strings, strings))
        log_odds, reconstructed = self.compute_log_odds(output), output.get_signal("correct")
        strength, letter = output.outputs.unflatten(1, (self.longest, -1)).max(2, keepdim=True)
        is_answered = strength > ANSWER_THRESHOLD
        is_correct = strings.unflatten(1, (self.longest, -1)).gather(2, letter) > 0
        grammatical = torch.arange(len(strings), device=self.device) < self.test_strings
        return {
            "length": strings.sum(1).short(),
            "slots_answered": is_answered.sum((1, 2)).short(),
            "slots_right": (is_answered & is_correct).sum((1, 2)).short(),
            "stimulus": grammatical,
            "response": reconstructed,
            "correct": reconstructed == grammatical,
            "deserved": self.compute_deserved(output),
            "log_odds": log_odds,
            "certainty": log_odds.where(reconstructed, -log_odds),  # a low wager is confidence in "ungrammatical"
            "high_wager": log_odds > 0,
        }

    def score(self, trials: Mapping[str, np.ndarray]) -> dict[str, float]:
        """`accuracy` is the paper's, over the letters that were answered; `grammaticality_accuracy` is over strings."""

        def compute_letter_accuracy(rows: Any) -> float:
            answered = trials["slots_answered"][rows].sum()
            return trials["slots_right"][rows].sum() / answered if answered else Undefined("no slot was answered")

        scores = score_trials(trials)
        return scores | {
            "accuracy": compute_letter_accuracy(...),
            "grammaticality_accuracy": scores["accuracy"],
            "grammar_accuracy": compute_letter_accuracy(trials["stimulus"]),
            "foil_accuracy": compute_letter_accuracy(~trials["stimulus"]),
        }

    @classmethod
    def plots(cls, cells: Sequence["CellResults"]) -> Iterator["Plot"]:
        from .plots import plot_string_length  # matplotlib is slow to import

        return plot_string_length(cells)

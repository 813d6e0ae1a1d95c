import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, get_args

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from metacog import randomness
from metacog.components import Cascade, EpisodicStore, SecondOrderWager, checked, dropping
from metacog.components.arguments import Count, DropoutRate, Positive, Probability, Weight, Width, check_factory
from metacog.components.settings import SETTINGS, Setting, select_components
from metacog.metrics import Undefined, reaction_times

from .data import Digits, Examples
from .evidence import Evidence, EvidenceKind
from .inference import RANK_COUNT, UNTRAINED, WageringTask
from .network import cast_inputs, count_logits, create_perceptron
from .readers import split_by_class
from .scores import NOVEL, RESERVED_CONDITIONS, score_conditions
from .shifts import Shift, check_shift
from .split import Share

if TYPE_CHECKING:
    from metacog.report.plotting import Plot
    from metacog.storage.results import CellResults

OpenFraction = Annotated[float, Field(gt=0, lt=1)]

DEFAULT_DATA = Digits()
DEFAULT_WAGER = partial(SecondOrderWager, hidden=32, dropout=0.0, units=1, cascade=Cascade())
DEFAULT_STORE = partial(EpisodicStore, probes=2)
MC_DROPOUT = Cascade(ticks=20, rate=1.0)  # each tick of its trace is one pass


class Classifier(WageringTask):
    """Gives any classifier a cascade over its dropout, and a wager that learns from held-out examples when it is right.

    Args:
        network: Maps a batch of inputs to logits of shape `(row_count, class_count)`. By default a perceptron.
        data: Pairs of an input and its class index, which each seed splits. A loader given to `fit` replaces it.
        test_data: The test set, instead of a share of `data`.
        setting: Which components are enabled, from 1 (none) to 6 (all).
        updates: Optimiser steps for the network. With 0 it is left unchanged.
        wager_updates: Optimiser steps for the wager, afterwards.
        batch: The batch size for a Dataset. A DataLoader has its own.
        held_out: The share of `data` that is kept for the wager. On its training set a network is hardly ever wrong.
        test_share: The share that is kept for the test.
        noise: The standard deviation of Gaussian noise, drawn whenever an example is read.
        hidden: The default network's hidden units; 128 unless given.
        dropout: Its dropout rate; 0.5 unless given.
        learning_rate: Adam's initial rate for the network, which falls to zero along a cosine.
        wager_learning_rate: The same for the wager.
        stop_at: The confidence at which the cascade stops early.
        cascade: Accumulates the network's softmax over dropout masks.
        wager: Compares the strongest classes with chance, and sees the evidence.
        held_out_data: The wager's examples. `data` is then not split, so `test_data` is needed too.
        evidence: What the wager sees besides the outputs and the store's neighbours.
        store: Retrieves the nearest training examples as evidence; 50,000 are kept unless it has a `capacity`.
        perturbed: The share of the wager's training examples on which another example is superimposed.
        shifts: Further test conditions, each a change of the test's inputs.
        novel_classes: Classes that only the test condition `novel` has, where their trials count as errors.
        **components: The other arguments of `Task`.

    Example:
        >>> labels = torch.arange(30) % 3
        >>> task = Classifier(nn.Linear(4, 3), torch.utils.data.TensorDataset(torch.randn(30, 4), labels))
        >>> task.trace_activations(torch.randn(5, 4)).shape, task.decide(torch.randn(5, 4)).answer.shape
        (torch.Size([20, 5, 3]), torch.Size([5]))
    """

    headline = ("accuracy", "type2_auroc", "auroc_gain", "calibration_error", "shifted/type2_auroc")
    test_conditions = ("test_data", "noise", "stop_at", "shifts")
    memory_advice = "Use fewer examples, or lower --cohort."

    @checked
    def __init__(
        self,
        network: nn.Module | None = None,
        data: Dataset | DataLoader = DEFAULT_DATA,
        test_data: Dataset | DataLoader | None = None,
        setting: Setting = 4,
        updates: Annotated[int, Field(ge=0)] = 1000,
        wager_updates: Count = 300,
        batch: Annotated[int, Field(ge=2, le=65_536)] = 64,
        held_out: OpenFraction = 0.2,
        test_share: Annotated[float, Field(ge=0, lt=1)] = 0.2,
        noise: Weight = 0.0,
        hidden: Width | None = None,
        dropout: DropoutRate | None = None,
        learning_rate: Positive = 0.003,
        wager_learning_rate: Positive = 0.01,
        stop_at: OpenFraction = 0.9,
        cascade: Cascade = Cascade(ticks=20, rate=0.1, start="rest"),
        wager: Callable[[int], SecondOrderWager] = DEFAULT_WAGER,
        held_out_data: Dataset | DataLoader | None = None,
        evidence: Sequence[EvidenceKind] = get_args(EvidenceKind),
        store: Callable[[int], EpisodicStore] | None = DEFAULT_STORE,
        perturbed: Probability = 0.25,
        shifts: list[Shift] | None = None,
        novel_classes: Sequence[Annotated[int, Field(ge=0)]] | None = None,
        **components: Any,
    ) -> None:
        super().__init__(**select_components(setting, cascade, wager), **components)
        sizes = {name: size for name, size in {"hidden": hidden, "dropout": dropout}.items() if size is not None}
        self.updates, self.steps = updates, updates + wager_updates * SETTINGS[setting].second_order
        if network is None and not (updates or self.init_from):
            raise ValueError("updates: is 0, but there is no trained network. Name one as `network`.")
        if network is not None and sizes:
            raise ValueError(f"{next(iter(sizes))}: is only for the default network. Set it under `network`.")
        if not self.steps:
            raise ValueError(f"updates: with 0, and no wager in setting {setting}, there is nothing to train.")
        if not (test_share or test_data is not None or data is DEFAULT_DATA):
            raise ValueError("test_share: is 0, and there is no test_data.")
        if held_out_data is not None and test_data is None:
            raise ValueError("held_out_data: needs test_data too, since data is then not split.")
        check_factory("store", store)
        switches, self.perturbed = SETTINGS[setting], perturbed
        if store and not switches.second_order and type(store(1)) is not EpisodicStore:
            raise ValueError(f"store: what it retrieves is evidence for the wager, and setting {setting} has none.")
        kinds = [kind for kind in evidence if switches.first_cascade or kind != "disagreement"]
        self.evidence = Evidence(kinds, store) if switches.second_order else Evidence((), None)
        self.shifts, self.novel_classes = list(shifts or ()), list(novel_classes or ())
        self.conditions = [shift.name for shift in self.shifts]
        if len({*self.conditions, *RESERVED_CONDITIONS}) < len(self.conditions) + len(RESERVED_CONDITIONS):
            raise ValueError(f"shifts: each needs a distinct `name`, not in {RESERVED_CONDITIONS}: {self.conditions}.")
        self.batch, self.noise, self.held_out, self.test_share = batch, noise, held_out, test_share
        self.learning_rate, self.wager_learning_rate, self.stop_at = learning_rate, wager_learning_rate, stop_at
        self.has_train_share = bool(updates or self.init_from or self.evidence.needs_examples)
        self.has_default_network, self.perceptron_sizes = network is None, sizes
        if network is not None:
            self.network = network
        if self.novel_classes:
            data, held_out_data, test_data = self.remove_novel_classes(data, held_out_data, test_data)
        if held_out_data is not None:
            self.separate_sources[Share.HELD_OUT] = self.open_source(held_out_data, "held_out_data")
        if test_data is not None:
            self.separate_sources[Share.TEST] = self.open_source(test_data, "test_data")
        try:
            if data is DEFAULT_DATA and any(map(nn.parameter.is_lazy, self.parameters())):
                raise ValueError("data: a network with lazy layers takes its sizes from `data` or from a loader.")
            self.attach_source(self.open_source(data, "data"))
        except ValueError as error:
            if data is not DEFAULT_DATA or (network is None and test_data is None):
                raise
            # `fit` raises it, unless it is given a loader
            self.source = None
            self.data_error = f"{error} The default data are the digits. Give the Trainer a loader, or set `data`."

    def remove_novel_classes(self, data: Any, held_out_data: Any, test_data: Any) -> list[Any]:
        """The arguments without `novel_classes`, whose examples in `test_data`, or else in `data`, become a source."""
        given = {"data": data, "held_out_data": held_out_data, "test_data": test_data}
        parts = {key: split_by_class(item, self.novel_classes, key) for key, item in given.items() if item is not None}
        name = "data" if test_data is None else "test_data"
        known, novel = parts[name]
        if missing := sorted(set(self.novel_classes) - {int(novel[index][1]) for index in range(len(novel))}):
            raise ValueError(f"novel_classes: {name} has no example of {missing}.")
        if not len(known):
            raise ValueError(f"novel_classes: {name} has no other class than {self.novel_classes}.")
        self.separate_sources[Share.NOVEL] = self.open_source(novel, "novel_classes")
        self.conditions.append(NOVEL)
        return [parts[key][0] if key in parts else None for key in given]

    def build_network(self, inputs: Tensor, class_count: int) -> None:
        """The default network is replaced to fit new data only as long as it has not been trained or loaded."""
        if self.noise and not inputs.is_floating_point():
            raise ValueError(f"noise: cannot be added to inputs of {inputs.dtype}. Make it 0, or them floats.")
        old_inputs = self.example_inputs
        has_same_sizes = old_inputs is not None and (old_inputs.shape[1:], self.logit_count) == (
            inputs.shape[1:],
            class_count,
        )
        is_new = self.has_default_network and not (has_same_sizes or self.has_weights)
        if is_new:
            sizes: Any = self.perceptron_sizes
            self.network = create_perceptron(inputs[0].numel(), class_count, **sizes)
        rows, config = cast_inputs(self.network, inputs[:2]), self.component_config
        logit_count = count_logits(self.network, rows, class_count)
        for shift in self.shifts:
            check_shift(shift, rows)
        if is_new or not config.is_built or logit_count != self.logit_count:
            self.logit_count, self.cascade = logit_count, config.build_cascade()
            self.build_wager()
        self.example_inputs = inputs

    def build_wager(self) -> None:
        """It takes one draw whatever its size, so that cells with different evidence train the same networks."""
        with randomness.use_seed(int(torch.randint(2**31, ()))):
            size = 1 + min(self.logit_count, RANK_COUNT) + self.evidence.size
            self.build_components(self.component_config, size, 0, signals=["correct"])

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Stored weights decide what a partial scan of the data cannot: the number of classes, and of slots."""
        source, bias, order = self.source, state_dict.get("network.4.bias"), state_dict.get("order")
        if source and self.has_default_network and bias is not None and bias.shape[-1] > self.logit_count:
            self.build_network(source.summary.inputs, bias.shape[-1])
            source.logit_count = self.logit_count
        if order is not None and (source is None or source.row_count in (None, order.shape[-1])):
            self.order = nn.Buffer(torch.empty_like(order, device=self.device))
            if source:
                source.slot_count = order.shape[-1]
        self.is_loaded = True
        result = super().load_state_dict(state_dict, *args, **kwargs)
        self.to(self.device)  # fitted statistics are created on the device of `state_dict`
        return result

    def get_equivalent_settings(self) -> dict[str, Any]:
        """A wager without dropout gives the same pass at every tick."""
        wager = self.wager
        if type(wager) is not SecondOrderWager or type(wager.cascade) is not Cascade or wager.cascade.start != "first":
            return {}
        return {} if wager.comparator[-1].p else {"setting": 3 if self.cascade is None else 4}

    # Testing

    def check_loader(self, overridden: str) -> None:
        if getattr(type(self), overridden) is not getattr(Classifier, overridden):
            super().check_loader(overridden)

    def test_trials(self) -> dict[str, Tensor]:
        """The condition `novel` has the main trials, and a like share of the examples of `novel_classes`."""
        batches = list(map(self.compute_trials, self.iter_share(Share.TEST)))
        if source := self.separate_sources.get(Share.NOVEL):
            slots = torch.rand(source.slot_count).argsort()[: math.ceil((self.fractions[1] or 1) * source.slot_count)]
            novel = [self.compute_condition(*self.prepare_batch(batch))[0] for batch in source.iter_pass(slots)]
            batches += [{f"{NOVEL}/{name}": batch[name] for name in novel[0]} for batch in batches + novel]
        names = dict.fromkeys(name for batch in batches for name in batch)
        return {name: torch.cat([batch[name] for batch in batches if name in batch]) for name in names}

    def compute_trials(self, batch: Any) -> dict[str, Tensor]:
        inputs, labels = self.prepare_batch(batch, is_test=True)
        columns, ticks = self.compute_condition(inputs, labels)
        if self.cascade is not None:
            ticks["tick"] = torch.ones_like(ticks["correct"]).cumsum(0).short()
            columns |= {f"ticks/{name}": column.T.flatten() for name, column in ticks.items()}
        for shift in self.shifts:
            shifted = self.compute_condition(shift(inputs), labels)[0]
            columns |= {f"{shift.name}/{name}": column for name, column in shifted.items()}
        return columns

    def compute_condition(self, inputs: Tensor, labels: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """One condition's trial columns, and those of shape `(tick_count, row_count)`."""
        logits, features, measurements = self.measure_inputs(inputs)
        activations, targets = self.trace_network(self.network, inputs, logits), labels
        for label in self.novel_classes:  # the network may have a logit for it
            targets = targets.masked_fill(targets == label, -1)
        strongest, answer = activations.max(2)
        ticks = {"activation": strongest, "correct": answer == targets}
        columns = {"label": labels, "answer": answer[-1], "correct": ticks["correct"][-1]}
        columns |= self.compute_baselines(Examples(inputs, targets), logits.double(), features)
        if self.has_trained_wager:
            output = self.describe_activations(activations, measurements, targets)
            ticks["log_odds"] = self.compute_log_odds(output).view_as(answer)
            columns |= {"log_odds": ticks["log_odds"][-1], "deserved": self.compute_deserved(output)[-len(labels) :]}
            if self.cascade is not None:
                columns["reaction_time"] = reaction_times(ticks["log_odds"].sigmoid(), self.stop_at).short()
        return columns, ticks

    def compute_baselines(self, batch: Examples, logits: Tensor, features: Tensor) -> dict[str, Tensor]:
        """MC dropout judges its own answer, and every other baseline that of the bare network."""
        softmax, answers = logits.softmax(1).max(1)
        with dropping(self.network), randomness.use_seed(0, self.device):  # a test without a cascade is deterministic
            passes = MC_DROPOUT.trace(self.compose_softmax(self.network), batch.inputs)
        mc_dropout, mc_answers = passes.double().mean(0).max(1)
        columns = {"softmax": softmax, "softmax_correct": answers == batch.labels}
        columns |= {"mc_dropout": mc_dropout, "mc_dropout_correct": mc_answers == batch.labels}
        if self.temperature.is_fitted:
            columns["temperature"] = self.temperature(logits)
        return columns | (self.baselines(features, answers) if self.baselines.is_fitted else {})

    def score(self, trials: Mapping[str, np.ndarray]) -> dict[str, float]:
        if (trials["label"] >= self.logit_count).any():
            self.add_note(f"Test labels above {self.logit_count - 1} have no logit, and their trials count as errors.")
        untrained = Undefined(UNTRAINED) if self.wager is not None and "log_odds" not in trials else None
        return score_conditions(trials, self.conditions, self.stop_at, untrained)

    @classmethod
    def plots(cls, cells: Sequence["CellResults"]) -> Iterator["Plot"]:
        from . import plots  # matplotlib is slow to import

        yield from plots.plot_risk_coverage(cells)
        yield from plots.plot_confidence_baselines(cells)
        yield from plots.plot_speed_accuracy(cells)

"""Perception, the world model and the intrinsic cost. They are trained on random events, and then frozen."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from metacog.components import Cascade, Linear
from metacog.rl.signals import find_small_errors
from metacog.step import FirstOrderOutput, settle_laterally

Source = Literal["memory", "literal", "latent", "none"]

Z_WIDTH, INFERENCE_STEPS, INFERENCE_RATE = 4, 5, 5.0


def build_mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(Linear(inputs, hidden), nn.ReLU(), Linear(hidden, hidden), nn.ReLU(), Linear(hidden, outputs))


def compute_energy(predicted: Tensor, perceived: Tensor) -> Tensor:
    return (predicted - perceived).square().mean(-1)


def compute_variance_loss(states: Tensor) -> Tensor:
    return (1 - (states.var(0) + 1e-8).sqrt()).relu().mean()


def compute_covariance_loss(states: Tensor) -> Tensor:
    centred = states - states.mean(0)
    covariance = (centred[:, :, None] * centred[:, None]).sum(0) / (len(states) - 1)
    return 2 * covariance.triu(1).square().sum() / len(covariance)


class Standardiser(nn.Module):
    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.mean, self.scale = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))

    def fit_moments(self, values: Tensor) -> None:
        self.mean.copy_(values.mean(0))
        self.scale.copy_(values.std(0).where(values.std(0) > 1e-6, 1))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.scale


class Jepa(nn.Module):
    """s = P(x), and ŝ′ = s + g(s, u, z). A cascade settles g's output under lateral connections."""

    def __init__(
        self,
        observations: int,
        steps: int,
        actions: int,
        width: int,
        hidden: int,
        source: Source,
        cascade: Cascade | None,
    ) -> None:
        super().__init__()
        self.source = source
        self.observations, self.costs = Standardiser(observations), Standardiser()
        self.perception, self.predictor = (
            build_mlp(observations, hidden, width),
            build_mlp(width + actions + Z_WIDTH, hidden, width),
        )
        self.inverse, self.intrinsic = build_mlp(2 * width, hidden, actions), build_mlp(width, hidden, 1)
        record = 3 * width + steps * actions
        self.compressor, self.expander = build_mlp(record, hidden, Z_WIDTH), Linear(Z_WIDTH, record)
        self.inferred, self.cascade = Standardiser(Z_WIDTH), cascade
        self.lateral = None if cascade is None else nn.Parameter(torch.zeros(width, width))

    def encode_observations(self, observations: Tensor) -> Tensor:
        return self.perception(self.observations(observations))

    def predict_states(self, state: Tensor, actions: Tensor, z: Tensor | None = None) -> Tensor:
        """The state after each of [..., steps, width] actions."""
        z, states = state.new_zeros(*state.shape[:-1], Z_WIDTH) if z is None else z, []
        for action in actions.unbind(-2):
            change = self.predictor(torch.cat([state, action, z], dim=-1))
            states.append(state := state + settle_laterally(self.cascade, self.lateral, change))
        return torch.stack(states, dim=-2)

    def compute_intrinsic_cost(self, states: Tensor) -> Tensor:
        return self.intrinsic(states)[..., 0]

    def build_record(self, start: Tensor, actions: Tensor, predicted: Tensor, outcome: Tensor) -> Tensor:
        """What the compressor reads. The paper's record lacks the outcome."""
        surprise = torch.zeros_like(outcome) if self.source == "literal" else outcome - predicted
        return torch.cat([start, actions.flatten(-2), predicted, surprise], dim=-1)

    def compute_z(self, records: Tensor, has_memories: Tensor) -> Tensor:
        """Each agent's z, from `(agents, records, width)` and whether it recalled any."""
        if self.source == "latent":
            return self.inferred.mean + self.inferred.scale * torch.randn(len(records), Z_WIDTH, device=records.device)
        return self.compressor(records).mean(1) * has_memories[:, None] * (self.source != "none")

    def forward(self, observations: Tensor, actions: Tensor, costs: Tensor, *, group_size: int) -> FirstOrderOutput:
        """The losses of random events, which come in groups whose members serve as each other's memory.

        The wager compares the first state with the predicted last one, and so bets before the outcome is known.
        """
        states = self.encode_observations(observations)
        start, next_states, all_states = states[:, 0], states[:, 1:], states.flatten(0, 1)
        predicted_without_z = self.predict_states(start, actions)
        losses = {
            "energy": compute_energy(predicted_without_z, next_states).mean(),
            "variance_loss": compute_variance_loss(all_states),
            "covariance_loss": 0.2 * compute_covariance_loss(all_states),
            "inverse_loss": F.mse_loss(self.inverse(torch.cat([states[:, :-1], next_states], dim=2)), actions),
            "cost_loss": F.mse_loss(self.compute_intrinsic_cost(next_states[:, -1].detach()), self.costs(costs)),
        }
        predicted, z = predicted_without_z, None
        if self.source == "latent":
            z = self.infer_z(start.detach(), actions, next_states.detach())
            if self.training:
                self.inferred.fit_moments(z)
        elif self.source != "none":
            records = self.build_record(start, actions, predicted_without_z[:, -1], next_states[:, -1]).detach()
            codes = self.compressor(records)
            losses["reconstruction_loss"] = 0.1 * F.mse_loss(self.expander(codes), records)
            codes = codes.unflatten(0, (-1, group_size))
            z = ((codes.sum(1, keepdim=True) - codes) / (group_size - 1)).flatten(0, 1)
        if z is not None:
            predicted = self.predict_states(start, actions, z)
            losses["energy_with_z"] = compute_energy(predicted, next_states).mean()
        error = compute_energy(predicted[:, -1], next_states[:, -1]).detach()
        signals = {"value_error": error, "correct": find_small_errors(error)}
        return FirstOrderOutput(torch.cat([start, predicted[:, -1]], dim=1), start, predicted[:, -1], losses, signals)

    def infer_z(self, start: Tensor, actions: Tensor, next_states: Tensor) -> Tensor:
        """The original JEPA's z = argmin E + 0.01‖z‖², by gradient descent."""

        def compute_free_energy(z: Tensor) -> Tensor:
            energy = compute_energy(self.predict_states(start, actions, z), next_states)
            return energy.mean(1).sum() + 0.01 * z.square().sum()

        z = start.new_zeros(len(start), Z_WIDTH)
        for _ in range(INFERENCE_STEPS):  # torch.func, since validation and the teacher run without gradients
            z = (z - INFERENCE_RATE * torch.func.grad(compute_free_energy)(z).clamp(-0.2, 0.2)).detach()
        return z

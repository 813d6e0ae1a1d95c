from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from metacog import FirstOrderOutput, Task

DETECTOR_COUNT, HIDDEN_SIZE = 16, 32


class RandomDots(Task):
    """Noisy motion detectors see dots drift left or right, and the network says which. Any component can be added."""

    cohort = 10  # seeds that train together; everything below is written for one
    headline = ("accuracy", "type2_auroc")
    test_conditions = ("coherence",)

    def __init__(self, updates: int = 300, coherence: float = 0.6, **components: Any) -> None:
        super().__init__(**components)
        self.steps, self.coherence = updates, coherence
        self.network = nn.ModuleDict(
            {
                "encoder": nn.Sequential(nn.Linear(DETECTOR_COUNT, HIDDEN_SIZE), nn.ReLU(), nn.Dropout(0.2)),
                "readout": nn.Linear(HIDDEN_SIZE, 1),
                "decoder": nn.Linear(HIDDEN_SIZE, DETECTOR_COUNT),
            }
        )

    def sample_batch(self) -> tuple[Tensor, Tensor]:
        count = 128 if self.training else 2000
        rightward = torch.rand(count, device=self.device) < 0.5
        drift = (2 * rightward - 1) * self.coherence * torch.rand(count, device=self.device)
        return drift[:, None] + torch.randn(count, DETECTOR_COUNT, device=self.device), rightward

    def compute_first_order(self, network: nn.ModuleDict, batch: tuple[Tensor, Tensor]) -> FirstOrderOutput:
        motion, rightward = batch
        hidden = self.apply_cascade(network["encoder"], motion)
        logits = network["readout"](hidden)[:, 0].float()
        return FirstOrderOutput(
            features=hidden,
            inputs=motion,
            outputs=network["decoder"](hidden),
            losses={"task_loss": F.binary_cross_entropy_with_logits(logits, rightward.float())},
            signals={"stimulus": rightward, "response": logits > 0, "correct": (logits > 0) == rightward},
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)

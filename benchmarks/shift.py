"""The cost of a classifier's decision with its confidence, without a cascade, beside the bare network's forward pass.

python benchmarks/shift.py

Each size runs in a fresh process on one thread. The stored examples are MNIST digits, each displaced and with noise.
"""

import multiprocessing
import time
from functools import partial

import lightning
import psutil
import torch
from timing import measure_cpu_seconds, measure_medians
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from metacog.components import EpisodicStore
from metacog.tasks import Classifier, MnistSubset

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class SmallConvolution(nn.Sequential):
    """For 28 × 28 images: 1.1 million multiplications."""

    def __init__(self) -> None:
        blocks = ((nn.Conv2d(*sizes, 5), nn.ReLU(), nn.MaxPool2d(2)) for sizes in ((1, 16), (16, 32)))
        head = nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Dropout(0.5), nn.Linear(64, 10)
        super().__init__(*(layer for block in blocks for layer in block), *head)


class JitteredDigits(Dataset):
    """Distinct variants of `images`, generated when they are read, so that they take no memory."""

    def __init__(self, images: torch.Tensor, labels: torch.Tensor, row_count: int) -> None:
        self.images, self.labels, self.row_count = images, labels, row_count

    def __len__(self) -> int:
        return self.row_count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        variant, row = divmod(index, len(self.images))
        image = self.images[row].roll((variant % 5 - 2, variant // 5 % 5 - 2), (1, 2))
        return image + 0.1 * torch.randn_like(image), self.labels[row]


def time_call(function, inputs: torch.Tensor) -> float:
    batches = [inputs] * max(4, 256 // len(inputs))
    return measure_cpu_seconds(lambda: [function(batch) for batch in batches]) / len(batches)


@torch.no_grad()
def print_costs(task: Classifier, images: torch.Tensor) -> None:
    for batch_size in (1, 16, 64, 256):
        functions = {"bare": task.network, "decide": task.decide}
        calls = {name: partial(time_call, function, images[:batch_size]) for name, function in functions.items()}
        bare, decide = measure_medians(calls, rounds=9).values()
        print(f"  batch {batch_size:3}: bare {bare * 1e3:.2f} ms, decide {decide * 1e3:.2f} ms, {decide / bare:.2f}×")


def benchmark_decisions(entry_count: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    train, held_out, test = (MnistSubset()[rows] for rows in torch.randperm(5000).split([4000, 500, 500]))
    separate = {"held_out_data": TensorDataset(*held_out), "test_data": TensorDataset(*test)}
    store = partial(EpisodicStore, probes=2, capacity=entry_count)
    data = JitteredDigits(*train, entry_count)
    task = Classifier(SmallConvolution(), data, setting=3, updates=200, wager_updates=100, store=store, **separate)
    start = time.process_time()
    lightning.Trainer(accelerator="cpu", **QUIET).fit(task.eval())
    seconds, memory = time.process_time() - start, task.evidence.memory
    state_bytes = sum(tensor.nbytes for tensor in task.evidence.state_dict().values())
    print(f"{len(memory.stores[0]):,} stored: training {seconds:.0f} s, evidence {state_bytes / 1e6:.0f} MB saved,")
    print(f"  {psutil.Process().memory_info().rss / 1e6:.0f} MB resident")
    print_costs(task.eval(), test[0])
    approximate_auroc, memory.stores[0].probes = task.evaluate()[0]["type2_auroc"], None
    print(f"  type2_auroc {approximate_auroc:.4f}, and with exact search {task.evaluate()[0]['type2_auroc']:.4f}")


if __name__ == "__main__":
    for entry_count in (50_000, 500_000):
        process = multiprocessing.get_context("spawn").Process(target=benchmark_decisions, args=(entry_count,))
        process.start()
        process.join()

"""Trials a CPU second of n-back training, beside a loop that makes one update a trial.

python benchmarks/nback.py
"""

import torch
from timing import measure_cpu_seconds, measure_medians, measure_run
from torch import nn
from torch.nn import functional as F

from metacog.tasks import NBack
from metacog.tasks.nback import sequences

PLAIN_EPISODES = 300


def measure_plain_rate() -> float:
    """The paper's model in stock PyTorch, without a wager. Its percepts are drawn beforehand, untimed."""
    items = sequences.sample_items(PLAIN_EPISODES, 10, 2, 10, 0.6)
    episodes, answers = NBack().sample_percepts(items), sequences.find_matches(items, 2).long()
    lstm, decide = nn.LSTM(15, 25), nn.Linear(25, 2)
    optimizer = torch.optim.Adam([*lstm.parameters(), *decide.parameters()])

    def train() -> None:
        for percepts, labels in zip(episodes, answers, strict=True):
            for trial, percept in enumerate(percepts.split(1)):
                similarity, order = F.cosine_similarity(percept, percepts[:trial]).sort(descending=True)
                states, _ = lstm(torch.cat([percept, percepts[order[similarity > 0.9]]]))
                optimizer.zero_grad()
                F.cross_entropy(decide(states[-1]), labels[trial]).backward()
                optimizer.step()

    return items.numel() / measure_cpu_seconds(train)


def measure_metacog_rate(overrides: dict) -> float:
    """The difference between a whole run and one of a single update, which leaves out testing and the report."""
    task, common = NBack(), {"seeds": 1, "model.n": 2} | overrides
    whole, least = (measure_run("nback", common | {"model.updates": updates}).cpu for updates in (task.steps + 1, 1))
    return task.steps * task.episodes * task.length / (whole - least)


if __name__ == "__main__":
    torch.set_num_threads(1)
    measure_run("nback", {"seeds": 1, "model.n": 2, "model.updates": 1})  # imports
    rates = measure_medians(
        {
            "one update a trial": measure_plain_rate,
            "nback": lambda: measure_metacog_rate({}),
            "nback without its wager": lambda: measure_metacog_rate({"model.wager": None}),
        }
    )
    for name, rate in rates.items():
        print(f"{name:26}{rate:10,.0f} trials a second{rate / rates['one update a trial']:7.0f}×")

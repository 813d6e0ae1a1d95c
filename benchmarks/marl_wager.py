"""The AUROC of each acting wager of `marl_study` on one test episode, beside two readouts that learn nothing more.

python benchmarks/marl_wager.py RUN
"""

import sys
from contextlib import closing

import numpy as np
import torch

import metacog
from metacog.metrics import auroc, interval
from metacog.rl.rollout import Rollout
from metacog.tasks import MultiAgent
from metacog.tasks.marl.evaluation import label_steps

READOUTS = ("wager", "small |value|", "policy's entropy, with its better sign")


def score_readouts(agent: MultiAgent) -> list[float]:
    with agent.use_evaluation_mode(), closing(agent.source.open_test(1)) as collector:
        rollout: Rollout = collector.collect_rollout(collector.episode_length)
        deserved = label_steps(agent.target, rollout, agent.gamma)["deserved"]
    readouts = rollout.log_odds[rollout.active], -rollout.values[rollout.active].abs(), rollout.compute_entropies()
    return [auroc(readout, deserved) for readout in readouts]


if __name__ == "__main__":
    torch.set_num_threads(1)  # idle threads would spin on the simulator's core
    for cell in metacog.Results(sys.argv[1]).cells:
        if not cell.settings["model"]["confidence_weights"]:
            continue
        scores = np.array([score_readouts(metacog.load(sys.argv[1], seed, cell.labels)) for seed in cell.seeds])
        if scores[:, -1].mean() < 0.5:  # one sign for all seeds
            scores[:, -1] = 1 - scores[:, -1]
        intervals = zip(READOUTS, map(interval, scores.T), strict=True)
        print(cell.name, *(f"{name} {i.mean:.2f} ± {i.high - i.mean:.2f}" for name, i in intervals), sep=" | ")

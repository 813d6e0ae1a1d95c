"""CPU time of an update of `continual` beside a plain one, and its memory, in each of ten stages.

python benchmarks/continual.py
"""

import logging
import statistics
import time
import warnings
from collections import defaultdict

import psutil
import torch
from lightning import Trainer

from metacog.tasks import Continual
from metacog.tasks.sarl.games import GAMES

ENVS = [*GAMES, *map(str.upper, GAMES)]  # each game twice, since a name may be listed only once
FRAME_COUNT = 12_000  # enough to fill each game's share of the store


class TimedContinual(Continual):
    """It skips every evaluation, and rehearses only in every other round, so that both kinds meet the same load."""

    def __init__(self) -> None:
        super().__init__(ENVS, frames=FRAME_COUNT, actors=128)
        self.seconds, self.memory = defaultdict(list), {}

    def measure_returns(self, games, epsilon):
        return torch.zeros(1, len(games), self.returns.shape[-1])

    def record_round(self, *_) -> None:
        pass

    def collect_steps(self, collector, name, *arguments) -> None:
        start = time.process_time()
        super().collect_steps(collector, name, *arguments)
        self.seconds[self.phase.stage, name].append((time.process_time() - start) / self.round_length)

    def run_updates(self, update_count, uniforms):
        rehearsal, is_plain = self.rehearsal, self.global_step // update_count % 2
        self.rehearsal = None if is_plain else rehearsal
        start = time.process_time()
        losses = super().run_updates(update_count, uniforms)
        self.seconds[self.phase.stage, is_plain].append((time.process_time() - start) / update_count)
        self.memory[self.phase.stage], self.rehearsal = psutil.Process().memory_info().rss / 2**20, rehearsal
        return losses


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    torch.set_num_threads(1)
    Trainer(accelerator="cpu", barebones=True).fit(agent := TimedContinual())
    print("stage; ms of an update without its play: consolidating, plain; ratio, ratio with play; MB")
    for stage, game in enumerate(ENVS):
        own, plain, play = (1e3 * statistics.median(agent.seconds[stage, kind]) for kind in (0, 1, "play"))
        ratios = f"{own / plain:6.2f}×{(own + play) / (plain + play):6.2f}×"
        print(f"{stage + 1:2} {game.lower():16}{own:6.2f}{plain:6.2f}{ratios}{agent.memory[stage]:6.0f}")

"""CPU time a frame of the DQN recipes, beside Stable-Baselines3 and a plain loop, in one run.

pip install stable-baselines3
python benchmarks/sarl.py [--envs breakout freeway] [--rounds 3]
"""

import argparse
import random
import time
from copy import deepcopy
from functools import partial

import torch
from stable_baselines3 import DQN
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv
from timing import measure_medians, measure_run
from torch import nn
from torch.nn import functional as F

from metacog.tasks.sarl.games import GAMES, MinAtar

WARM_UP, FRAME_COUNT, COHORT_SIZE = 1536, 25_600, 10


def time_recipe(recipe: str, env: str, setting: int, frames: int, seed_count: int = 1) -> float:
    """The difference between a long run and a short one, which leaves out start-up and the report."""
    common = {
        "seeds": seed_count,
        "cohort": seed_count,
        "model.env": env,
        "model.setting": setting,
        "model.warm_up": WARM_UP,
    }
    common |= {"model.episodes": 1, "model.episode_cap": 200, "model.exploration_frames": 1}
    common |= {"model.actors": 128} if recipe == "sarl" else {}  # as in a run of the usual length
    short, long = (measure_run(recipe, common | {"model.frames": WARM_UP + 128 + more}).cpu for more in (0, frames))
    return (long - short) / frames / seed_count


class CompactFeatures(BaseFeaturesExtractor):
    def __init__(self, space) -> None:
        super().__init__(space, 128)
        self.convolution = nn.Conv2d(space.shape[2], 32, 3)
        self.head = nn.Sequential(nn.Linear(8 * 64 + 32, 128), nn.LayerNorm(128), nn.ReLU())

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        maps = self.convolution(states.permute(0, 3, 1, 2))
        return self.head(torch.cat([maps[:, :8].flatten(1), F.max_pool2d(maps, 8).flatten(1)], dim=1).relu())


def time_stable_baselines(env: str, frames: int) -> float:
    """The network, batch, environments and update ratio of `sarl`, on the `minatar` package's games."""
    agent = DQN(
        "MlpPolicy",
        DummyVecEnv([lambda: MinAtar(env)] * 128),
        policy_kwargs={"features_extractor_class": CompactFeatures, "net_arch": []},
        buffer_size=200_000,
        learning_starts=WARM_UP,
        batch_size=128,
        train_freq=1,
        gradient_steps=4,
        n_steps=2,
        target_update_interval=128,
        exploration_fraction=1e-6,
        device="cpu",
    )
    agent.learn(WARM_UP + 128)
    start = time.process_time()
    agent.learn(frames, reset_num_timesteps=False)
    return (time.process_time() - start) / frames


def time_plain_loop(game: str, frames: int) -> float:
    """Setting 6 at the paper's sizes, with every tick of both cascades computed and a list for replay."""
    env = MinAtar(game)
    state = torch.tensor(env.reset(seed=0)[0])
    sizes = {"encode": (1024, 128), "decode": (128, 1024), "q": (1024, 6), "compare": (1024, 1024), "bet": (1024, 2)}
    online = nn.ModuleDict({name: nn.Linear(*size) for name, size in sizes.items()})
    online["sense"] = nn.Conv2d(state.shape[2], 16, 3)
    target, optimizer, replay = deepcopy(online), torch.optim.Adam(online.parameters(), eps=0.01), []

    def settle_cascade(drive):
        total = drive()
        for _ in range(49):
            total = torch.lerp(total, drive(), 0.02)
        return total

    def run_network(net, states):
        z = net.sense(states.permute(0, 3, 1, 2).float()).relu().flatten(1)
        u = settle_cascade(lambda: net.decode(net.encode(z).relu()).relu())
        return net.q(u), z - u

    for frame in range(-128, frames):
        if frame == 0:
            start = time.process_time()
        with torch.no_grad():
            action = int(run_network(online, state[None])[0].argmax()) if frame >= 0 else random.randrange(6)
        observed, reward, ended, *_ = env.step(action)
        replay.append([state, *map(torch.tensor, (action, float(reward), bool(ended), observed))])
        state = torch.tensor(env.reset()[0] if ended else observed)
        if frame >= 0:
            states, actions, rewards, endings, successors = map(
                torch.stack, zip(*random.sample(replay, 128), strict=True)
            )
            with torch.no_grad():
                td_targets = rewards + 0.99 * ~endings * run_network(target, successors)[0].amax(1)
            values, comparison = run_network(online, states)
            wager_logits = online.bet(settle_cascade(lambda: F.dropout(online.compare(comparison).relu(), 0.1)))  # noqa: B023
            loss = F.smooth_l1_loss(values[range(128), actions], td_targets) + F.cross_entropy(
                wager_logits, (rewards > 0).long()
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return (time.process_time() - start) / frames


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", default=GAMES)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    time_recipe("sarl", "breakout", 6, 128)  # imports and compiled kernels
    print("CPU ms a frame, and speed relative to Stable-Baselines3: its own, then sarl's in settings 1 and 6,")
    print(f"for one seed and for a cohort of {COHORT_SIZE}")
    for env in options.envs:
        measures = {"baseline": partial(time_stable_baselines, env, FRAME_COUNT)}
        for seed_count, frames in ((1, FRAME_COUNT), (COHORT_SIZE, FRAME_COUNT // 4)):
            for setting in (1, 6):
                measures[f"{setting} {seed_count}"] = partial(time_recipe, "sarl", env, setting, frames, seed_count)
        costs = list(measure_medians(measures, options.rounds).values())
        print(f"{env:16}", *(f"{seconds * 1e3:8.3f} {costs[0] / seconds:5.2f}×" for seconds in costs), flush=True)
    plain, paper = time_plain_loop("breakout", 4), time_recipe("sarl_paper", "breakout", 6, 300)
    print(f"sarl_paper, setting 6: {paper * 1e3:.1f} ms a frame, {plain / paper:.1f}× as fast as the plain loop.")


if __name__ == "__main__":
    main()

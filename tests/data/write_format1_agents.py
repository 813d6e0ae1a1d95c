"""Writes format1_agents.tar.xz: runs of format 1 on the environments of tests/storage/declared_spaces.py.

Run it with commit 61d8c67 installed. A run of `SingleAgent` also gets q_values.pt, its outputs under that release.

    cd tests && PYTHONPATH=storage OLD_ENVIRONMENT/bin/python -m data.write_format1_agents
"""

import torch

import metacog

from .write_format1 import AGENT, GAME, write_archive

DQN = AGENT | {"setting": 1, "frames": 160, "hidden": 3}
PPO = GAME | {"setting": 1, "hidden": 3, "channels": 1}
RUNS = {
    f"sarl_{name}": ("sarl", {}, DQN | {"env": f"declared_spaces:{name}-v0", "channels": channels}, None)
    for name, channels in {"ChannelFirst": 2, "Strided": 16, "Counts": 2}.items()
} | {
    f"marl_{name}": ("marl", {}, PPO | {"env": f"declared_spaces.{name}"}, None)
    for name in ("ChannelFirst", "Averaged", "Counts", "Masked")
}


def write_q_values(path):
    from declared_spaces import create_images

    recipe, _, name = path.name.partition("_")
    if recipe == "sarl":
        torch.save(metacog.load(path).q(torch.from_numpy(create_images(name))).detach(), path / "q_values.pt")


if __name__ == "__main__":
    write_archive("format1_agents.tar.xz", RUNS, write_q_values)

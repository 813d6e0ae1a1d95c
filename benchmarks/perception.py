"""CPU time a seed of the perception recipes beside a plain loop, the cost of subclassed cascades, and memory.

python benchmarks/perception.py [speed] [subclasses] [memory]
"""

import logging
import sys
from functools import partial

import lightning
import torch
from subclasses import NonlinearCascade, OwnCascade
from timing import measure_cpu_seconds, measure_run
from torch import nn
from torch.nn import functional as F

from metacog.components import Cascade, SecondOrderWager
from metacog.tasks import ArtificialGrammar, Blindsight
from metacog.tasks.perception.blindsight import Condition
from metacog.tasks.perception.ranger import RangerVA


def train_plain_loop(sample_batch, units: int, optimizer_class, wager_steps: int, steps: int, ticks: int) -> None:
    """One network in stock PyTorch, with every tick of both cascades computed."""
    encode, decode = nn.Linear(units, 40, bias=False), nn.Linear(40, units, bias=False)
    compare, bet = nn.Linear(units, units), nn.Linear(units, 1)
    optimizer = optimizer_class([{"params": nn.ModuleList([encode, decode, compare, bet]).parameters(), "lr": 0.1}])

    def settle_activation(drive, x):
        total = drive(x)
        for _ in range(ticks - 1):
            total = torch.lerp(total, drive(x), 1 / ticks)
        return total

    for step in range(steps):
        x, targets = sample_batch(step < wager_steps)
        y = settle_activation(lambda x: decode(F.dropout(encode(x).relu(), 0.1)).sigmoid(), x)
        h = F.dropout(encode(x).relu(), 0.1)
        penalty = ((h * (1 - h)).square() * encode.weight.detach().square().sum(1)).sum()
        loss = F.binary_cross_entropy(y, targets, reduction="sum") + 1e-4 * penalty
        if step < wager_steps:
            wagers = bet(settle_activation(lambda difference: F.dropout(compare(difference).relu()), x - y))
            loss += F.binary_cross_entropy_with_logits(wagers[:, 0], targets.amax(1), reduction="sum")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def time_plain_loop(recipe: str, setting: int) -> float:
    ticks, seeds = (50, 1) if setting == 6 else (1, 5)
    if recipe == "blindsight":
        stimuli = partial(Blindsight().sample_patterns, Condition(0), blank_count=100)
        arguments = (lambda _: stimuli()[0]), 100, torch.optim.Adamax, 200, 200
    else:
        strings = ArtificialGrammar().samplers

        def sample_batch(pretraining):
            return [
                strings["random" if pretraining else "grammar"].sample_strings(80 if pretraining else 45, "cpu")
            ] * 2

        arguments = sample_batch, 48, RangerVA, 60, 63
    return measure_cpu_seconds(lambda: [train_plain_loop(*arguments, ticks) for _ in range(seeds)]) / seeds


def print_speed() -> None:
    print(f"{'recipe':12}{'setting':>8}{'plain ms':>10}{'metacog ms':>12}{'ratio':>8}")
    for recipe, seed_count in {"agl_low": 450, "blindsight": 150}.items():
        for setting in (6, 3):
            plain = time_plain_loop(recipe, setting)
            seconds = measure_run(recipe, {"model.setting": setting, "seeds": seed_count}, workers=1).cpu / seed_count
            print(f"{recipe:12}{setting:8}{plain * 1e3:10.0f}{seconds * 1e3:12.1f}{plain / seconds:8.1f}", flush=True)


def time_step(create_task, cascade_class: type[Cascade]) -> float:
    """Seconds for a cohort's training step in setting 6, with both cascades of `cascade_class`."""
    wager = partial(SecondOrderWager, units=1, cascade=cascade_class())
    members = [create_task(cascade=cascade_class(), wager=wager) for _ in range(create_task.func.cohort)]
    task = members[0].stack(members)
    return measure_cpu_seconds(lambda: lightning.Trainer(accelerator="cpu", barebones=True).fit(task)) / task.steps


def print_subclasses() -> None:
    tasks = partial(ArtificialGrammar, pretrain_epochs=19, epochs=1), partial(Blindsight, epochs=20)
    time_step(tasks[0], Cascade)  # imports and the allocator's first pages
    for create_task in tasks:
        times = {cls: time_step(create_task, cls) for cls in (Cascade, OwnCascade, NonlinearCascade)}
        cells = (f"{cls.__name__} {value * 1e3:.0f} ms, {value / times[Cascade]:.2f}×" for cls, value in times.items())
        print(f"{create_task.func.__name__}, a step:", "; ".join(cells), flush=True)


def print_memory() -> None:
    for recipe, seed_count in {"agl_low": 75, "blindsight": 25}.items():
        for cascade_class in (Cascade, NonlinearCascade):
            steps = "model.pretrain_epochs" if recipe == "agl_low" else "model.epochs"
            overrides = {"seeds": seed_count, steps: 5, "model.cascade": cascade_class}
            megabytes = measure_run(recipe, overrides, watch_memory=True).megabytes
            print(f"{recipe}, {cascade_class.__name__}: {megabytes:.0f} MB a worker", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    measure_run("agl_low", {"seeds": 2, "cohort": 2})  # imports and compiled kernels
    sections = {"speed": print_speed, "subclasses": print_subclasses, "memory": print_memory}
    for name in sys.argv[1:] or sections:
        sections[name]()

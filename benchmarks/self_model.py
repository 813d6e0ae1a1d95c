"""CPU time an event of a population, beside its agents living one at a time, and over a long life.

python benchmarks/self_model.py
"""

import tempfile
from functools import partial

import torch
from timing import measure_cpu_seconds, measure_medians

import metacog
from metacog.tasks import SelfModel

AGENTS, EVENTS = 24, 240


def copy_with_empty_memory(trained: SelfModel, agents: int) -> SelfModel:
    model = SelfModel(agents=agents)
    model.population.jepa.load_state_dict(trained.population.jepa.state_dict())
    return model


def time_events(trained: SelfModel, agents: int) -> float:
    models = [copy_with_empty_memory(trained, agents) for _ in range(AGENTS // agents)]
    return sum(measure_cpu_seconds(partial(model.live, EVENTS)) for model in models) / EVENTS


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory:
        trained = metacog.load(metacog.run("self_model", {"seeds": 1}, directory, quiet=True).path)
    together, apart = measure_medians({count: partial(time_events, trained, count) for count in (AGENTS, 1)}).values()
    print(f"{together * 1e3:.1f} ms an event together, {apart * 1e3:.1f} ms one at a time: {apart / together:.1f}×")
    model = copy_with_empty_memory(trained, AGENTS)
    for start in range(0, 10 * EVENTS, 2 * EVENTS):
        seconds = measure_cpu_seconds(partial(model.live, 2 * EVENTS)) / (2 * EVENTS)
        print(f"from event {start:5}: {seconds * 1e3:.1f} ms an event, {len(model.population.memory.store):,} records")

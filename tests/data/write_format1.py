"""Writes format1.tar.xz, the run directories of format 1 that tests/storage reads.

Run it with the release that wrote that format, commit 61d8c67, installed in an environment of its own:

    PYTHONPATH=tests/storage OLD_ENVIRONMENT/bin/python tests/data/write_format1.py

Each directory keeps run.json, recipe.yaml, results.csv and jobs/. The platform in run.json is replaced by "Linux".
"""

import json
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import metacog

AGENT = {"frames": 400, "warm_up": 100, "actors": 4, "batch": 8, "channels": 2, "hidden": 8, "episodes": 2}
AGENT |= {"episode_cap": 20, "setting": 3}
GRAMMAR = {"pretrain_epochs": 10, "epochs": 12, "test_strings": 60, "cascade.ticks": 5}
BLINDSIGHT = {"epochs": 40, "units": 20, "hidden": 8, "patterns": 60, "cascade.ticks": 5, "wager.cascade.ticks": 5}
SELF_MODEL = {"updates": 4, "events": 6, "agents": 2, "hidden": 8, "width": 4, "plans": 16}
GAME = {"env": "matching_game.MatchingGame", "frames": 40, "episode_length": 20, "rollout": 20, "sequence": 5}
GAME |= {"minibatches": 2, "hidden": 8, "episodes": 2, "simulators": 1}
CONTINUAL = AGENT | {"envs": ["breakout", "asterix"], "review": 4, "evaluation_frames": 10, "store.capacity": 40}
PAIR = {"seeds": 2, "cohort": 2}

# Directory name: recipe, top-level overrides, overrides under `model`, and the step at which the job is stopped.
RUNS = {
    "grammar_sweep": ("agl_low", PAIR | {"sweep": {"model.setting": [1, 4]}}, GRAMMAR, None),
    "grammar_null_cascade": ("agl_low", {}, GRAMMAR | {"hidden": 4, "longest": 3, "wager.cascade": None}, None),
    "blindsight": ("blindsight", PAIR, BLINDSIGHT, None),
    "blindsight_unfinished": ("blindsight", PAIR, BLINDSIGHT, 30),
    "digits": ("digits", {}, {"updates": 40, "wager_updates": 20, "hidden": 16, "cascade.ticks": 3}, None),
    "nback": ("nback", {"sweep": None}, {"updates": 30, "test_episodes": 30, "hidden": 8}, None),
    "sarl": ("sarl", {}, AGENT, None),
    "sarl_unfinished": ("sarl", {}, AGENT, 30),
    "continual": ("continual", {}, CONTINUAL, None),
    "marl": ("marl", {}, GAME, None),
    "self_model": ("self_model", {}, SELF_MODEL, None),
    "self_model_unfinished": ("self_model", {}, SELF_MODEL, 6),
}


def get_overrides(name, runs=RUNS):
    _, overrides, arguments, _ = runs[name]
    return {"seeds": 1, "cohort": 1} | overrides | {f"model.{key}": value for key, value in arguments.items()}


def write_run(name, path, runs):
    from metacog.study.job import Supervisor

    (recipe, *_, stop_step), supervise = runs[name], Supervisor.on_train_batch_end

    def stop_at_step(supervisor, trainer, *args):
        supervisor.stopping = stop_step is not None and trainer.global_step >= stop_step
        supervise(supervisor, trainer, *args)

    with (
        patch.object(Supervisor, "on_train_batch_end", stop_at_step),
        patch("metacog.report.publish.write_page"),
        suppress(SystemExit, KeyboardInterrupt, metacog.RunError),
    ):
        metacog.run(recipe, get_overrides(name, runs), path, workers=1, quiet=True)
    manifest = json.loads((path / "run.json").read_text())
    for invocation in manifest["sittings"]:
        invocation["platform"] = "Linux"
    (path / "run.json").write_text(json.dumps(manifest, indent=1) + "\n")


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def write_archive(file_name, runs, add_files=lambda path: None):
    with (
        tempfile.TemporaryDirectory() as root,
        tarfile.open(Path(__file__).with_name(file_name), "w:xz") as archive,
    ):
        for name in runs:
            write_run(name, path := Path(root, name), runs)
            add_files(path)
            for pattern in ("run.json", "recipe.yaml", "results.csv", "*.pt", "jobs/*/*.*"):
                for file in sorted(path.glob(pattern)):
                    archive.add(file, file.relative_to(root), filter=remove_owner)


if __name__ == "__main__":
    write_archive("format1.tar.xz", RUNS)

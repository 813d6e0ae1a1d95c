import os

import lightning
import pytest
import torch
from helpers import find_free_port, format_options, have_same_results, run_command

import metacog
from metacog.processes import ChildProcess

pytestmark = pytest.mark.usefixtures("working_directory", "skip_report_page")

AGENT = {"frames": 1280, "warm_up": 200, "episodes": 2, "episode_cap": 40, "hidden": 32, "setting": 1}


def run_under_torchrun(*arguments):
    """Runs torchrun's agent for each of two nodes, and returns their exit statuses."""
    rendezvous = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]

    def run_agent(connection, node):
        from torch.distributed.run import main

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        main([*rendezvous, f"--node-rank={node}", *arguments])

    return [node.wait_for_exit(timeout=600) for node in [ChildProcess(run_agent, node) for node in range(2)]]


def run_as_two_nodes(target, *arguments):
    """Runs `target` with the variables that torchrun gives two nodes, without importing torch twice more."""
    shared = {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    nodes = [ChildProcess(target, *arguments, shared | {"RANK": rank, "GROUP_RANK": rank}) for rank in "01"]
    return [node.wait_for_exit(timeout=600) for node in nodes]


def test_two_nodes_stop_resume_and_give_the_results_of_two_local_devices(
    working_directory, make_sigterm_callback, capfd
):
    overrides = {f"model.{name}": value for name, value in AGENT.items()}
    overrides |= {"seeds": 2, "trainer.accelerator": "cpu", "trainer.callbacks": make_sigterm_callback(16)}
    arguments = ["run", "cartpole", *format_options(overrides), "--output", "out"]
    assert run_as_two_nodes(run_command, arguments) == [143, 143]
    assert [path.suffix for path in working_directory.glob("out/jobs/*/*")] == [".ckpt"]
    assert run_under_torchrun("-m", "metacog", *arguments) == [0, 0]
    assert capfd.readouterr().out.count("Report:") == 1
    metacog.run("cartpole", overrides | {"trainer.devices": 2}, "whole", workers=1, quiet=True)
    assert have_same_results(working_directory)


def test_a_plain_trainer_spans_two_nodes():
    def fit_agent(connection, variables):
        os.environ.update(variables)
        agent = metacog.tasks.SingleAgent("CartPole-v1", **AGENT)
        lightning.Trainer(accelerator="cpu", num_nodes=2, devices=1, strategy="ddp", logger=False).fit(agent)
        state = {"weights": agent.q.state_dict(), "replay": agent.actor.replay.state_dict()["columns"]}
        torch.save(state, f"rank{agent.global_rank}.pt")

    assert run_as_two_nodes(fit_agent) == [0, 0]
    first, second = (torch.load(f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert not torch.equal(first["replay"]["action"], second["replay"]["action"])


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("agl_low", "", "does not support DDP"),
        ("sarl", "--workers 2", "one job at a time"),
        ("sarl", "--trainer.devices 3", "torchrun has started 2"),
    ],
)
def test_what_torchrun_cannot_run_is_refused(recipe, options, message, run_invalid_recipe, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    assert message in run_invalid_recipe(recipe, options)

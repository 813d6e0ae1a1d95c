import getpass
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from helpers import find_free_port, wait_until

SLURM_CONF_TEMPLATE = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={root}/munge.socket,cred_expire=5
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
SlurmctldLogFile={root}/slurmctld.log
SlurmdLogFile={root}/slurmd.log
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


@pytest.fixture(scope="session")
def slurm():
    """A real SLURM of one node and two CPUs, on loopback, with its own key and directories."""
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        (root := Path(directory)).chmod(0o755)
        identity = {"host": socket.gethostname().split(".")[0], "user": getpass.getuser()}
        (root / "slurm.conf").write_text(
            SLURM_CONF_TEMPLATE.format(root=root, ports=[find_free_port(), find_free_port()], **identity)
        )
        (root / "munge.key").touch(0o600)
        (root / "munge.key").write_bytes(os.urandom(128))
        patch.setenv("SLURM_CONF", str(root / "slurm.conf"))
        patch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
        files = [f"--{name}-file={root}/munge.{name}" for name in ("key", "pid", "log", "seed")]
        daemons = [subprocess.Popen(["munged", "--foreground", f"--socket={root}/munge.socket", *files])]
        try:
            wait_until((root / "munge.socket").exists)
            daemons += [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
            wait_until(lambda: b"idle" in subprocess.run(["sinfo"], capture_output=True).stdout)
            yield
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()

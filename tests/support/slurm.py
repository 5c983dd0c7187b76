"""A real Slurm of two nodes on loopback, with its own munge, key and configuration. Needs root.

Each node has its own host name, processes and socket folder. Start it where loopback is the only interface,
since the daemons listen on all.
"""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.agents import eventually

_NODES = "n1", "n2"
_FREEZER = Path("/sys/fs/cgroup/freezer")

# Jobs of partition "urgent" preempt those of the other two. KillOnBadExit and WaitTime are the least kind
# that a site may set. A requeued job is held for `cred_expire` seconds.
_CONFIG = """
ClusterName=test
SlurmctldHost=head(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/head.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmdLogFile={folder}/%n.steps.log
MailProg=/bin/true
ProctrackType=proctrack/cgroup
SelectType=select/cons_tres
SchedulerType=sched/builtin
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=120
KillOnBadExit=1
WaitTime=1
GresTypes=gpu
NodeName=n1 NodeAddr=127.0.0.1 Port=6821 RealMemory=1000 Gres=gpu:1
NodeName=n2 NodeAddr=127.0.0.1 Port=6822 RealMemory=1000 Gres=gpu:1
PartitionName=abrupt Nodes=ALL PriorityTier=1 Default=YES
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=600
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""

_HOSTS = """
127.0.0.1 localhost
127.0.0.2 n1
127.0.0.3 n2
127.0.0.4 head munge
"""

# Arguments: NAME [SOURCE TARGET]... -- COMMAND... The shell stays as PID 1, to reap orphans.
_MACHINE = """
hostname "$1"
while shift; [ "$1" != -- ]; do mount --bind "$1" "$2"; shift; done
shift
"$@"
exit
"""


class Slurm:
    def __init__(self, folder):
        self.folder, self.machines = folder, {}

    def run(self, *command, cwd=None):
        environment = {**os.environ, "SLURM_CONF": str(self.folder / "slurm.conf")}
        done = subprocess.run(
            list(map(str, command)), env=environment, cwd=cwd, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, *arguments, cwd=None):
        return self.run("sbatch", "--parsable", *arguments, cwd=cwd or self.folder)

    def show(self, job):
        words = self.run("scontrol", "--oneliner", "show", "job", job).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def outcome(self, job):
        """Waits for the job's end. Its state, its exit status and how often it was requeued."""
        live = "PENDING", "RUNNING", "COMPLETING"
        while (shown := self.show(job))["JobState"] in live:
            time.sleep(0.2)
        return shown["JobState"], int(shown["ExitCode"].split(":")[0]), int(shown["Restarts"])

    def log(self):
        return (self.folder / "head.log").read_text()


@contextmanager
def slurm_cluster(folder, start):
    """`with start(command, log)` runs a command as PID 1, with its own mounts and host name."""
    if not shutil.which("slurmctld") or not os.access(_FREEZER, os.W_OK):
        pytest.skip("needs Debian's slurm-wlm, and root on a machine with the freezer of cgroup v1")
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    slurm, config = Slurm(folder), folder / "slurm.conf"
    config.write_text(_CONFIG.format(folder=folder))
    (folder / "cgroup.conf").write_text(f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={folder}/cgroup\n")
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null  # A double: any device will do.\n")
    (folder / "hosts").write_text(_HOSTS)
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))
    for name in ("state", "cgroup/freezer", *_NODES, *(f"{node}.sockets" for node in _NODES)):
        (folder / name).mkdir(parents=True)

    # Slurm resolves no name on a machine whose only address is 127.0.0.1.
    slurm.run("ip", "address", "replace", "127.0.0.2/8", "dev", "lo")

    with ExitStack() as stack:

        def boot(name, *command, mounts=()):
            script = "sh", "-ec", _MACHINE, "sh", name, folder / "hosts", "/etc/hosts", *mounts, "--"
            slurm.machines[name] = stack.enter_context(start([*script, *command], folder / f"{name}.log"))

        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
        boot("munge", "munged", "--foreground", "--force", *options)  # Forced: only root may enter `folder`.
        eventually((folder / "munge.socket").exists)
        boot("head", "slurmctld", "-D", "-f", config)
        for node in _NODES:
            mounts = stack.enter_context(_cgroup()), folder / "cgroup/freezer"
            mounts += folder / f"{node}.sockets", os.environ["MITHRIL_SOCKET_DIR"]
            boot(node, "env", f"SLURM_CONF={config}", "slurmd", "-D", "-N", node, mounts=mounts)
        eventually(lambda: slurm.run("sinfo", "--noheader", "--format=%t") == "idle")
        yield slurm


@contextmanager
def _cgroup():
    """A new group below this process's own, in which a node tracks its steps as on a real cluster."""
    (own,) = [line for line in Path("/proc/self/cgroup").read_text().split() if ":freezer:" in line]
    group = tempfile.mkdtemp(prefix="slurm-test-", dir=f"{_FREEZER}{own.split(':')[2]}")
    try:
        yield group
    finally:
        for path, _, _ in os.walk(group, topdown=False):
            os.rmdir(path)

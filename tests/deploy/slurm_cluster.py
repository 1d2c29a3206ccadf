"""A real SLURM cluster of two nodes on loopback, with its own munge key, config and ports."""

import contextlib
import getpass
import ipaddress
import os
import re
import socket
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

from dalsegno.launch.launcher import free_port
from tests.deploy.tools import DEPLOY, ROOT, run, server, tool, wait_until

HOST = socket.gethostname().partition(".")[0]
NODES = (HOST, f"{HOST}-second")  # ranks connect to the first node's name, so that one must resolve
# The nodes claim the CPUs and GPUs that the shipped script asks for. Links to /dev/null stand in for the GPUs' devices.
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
CredType=cred/munge
AuthInfo=socket={folder}/munge.socket
PluginDir={plugins}
PlugStackConfig={folder}/plugstack.conf
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=60
KillWait=200
ReturnToService=2
FirstJobId={controller_port}
GresTypes=gpu
NodeName=DEFAULT Sockets=1 CoresPerSocket=64 RealMemory=1000
NodeName={nodes[0]} NodeAddr=127.0.0.1 Port={node_ports[0]} Gres=gpu:8
NodeName={nodes[1]} NodeAddr=127.0.0.1 Port={node_ports[1]} Gres=gpu:8
PartitionName=all Nodes=ALL Default=YES
"""


class Cluster:
    """Runs SLURM's commands against the test's own controller."""

    def __init__(self, folder, environment):
        self.folder = folder
        self.environment = environment

    def run(self, *command, **variables):
        return run(*command, env=os.environ | self.environment | variables, cwd=self.folder, stdin=subprocess.DEVNULL)

    def wait_until(self, condition):
        wait_until(condition, self.folder)

    def submit(self, *arguments, options=(), script=DEPLOY / "slurm.sbatch", earlier_output="", **variables):
        """Submit a script on both nodes. Its log begins with `earlier_output`."""
        log = self.folder / f"job-{uuid.uuid4().hex[:6]}.log"
        log.write_text(earlier_output)
        options = ["--parsable", "--nodes=2", f"--output={log}", *options]
        return Job(self, self.run("sbatch", *options, script, *arguments, **variables).strip(), log)

    def is_idle(self):
        listing = subprocess.run(
            ["sinfo", "--noheader", "--Node", "--format=%T"], env=self.environment, capture_output=True, text=True
        )
        return listing.stdout.split() == ["idle"] * len(NODES)

    def cancel_all(self):
        self.run("scancel", "--partition=all", "--state=RUNNING", "--full", "--signal=KILL")
        self.run("scancel", "--partition=all")
        self.wait_until(self.is_idle)


class Job:
    """A batch job that was submitted."""

    def __init__(self, cluster, job_id, log):
        self.cluster = cluster
        self.id = job_id
        self.log = log

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S+)", self.cluster.run("scontrol", "show", "job", self.id))[1]

    @property
    def output(self):
        return self.log.read_text()

    def update(self, setting):
        self.cluster.run("scontrol", "update", f"JobId={self.id}", setting)

    def wait_for_end(self):
        """Wait until the job has ended or has been requeued, and return its state."""

        def has_ended():
            is_requeued = self["Restarts"] != "0"  # asked first, so that an earlier PENDING is not taken for it
            state = self["JobState"]
            return state in ("COMPLETED", "FAILED", "CANCELLED") or (is_requeued and state == "PENDING")

        self.cluster.wait_until(has_ended)
        return self["JobState"]

    def release(self):
        """Start a requeued job without the two minutes that SLURM waits, and wait until it has started."""
        self.update("StartTime=now+3")  # a node refuses a job in the second in which it ended its last launch
        self.cluster.wait_until(lambda: self["JobState"] != "PENDING")


def _host_is_loopback():
    try:
        return ipaddress.ip_address(socket.gethostbyname(HOST)).is_loopback
    except socket.gaierror:
        return False


@contextlib.contextmanager
def slurm_cluster():
    root = tool("slurm/usr/sbin/slurmctld").parents[1]
    if not _host_is_loopback():
        pytest.skip("SLURM listens at the host's name, which must resolve to loopback")
    plugins = next(root.glob("lib/*/slurm-wlm"))

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))  # short, for its sockets
        folder.chmod(0o711)  # munged insists that its socket can be reached
        config = CONFIG.format(
            host=HOST,
            user=getpass.getuser(),
            folder=folder,
            plugins=plugins,
            nodes=NODES,
            controller_port=free_port(),
            node_ports=[free_port() for _ in NODES],
        )
        (folder / "slurm.conf").write_text(config)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7] Flags=nvidia_gpu_env\n")
        for index in range(8):
            (folder / f"gpu{index}").symlink_to(os.devnull)
        environment = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{root}/bin:{root}/sbin:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{plugins}:{plugins.parent}",
            "PYTHONPATH": str(ROOT),
        }
        cluster = Cluster(folder, environment)

        def start(name, *command):
            stack.enter_context(server(command, folder / f"{name}.log", environment))

        cluster.run("mungekey", "--create", f"--keyfile={folder}/munge.key")
        munge_files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "munged", "--foreground", f"--socket={folder}/munge.socket", *munge_files)
        cluster.wait_until((folder / "munge.socket").exists)
        start("slurmctld", "slurmctld", "-D", "-c")
        for node in NODES:
            start(f"slurmd-{node}", "slurmd", "-D", "-N", node, "-d", root / "sbin/slurmstepd-wlm")
        cluster.wait_until(cluster.is_idle)
        stack.callback(cluster.cancel_all)
        yield cluster

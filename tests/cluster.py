"""A real Slurm of two nodes, both this machine, on loopback."""

import getpass
import ipaddress
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
from folders import wait_until

SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge,cred_expire=10
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
JobRequeue=0
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=1 RealMemory=8000
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=1 RealMemory=8000
PartitionName=requeues Nodes=ALL Default=YES PreemptMode=REQUEUE
PartitionName=cancels Nodes=ALL PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=9 PreemptMode=OFF
"""


class Cluster:
    def __init__(self, folder):
        """Snakemake's jobs drop SLURM_CONF, so each program gets a wrapper that sets it."""
        settings, wrappers = folder / "slurm.conf", folder / "bin"
        wrappers.mkdir()
        for name in ("srun", "squeue", "scontrol"):
            script = f'#!/bin/sh\nSLURM_CONF={settings} exec {shutil.which(name)} "$@"\n'
            (wrappers / name).write_text(script)
            (wrappers / name).chmod(0o755)
        self.env = {"SLURM_CONF": str(settings), "PATH": f"{wrappers}:{os.environ['PATH']}"}
        self.env["GLOO_SOCKET_IFNAME"] = "lo"

    def ask(self, *words):
        return subprocess.check_output(words, env=os.environ | self.env, text=True).strip()

    def jobs(self):
        return self.ask("squeue", "--noheader", "--format=%i").split()

    def preempt(self):
        urgent = ["--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true"]
        self.ask("sbatch", *urgent)


@contextmanager
def running(folder):
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        pytest.skip("it needs `apt install slurmctld slurmd slurm-client munge`")
    host = socket.gethostname().split(".")[0]
    if not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback:
        pytest.skip("Slurm would listen on the network, since this machine's name is not loopback")
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        ports = [one.getsockname()[1] for one in held]
    settings = SETTINGS.format(host=host, ports=ports, user=getpass.getuser(), folder=folder)
    (folder / "slurm.conf").write_text(settings)
    (folder / "key").write_bytes(os.urandom(64))
    cluster = Cluster(folder)
    with ExitStack() as stack:

        def start(*words):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            daemon = subprocess.Popen(words, env=os.environ | cluster.env, cwd=folder, **quiet)
            stack.enter_context(daemon)
            stack.callback(daemon.terminate)

        files = [f"--{name}-file={folder / name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder / 'munge'}", *files)
        wait_until((folder / "munge").exists, 10)
        start("slurmctld", "-D")
        for node in ("n1", "n2"):
            start("slurmd", "-D", "-N", node)
        wait_until(lambda: cluster.ask("sinfo", "--noheader", "--format=%T") == "idle", 60)
        try:
            yield cluster
        finally:
            cluster.ask("scancel", f"--user={getpass.getuser()}")
            wait_until(lambda: not cluster.jobs(), 60)

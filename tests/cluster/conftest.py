"""A real two-node Slurm cluster, in a network namespace that has only the loopback interface."""

import os
import re
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from commands import BIN
from jobs import LAUNCH_DIRECTORY, create_network_namespace, launch_process, run_ip, wait_until

# Tasks look the first node up by name, so the names are addresses.
SLURM_CONFIG = """
ClusterName=wbgan
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={home}/munge.socket
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
MessageTimeout=60
KillWait=120
StateSaveLocation={home}/state
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
SlurmdSpoolDir={home}/%n
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
NodeName=127.0.0.[1-2] NodeHostname=localhost Port=[17001-17002] CPUs=4 Gres=gpu:1
PartitionName=gpus Nodes=ALL State=UP
"""


class Slurm:
    def __init__(self, home, network):
        self.home, self.inside = home, ["nsenter", f"--net=/run/netns/{network}"]
        self.env = {"SLURM_CONF": str(home / "slurm.conf"), "WBGAN_TEST_LOG": str(home / "log")}

    def __call__(self, *argv, check=True, **env):
        env = os.environ | self.env | env
        result = subprocess.run([*self.inside, *map(str, argv)], capture_output=True, text=True, env=env)
        assert not check or result.returncode == 0, result.stderr + (self.home / "log").read_text()
        return result.stdout.strip()

    def submit(self, directory, *arguments, **env):
        (directory / "site set-up.sh").write_text(f'source "{BIN}/activate"\n')
        options = ["--parsable", "--account=lab", "--partition=gpus", f"--output={directory}/out"]
        options += ["--nodes=2", "--ntasks-per-node=1", "--gpus-per-node=1", "--cpus-per-task=1"]
        env["WBGAN_SETUP"] = str(directory / "site set-up.sh")
        return self("sbatch", *options, LAUNCH_DIRECTORY / "slurm.sbatch", *arguments, **env)

    def state(self, job):
        return re.search(r"JobState=(\w+)", self("scontrol", "show", "job", job))[1]

    def wait(self, job, condition):
        """Wait until `condition()` holds. Fail if the job ends first."""
        output_path = Path(re.search(r"StdOut=(.*)", self("scontrol", "show", "job", job))[1])
        final_states = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")  # SIGNALING and others are transient

        def get_diagnostics():
            return (
                self("scontrol", "show", "job", job)
                + (self.home / "log").read_text()
                + output_path.read_text()[-2000:]
            )

        wait_until(condition, lambda: self.state(job) not in final_states, get_diagnostics, pause=0.5)


@pytest.fixture(scope="module")
def slurm():
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short enough for a socket's path
        network = stack.enter_context(create_network_namespace("slurm"))
        run_ip("-n", network, "address", "add", "127.0.0.2/8", "dev", "lo")  # or getaddrinfo sees no IPv4
        slurm, log = Slurm(home, network), home / "log"
        (home / "slurm.conf").write_text(SLURM_CONFIG.format(home=home))
        (home / "gres.conf").write_text("Name=gpu File=/dev/zero Flags=no_gpu_env\n")
        (home / "munge.key").write_bytes(os.urandom(64))
        files = [f"--{name}-file={home}/munge.{name}" for name in ("key", "pid", "seed")]
        stack.enter_context(
            launch_process(
                ["munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files], log
            )
        )
        wait_until((home / "munge.socket").exists, explain=log.read_text)
        daemons = [
            stack.enter_context(launch_process([*slurm.inside, *command.split()], log, slurm.env))
            for command in ("slurmctld -D", "slurmd -D -N 127.0.0.1", "slurmd -D -N 127.0.0.2")
        ]
        wait_until(
            lambda: slurm("sinfo", "-h", "-o", "%D %t", check=False) == "2 idle",
            lambda: all(daemon.poll() is None for daemon in daemons),
            log.read_text,
        )
        yield slurm
        slurm("scancel", "--partition=gpus")
        wait_until(lambda: not slurm("squeue", "-h"), explain=log.read_text)

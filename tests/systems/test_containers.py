"""--image on a real Podman and a real Apptainer. The image is nearly empty, and borrows this machine's Python."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from safetensors.torch import load_file

from support.command import COMMAND, script
from support.hosts import hosts
from support.jobs import until
from support.layouts import ROOT
from support.slurm import ARGUMENTS, TRAINING, on_one_rank, steps
from support.training import TOLERANCE, difference

pytestmark = pytest.mark.systems

BORROWED = sorted({"/usr", sys.base_prefix, sys.prefix, str(ROOT)})
PATH = "/opt/bin:/usr/bin"
BELOW_THIS_CGROUP = "--cgroup-parent=."  # so the tests' limits hold, and no cgroup is left behind
# Podman's defaults want systemd, and higher limits than a test machine may grant.
PODMAN = {
    "CONTAINERS_STORAGE_CONF": '[storage]\ndriver = "vfs"\ngraphroot = "{home}/graph"\nrunroot = "{home}/run"\n',
    "CONTAINERS_CONF": """
        [engine]
        runtime = "runc"
        cgroup_manager = "cgroupfs"
        events_logger = "none"
        tmp_dir = "{home}/tmp"
        [containers]
        cgroups = "no-conmon"
        default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
    """,
}


@dataclass
class Runtime:
    name: str
    image: str
    options: tuple = ()

    @property
    def flags(self):
        mounts = [f"--mount={path}" for path in BORROWED]
        return [f"--runtime={self.name}", f"--image={self.image}", *mounts, *self.options]


def lay_out(root):
    for folder in ("usr", "etc", "tmp", "var/tmp", "proc", "sys", "dev", "root", "opt/bin", ".singularity.d/env"):
        (root / folder).mkdir(parents=True)
    for link in ("bin", "sbin", "lib", "lib64"):
        (root / link).symlink_to(f"usr/{link}")
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
    (root / ".singularity.d/env/90-environment.sh").write_text(f"export PATH={PATH}\n")
    (root / "opt/bin/python3").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    (root / "opt/bin/python3").chmod(0o755)


@pytest.fixture(scope="module", params=["podman", "apptainer"])
def runtime(request):
    name, volumes = request.param, [f"{path}:{path}" for path in BORROWED]
    # Not under pytest's folder: Podman's paths must be short.
    with (
        tempfile.TemporaryDirectory(prefix="image-", dir="/tmp") as home,
        hosts(1) as (host,),
        pytest.MonkeyPatch.context() as patch,
    ):
        lay_out(Path(home, "root"))
        patch.setenv("PATH", f"{os.environ['PATH']}:{ROOT}/.envs/apptainer/bin")
        if not shutil.which(name):
            pytest.skip(f"{name} is not installed")
        if name == "podman":
            for variable, text in PODMAN.items():
                patch.setenv(variable, script(text.format(home=home), f"{home}/{variable}"))
            made = Runtime(name, "localhost/abreast-test", (f"--runtime-option={BELOW_THIS_CGROUP}",))
            host.run("tar", "-C", "root", "-cf", "root.tar", ".", cwd=home, check=True)
            build = ["import", f"--change=ENV PATH={PATH}", "root.tar", made.image]
            attempt = [
                "run",
                "--rm",
                "--network=host",
                BELOW_THIS_CGROUP,
                *(f"--volume={volume}" for volume in volumes),
            ]
        else:
            patch.setenv("APPTAINER_CONFIGDIR", f"{home}/configuration")
            patch.setenv("APPTAINER_CACHEDIR", f"{home}/cache")
            made = Runtime(name, f"{home}/test.sif", ("--runtime-option=--no-privs",))  # as for any user but root
            build, attempt = ["build", made.image, "root"], ["exec", "--no-privs", f"--bind={','.join(volumes)}"]
        for words in (build, [*attempt, made.image, "true"]):
            if (done := host.run(name, *words, cwd=home)).returncode:
                pytest.skip(f"{name} itself does not work on this machine: {done.stderr}")
        yield made


def test_a_slurm_job_in_containers_outlives_preemption_and_ends_with_one_ranks_weights(runtime, slurm):
    Path("slow").touch()
    words = ["submit", "-N", 2, "--time", "20m", "--wait", *runtime.flags, script(TRAINING), *ARGUMENTS]
    with slurm.login.start(*COMMAND, *words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as submit:
        try:
            job = submit.stdout.readline().split()[-1]
            slurm.until(steps)
            slurm.ask("sbatch", "-p", "urgent", "-N", 2, "--exclusive", "--wrap", "true")
            slurm.until(lambda: slurm.field(job, "JobState") == "PENDING")
            Path("slow").unlink()
            shown = submit.communicate(timeout=120)[0]
        finally:
            submit.kill()
    assert (submit.returncode, slurm.field(job, "Restarts")) == (0, "1"), shown
    assert shown.count(f"abreast: {runtime.name} ") == 4
    assert [(step, *rest) for step, _, *rest in steps()] == [(step, 2, ARGUMENTS) for step in range(300)]
    assert difference(load_file("out/model.safetensors"), on_one_rank("train.py", "out")) <= TOLERANCE


def test_ctrl_c_saves_and_a_killed_command_leaves_nothing_running(runtime):
    Path("slow").touch()
    words = [*COMMAND, "run", "-n", 2, *runtime.flags, script(TRAINING)]
    with hosts(1) as (host,):
        for number, code in ((signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)):
            before = len(steps())
            with host.start(*words, stdin=subprocess.DEVNULL, start_new_session=True) as client:
                try:
                    until(lambda before=before: len(steps()) > before)
                    os.killpg(client.pid, number)  # as a terminal does
                    assert client.wait(30) == code
                finally:
                    client.kill()
            until(lambda: not host.processes(), 15)
    assert [step for step, *_ in steps()] == list(range(len(steps())))

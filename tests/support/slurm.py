"""What the tests of Slurm, MPI and containers share."""

import json
import os
import runpy
from pathlib import Path

import torch
from safetensors.torch import load_file

import abreast

from support.command import script
from support.models import MLP
from support.training import Trained, assert_same, plain

ARGUMENTS = ["a b", 'it\'s "so"', "$HOME `id`", "two\r\nlines\n", ""]
TRAINING = """
    import json, os, sys, time, torch, abreast
    run = abreast.start("runs/a", seed=1)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
    net = run.prepare(model, optimizer=lambda model: torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9))
    for number, batch in enumerate(run.batches(torch.randn(50, 4), global_batch=8, micro_batch=2, steps=300)):
        net.step(lambda model, x: (model(x) - x[:, :1]).square().mean(), batch)
        if run.is_main:
            print(json.dumps([batch.step, number, run.world_size, sys.argv[1:]]), file=open("steps", "a"), flush=True)
        time.sleep(0.3 * os.path.exists("slow"))
    net.export("out")
"""
_DIRECT = f"""
    import os, socket, sys, torch, abreast
    sys.path.insert(0, {str(Path(__file__).parents[1])!r})
    from support.models import MLP
    from support.training import train

    trained, run = train(MLP), abreast.start()
    places = run.gather((socket.gethostname(), os.environ["GLOO_SOCKET_IFNAME"]))
    if run.is_main:
        torch.save((vars(trained), places), "trained.pt")
"""


def steps():
    """For each step so far: its number, its number within its attempt, the ranks and the arguments."""
    return [json.loads(line) for line in Path("steps").read_text().split("\n")[:-1]] if Path("steps").exists() else []


def on_one_rank(path, export):
    Path("alone").mkdir()
    path = Path(path).absolute()

    def job():
        os.chdir("alone")
        runpy.run_path(str(path))

    abreast.launch(job, 1)
    return load_file(f"alone/{export}/model.safetensors")


def task(rank, counts=(2, 1), hosts="gpu[08-09]", job=7, step=0):
    """The variables that Slurm 22.05 gives a task, with `counts` tasks on each node."""
    node, local_rank = [(node, local) for node, count in enumerate(counts) for local in range(count)][rank]
    own = {"PROCID": rank, "LOCALID": local_rank, "NODEID": node, "JOB_ID": job, "STEP_ID": step}
    shared = {"NUM_TASKS": sum(counts), "TASKS_PER_NODE": ",".join(map(str, counts)), "NODELIST": hosts}
    return {
        f"SLURM_{prefix}{name}": str(value)
        for prefix, values in (("", own), ("STEP_", shared))
        for name, value in values.items()
    }


def direct_script():
    """A script that relies on start() to join its job."""
    return script(_DIRECT)


def assert_trained_on(done, hosts):
    """That script has trained as one process does, with one rank on each of `hosts`, over that host's link."""
    assert done.returncode == 0, done.stdout + done.stderr
    trained, places = torch.load("trained.pt", weights_only=True)
    assert places == [(host.name, host.interface) for host in hosts]
    assert_same(Trained(**trained), plain(MLP))

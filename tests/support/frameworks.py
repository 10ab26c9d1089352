"""Running jobs of the other frameworks, on test hosts that have no route out."""

import os
import subprocess

from support.command import COMMAND
from support.layouts import ROOT

EXAMPLES = ROOT / "examples/frameworks"
# Left to themselves, these frameworks look for a cloud's metadata server.
OFFLINE = {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "NO_GCE_CHECK": "true", "DECOUPLE_GCLOUD": "TRUE"}


def environment(name):
    folder = ROOT / ".envs" / name
    assert (folder / "installed").exists(), f"Run `python tests/systems/environments.py {name}` first."
    return folder


def start(host, framework, *words, python=None, **variables):
    command = [*COMMAND, "run", "--framework", framework, "--python", environment(python or framework), *words]
    return host.start(*command, env=os.environ | OFFLINE | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def start_on_all(nodes, framework, *words, **options):
    place = ["--nnodes", len(nodes), "--master-addr", nodes[0].name, "--master-port", 29500]
    return [start(node, framework, *place, "--node-rank", rank, *words, **options) for rank, node in enumerate(nodes)]


def finish(launcher, code=0, timeout=280):
    """Returns all that it printed."""
    output = launcher.communicate(timeout=timeout)[0]
    assert launcher.returncode == code, output
    return output

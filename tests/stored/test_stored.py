"""What earlier releases stored still opens. Each version-N folder is what `train.py --stop` left on two ranks, with
the weights of an uninterrupted run beside it. They are never written again: a new format gets a new folder."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from abreast.checkpoint import store

from support.command import abreast_command
from support.training import TOLERANCE, difference

HERE = Path(__file__).parent


@pytest.fixture(params=range(1, store.VERSION + 1))
def stored(request):
    shutil.copytree(HERE / f"version-{request.param}", ".", dirs_exist_ok=True)


def succeeds(*words):
    done = abreast_command(*words)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_stored_run_resumes_on_another_layout_and_ends_as_it_would_have(stored):
    before = Path("run/metrics.jsonl").read_text()
    succeeds("run", "-n", 1, "--dir", "run", HERE / "train.py")
    assert difference(load_file("export/model.safetensors"), load_file("uninterrupted.safetensors")) <= TOLERANCE
    after = Path("run/metrics.jsonl").read_text()
    lines = [json.loads(line) for line in after.splitlines()]
    assert after.startswith(before) and [line["step"] for line in lines if line["kind"] == "start"] == [0, 5]
    seen = [line["values"]["seen"] for line in lines if line["kind"] == "log"]
    assert seen == [6, 12, 18, 22, 28, 34, 40, 44, 50, 56]


def test_the_commands_read_a_stored_run(stored):
    succeeds("checkpoint", "check", "run")
    succeeds("checkpoint", "export", "run", "-o", "again")
    assert difference(load_file("again/model.safetensors"), load_file("export/model.safetensors")) == 0
    (report,) = json.loads(succeeds("report", "--json", "run"))["runs"]
    assert (report["steps"], len(report["ranks"])) == (5, 2)

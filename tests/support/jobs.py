"""The command in a fork of this process: a real launcher with real ranks, which need not import torch again."""

import contextlib
import ctypes
import itertools
import multiprocessing
import os
import socket
import sys
import threading
import time
from pathlib import Path

import psutil

from abreast.cli.main import main

PATIENCE = 60
_numbers = itertools.count()


class Launcher:
    """`abreast COMMAND ARGUMENTS`, on one of support.hosts if given. Leaving its scope kills it."""

    def __init__(self, *arguments, host=None, env=None, command="run"):
        arguments = [command, *arguments]
        name = f"launcher-{next(_numbers)}"
        self._paths = [Path(f"{name}.{kind}").absolute() for kind in ("out", "err")]
        for path in self._paths:
            path.touch()
        self._process = multiprocessing.get_context("fork").Process(target=self._become, args=[arguments, host, env])
        # A fork of a thread that has used OpenMP would wait for its pool for ever.
        thread = threading.Thread(target=self._process.start)
        thread.start()
        thread.join()
        self.pid = self._process.pid

    def _become(self, arguments, host, env):
        if host:
            folder = os.getcwd()
            for namespace in [os.open(path, os.O_RDONLY) for path in host.namespaces]:
                assert ctypes.CDLL(None).setns(namespace, 0) == 0
            os.chdir(folder)
        for descriptor, path in enumerate(self._paths, 1):
            os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
        sys.stdout, sys.stderr = (open(descriptor, "w", closefd=False) for descriptor in (1, 2))  # noqa: SIM115
        os.environ.update({name: str(value) for name, value in (env or {}).items()})
        sys.argv = ["abreast", *map(str, arguments)]
        main()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self._process.kill()
        self._process.join()
        if kind:
            print(self.out, self.err)

    @property
    def out(self):
        return self._paths[0].read_text()

    @property
    def err(self):
        return self._paths[1].read_text()

    @property
    def code(self):
        return self._process.exitcode

    def says(self, text, times=1):
        """Wait for it on either stream."""
        until(lambda: self.code is not None or (self.out + self.err).count(text) >= times)
        assert (self.out + self.err).count(text) >= times

    def signal(self, number):
        os.kill(self.pid, number)

    def family(self):
        return psutil.Process(self.pid).children(recursive=True)

    def wait(self, patience=PATIENCE):
        until(lambda: self.code is not None, patience)
        return self.code


@contextlib.contextmanager
def on_all(nodes, *arguments, **options):
    """The command on each of support.hosts, as the nodes of one job."""
    place = ["--nnodes", len(nodes), "--master-addr", nodes[0].name]
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(Launcher(*place, "--node-rank", number, *arguments, host=node, **options))
            for number, node in enumerate(nodes)
        ]


def finished(*arguments, patience=PATIENCE, **options):
    with Launcher(*arguments, **options) as launcher:
        launcher.wait(patience)
    return launcher


def until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"Waited {seconds} s."
        time.sleep(0.02)


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def since(name):
    """Seconds since a rank touched that file."""
    return time.time() - Path(name).stat().st_mtime


def line_of(words, name="train.py"):
    """As a report names the script's line that holds them."""
    (number,) = [number for number, line in enumerate(Path(name).read_text().splitlines(), 1) if words in line]
    return f"{name}:{number}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]

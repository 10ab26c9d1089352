"""Two hosts joined by a 1 Gbit/s link. They are network namespaces of this machine, so this section needs root."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from timing import race, speedup, table, with_abreast
from workloads import WORKLOADS

_TURN_SECONDS = 30  # at the most; it takes about four


def measure(turns: int) -> dict[str, list[float]]:
    import abreast

    from peers import with_ddp

    workload, run = WORKLOADS["wide"], abreast.start(device="cpu")
    assert run._world.data.board is None, "the hosts share memory, and so would not use the link"
    contenders = {
        "abreast": with_abreast(workload, device="cpu"),
        "Tuned DDP": with_ddp(workload, run.device, tuned=True),
        "abreast ddp": with_abreast(workload, device="cpu", strategy="ddp"),
        "abreast ddp, bf16": with_abreast(workload, device="cpu", strategy="ddp", compress="bf16"),
    }
    return race(contenders, turns, workload.steps_per_turn)


def report(turns: int) -> str:
    if sys.platform != "linux" or os.geteuid() or not shutil.which("tc"):
        return "Not run: it needs Linux, root and iproute2.\n"
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.hosts import hosts

    cpus = sorted(os.sched_getaffinity(0))
    share = max(1, len(cpus) // 2)
    with hosts(2) as pair:
        ranks = []
        for rank, host in enumerate(pair):
            host.limit("1gbit")
            place = {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "OMP_NUM_THREADS": share}
            place |= {"MASTER_ADDR": pair[0].address, "MASTER_PORT": 29500, "GLOO_SOCKET_IFNAME": host.interface}
            environment = os.environ | {name: str(value) for name, value in place.items()}
            own = ",".join(map(str, cpus[-share:] if rank else cpus[:share]))
            command = ["taskset", "--cpu-list", own, sys.executable, __file__, turns]
            ranks.append(host.start(*command, env=environment, stdout=subprocess.PIPE))
        printed = [rank.communicate(timeout=300 + turns * _TURN_SECONDS)[0] for rank in ranks]
    times = json.loads(printed[0].splitlines()[-1])
    pairs = [("abreast", "Tuned DDP"), ("abreast ddp, bf16", "abreast ddp")]
    ratios = [[ours, theirs, speedup(times[theirs], times[ours])] for ours, theirs in pairs]
    medians = [["wide", *(f"{statistics.median(column):.0f}" for column in times.values())]]
    return f"{table(['At 1 Gbit/s', 'against', 'is faster by'], ratios)}\n{table(['ms a step', *times], medians)}"


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]))))

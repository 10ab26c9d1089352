"""Each cause is planted in a real run, and the thresholds are tried on made-up records.

The real runs sleep instead of computing, and so long that only 80 ms more in every step could change a verdict.
"""

import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import abreast

from support.runs import made_up, summary

PAUSE = 0.2


class Block(nn.Linear):
    def __init__(self, pause):
        super().__init__(4, 4)
        self.pause = pause

    def forward(self, x):
        time.sleep(self.pause)
        return super().forward(x)


class Data(torch.utils.data.Dataset):
    def __init__(self, pause):
        self.pause = pause

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        time.sleep(self.pause)
        return torch.ones(4)


def train(blocks=lambda rank: (PAUSE, PAUSE), loading=0, link=0, micro_batch=4, between=int, held=int, **settings):
    run = abreast.start("run", save_every="never", **settings)
    model = nn.Sequential(*map(Block, blocks(run.rank)))
    net = run.prepare(model, optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.01))
    model.kept, all_reduce = held(run.rank), dist.all_reduce
    dist.all_reduce = lambda *args, **options: time.sleep(link) or all_reduce(*args, **options)
    for batch in run.batches(Data(loading), global_batch=8, micro_batch=micro_batch, steps=5):
        net.step(lambda model, x: model(x).mean(), batch)
        between(run.rank)


CASES = {
    "healthy": ({}, None, "", ""),
    "healthy pipeline": ({"pipeline": 2, "micro_batch": 1, "blocks": lambda rank: (0.05, 0.05)}, None, "", ""),
    "loader": ({"loading": 0.1, "blocks": lambda rank: (0, 0)}, "data-starved", "Ranks 0-1: starved", "workers="),
    "slow device": ({"blocks": lambda rank: (0, 2 * PAUSE * rank)}, "slow-rank", "Rank 1 on", "doctor"),
    "slow script": (
        {"between": lambda rank: rank or time.sleep(2 * PAUSE), "blocks": lambda rank: (0, 0)},
        *("slow-rank", "Rank 0 on", "less often"),
    ),
    "idle": ({"micro_batch": 8}, "idle-ranks", "Rank 1: idle", "2 x micro_batch"),
    "bubble": (
        {"pipeline": 2, "blocks": lambda rank: (0.15, 0.15)},
        *("idle-ranks", "The stages are idle for 33%", "Lower micro_batch"),
    ),
    "stages": (
        {"pipeline": 2, "micro_batch": 1, "blocks": lambda rank: (0, 0.05)},
        *("unbalanced-stages", "Stage 1 computes", "cuts"),
    ),
    "memory": (
        {"held": lambda rank: torch.ones(rank * 130 << 20)},
        *("unbalanced-memory", "Rank 1 holds", "that rank alone"),
    ),
    "exchange": (
        {"link": 2 * PAUSE, "blocks": lambda rank: (0, 0), "strategy": "ddp", "compress": "fp16"},
        *("communication-bound", "Bound by communication", "--strategy zero"),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_planted_cause_is_named_with_its_setting_and_a_healthy_run_gets_no_advice(name):
    planted, expected, message, fix = CASES[name]
    abreast.launch(lambda: train(**planted), 2)
    advice = summary()["advice"]
    assert [one["id"] for one in advice] == [expected] * bool(expected)
    assert all(one["message"].startswith(message) and fix in one["fix"] for one in advice)


@given(st.sampled_from([1, 2, 4]), st.integers(4, 16), st.booleans(), st.sampled_from([0, 0.15, 0.29, 0.31, 0.6]))
def test_filling_and_draining_a_pipeline_is_not_communication(tmp_path_factory, stages, each, is_interleaved, talking):
    count, depth = each * stages, (stages - 1) / (1 + is_interleaved)
    computing = (1 - talking) * count / (count + depth)
    line = {"micro_batches": count, "seconds": {"forward": computing, "exchange": 1 - computing}}
    folder = made_up(
        tmp_path_factory.mktemp("run"),
        ranks=4,
        window=lambda rank: line | {"stage": rank % stages},
        pipeline=stages,
        pipeline_schedule="interleaved" if is_interleaved else "1f1b",
    )
    advice = summary(folder)["advice"]
    named = [f"Bound by communication, for {talking:.0%} of each step."] * (talking > 0.3)
    assert [one["message"] for one in advice] == named
    assert all(("lower --pipeline" in one["fix"]) == (stages == 4) for one in advice)

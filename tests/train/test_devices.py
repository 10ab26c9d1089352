"""What a step may do to an accelerator, checked on the meta device, and on real GPUs where there are some."""

import dataclasses
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import abreast
from abreast.core.layout import Layout
from abreast.core.ranks import Ranks
from abreast.core.settings import Settings
from abreast.core.trees import leaves
from abreast.core.world import World
from abreast.parallel.deepspeed_config import DeepSpeedFile

from support import layouts
from support.models import MLP, OWN
from support.training import assert_same, batches_of, difference, on_ranks, plain, prepared

META = torch.device("meta")


class Watch(TorchDispatchMode):
    """Counts reads from the device, and fails on an operator that mixes devices."""

    def __init__(self):
        super().__init__()
        self.reads = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_device = any(tensor.is_meta for tensor in tensors)
        if on_device and func is torch.ops.aten.copy_.default:
            self.reads += args[0].is_cpu
            return args[0]
        assert not (on_device and any(tensor.is_cpu and tensor.dim() for tensor in tensors)), f"{func} mixes devices"
        if on_device and func is torch.ops.aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            self.reads += 1
            answer = torch.ones(args[0].shape, dtype=args[0].dtype)
            answer[[0, 2, 4, 5]] = 0  # a Mean, with counts that agree, no buffer changed and no late parameter
            return answer
        return func(*args, **(kwargs or {}))  # .item() and the like raise on the meta device


class Echo(Ranks):
    """Ranks that all say what this one does."""

    def objects(self, value):
        return [value] * self.size

    def broadcast(self, value, source=0):
        return value

    def numbers(self, values):
        return torch.tensor([values] * self.size, dtype=torch.float64).numpy()


def with_batch_norm():
    return torch.nn.Sequential(
        torch.nn.Linear(6, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.Linear(4, 3)
    )


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 1), ("zero", 2), ("ddp", 2)])
@pytest.mark.parametrize("case", [OWN, dataclasses.replace(MLP, build=with_batch_norm)], ids=["tokens", "batch norm"])
@pytest.mark.thinned
def test_a_step_reads_the_device_once_and_mixes_no_devices(strategy, ranks, case):
    def job():
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        everyone, alone = Echo(list(range(ranks)), 0, META, dist.group.WORLD), Ranks([0], 0, META)
        world = World(Settings(), Layout(strategy, replicate=ranks), META, everyone, everyone, alone, alone)
        run = abreast.Run(world, DeepSpeedFile())
        net = prepared(run, case, optimizer=lambda model: torch.optim.AdamW(model.parameters()), clip=1.0)
        assert net.strategy == strategy
        if (strategy, ranks) == ("ddp", 2):
            net._engine._ddp.register_comm_hook(None, noop_hook)  # the fake group's futures hold no tensor

        def loss(model, micro):
            value = case.loss(model, micro)
            mean = value if isinstance(value, abreast.Mean) else abreast.Mean(value, (micro[1] >= 0).sum())
            return {"loss": mean + abreast.Mean(mean.total, mean.count.clone()), "metric": mean.total}

        for batch in batches_of(run, dataclasses.replace(case, steps=6)):
            with Watch() as watch:
                assert not net.step(loss, batch).skipped
            # Before its second exchange, DDP itself reads back the order in which rank 0's gradients came.
            assert watch.reads == 1 or (strategy, ranks, batch.step) == ("ddp", 2, 1)

    abreast.launch(job, 1)


def test_the_watch_notices_a_stray_host_tensor():
    with pytest.raises(AssertionError, match="mixes devices"), Watch():
        torch.ones(2, device=META) * torch.ones(2)


def on_gpus(count, flags):
    return pytest.param(flags, marks=pytest.mark.gpu(count=count))


@pytest.mark.parametrize(
    "flags",
    [
        *(on_gpus(layouts.parse(flags)[0], flags) for flags in layouts.documented()),
        on_gpus(1, "-n 1"),
        on_gpus(1, "-n 1 --strategy fsdp --offload"),
        on_gpus(1, "-n 1 --zero-stage 3"),
        on_gpus(1, "-n 1 --compile"),
    ],
)
def test_on_gpus_every_layout_matches_plain_pytorch_on_the_cpu(flags):
    ranks, settings = layouts.parse(flags)
    assert_same(on_ranks(ranks, OWN, device="cuda", **settings), plain(OWN))


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "epsilon"), [("bf16", 2**-7), ("fp16", 2**-10)])
def test_on_a_gpu_reduced_precision_stays_near_fp32(precision, epsilon):
    case = dataclasses.replace(OWN, loading={"shuffle": False, "workers": 1})
    assert difference(on_ranks(1, case, device="cuda", precision=precision).weights, plain(OWN).weights) < epsilon


@pytest.mark.gpu
def test_on_a_gpu_batches_arrive_pinned_and_a_step_synchronises_once():
    def job():
        run = abreast.start(device="cuda")
        net = prepared(run, MLP)
        first, second = batches_of(run, dataclasses.replace(MLP, steps=2))
        net.step(MLP.loss, first)
        assert all(tensor.is_pinned() for micro in second._load.micros for tensor in micro.data)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            net.step(MLP.loss, second)
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    assert abreast.launch(job, 1) == 1

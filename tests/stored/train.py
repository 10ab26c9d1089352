"""The script that wrote the stored runs. It must not change: a user's would not either."""

import sys

import torch
from torch import nn
from torch.utils.data import TensorDataset

import abreast

run = abreast.start(seed=3)
x = torch.linspace(-2, 2, 22 * 3).sin().view(22, 3)
net = run.prepare(
    lambda: nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Dropout(0.2), nn.Linear(5, 1)),
    optimizer=lambda model: torch.optim.AdamW(model.parameters(), 1e-2),
    scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5),
)
seen = nn.ParameterDict({"samples": nn.Parameter(torch.zeros(()), requires_grad=False)})
run.track(seen=seen)
for batch in run.batches(TensorDataset(x, x.prod(1, keepdim=True)), global_batch=6, micro_batch=3, steps=10):
    net.step(lambda model, pair: (model(pair[0]) - pair[1]).square().mean(), batch)
    seen["samples"] += batch.size
    run.log(seen=seen["samples"].item())
    if batch.step == 4 and "--stop" in sys.argv:
        run.stop()
net.export("export")

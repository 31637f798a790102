"""The script that the hosts run: `train.py plain|wrapped|ddp STEPS [fail]`."""

import datetime
import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

mode, steps = sys.argv[1], int(sys.argv[2])
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 8), norm, nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x):
        with open("work", "a") as log:
            log.write(f"{os.readlink('/proc/self/ns/net')} {os.getpid()}\n")
        return self.body(x)


model = Model(nn.BatchNorm1d(8) if os.environ.get("NORM") else nn.Identity())
rows = slice(None)
if mode == "wrapped":
    assert not {"RANK", "WORLD_SIZE", "LOCAL_RANK"} & set(os.environ)
    model = nn.DataParallel(model)
elif mode == "ddp":
    import abreast

    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(abreast.parallelize(model, shares=[2, 1]))
    rows = slice(dist.get_rank(), None, 2)

optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(steps):
    if step == 1 and "PATIENCE" in os.environ:  # Starting workers may take longer than this.
        dist.group.WORLD.set_timeout(datetime.timedelta(seconds=int(os.environ["PATIENCE"])))
    x = torch.randn(24, 5)[rows]
    optimizer.zero_grad()
    (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    print(json.dumps(nn.utils.parameters_to_vector(model.parameters()).tolist()), flush=True)

if mode == "ddp":
    del model  # DDP can deadlock if it outlives a Gloo group.
    dist.destroy_process_group()
if "fail" in sys.argv:
    raise KeyError("the script's own")

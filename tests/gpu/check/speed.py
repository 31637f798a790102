"""Step time and peak memory for the same batch: on one GPU, with abreast, and with DDP."""

import os
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import abreast
from tests.gpu.check.exactness import Attention
from tests.gpu.check.results import PRETEND, check, gpus

WIDTH, DEPTH, LENGTH, ROWS, STEPS = (32, 1, 8, 32, 3) if PRETEND else (768, 6, 256, 64, 20)
"""About 40 million weights, and a batch that fits on one GPU of 8 GB."""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(WIDTH), Attention(WIDTH))
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.1)
        )

    def forward(self, x):
        x = self.attention(x)
        return x + self.mlp(x)


class Transformer(nn.Sequential):
    def __init__(self):
        blocks = [Block() for _ in range(DEPTH)]
        super().__init__(nn.Embedding(256, WIDTH), *blocks, nn.Linear(WIDTH, 256))

    def forward(self, tokens):
        return F.cross_entropy(super().forward(tokens).flatten(0, 1), tokens.flatten())


def measure(model, rows, device):
    """The time of a step and this process's peak memory, both after the first steps."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    tokens = torch.randint(256, (rows, LENGTH), device=device)
    in_bfloat16 = torch.cuda.get_device_capability() >= (8, 0)
    for _ in range(2):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        for _ in range(STEPS):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=in_bfloat16):
                loss = model(tokens)
            loss.backward()
            optimizer.step()
        assert loss.isfinite().item(), "the loss is not finite"
    milliseconds = 1000 * (time.perf_counter() - start) / STEPS
    return f"{milliseconds:.1f} ms a step, peak {torch.cuda.max_memory_allocated() >> 20} MiB"


def _plain():
    return measure(Transformer().cuda(), ROWS, "cuda")


def _abreast():
    torch.cuda.empty_cache()
    model = abreast.parallelize(Transformer(), gpus(), shares=[1] * len(gpus()), strict=True)
    summary, report = measure(model, ROWS, "cuda"), abreast.report(model).to_dict()
    assert all(device["rows"] for device in report["devices"]), "a GPU got no rows"
    peak = max(device["peak_bytes"] for device in report["devices"][1:]) >> 20
    abreast.shutdown()
    return f"{summary} on home and {peak} MiB on a worker, over {report['transport']}"


def _ddp():
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tests.gpu.check.run", "speed.ddp_rank", folder]
        loopback = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", **os.environ}
        ranks = [subprocess.Popen([*command, str(at)], env=loopback) for at in range(len(gpus()))]
        try:
            while None in (ends := [rank.poll() for rank in ranks]) and not any(ends):
                time.sleep(0.1)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        assert not any(ends), f"its processes ended with {ends}"
        with open(f"{folder}/result") as result:
            return result.read()


def ddp_rank(folder, rank):
    rank, devices = int(rank), gpus()
    torch.cuda.set_device(devices[rank])
    # Torch's own process groups cannot reach pretend GPUs, and NCCL takes one rank for each GPU.
    device = torch.device("cpu" if PRETEND else f"cuda:{devices[rank]}")
    backend = "gloo" if PRETEND or devices == [0, 0] else "nccl"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=len(devices))
    model = nn.parallel.DistributedDataParallel(Transformer().to(device))
    summary = measure(model, len(range(rank, ROWS, len(devices))), device)
    if rank == 0:
        with open(f"{folder}/result", "w") as result:
            result.write(f"{summary} on {device}, over {backend}")
    del model  # DDP can deadlock if it outlives a Gloo group.
    dist.destroy_process_group()


def compare():
    name = f"{DEPTH} layers of width {WIDTH} on {ROWS} rows of {LENGTH} tokens"
    check(f"{name}, on one GPU", _plain)
    check(f"the same with abreast, on {len(gpus())} replicas", _abreast)
    check("the same with DDP", _ddp)

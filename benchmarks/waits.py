"""What waiting for a pass's last collective costs, as far as the host's clock can show.

    python -m benchmarks.waits                           on two GPUs
    python -m tests.support.pretend -m benchmarks.waits  on pretend ones

After each wait home's GPU has nothing queued, and stays idle until the host has got to its next
heavy kernel. This times those two gaps of a step, and the wait itself on a device that is idle. The
model has 200 weights, as BERT-base does, but they are tiny and fill a single bucket.
"""

import statistics
import time
from collections import defaultdict

import torch
from torch import nn

import abreast
from abreast.runtime.replica.graph import Graph
from abreast.transport.waiter import DeviceWaiter

STEPS = 60


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()) for _ in range(50))
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x).square().mean()


def main() -> None:
    times: dict[str, list[float]] = defaultdict(list)
    waited_until = 0.0
    wait, run = DeviceWaiter.wait, Graph.run

    def timed_wait(*args):
        nonlocal waited_until
        wait(*args)
        waited_until = time.perf_counter()

    def timed_run(*args, **kwargs):
        times["from the forward's wait to the backward's start"].append(since_wait())
        return run(*args, **kwargs)

    def since_wait() -> float:
        return time.perf_counter() - waited_until

    DeviceWaiter.wait, Graph.run = timed_wait, timed_run
    model = abreast.parallelize(Encoder(), [0, 1], shares=[1, 1], strict=True)
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(16, 8).cuda()
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(x).backward()
        times["from the backward's wait to optimizer.step"].append(since_wait())
        optimizer.step()
    waiter = DeviceWaiter(x.device)
    for _ in range(STEPS):
        start = time.perf_counter()
        wait(waiter, lambda: None)
        times["one wait for an idle device"].append(time.perf_counter() - start)
    waiter.close()
    for name, seconds in times.items():
        steady = [1000 * each for each in seconds[STEPS // 4 :]]
        print(f"{name}: median {statistics.median(steady):.2f} ms, least {min(steady):.2f} ms")


if __name__ == "__main__":
    main()

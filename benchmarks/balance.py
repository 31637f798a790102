"""Balancing and overhead on simulated devices, which sleep for as long as a device would work.

This measures abreast's decisions and its own cost. It says nothing about real GPUs or their links.
"""

import os
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import abreast
from benchmarks.timing import speed_up, training_step

SECONDS_PER_ROW = 0.001
"""Forward. The backward pass takes twice as long."""


class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, seconds: float) -> Tensor:
        ctx.seconds = seconds
        time.sleep(seconds)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        time.sleep(2 * ctx.seconds)
        return gradient, None


class Device(nn.Linear):
    """On a worker it is slower than at home, and has room for only so many rows."""

    def __init__(self, slowdown: float = 1, room: float = float("inf")) -> None:
        super().__init__(64, 64)
        self.controller, self.on_a_worker = os.getpid(), (slowdown, room)

    def forward(self, x: Tensor) -> Tensor:
        output = super().forward(x)
        with torch._C.DisableTorchFunction():  # Or it would be the length of the whole batch.
            rows = len(output)
        slowdown, room = (1, rows) if os.getpid() == self.controller else self.on_a_worker
        if rows > room:
            raise torch.OutOfMemoryError("simulated")
        return Sleep.apply(output, SECONDS_PER_ROW * slowdown * rows)


def step(model: nn.Module, rows: int, **options: Any) -> Callable[[], None]:
    if options:
        abreast.parallelize(model, **options)
    x = torch.randn(rows, 64)
    return training_step(model, lambda: model(x).square().mean())


def tiny() -> nn.Sequential:
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)))


def hooked(model: nn.Sequential) -> nn.Module:
    model[2].register_forward_hook(lambda *_: time.time() and None)  # The clock exists once.
    return model


def main() -> None:
    warnings.filterwarnings("ignore", "abreast: Sequential is not split")
    pair = {"devices": "cpu*2"}
    races = {
        "a 2:1 pair against an even split (at best 1.5)": (
            *(step(Device(2), 96, **pair), step(Device(2), 96, **pair, shares=[1, 1])),
            *(25, 15),
        ),
        "a worker with room for a third, against one device (at best 1.5)": (
            *(step(Device(room=32), 96, **pair), step(Device(), 96)),
            *(25, 15),
        ),
        "a tiny model against one device (at best 1)": (
            *(step(tiny(), 16, **pair), step(tiny(), 16)),
            *(200, 3000),
        ),
        "a tiny model that is refused, against one device (at best 1)": (
            *(step(hooked(tiny()), 16, **pair), step(hooked(tiny()), 16)),
            *(200, 3000),
        ),
        "eight devices with 64 rows each, against one with 64 (at best 1)": (
            *(step(Device(), 8 * 64, devices="cpu*8"), step(Device(), 64)),
            *(25, 25),
        ),
    }
    for name, arguments in races.items():
        print(f"{speed_up(*arguments):.2f}  {name}", flush=True)


if __name__ == "__main__":
    main()

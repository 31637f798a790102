"""Times training steps."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def training_step(model: nn.Module, loss: Callable[[], Tensor]) -> Callable[[], None]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def seconds(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _steady_seconds(step: Callable[[], Any]) -> float:
    """An untimed step comes first: after a split call, a plain one has to restart its threads."""
    step()
    return seconds(step)


def speed_up(step: Callable[[], Any], rival: Callable[[], Any], warm_up: int, rounds: int) -> float:
    """How many times faster `step` is: the median over rounds in which the two take turns."""
    for _ in range(warm_up):
        step()
    return statistics.median(_steady_seconds(rival) / _steady_seconds(step) for _ in range(rounds))

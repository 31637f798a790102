"""An ordinary training loop, used unchanged for both runs."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass(frozen=True)
class History:
    """The loss and the time of each step of one training run."""

    losses: list[float]
    step_seconds: list[float]

    @property
    def typical_step_seconds(self) -> float:
        # The first step starts the workers and audits the call.
        return statistics.median(self.step_seconds[1:])


def draw_batches(text: bytes, steps: int, rows: int, context: int) -> Tensor:
    """Draw random windows of `text`, each with one more byte than the model reads."""
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, context + 1, 1)
    return windows[torch.randint(len(windows), (steps, rows))]


def train(
    model: nn.Module, batches: Tensor, home: torch.device, on_step: Callable[[float], None]
) -> History:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    history = History([], [])
    for batch in batches:
        started = time.perf_counter()
        batch = batch.to(home, torch.long)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        history.losses.append(loss.item())
        history.step_seconds.append(time.perf_counter() - started)
        on_step(history.losses[-1])
    return history

"""What a list or a dict that grows on the model costs a step, beside what copying it costs."""

import copy
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import abreast
from benchmarks.timing import seconds, training_step

LENGTHS = 10_000, 100_000
ROUNDS = 60

History = list[float] | dict[int, float]


class Logging(nn.Module):
    """Its forward reads the length of a history, which the script extends after each step."""

    def __init__(self, history: Any) -> None:
        super().__init__()
        self.layer, self.history = nn.Linear(16, 16), history

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x) / len(self.history)


def growing_step(history: History) -> Callable[[], None]:
    model = abreast.parallelize(Logging(history), "cpu*2", shares=[1, 1], strict=True)
    x = torch.randn(8, 16)
    train = training_step(model, lambda: model(x).square().mean())

    def step() -> None:
        train()
        if isinstance(history, list):
            history.append(len(history) / 2)
        else:
            history[len(history)] = len(history) / 2

    for _ in range(10):
        step()
    return step


def extra_milliseconds(short: Callable[[], object], long: Callable[[], object]) -> float:
    return 1000 * statistics.median(seconds(long) - seconds(short) for _ in range(ROUNDS))


def compare(kind: str, short: History, long: History) -> None:
    step = extra_milliseconds(growing_step(short), growing_step(long))
    shallow = extra_milliseconds(short.copy, long.copy)
    deep = extra_milliseconds(lambda: copy.deepcopy(short), lambda: copy.deepcopy(long))
    print(
        f"A {kind} of {LENGTHS[1]:,} floats, beyond one of {LENGTHS[0]:,}: a step takes "
        f"{step:.1f} ms more, its copy() {shallow:.1f} ms and its deepcopy {deep:.1f} ms"
    )


def main() -> None:
    short, long = ([at / 2 for at in range(length)] for length in LENGTHS)
    compare("list", [*short], [*long])
    compare("dict", dict(enumerate(short)), dict(enumerate(long)))


if __name__ == "__main__":
    main()

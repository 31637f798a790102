"""What the first steps cost, and how time and memory grow with a job ten times the size."""

import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import nn

import abreast
from benchmarks.contenders import resident_peak
from benchmarks.timing import seconds, training_step


def start_workers() -> None:
    abreast.parallelize(nn.Linear(2, 2), "cpu*2", shares=[1, 1])(torch.ones(4, 2))


BATCHES = {
    "BERT-base": [(32, 48), (16, 32)],
    "ResNet-50": [(32, 3, 160, 160), (16, 3, 128, 128)],
}


def start_in_steps(job: tuple[str, tuple[int, ...]]) -> float:
    """What the first five steps take beyond five later ones, in steps of the plain model."""
    from transformers import BertForSequenceClassification as Bert
    from transformers import ResNetForImageClassification as ResNet

    name, shape = job
    kind, inputs, tiny = {
        "BERT-base": (Bert, torch.randint(30_000, shape), {"num_hidden_layers": 0}),
        "ResNet-50": (ResNet, torch.randn(shape), {"hidden_sizes": [8], "depths": [1]}),
    }[name]
    labels = torch.randint(2, (len(inputs),))

    def step_of(devices: str, **settings: Any) -> Callable[[], None]:
        model = kind(kind.config_class(**settings))
        abreast.parallelize(
            model, devices, shares=[1] * len(abreast.parse_devices(devices)), strict=True
        )
        return training_step(model, lambda: model(inputs, labels=labels).loss)

    step_of("cpu*2", **tiny)()  # Starting the worker, and its imports, are left out.
    plain, step = step_of("cpu"), step_of("cpu*2")
    one = statistics.median(seconds(plain) for _ in range(4))
    times = [seconds(step) for _ in range(10)]
    return (sum(times[:5]) - sum(times[5:])) / one


class Size(NamedTuple):
    width: int
    layers: int
    rows: int


BASE = Size(width=512, layers=20, rows=256)
TENFOLD = {
    "parameters": BASE._replace(width=round(BASE.width * 10**0.5)),
    "modules": BASE._replace(layers=10 * BASE.layers),
    "batch": BASE._replace(rows=10 * BASE.rows),
}


def cost(size: Size) -> tuple[float, float, float, int]:
    """Seconds for the first step, a later one and a plain one, and the bytes that were gained."""
    start_workers()
    training_step(warm := nn.Linear(2, 2), lambda: warm(torch.ones(2)).sum())()
    before = resident_peak()
    parts = [
        (nn.Linear(size.width, size.width), nn.LayerNorm(size.width)) for _ in range(size.layers)
    ]
    model = nn.Sequential(*(nn.Sequential(*part) for part in parts))
    abreast.parallelize(model, "cpu*2", shares=[1, 1], strict=True)
    x = torch.randn(size.rows, size.width)
    step = training_step(model, lambda: model(x).sin().mean())
    first, *later = (seconds(step) for _ in range(10))
    gained = resident_peak() - before
    abreast.release(model)
    return (
        first,
        statistics.median(later),
        statistics.median(seconds(step) for _ in range(9)),
        gained,
    )


def in_a_new_process(function: Callable[[Any], Any], argument: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, argument).result()


def main() -> None:
    base = in_a_new_process(cost, BASE)
    for name, size in TENFOLD.items():
        first, later, plain, memory = map(lambda a, b: a / b, in_a_new_process(cost, size), base)
        print(
            f"10 x the {name:11} first step x{first:.1f}, step x{later:.1f}, "
            f"plain step x{plain:.1f}, memory x{memory:.1f}"
        )
    for name, shapes in BATCHES.items():
        for shape in shapes:
            extra = in_a_new_process(start_in_steps, (name, shape))
            print(f"The first five steps of {name} on {shape} cost {extra:.1f} plain steps more")


if __name__ == "__main__":
    main()

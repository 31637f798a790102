"""Kills workers at random moments, then looks for leaks. Exits with 1 if either check fails."""

import gc
import random
import sys
import threading
import warnings
from collections.abc import Callable

import psutil
import torch
from torch import Tensor, nn

import abreast
from benchmarks.timing import seconds, training_step

STEPS, KILLS = 1000, 30
LONG_RUN, MODELS = 10_000, 200
GROWTH_ALLOWED_BYTES = 8e6


def new_job(width: int = 64) -> tuple[nn.Module, Callable[[], None]]:
    layers = nn.Linear(32, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 8)
    model = abreast.parallelize(nn.Sequential(*layers), "cpu*3", shares=[3, 1, 2], strict=True)
    return model, training_step(model, lambda: model(torch.randn(48, 32)).sin().mean())


def workers() -> list[psutil.Process]:
    return psutil.Process().children()


def train(kill_at: set[int]) -> list[Tensor]:
    torch.manual_seed(0)
    (model, step), chance, usual = new_job(), random.Random(0), 0.0
    for number in range(STEPS):
        if number in kill_at:
            killer = threading.Timer(chance.uniform(0, usual), chance.choice(workers()).kill)
            killer.start()
            step()
            killer.join()
        else:
            usual = seconds(step)
    return list(model.state_dict().values())


def survives_kills() -> bool:
    # Some steps apart, since a device that keeps failing is dropped, which changes the rounding.
    kill_at = set(random.Random(0).sample(range(10, STEPS, 10), KILLS))
    undisturbed = train(set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        equal = all(map(torch.equal, undisturbed, train(kill_at)))
    restarts = sum("Restarting" in str(warning.message) for warning in caught)
    print(f"{STEPS} steps, {KILLS} kills, {restarts} restarts: the weights are", end=" ")
    print("those of an undisturbed run" if equal else "DIFFERENT")
    return equal and restarts == KILLS


def usage() -> tuple[int, int]:
    gc.collect()
    processes = [psutil.Process(), *workers()]
    return sum(p.memory_info().rss for p in processes), sum(p.num_fds() for p in processes)


def stays_flat(name: str, action: Callable[[], None], times: int) -> bool:
    """Measured after the first fifth, by when the bounded caches and logs are full."""
    for number in range(times + times // 5):
        if number == times // 5:
            before = usage()
        action()
    memory, descriptors = (now - then for now, then in zip(usage(), before, strict=True))
    print(
        f"{times} {name}: {memory / 1e6:+.1f} MB and {descriptors:+} descriptors in all processes"
    )
    return memory < GROWTH_ALLOWED_BYTES and descriptors <= 0


def main() -> None:
    checks = [
        survives_kills(),
        stays_flat("steps", new_job()[1], LONG_RUN),
        stays_flat("models", lambda: new_job(width=4096)[1](), MODELS),
    ]
    sys.exit(not all(checks))


if __name__ == "__main__":
    main()

"""What a step costs the host, beside DDP, on the transport that GPUs use.

A GPU runs behind the thread that queues its kernels, so no step is shorter than that thread needs.
The models here have their real depth and almost no width, which leaves only that time.
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import torch

import abreast
from benchmarks.contenders import COLLECTIVE, DDP, ONE, Contender
from benchmarks.race import describe
from benchmarks.workloads import THIN_WORKLOADS

WARM_UP_STEPS, STEPS_PER_TURN = 8, 10


def measure(workload: str, devices: list[torch.device], rounds: int) -> str:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        contenders = [
            stack.enter_context(closing(Contender(workload, name, devices, Path(folder))))
            for name in (DDP, ONE, COLLECTIVE)
        ]
        for contender in contenders:
            contender.seconds_per_step(WARM_UP_STEPS)
        turns = [[each.busy_and_wall(STEPS_PER_TURN) for each in contenders] for _ in range(rounds)]
        assert contenders[-1].split_fraction() == 1, "a call that stays whole is cheap too"
    of_ddp = statistics.median(turn[0][1] for turn in turns)
    plain, busy, wall = (
        statistics.median(turn[who][clock] / turn[0][clock] for turn in turns)
        for who, clock in ((1, 1), (2, 0), (2, 1))
    )
    # On a GPU the backward pass has a thread of its own, which the processor clock misses.
    shown = f"{busy:6.2f}" if devices[0].type == "cpu" else f"{'-':>6}"
    return f"{workload:22}{1000 * of_ddp:9.1f}{plain:7.2f}{shown}{wall:6.2f}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.host", description=__doc__)
    parser.add_argument("--devices", type=abreast.parse_devices, default=abreast.parse_devices())
    parser.add_argument("--workloads", nargs="+", choices=THIN_WORKLOADS, default=[*THIN_WORKLOADS])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    devices = options.devices * (2 if len(options.devices) == 1 else 1)
    print(f"{describe(devices)}. Times are relative to a DDP rank's.")
    print(f"{'':22}{'DDP, ms':>9}{'plain':>7}{'busy':>6}{'wall':>6}")
    for workload in options.workloads:
        print(measure(workload, devices, options.rounds), flush=True)


if __name__ == "__main__":
    main()

"""Races abreast against one device, DDP and nn.DataParallel, on whatever devices are present."""

import argparse
import statistics
import tempfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import torch

import abreast
from benchmarks.contenders import DDP, Contender, challengers
from benchmarks.workloads import WORKLOADS

WARM_UP_STEPS, SECONDS_PER_TURN = 5, 1.0


class Result(NamedTuple):
    step_seconds: float
    against_ddp: float
    peak_bytes: list[int]


def race(workload: str, devices: list[torch.device], rounds: int) -> dict[str, Result]:
    """Each contender takes turns with DDP, so that a drift in the machine hits both alike.

    Only two are alive at a time, since they share the devices' memory.
    """
    # On GPUs the shares are still settling after a few steps.
    warm_up = WARM_UP_STEPS * (10 if devices[0].type == "cuda" else 1)
    results, all_of_ddp = {}, []
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Contender(workload, DDP, devices, Path(folder))) as ddp,
    ):
        ddp.warm_up(warm_up)
        steps = max(2, round(SECONDS_PER_TURN / ddp.seconds_per_step(2)))
        for name in challengers(devices):
            with closing(Contender(workload, name, devices, Path(folder))) as own:
                own.warm_up(warm_up)
                turns = [[c.seconds_per_step(steps) for c in (ddp, own)] for _ in range(rounds)]
                all_of_ddp += [theirs for theirs, _ in turns]
                results[name] = Result(
                    statistics.median(ours for _, ours in turns),
                    statistics.median(theirs / ours for theirs, ours in turns),
                    own.peak_bytes(),
                )
        return {DDP: Result(statistics.median(all_of_ddp), 1, ddp.peak_bytes()), **results}


def describe(devices: list[torch.device]) -> str:
    names = [torch.cuda.get_device_name(d) if d.type == "cuda" else "CPU replica" for d in devices]
    counted = " + ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    return f"{counted}, torch {torch.__version__}"


def plot(results: dict[str, dict[str, Result]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # Or every contender's process would load it.

    figure = Figure(figsize=(9, 6), layout="constrained")
    speed, memory = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    names = list(next(iter(results.values())))
    width = 0.85 / len(names)
    for at, name in enumerate(names):
        places = [group + (at - (len(names) - 1) / 2) * width for group in range(len(results))]
        own = [result[name] for result in results.values()]
        color = f"C{at}" if "abreast" in name else str(0.8 - 0.22 * at)
        bars = speed.bar(places, [each.against_ddp for each in own], width, label=name, color=color)
        speed.bar_label(bars, fmt="%.2f", fontsize=8)
        memory.bar(places, [max(each.peak_bytes) / 1e6 for each in own], width, color=color)
    speed.set(title=title, ylabel="speed (DDP = 1)")
    memory.set(ylabel="peak MB on the fullest device")
    memory.set_xticks(range(len(results)), list(results))
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--devices", type=abreast.parse_devices, default=abreast.parse_devices())
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--plot", type=Path, default=Path("race.png"))
    options = parser.parse_args()
    devices = options.devices * (2 if len(options.devices) == 1 else 1)
    print(describe(devices))
    print(f"{'':34}{'ms a step':>10}{'DDP = 1':>9}  peak MB on each device")
    results = {}
    for workload in options.workloads:
        results[workload] = race(workload, devices, options.rounds)
        for name, (seconds, ratio, peaks) in results[workload].items():
            sizes = " ".join(f"{peak / 1e6:.0f}" for peak in peaks)
            print(f"{workload:13}{name:21}{1000 * seconds:10.1f}{ratio:9.2f}  {sizes}", flush=True)
    plot(results, describe(devices), options.plot)
    print(f"The plot is in {options.plot}.")

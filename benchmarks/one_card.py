"""Home's step beside a DDP rank's, at real sizes, when the other GPUs and the links cost nothing.

One card cannot time several. But no step of several cards is shorter than what home has to do, and
one card can time that. After a few real steps the workers are left idle: each message is pickled
and dropped, and each collective goes to a group of one, as DDP's do here. The numbers that those
steps compute mean nothing.

A model whose BatchNorm sees the whole batch races DDP with `SyncBatchNorm`, which is made to launch
its collectives. With `sync_batchnorm=False` it races DDP's plain BatchNorm.

Without a real GPU the models are toys, DDP is on the CPU, and the times say nothing about a GPU.
"""

import argparse
import contextlib
import cProfile
import gc
import os
import pickle
import pstats
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

import abreast
from abreast.checks.schedule import AuditSchedule
from abreast.pool import Session
from abreast.transport.groups import Group
from benchmarks.real_models import IS_REAL, LENGTHS, REAL_MODELS, RealModel, sized

REAL_STEPS = 4
WARM_UP_STEPS, STEPS_PER_TURN, ROUNDS = LENGTHS, sized(LENGTHS, 2), sized(5, 1)
"""Kernels are chosen once for each length of a padded batch, so the warm-up has them all."""


class FreeLinks:
    """Stands in for a team's process group, and launches each collective on a group of one."""

    def __init__(self, wire: torch.device) -> None:
        self._group = Group(dist.HashStore(), 0, 1, wire, one_host=True, check=lambda: None)
        self._alone = self._group.backend

    def close(self) -> None:
        self._group.close()

    def alltoall_base(self, output: Tensor, given: Tensor, *sizes: object) -> dist.Work:
        if output.is_cpu:  # On a GPU it holds zeros already.
            output.zero_()
        return self._alone.alltoall_base(output[:0], given[:0], [0], [0])

    # A group of one launches no kernel for a broadcast, so in these two a copy takes its place.

    def _allgather_base(self, output: Tensor, given: Tensor) -> dist.Work:
        rows = output.view(-1, given.numel())
        is_in_place = output.data_ptr() == given.data_ptr()
        (rows[1:] if is_in_place else rows).copy_(given.view(1, -1))
        return self._alone.broadcast(output, 0)

    def _reduce_scatter_base(self, output: Tensor, given: Tensor) -> dist.Work:
        output.view(-1).copy_(given.view(-1)[: output.numel()])
        return self._alone.broadcast(output, 0)

    def __getattr__(self, collective: str) -> Callable[..., dist.Work]:
        """The other collectives work in place, on a group of any size."""
        return getattr(self._alone, collective)


@contextlib.contextmanager
def others_cost_nothing(wire: torch.device) -> Iterator[None]:
    """Have home do all its own work for a split call, and wait for no other replica.

    Only the groups' backends are replaced, so each pass still waits for its last collective.
    """
    with (
        contextlib.closing(FreeLinks(wire)) as links,
        mock.patch.object(Group, "backend", property(lambda _: links), create=True),
        mock.patch.object(Session, "send", lambda _, sent: [*map(pickle.dumps, sent.values())]),
        mock.patch.object(Session, "meet", lambda session, _, note: [note] * len(session.team)),
        # An audit would find that the numbers are wrong.
        mock.patch.object(AuditSchedule, "is_due", lambda *_: False),  # noqa: PT008
    ):
        yield


class _MoreThanOne(int):
    """The size of a group of one, for code that leaves out its collectives unless `size > 1`."""

    def __gt__(self, other: int) -> bool:
        return True


def batchnorm_launches_collectives() -> contextlib.AbstractContextManager[object]:
    """Have `nn.SyncBatchNorm` treat a group of one like any other."""
    return mock.patch.object(dist, "get_world_size", lambda _=None: _MoreThanOne(1))  # noqa: PT008


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Runner:
    """Trains one copy of a model, on batches that are on its device already."""

    def __init__(
        self,
        subject: RealModel,
        wrap: Callable[[nn.Module], nn.Module],
        rows: int,
        device: torch.device,
        compile_mode: str | None,
    ) -> None:
        torch.manual_seed(0)
        self.model = wrap(subject.make().to(device))
        self._called = torch.compile(self.model, mode=compile_mode) if compile_mode else self.model
        self._subject, self._optimizer = subject, subject.optimizer_of(self.model)
        self._rows, self._device = rows, device

    def milliseconds(self, steps: int) -> float:
        """Run so many steps, and return the time of one."""
        batches = [self._subject.batch(self._rows, at, self._device) for at in range(steps)]
        start = _now()
        for batch in batches:
            self._optimizer.zero_grad()
            self._subject.loss_of(self._called, batch).backward()
            self._optimizer.step()
        return 1000 * (_now() - start) / steps

    def kernel_milliseconds(self) -> float:
        """Return how long a real GPU works in a step. It waits for the host for the rest."""
        if not IS_REAL:
            return 0.0
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.milliseconds(steps := 2)
        on_gpu = [x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA]
        return sum(x.device_time_total for x in on_gpu if not x.is_user_annotation) / 1000 / steps

    def profile_host(self, path: Path) -> None:
        # The backward runs on this thread, or the profiler would miss it.
        with torch.autograd.set_multithreading_enabled(False), cProfile.Profile() as profile:
            self.milliseconds(STEPS_PER_TURN)
        with path.open("w") as file:
            pstats.Stats(profile, stream=file).sort_stats("cumulative").print_stats(120)


class Result(NamedTuple):
    """The lists are for one GPU alone, DDP and abreast."""

    step_ms: list[float]
    kernel_ms: list[float]
    speed: float
    """abreast's speed over DDP's: the median over the rounds."""


def measure(name: str, home: torch.device, options: argparse.Namespace) -> Result:
    subject, count = REAL_MODELS[name], options.replicas

    def with_abreast(model: nn.Module) -> nn.Module:
        return abreast.parallelize(model, [home] * count, shares=[1] * count, **subject.options)

    def with_ddp(model: nn.Module) -> nn.Module:
        if IS_REAL and subject.options.get("sync_batchnorm", True):
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        return nn.parallel.DistributedDataParallel(model)

    ours = Runner(subject, with_abreast, subject.rows * count, home, options.compile)
    ours.milliseconds(REAL_STEPS)
    of_ddp = home if IS_REAL else torch.device("cpu")  # Torch's groups cannot reach pretend GPUs.
    runners = [
        Runner(subject, lambda model: model, subject.rows, home, options.compile),
        Runner(subject, with_ddp, subject.rows, of_ddp, options.compile),
        ours,
    ]
    with others_cost_nothing(home), batchnorm_launches_collectives():
        for runner in runners:
            runner.milliseconds(WARM_UP_STEPS)
        rounds = [[x.milliseconds(STEPS_PER_TURN) for x in runners] for _ in range(ROUNDS)]
        kernel_ms = [runner.kernel_milliseconds() for runner in runners]
        if options.profile:
            ours.profile_host(options.profile / f"{name}.host.txt")
    facts = abreast.report(ours.model).to_dict()
    top = next(call for call in facts["calls"] if call["name"] == facts["model"])
    assert top["split_calls"] == top["calls"], f"{name} was not always split: {top['reason']}"
    assert facts["transport"] == os.environ["ABREAST_TRANSPORT"], f"it took {facts['transport']}"
    step_ms = [statistics.median(times) for times in zip(*rounds, strict=True)]
    return Result(step_ms, kernel_ms, statistics.median(ddp / own for _, ddp, own in rounds))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.one_card", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=REAL_MODELS, default=[*REAL_MODELS])
    parser.add_argument("--replicas", type=int, choices=range(2, 9), default=2)
    parser.add_argument("--compile", metavar="MODE", help="torch.compile's mode, for all three")
    parser.add_argument("--profile", type=Path, metavar="FOLDER", help="for profiles of the host")
    options = parser.parse_args()
    if options.profile:
        options.profile.mkdir(parents=True, exist_ok=True)
    home = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    os.environ["ABREAST_TRANSPORT"] = "nccl" if home.type == "cuda" else "gloo"
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    backend = "nccl" if IS_REAL else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    where = torch.cuda.get_device_name(home) if IS_REAL else "Toys, without a real GPU"
    print(f"{where}, torch {torch.__version__}. Milliseconds a step, and of the GPU's kernels.")
    print(f"{'':20}{'one GPU':>16}{'DDP':>16}{'abreast':>16}{'speed over DDP':>16}")
    speeds = []
    for name in options.models:
        if missing := REAL_MODELS[name].missing():
            print(f"{name:20}needs {' and '.join(missing)}")
            continue
        result = measure(name, home, options)
        pairs = zip(result.step_ms, result.kernel_ms, strict=True)
        cells = "".join(f"{step:8.1f} ({kernels:5.1f})" for step, kernels in pairs)
        print(f"{name:20}{cells}{result.speed:16.2f}", flush=True)
        speeds.append(result.speed)
        abreast.shutdown()  # The workers have missed steps that home believes they took.
        gc.collect()
        torch.cuda.empty_cache()
    if speeds:
        print(f"Geometric mean {statistics.geometric_mean(speeds):.2f}, worst {min(speeds):.2f}.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

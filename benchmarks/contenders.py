"""Each way to train a workload, in processes of its own that wait for their turn."""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import abreast
from benchmarks.workloads import CLASSES, THIN_WORKLOADS, WORKLOADS

ONE, THREADS, DDP, TORCH = "one device", "plain threads", "DDP", "nn.DataParallel"
ABREAST, COLLECTIVE = "abreast", "abreast, collective"
ROWS_ON_A_GPU = 16
"""Times those of a CPU replica."""


def challengers(devices: list[torch.device]) -> list[str]:
    """Those who race DDP."""
    if all(device.type == "cpu" for device in devices):
        return [ONE, THREADS, ABREAST, COLLECTIVE]
    distinct_gpus = len({device for device in devices if device.type == "cuda"}) == len(devices)
    return [ONE, *[TORCH] * distinct_gpus, ABREAST]


class Trainer:
    """One process of one contender."""

    def __init__(
        self, workload: str, name: str, devices: list[torch.device], rank: int, meeting: Path
    ) -> None:
        self._name, self._devices = name, devices if name in (ABREAST, TORCH) else [devices[rank]]
        device, job = devices[rank], (WORKLOADS | THIN_WORKLOADS)[workload]
        is_thin, self._loss = workload in THIN_WORKLOADS, job.loss
        if device.type == "cuda":
            torch.cuda.set_device(device)
        elif is_thin:
            torch.set_num_threads(1)
            torch.backends.mkldnn.enabled = (
                False  # Setting up its kernels would count as host time.
            )
        elif name in (ONE, DDP):
            torch.set_num_threads(max(1, torch.get_num_threads() // len(devices)))
        torch.manual_seed(0)
        rows = (
            job.rows
            * len(devices)
            * (ROWS_ON_A_GPU if devices[0].type == "cuda" and not is_thin else 1)
        )
        batch = job.batch(rows), torch.randint(CLASSES, (rows,))
        if name == DDP or (name == ONE and is_thin):
            batch = tuple(part.chunk(len(devices))[rank] for part in batch)
        self._inputs, self._labels = (part.to(device) for part in batch)
        self._model = _wrap(job.model().to(device), name, devices, rank, meeting)
        self._optimizer = job.optimizer(self._model.parameters())

    def seconds_per_step(self, steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            self._optimizer.zero_grad()
            self._loss(self._model, self._inputs, self._labels).backward()
            self._optimizer.step()
        if self._labels.is_cuda:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    def busy_and_wall(self, steps: int) -> tuple[float, float]:
        """A step's time on this thread's processor clock, and on the wall's."""
        start, wall = time.thread_time(), self.seconds_per_step(steps)
        return (time.thread_time() - start) / steps, wall

    def split_fraction(self) -> float:
        top = abreast.report(self._model).to_dict()["calls"][0]
        return top["split_calls"] / top["calls"]

    def forget_peak(self) -> None:
        """From here on, this process's peak is that of steady steps."""
        if self._labels.is_cuda:
            torch.cuda.reset_peak_memory_stats(self._labels.device)
        else:
            Path("/proc/self/clear_refs").write_text("5")

    def peak_bytes(self) -> list[int]:
        if self._name in (ABREAST, COLLECTIVE):
            return [row["peak_bytes"] for row in abreast.report(self._model).to_dict()["devices"]]
        if self._labels.is_cuda:
            return [torch.cuda.max_memory_allocated(device) for device in self._devices]
        return [resident_peak()]


def resident_peak() -> int:
    # getrusage would also count the parent, which this process began as a copy of.
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def _wrap(
    model: nn.Module, name: str, devices: list[torch.device], rank: int, meeting: Path
) -> nn.Module:
    if name == TORCH:
        return nn.DataParallel(model, devices)
    if name == DDP:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        backend = "nccl" if TORCH in challengers(devices) else "gloo"
        dist.init_process_group(backend, meeting.as_uri(), rank=rank, world_size=len(devices))
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if name == COLLECTIVE:
        os.environ["ABREAST_TRANSPORT"] = "collective"
    if name in (ABREAST, COLLECTIVE):
        # Replicas of one device gain little over that device, so they have to be told to split.
        shares = [1] * len(devices) if len(set(devices)) == 1 or name == COLLECTIVE else None
        return abreast.parallelize(model, devices, shares=shares, sync_batchnorm=name == ABREAST)
    return model


_trainer: Trainer


def _enter(*arguments: Any) -> None:
    global _trainer
    _trainer = Trainer(*arguments)


def _ask(method: Callable[..., Any], *arguments: Any) -> Any:
    return method(_trainer, *arguments)


class Contender:
    def __init__(self, workload: str, name: str, devices: list[torch.device], folder: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self._processes = [
            ProcessPoolExecutor(1, context, _enter, (workload, name, devices, rank, folder / "ddp"))
            for rank in range(len(devices) if name == DDP else 1)
        ]

    def _everywhere(self, *request: Any) -> list[Any]:
        answers = [process.submit(_ask, *request) for process in self._processes]
        return [answer.result() for answer in answers]

    def seconds_per_step(self, steps: int) -> float:
        return max(self._everywhere(Trainer.seconds_per_step, steps))

    def warm_up(self, steps: int) -> None:
        self.seconds_per_step(steps)
        self._everywhere(Trainer.forget_peak)

    def peak_bytes(self) -> list[int]:
        return [peak for peaks in self._everywhere(Trainer.peak_bytes) for peak in peaks]

    def busy_and_wall(self, steps: int) -> tuple[float, float]:
        busy, wall = zip(*self._everywhere(Trainer.busy_and_wall, steps), strict=True)
        return max(busy), max(wall)

    def split_fraction(self) -> float:
        return self._everywhere(Trainer.split_fraction)[0]

    def close(self) -> None:
        for process in self._processes:
            process.shutdown()
